"""A graph as its author thinks of it: a tree of blocks, layers and ops.

The drawing, the summary and the interactive page all show this one tree, each with some of its
groups open. Whichever are open, the boxes never form a cycle, because the children of each group
form none among themselves.

`wiring` decides which nodes are shown and folds the rest into them, `leaves` makes a part of each,
`scopes` nests those by their names, and `grouping` adds the groups that names do not give. `tree`
puts these together. `lookup` finds parts by name, and `opening` chooses the groups to open.
"""
