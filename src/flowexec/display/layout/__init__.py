"""This package computes a layered layout of boxes, frames around them, and labelled wires.

It knows nothing of graphs. Read `figure` for its input and output, and then `placing.lay_out`:
`layers` gives each box a row, `grid` cuts the wires into pieces, `ordering` sorts each row to avoid
crossings, and `placing` turns rows into pixels. `solver` does the optimisation for `layers` and
`placing`.
"""
