"""The compiler turns the fetches and feeds of a graph into a plan, which the scheduler runs.

`passes.pruning` copies the nodes that the fetches need into a *program*, the mutable IR that `ir`
defines. `plan.make_plan` then does the following, in order:

1. It rewrites the program, first with the small rules of `passes.simplify` and then with the other
   passes. To add a rewrite, start at `passes/__init__.py`.
2. `passes.partition` cuts the program into *units*, which are what the scheduler sees. A run of
   built-in nodes becomes one unit, a *region*. Any other kernel is a unit by itself.
3. `fusion` finds the *segments* of each region, the runs of nodes that a `backend` can compile into
   one call. `spec` describes their fused loops, and `calls` wraps the compiled code.
4. `codegen` writes each `region` as a Python function, with a line for each node or segment.

`nesting` plans the subgraphs of control-flow nodes, `cost` estimates work, `failures` traces an
exception back to its node, and `explain` prints a plan. Read `ir` first, and then `plan`.

These invariants hold throughout:

- The graph is never changed. Passes work on the program alone.
- A plan is made before any step and depends on no real shape, so it serves every shape.
- Every instruction keeps a node, so errors and traces name the user's node after any rewrite.
- Compiled code has no side effects. A call that it declines runs on the ops' ordinary, uncompiled
  *NumPy kernels* instead, which give the result or name the fault.
- No pass recurses per node, so a deep graph cannot overflow the stack.
- This package imports no back end. The session passes them in through `plan.Options`.
"""
