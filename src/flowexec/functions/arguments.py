"""Decide whether a call's arguments can be fed to a step, or need nodes in the caller's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.arrays import convert
from flowexec.core.types.shapes import MAX_RANK
from flowexec.graph.operands import holds_tensors
from flowexec.graph.scopes import current_scope
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor

_NUMBERS_AND_LISTS = float, int, list, tuple, np.generic


def as_feeds(values: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any] | None:
    """Return the values to feed to `inputs`, or None if one of the values needs nodes.

    Searching a list for tensors costs half as much as converting it. So numbers and lists are
    converted here, which the step would have to do anyway, and only a value that fails to convert
    is searched.
    """
    feeds = list(values)
    for index, value in enumerate(values):
        if type(value) is np.ndarray or type(value) is str:
            continue
        facts = inputs[index]._facts
        if isinstance(value, _NUMBERS_AND_LISTS) and not facts.dtype.hasobject:
            try:
                feeds[index] = convert(value, facts.dtype, facts.shape.dims)
                continue
            except InvalidArgumentError:
                pass  # If the cause is not a tensor, the step will report it.
        if needs_nodes(value, inputs[index]):
            return None
    return feeds


def needs_nodes(value: Any, tensor: Tensor) -> bool:
    """Return whether `value`, as the argument for `tensor`, is computed in the caller's graph."""
    if not tensor.dtype.hasobject:
        return holds_tensors(value) or (holds_sizes(value) and bool(current_scope.get().graphs))
    # Lists that lie deeper than the rank of a tensor of objects are its elements.
    return holds_tensors(value, MAX_RANK if tensor.shape.rank is None else tensor.shape.rank)
