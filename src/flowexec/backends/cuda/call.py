"""Run a lowered segment: check its inputs, allocate its memory, and queue its launches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.backends.buffers import lay_out
from flowexec.backends.cuda.evaluation import Evaluate, evaluator
from flowexec.backends.cuda.kernel import KernelLaunch, with_index_types
from flowexec.backends.cuda.maps import PER_BLOCK
from flowexec.backends.cuda.products import ProductLaunch
from flowexec.backends.cuda.tape import CudaTape
from flowexec.backends.statements import Mark, flat
from flowexec.backends.tracing import Tracer
from flowexec.compiler.backend import no_quick_call
from flowexec.compiler.calls import PlainSegment
from flowexec.compiler.fusion.pieces import Segment
from flowexec.core.errors import InternalError
from flowexec.core.ops.lowering import Extent, Int
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import LARGEST, variable
from flowexec.core.ops.watching import Watch
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.sizes import Sizes
from flowexec.devices import cublas, find_gpu
from flowexec.devices.deferred_checks import defer
from flowexec.devices.uploads import Uploads

# A GPU divides 32-bit integers several times faster than 64-bit ones, so a call prefers them.
_LARGEST_INT32_INDEX = 2**31 - 1 - PER_BLOCK


class Input(NamedTuple):
    """The variables of one input: its rank, its sizes padded with 1s in front, and any `elements`.

    Only a small array of integers on the host has elements. Only an array on the GPU has a
    `buffer`.
    """

    rank: Int
    sizes: Sequence[Int]
    elements: Sequence[Int]
    buffer: Buffer | None


class Output(NamedTuple):
    """An output: an array on the GPU that fills its `buffer`, or `elements` for the host."""

    dtype: DType
    extent: Extent
    elements: Sequence[Int]
    buffer: Buffer | None


class CudaCall:
    """The `Code` of one segment. Its memory comes from CuPy's pool, and goes back after each call.

    That is safe while launches are still queued, since the memory's next user queues behind them.
    """

    quick = staticmethod(no_quick_call)

    def __init__(
        self,
        segment: Segment,
        tape: CudaTape,
        inputs: Sequence[Input],
        outputs: Sequence[Output],
        uploads: Uploads,
    ) -> None:
        self._gpu, self._uploads = find_gpu(segment.device), uploads
        self._inputs, self._outputs, self._plain = inputs, outputs, PlainSegment(segment)
        self._statements: list[Mark | KernelLaunch | ProductLaunch] = list(flat(tape.body))
        launches = [x for x in self._statements if not isinstance(x, Mark)]
        self._kernels = [x for x in launches if isinstance(x, KernelLaunch)]
        used = {buffer for x in launches for buffer in x.buffers}
        constants = {buffer: x for buffer, x in tape.uploaded.items() if buffer in used}
        self._constants, self._has_check = list(constants.values()), tape.is_bad.buffer in used

        ends = [x.buffer for x in inputs if x.buffer] + [x.buffer for x in outputs if x.buffer]
        layout, arena = lay_out(tape.body, set(ends)), variable(0, is_fixed=True)
        self._given = [y for x in inputs for y in (x.rank, *x.sizes, *x.elements)]
        self._requirements = evaluator(self._given, [x.flag for x in flat(tape.prologue)])
        # The arena's size comes first. The largest of these decides how wide an index must be.
        reach = [x.nbytes for x in [*ends, *constants]] + [x.elements for x in self._kernels]
        self._reach = evaluator(self._given, [layout.arena_bytes, *dict.fromkeys(reach)])
        results = [y for x in outputs for y in (*_numbers_of(x.extent), *x.elements)]
        self._results = evaluator(self._given, results)
        addresses = [arena, *[x.address for x in [*ends, *constants, tape.is_bad.buffer]]]
        self._words = evaluator(
            [*self._given, *addresses],
            [y for x in launches for y in _words_of(x)],
            {buffer.address: arena + offset for buffer, offset in layout.offsets.items()},
        )

    @property
    def listing(self) -> str:
        return "".join(dict.fromkeys(x.source for x in self._kernels)).rstrip()

    def nanoseconds(self, inputs: Sequence[Array]) -> None:
        """Return no estimate, since any launch may wait for the device."""

    def warm_up(self) -> None:
        for x in self._kernels:
            self._gpu.run_pure(self._gpu.load, with_index_types(x.source, False))
        for constant in self._constants:
            self._uploads.get(self._gpu.name, constant)

    def run(
        self, inputs: Sequence[Array], failures: Sequence[object], watch: Watch | None
    ) -> list[Array] | None:
        given = _given(self._inputs, inputs)
        try:
            if given is None or not all(self._requirements(given)):
                return None
            outputs, is_bad = self._gpu.run_pure(self._queue, inputs, given, watch)
        except (MemoryError, OverflowError):  # The plain kernels will say which node is too large.
            return None
        if is_bad is not None:
            defer(functools.partial(self._check_indices, is_bad, list(inputs)))
        return outputs  # type: ignore[no-any-return]

    def _queue(
        self, inputs: Sequence[Array], given: list[int], watch: Watch | None
    ) -> tuple[list[Array], Array | None]:
        """Allocate and launch. Return the outputs, and the bad-index flag if there is a gather."""
        gpu, xp, reach = self._gpu, self._gpu.xp, self._reach(given)
        if max(reach) > LARGEST:  # CuPy's own count of the bytes would wrap around.
            raise MemoryError
        numbers = iter(self._results(given))
        outputs = [_allocate(xp, x, numbers) for x in self._outputs]
        is_bad = xp.zeros((), np.int32) if self._has_check else None
        read = [x for x, place in zip(inputs, self._inputs, strict=True) if place.buffer]
        arrays: list[Any] = [
            xp.empty(reach[0], np.uint8),
            *map(xp.ascontiguousarray, read),
            *[x for x, place in zip(outputs, self._outputs, strict=True) if place.buffer],
            *[self._uploads.get(gpu.name, x) for x in self._constants],
        ]
        addresses = [x.data.ptr for x in arrays] + [0 if is_bad is None else is_bad.data.ptr]
        words = np.array(self._words(given + addresses), np.int64)
        self._launch_all(given, words, max(reach) > _LARGEST_INT32_INDEX, watch)
        return outputs, is_bad

    def _launch_all(
        self, given: list[int], words: Array, is_wide: bool, watch: Watch | None
    ) -> None:
        """Queue every launch. `words` holds the values of `_words_of` for each launch in turn."""
        end, tracer = 0, None if watch is None else Tracer(watch)
        marked = iter(self._marked_sizes(given) if tracer else ())
        for x in self._statements:
            if isinstance(x, KernelLaunch):
                own = words[end : (end := end + 1 + len(x.words))]
                self._gpu.launch(with_index_types(x.source, is_wide), int(own[0]), own[1:])
            elif isinstance(x, ProductLaunch):
                own = words[end : (end := end + len(x.words))]
                cublas.multiply(self._gpu.xp, x.dtype, own.tolist())
            elif tracer:
                tracer.report(x, [_next_shape(marked, len(shape)) for shape, _ in x.shapes])

    @functools.cached_property
    def _marked_sizes(self) -> Evaluate:
        extents = [Extent(*y) for x in self._statements if isinstance(x, Mark) for y in x.shapes]
        return evaluator(self._given, [y for x in extents for y in _numbers_of(x)])

    def _check_indices(self, is_bad: Array, inputs: Sequence[Array]) -> None:
        """Raise the gather's error if the GPU has flagged a bad index."""
        if self._gpu.download(is_bad):
            # This raises an error that names the gather and the index.
            self._plain.run(inputs, Sizes(), (), None)
            raise InternalError("a gather on the GPU met a bad index, but its plain kernel did not")


