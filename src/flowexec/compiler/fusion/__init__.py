"""The fusion pass chooses which nodes are compiled, for every back end.

A *piece* (`pieces`) is a group of instructions that a back end lowers together, such as a fused
loop or a matrix product with its epilogue. A *segment* is a run of pieces that becomes one call.

Start at `fuser`, which drives the pass. It uses `sizes` to find the arithmetic on shapes and
`loops` to group the elementwise nodes, makes a piece of each other supported node, and uses `runs`
to join the pieces into segments.
"""
