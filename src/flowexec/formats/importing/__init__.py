"""This package turns a GraphDef into nodes. `graphs` and `interfaces` are its entry points.

An import has two stages, and adds either all of a file's nodes or none.

1. `outlining` checks the file and turns it into an *outline*, the IR that `outline` defines. Each
   node becomes an *entry*, and the graph and each function become a *block* of entries in
   topological order. `loop_frames` and `conditionals` rewrite TensorFlow 1's control flow as While
   and If entries, and `flows` marks the TensorArray reads that could miss a write.
2. `builder` adds a node for each entry. `op_nodes` builds the ordinary ops, which `op_lookup` finds
   by name; `functions` builds calls, branches and loops; and `tensor_arrays` lowers TensorArray
   ops. An entry that cannot be built becomes a stand-in from `obstacles`.

Read `outline`, `outlining` and `builder` first.
"""
