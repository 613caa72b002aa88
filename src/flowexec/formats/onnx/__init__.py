"""An ONNX model as one op, which ONNX Runtime computes."""

from flowexec.formats.onnx.models import onnx_op

__all__ = ["onnx_op"]
