"""This package holds the rules that build ONNX's ops from flowexec's own, in a module per family.

Read `table` first, which says what a rule is, and then `operands`, whose helpers nearly every rule
uses. `products` is a short example of a family. Importing a module registers its rules, so a new
family must be imported below.

`windows`, `lists`, `loops`, `trip_counts` and `float_sizes` have no rules, only helpers.
`attention`, `fused` and `fused_quantized` cover the domain com.microsoft, and `features`,
`predictors` and `trees` cover ai.onnx.ml.
"""

from flowexec.formats.onnx.rules import (  # noqa: F401
    attention,
    control,
    convolution,
    elementwise,
    features,
    fused,
    fused_quantized,
    generators,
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
    text,
    trees,
    vision,
)
from flowexec.formats.onnx.rules.table import RULES, Blocked, Rule, Site

__all__ = ["RULES", "Blocked", "Rule", "Site"]
