"""This package presents a graph as its author thinks of it: a tree of blocks, layers and ops.

Each item of the tree is a *part*. A *leaf* is an input, an output or an op, and the other parts are
*groups*. A *holder* is a control-flow node, which holds subgraphs. A *product* is an op that does a
layer's main work, such as a matrix product or a convolution. *Flow order* is a topological order.

The drawing, the summary and the interactive page all show this one tree, each with some of its
groups open. Whichever are open, the boxes never form a cycle, because the children of each group
form none among themselves.

Read `parts` and `ops` first. Then `wiring` decides which nodes are shown and folds the rest into
them, `leaves` makes a part of each, `scopes` nests those by their names, and `grouping` adds the
groups that names do not give. `tree` runs these stages. `lookup` finds parts by name, `opening`
chooses the groups to open, and `describing` says what a part does.
"""
