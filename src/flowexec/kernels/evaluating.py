"""Run a built-in op on known values, for code that needs the results before any step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core.ops.kernel import ArrayKernel, StaticShapes
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array


def evaluate(op: str, attrs: Mapping[str, Any], inputs: Sequence[Array]) -> list[Array] | None:
    """Return the outputs of a pure op, or None if its kernel fails."""
    kernel = REGISTRY.builtin_kernel(op).implementation
    assert isinstance(kernel, ArrayKernel)
    try:
        result = QUIET.copy().run(kernel.bind(np, attrs, StaticShapes()), *inputs)
        return [np.asarray(x) for x in (result if kernel.gives_several else [result])]
    except Exception:  # The step that needs the node will say what is wrong.
        return None