def _given(places: Sequence[Input], inputs: Sequence[Array]) -> list[int] | None:
    """Return the values of the inputs' variables, or None if a rank or a size does not fit."""
    given = []
    for place, x in zip(places, inputs, strict=True):
        if x.ndim > len(place.sizes) or (place.elements and x.size != len(place.elements)):
            return None
        given += [x.ndim, *[1] * (len(place.sizes) - x.ndim), *x.shape]
        if place.elements:
            given += map(int, x.flat)
    return given


def _words_of(launch: KernelLaunch | ProductLaunch) -> Sequence[Int]:
    return [launch.blocks, *launch.words] if isinstance(launch, KernelLaunch) else launch.words


def _numbers_of(extent: Extent) -> list[Int]:
    return [extent.rank, *extent.shape]


def _next_shape(numbers: Iterator[int], axes: int) -> list[int]:
    """Read the `_numbers_of` an extent with `axes` axes, and return its shape without padding."""
    rank, *sizes = itertools.islice(numbers, 1 + axes)
    return sizes[axes - rank :]


def _allocate(xp: Any, output: Output, numbers: Iterator[int]) -> Any:
    shape = _next_shape(numbers, len(output.extent.shape))
    if output.buffer is not None:
        return xp.empty(shape, output.dtype)
    return np.array([*itertools.islice(numbers, len(output.elements))], output.dtype).reshape(shape)
