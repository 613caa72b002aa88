"""ONNX models, as nodes of flowexec's own ops or, in `runtime`, as one node on ONNX Runtime.

`reading` parses a file and leaves its weights on disk, for `weights` to fetch once each is needed.
`bodies` puts the nodes of its graphs and functions in order. `converting` then builds each node by
its rule in `rules`, or from the body that ONNX defines it by.
"""
