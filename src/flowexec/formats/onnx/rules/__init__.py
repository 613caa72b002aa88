"""The rules that build each of ONNX's ops from flowexec's own, by family."""

from flowexec.formats.onnx.rules import (  # noqa: F401
    attention,
    control,
    convolution,
    elementwise,
    features,
    fused,
    fused_quantized,
    indexing,
    normalization,
    padding,
    pooling,
    predictors,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signal,
    slicing,
    sources,
    text,
    trees,
    vision,
)
from flowexec.formats.onnx.rules.table import RULES

__all__ = ["RULES"]
