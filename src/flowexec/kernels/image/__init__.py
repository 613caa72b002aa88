"""This package defines the ops on images, and on the boxes that detectors find in them.

`resizing` has TensorFlow's resizing ops and `axis_resizing` has ONNX's. Both are compiled with
`sampling`. They work out positions in float32, as those frameworks do, so that ties round alike.
"""
