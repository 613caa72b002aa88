"""Find the node that makes a NaN or an infinity, for `Session(check_numerics=True)`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array, is_float
from flowexec.devices import on_host
from flowexec.graph.node import Node, node_error
from flowexec.graph.tensor import Tensor


def check_feeds(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
    """Raise if a feed has a NaN. An infinity is allowed, since it may be meant as a mask."""
    for tensor, array in zip(tensors, arrays, strict=True):
        if count := _count(np.isnan, array):
            reason = InvalidArgumentError(f"{count} of the {array.size} values fed are NaN")
            raise node_error(tensor.node, reason, "feed")


def check_outputs(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Raise if a node has made a NaN or an infinity, and not just passed one on from an input."""
    if node.op == "Const" or node.op.startswith("TensorList") or node._def.function_attrs:
        return
    for index, output in enumerate(outputs):
        for kind, test, input_tests in _KINDS:
            count = _count(test, output)
            if count and not any(
                _count(input_test, x) for x in inputs for input_test in input_tests
            ):
                first = np.argwhere(test(on_host(output)))[0].tolist()
                error = InvalidArgumentError(
                    f"it made {kind}: {count} of the {output.size} values of output {index},"
                    f" the first at {first}"
                )
                error.__dict__["_is_numerics_error"] = True
                raise error


def is_numerics_error(error: object) -> bool:
    """Return whether `check_outputs` raised this error, which no fallback should hide."""
    return hasattr(error, "_is_numerics_error")


# Each kind of value has its name, its test, and the tests for inputs that would explain it.
_KINDS: list[tuple[str, np.ufunc, list[np.ufunc]]] = [
    ("a NaN", np.isnan, [np.isnan]),
    ("an infinity", np.isinf, [np.isinf, np.isnan]),
]


def _count(test: np.ufunc, array: Array) -> int:
    is_inexact = is_float(array.dtype) or array.dtype.kind == "c"
    return int(np.count_nonzero(test(on_host(array)))) if is_inexact else 0
