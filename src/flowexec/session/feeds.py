"""Check feeds: whether each tensor may be fed, and whether its value fits it."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.system.memo import Memo
from flowexec.core.types.arrays import convert, is_one_object
from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.devices import CPU, device_of, find_gpu
from flowexec.graph.feedable import node_relying_on, shapes_to_fit
from flowexec.graph.graph import Graph
from flowexec.graph.node import node_error
from flowexec.graph.tensor import Tensor


def resolve_feed(graph: Graph, key: object) -> Tensor:
    if isinstance(key, str):
        return graph.tensor(key)
    if not isinstance(key, Tensor):
        raise InvalidArgumentError(f"cannot feed {reprlib.repr(key)}; feed a tensor or its name")
    if key.graph is not graph:
        raise InvalidArgumentError(f"cannot feed {key!r}: it is not in this session's graph")
    return key


class FedElsewhere(Exception):
    """The signal that a value is on another device than its plan expects."""


class SlowToConvert(Exception):
    """The signal that a value is too large to convert on a caller that must stay responsive."""


class FeedChecker:
    """The checker and converter of the values for one list of fed tensors.

    `devices` says where each value will be. By default, all are on the host.
    """

    def __init__(self, tensors: Sequence[Tensor], devices: Sequence[str] = ()) -> None:
        seen = set()
        for tensor in tensors:
            if tensor in seen:
                raise _refusal(tensor, "it is fed twice")
            if node := node_relying_on(tensor):
                raise _refusal(
                    tensor,
                    f"the shape of node {node.name!r} was inferred from its value;"
                    " make it a placeholder to feed it",
                )
            seen.add(tensor)
        self.tensors = tensors
        self._shapes = shapes_to_fit(tensors)
        self.devices = tuple(devices) or (CPU,) * len(tensors)
        # An array of its tensor's dtype is taken as it is. A scalar of objects has None here, since
        # an array that is fed to it may be the object itself.
        self._dtypes = [None if is_one_object(x.dtype, x.shape.rank) else x.dtype for x in tensors]
        # This has the symbolic sizes for each set of feed shapes that has passed. Any thread may
        # add to it.
        self.accepted: Memo[Sizes] = Memo()

    def check(
        self, values: Iterable[Any], must_be_quick: bool = False
    ) -> tuple[list[Array], Sizes]:
        """Return the values as arrays, and the symbolic sizes that their shapes bind.

        Steps share those sizes, so copy them before binding more. With `must_be_quick`, this raises
        `SlowToConvert` instead of converting a large value.
        """
        arrays: list[Array] = []
        shapes = []
        for index, value in enumerate(values):
            if type(value) is not np.ndarray or value.dtype is not self._dtypes[index]:
                value = _converted(self.tensors[index], value, self.devices[index], must_be_quick)
            arrays.append(value)
            shapes.append(value.shape)
        key = tuple(shapes)
        return arrays, self.accepted.get(key) or self.accepted.keep(key, self._bind(key))

    def convert_on_the_host(self, values: Iterable[Any]) -> list[Any]:
        """Convert the values on the host, and leave any on a GPU for the caller's thread."""
        return [
            _converted(tensor, value, CPU, must_be_quick=False) if device == CPU else value
            for tensor, value, device in zip(self.tensors, values, self.devices, strict=True)
        ]

    def snapshot(self, values: Collection[Any]) -> list[Any]:
        """Return the values for a step that must be planned first, converted if that is quick."""
        # If this fails, the step itself will refuse the values, convert them, or use another plan.
        with contextlib.suppress(OpError, SlowToConvert, FedElsewhere):
            return self.check(values, must_be_quick=True)[0]
        return list(values)

    def devices_of(self, values: Iterable[Any]) -> tuple[str, ...]:
        """Return the device that each value counts as being on."""
        return tuple(map(_device_of, self.tensors, values))

    def _bind(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        sizes = Sizes()
        for tensor, shape, declared in zip(self.tensors, shapes, self._shapes, strict=True):
            try:
                sizes.check(shape, declared)
            except InvalidArgumentError as error:
                raise _refusal(tensor, error) from None
        return sizes


def _device_of(tensor: Tensor, value: object) -> str:
    return CPU if is_one_object(tensor.dtype, tensor.shape.rank) else device_of(value)


def _converted(tensor: Tensor, value: object, device: str, must_be_quick: bool) -> Array:
    if _device_of(tensor, value) != device:
        raise FedElsewhere
    if device != CPU:
        return _adopted(tensor, value, device)
    is_as_declared = type(value) is np.ndarray and value.dtype == tensor.dtype
    is_quick = is_as_declared or is_one_object(tensor.dtype, tensor.shape.rank)
    if must_be_quick and not is_quick and is_large([value]):
        raise SlowToConvert
    try:
        return convert(value, tensor.dtype, tensor.shape.dims)
    except InvalidArgumentError as error:
        raise _refusal(tensor, error) from error.__cause__


def _adopted(tensor: Tensor, value: object, device: str) -> Array:
    """Return a value on a GPU as an array there, or raise if it has the wrong dtype."""
    try:
        array = find_gpu(device).adopt(value)
    except Exception as error:  # The value's own library may raise any kind of error.
        raise _refusal(tensor, error) from None
    # Checking that a cast loses nothing would mean waiting for the GPU.
    if array.dtype != tensor.dtype:
        why = f"it is {array.dtype} on {device}, where nothing is converted; cast it to"
        raise _refusal(tensor, f"{why} {tensor.dtype}")
    return array


def _refusal(tensor: Tensor, why: object) -> OpError:
    return node_error(
        tensor.node, InvalidArgumentError(f"cannot feed {tensor.name!r}: {why}"), "feed"
    )
