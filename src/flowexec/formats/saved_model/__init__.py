"""From a SavedModel to nodes.

A SavedModel keeps its weights in *resources*, which are variables and tables. TensorFlow fills them
by running two ops of the graph: the saver's restore op, and then the initialiser. The loader works
out what those would store, and builds the signature with constants in place of the resources that
it only reads.

| Module | Job |
|---|---|
| `importing` | builds one signature, from the parts below |
| `meta_graphs` | parses the file, and picks a meta graph and a signature |
| `bundle`, `sorted_table` | read the variables' files |
| `extracting` | keeps the nodes that some tensors need |
| `resources` | finds the resource that each handle stands for |
| `flags` | takes the branches whose conditions are constant |
| `trimming` | drops the results of branches and loops that nothing uses |
| `effects` | drops the writes and the control inputs that no result depends on |
| `initialising`, `vocabularies` | work out the contents of each resource |
| `lowering` | builds the ops that use resources |
"""
