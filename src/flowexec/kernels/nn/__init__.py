"""This package defines the layers of neural networks.

`channels` and `windows` define no ops, but have what the layers share: data formats, and windows
that slide over an image. Read them before `convolution` and `pooling`.
"""
