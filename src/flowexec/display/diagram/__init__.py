"""This package decides what a drawing shows of a graph's tree, but not where anything goes.

`diagram` chooses the boxes and the frames around them, `edges` joins the boxes, and `captions`
writes the text of both.
"""
