"""Define the discrete Fourier transforms along the last one, two or three axes."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_axes, require_shape, require_sizes

_REAL_TYPE = "Treal: {float32, float64} = DT_FLOAT"
_COMPLEX_TYPE = "Tcomplex: {complex64, complex128} = DT_COMPLEX64"


def _transform_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 16 * math.prod(output)


def _require_axes(x: Shape, count: int) -> None:
    require_axes(x, "input")
    if x and len(x) < count:
        raise InvalidArgumentError(f"input must have at least {count} axes, but has shape {x}")


def _define_complex(name: str, function: str, count: int = 1) -> None:
    def shape_fn(c: InferenceContext) -> None:
        _require_axes(c.input(0), count)
        c.set_output(0, c.input(0))

    @builtin(
        name,
        inputs=["input: Tcomplex"],
        outputs=["output: Tcomplex"],
        attrs=[_COMPLEX_TYPE],
        shape_fn=shape_fn,
        cost=_transform_cost,
    )
    def transform(x: Array, *, xp: ModuleType) -> Any:
        if x.ndim < count:
            _require_axes(Shape(x.shape), count)
        return getattr(xp.fft, function)(x, axes=range(-count, 0)) if x.size else x.copy()


def _real_shape(
    x: Shape, given: Shape, lengths: list[Dim] | None, inverse: bool, count: int
) -> Shape:
    """Return the shape of the output of a real transform of `count` axes, or of its inverse.

    `lengths` are the elements of the input `fft_length`, and `given` is its shape.
    """
    _require_axes(x, count)
    require_shape(given, "fft_length", [count])
    require_sizes(lengths or (), "fft_length")
    samples = [d.as_size(length) for length in lengths or [None] * count]
    # A length of 0 has no frequency at all.
    frequencies = [*samples[:-1], d.add(d.floor_divide(samples[-1], 2), d.minimum(samples[-1], 1))]
    read, written = (frequencies, samples) if inverse else (samples, frequencies)
    for axis in range(-count, 0):
        need, have = read[axis], x[axis]
        if isinstance(need, int) and isinstance(have, int) and 0 < have < need:
            where = "the last axis" if axis == -1 else f"axis {axis}"
            raise InvalidArgumentError(
                f"an fft_length of {samples[axis]} needs {need} elements, but {where} has {have}"
            )
    return Shape([*x[:-count], *written]) if x else x


def _define_real(name: str, function: str, count: int = 1) -> None:
    inverse = function == "irfftn"
    source, target = ("Tcomplex", "Treal") if inverse else ("Treal", "Tcomplex")

    def shape_fn(c: InferenceContext) -> None:
        real, spectral = c.get_attr("Treal"), c.get_attr("Tcomplex")
        if spectral.itemsize != 2 * real.itemsize:
            raise InvalidArgumentError(f"{real} and {spectral} differ in precision")
        c.set_output(0, _real_shape(c.input(0), c.input(1), c.input_dims(1), inverse, count))

    @builtin(
        name,
        inputs=[f"input: {source}", "fft_length: int32"],
        outputs=[f"output: {target}"],
        attrs=[_REAL_TYPE, _COMPLEX_TYPE],
        shape_fn=shape_fn,
        host_memory=["fft_length"],
        cost=_transform_cost,
    )
    def transform(x: Array, length: Array, *, xp: ModuleType, Treal: DType, Tcomplex: DType) -> Any:
        lengths = length.ravel().tolist()
        shape = _real_shape(Shape(x.shape), Shape(length.shape), lengths, inverse, count)
        if x.size and shape.size:
            return getattr(xp.fft, function)(x, lengths, range(-count, 0))
        return xp.zeros(tuple(shape), Treal if inverse else Tcomplex)


_define_complex("FFT", "fftn")
_define_complex("IFFT", "ifftn")
_define_real("RFFT", "rfftn")
_define_real("IRFFT", "irfftn")
for _count in (2, 3):
    _define_complex(f"fx.FFT{_count}D", "fftn", _count)
    _define_complex(f"fx.IFFT{_count}D", "ifftn", _count)
    _define_real(f"fx.RFFT{_count}D", "rfftn", _count)
    _define_real(f"fx.IRFFT{_count}D", "irfftn", _count)
