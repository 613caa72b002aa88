"""The determinant of each matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.dims import provably_differ
from flowexec.core.dtypes import COMPLEX, Array
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.kernels.define import builtin, type_attr


def _shape(c: InferenceContext) -> None:
    if (x := c.input(0)).rank in (0, 1) or provably_differ(x[-1], x[-2]):
        raise InvalidArgumentError(f"the input must hold square matrices, but has shape {x}")
    c.set_output(0, x[:-2])


@builtin(
    "fx.MatrixDeterminant",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=[type_attr("T", COMPLEX | {"float32", "float64"})],
    shape_fn=_shape,
    cost=lambda inputs, output: math.prod(inputs[0]) * max(inputs[0], default=1),
)
def _determinant(x: Array) -> Any:
    return np.linalg.det(x)
