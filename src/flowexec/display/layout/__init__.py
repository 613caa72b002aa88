"""A layered layout of boxes, frames around them, and labelled wires. It knows nothing of graphs.

`layers` gives each box a row, `grid` cuts the wires into pieces, `ordering` sorts each row to
avoid crossings, and `placing` turns rows into pixels.
"""
