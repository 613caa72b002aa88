"""An ONNX model as one op, which ONNX Runtime computes."""
