"""This package represents a function as a graph, independently of any session.

Read the modules in this order:

1. `definition` holds a function's graph, inputs and result, and binds the arguments of a call.
2. `tracing` makes a definition by calling a Python function once on placeholders. `effects` then
   keeps the nodes that matter only for their side effects, in the order they were written.
3. `arguments` decides whether a call runs a step or adds nodes. `items` binds an item of `map`.
4. `inlining` serves a call with tensors, by adding the function's nodes to the caller's graph.
   `copying` copies each node, and `renaming` translates the names of its sizes.

These invariants hold throughout:

- The Python function is called only once, and inlining never changes the graph that it built.
- Inlining infers each node again, so the copies have the caller's sizes.
- All the inlined calls of a function share one copy of its weights and variables.
- An inlined call that fails leaves no node behind.
"""
