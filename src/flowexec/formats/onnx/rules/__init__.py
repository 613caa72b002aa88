"""The rules that build each of ONNX's ops from flowexec's own, by family."""

from flowexec.formats.onnx.rules import (  # noqa: F401
    control,
    convolution,
    elementwise,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signal,
    sources,
)
from flowexec.formats.onnx.rules.table import RULES

__all__ = ["RULES"]
