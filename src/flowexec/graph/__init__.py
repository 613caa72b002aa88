"""This package holds graphs, their nodes and tensors, and the code that adds nodes to them.

A *builder*, such as `fx.matmul`, calls `building.add_node`, which ends in `Graph._add`. That method
turns plain operands into constants, completes the attrs, runs the op's shape function, and appends
a `Node` with a `Tensor` for each output. Read the modules in this order:

1. `graph`, `node` and `tensor` are the data structure, and `names` names and finds its nodes.
2. `scopes` holds the `with` blocks that are in force, and `building` has the tools of a builder.
3. `operands`, `size_tensors` and `positions` turn plain values and symbolic sizes into tensors.
4. `subgraph` is a graph that a node holds as an attr, such as a branch or the body of a loop.
5. `operators`, `indexing` and `array_methods` give a tensor the interface of a NumPy array.
6. `user_ops` and `function_ops` let users define ops.

`endpoints` finds a graph's inputs and outputs, and `feedable` says which tensors can be fed.

These invariants hold throughout:

- A node comes after every node that it depends on, so `Graph.nodes` is in topological order.
- Shapes are inferred as each node is added, so a proven mismatch fails on the user's own line.
- A builder that fails leaves no node behind.
- Each thread and task has its own scope, and a graph's lock guards the adding of nodes.
- `upward` is the only module that imports a higher layer, and it does so lazily.
"""
