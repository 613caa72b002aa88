"""Running a fused loop: the checks before it, and the choice of how, made from shapes alone."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.compiler.native.backend import compiled_loop
from flowexec.compiler.native.geometry import RealShape, common_shape, make_geometry
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.dtypes import Array, DType
from flowexec.core.memo import Memo
from flowexec.core.workers import WorkerPool

# In elementwise operations. Below the first, keeping the GIL is cheaper than handing it over.
_WORTH_RELEASING_THE_GIL = 2**18
_WORTH_A_HELPER = 2**20

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_helpers = WorkerPool("flowexec-loop-helper", _CORES - 1)

_Outputs = Sequence[Array]


class _Strategy(NamedTuple):
    """How to run on inputs of given shapes. `entry` does so if they are laid out as it expects."""

    run: Callable[..., _Outputs]
    entry: Callable[..., _Outputs | None] | None = None


def _decline(*inputs: Array) -> None:
    return None


class FusedLoop:
    """Generated code calls `loop.repeat(*inputs) or loop.run(*inputs)`.

    `repeat` is native code that knows the last small shapes seen, and gives None for any others.
    A loop with less than `least_work` to do runs unfused, and is not compiled for that call.
    """

    def __init__(
        self,
        spec: LoopSpec,
        scalars: Sequence[Array],
        least_work: int,
        make_unfused: Callable[[], Callable[..., Any]],
    ) -> None:
        self.repeat: Callable[..., _Outputs | None] = _decline
        self._spec = spec
        self._scalars = np.frombuffer(
            b"".join(x.tobytes().ljust(8, b"\0") for x in scalars), np.int64
        )
        self._least_work = least_work
        self._unfused = functools.cache(make_unfused)
        self._strategies: Memo[_Strategy] = Memo()
        if not least_work:
            compiled_loop(spec)

    def run(self, *inputs: Array) -> _Outputs:
        shapes = tuple([array.shape for array in inputs])
        strategy = self._strategies.get(shapes) or self._strategies.keep(
            shapes, self._choose(shapes)
        )
        if strategy.entry is not None:
            self.repeat = strategy.entry
            if outputs := strategy.entry(*inputs):
                return outputs
        return strategy.run(*inputs)

    def _choose(self, shapes: Sequence[RealShape]) -> _Strategy:
        spec, scalars = self._spec, self._scalars
        shape = common_shape(spec, shapes)
        work = -1 if shape is None else math.prod(shape) * len(spec.operations)
        geometry = (
            None if shape is None or work < self._least_work else make_geometry(shape, shapes)
        )
        if shape is None or geometry is None or (code := compiled_loop(spec)) is None:
            unfused = self._unfused()
            return _Strategy(lambda *inputs: unfused(list(inputs), None, ()))
        dtypes = [dtype for _, dtype in spec.outputs]

        def run(*inputs: Array) -> _Outputs:
            # Copying an odd layout, rather than running unfused, gives every layout the same bits.
            dense = [np.require(x, t, ("C", "A")) for x, t in zip(inputs, spec.inputs, strict=True)]
            outputs = [np.empty(shape, dtype) for dtype in dtypes]
            _share(
                code.job(geometry, scalars, dense + outputs),
                min(_CORES - 1, work // _WORTH_A_HELPER),
            )
            return outputs

        if work >= _WORTH_RELEASING_THE_GIL:
            return _Strategy(run)
        expected = [*map(_template, shapes, spec.inputs), *(_template(shape, t) for t in dtypes)]
        return _Strategy(run, code.entry(geometry, scalars, expected))


def _template(shape: RealShape, dtype: DType) -> Array:
    """An array that has a shape and a dtype, and takes no memory."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


class _Help:
    """An offer to a helper thread. The owner withdraws it, and so never waits for a busy pool."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job: Callable[[], None] | None = job
        self._working = threading.Lock()

    def __call__(self) -> None:
        with self._working:
            if self._job is not None:
                self._job()

    def withdraw(self) -> None:
        with self._working:
            self._job = None


def _share(job: Callable[[], None], helpers: int) -> None:
    """Run `job` here and on helpers. Each call takes chunks of the loop until none is left."""
    offers = [_Help(job) for _ in range(helpers)]
    for offer in offers:
        _helpers.submit(offer)
    job()
    for offer in offers:
        offer.withdraw()
