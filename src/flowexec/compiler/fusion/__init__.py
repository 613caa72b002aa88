"""The one pass that chooses what is compiled, for every back end.

`fuser` leads the way. It has `sizes` find the arithmetic on shapes and `loops` group the
elementwise nodes, makes a piece (`pieces`) of each node that is left, and has `runs` join the
pieces into segments.
"""
