"""This package turns one signature of a SavedModel into nodes.

A SavedModel keeps its weights in *resources*, which are variables and tables. TensorFlow fills them
by running two ops of the graph: the saver's restore op, and then the initialiser. The loader works
out what those ops would store, and builds the signature with constants in place of the resources
that it only reads. No step of the resulting graph reads a file.

Start with `importing`, which calls the other modules in roughly this order. From `resources` on,
they work on the blocks that `formats/importing/outline` defines.

| Module | Job |
|---|---|
| `meta_graphs` | parses the file, and picks a meta graph and a signature |
| `extracting` | keeps the nodes that some tensors need |
| `resources` | finds the resource that each handle stands for |
| `flags` | takes the branches whose conditions are constant |
| `trimming` | drops the results of branches and loops that nothing uses |
| `effects` | drops the writes and the control inputs that no result depends on |
| `initialising`, `vocabularies` | work out the contents of each resource |
| `bundle`, `sorted_table` | read the checkpoint's files |
| `lowering` | builds the ops that use resources |
"""
