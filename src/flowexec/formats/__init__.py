"""Graphs as files: GraphDefs in and out, and ONNX models as ops."""
