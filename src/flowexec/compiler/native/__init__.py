"""Running a segment as machine code.

`call` is the way in. For each new set of shapes, `specialising` has the pieces write *steps* on a
`tape`, and `linking` makes words of those. A step here is one run of one kernel, not of a graph.
"""
