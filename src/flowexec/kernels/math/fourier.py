"""Discrete Fourier transforms along the last axis."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from flowexec.core import dims as d
from flowexec.core.dims import Dim
from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.core.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_axes, require_shape, require_sizes

_REAL_TYPE = "Treal: {float32, float64} = DT_FLOAT"
_COMPLEX_TYPE = "Tcomplex: {complex64, complex128} = DT_COMPLEX64"


def _transform_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 16 * math.prod(output)


def _complex_shape(c: InferenceContext) -> None:
    require_axes(c.input(0), "input")
    c.set_output(0, c.input(0))


def _define_complex(name: str) -> None:
    @builtin(
        name,
        inputs=["input: Tcomplex"],
        outputs=["output: Tcomplex"],
        attrs=[_COMPLEX_TYPE],
        shape_fn=_complex_shape,
        cost=_transform_cost,
    )
    def transform(x: Array, *, xp: ModuleType) -> Any:
        return getattr(xp.fft, name.lower())(x) if x.size else x.copy()


_define_complex("FFT")
_define_complex("IFFT")


def _real_shape(x: Shape, given: Shape, lengths: list[Dim] | None, inverse: bool) -> Shape:
    """`lengths` are the elements of `fft_length`, whose shape is `given`."""
    require_axes(x, "input")
    require_shape(given, "fft_length", [1])
    (samples,) = lengths or [None]
    require_sizes([samples], "fft_length")
    samples = d.as_size(samples)
    # A length of 0 has no frequency at all.
    frequencies = d.add(d.floor_divide(samples, 2), d.minimum(samples, 1))
    read, written = (frequencies, samples) if inverse else (samples, frequencies)
    if isinstance(read, int) and isinstance(have := x[-1], int) and 0 < have < read:
        raise InvalidArgumentError(
            f"an fft_length of {samples} needs {read} elements, but the last axis has {have}"
        )
    return Shape([*x[:-1], written]) if x else x


def _define_real(name: str, source: str, target: str) -> None:
    inverse = target == "Treal"

    def shape_fn(c: InferenceContext) -> None:
        real, spectral = c.get_attr("Treal"), c.get_attr("Tcomplex")
        if spectral.itemsize != 2 * real.itemsize:
            raise InvalidArgumentError(f"{real} and {spectral} differ in precision")
        c.set_output(0, _real_shape(c.input(0), c.input(1), c.input_dims(1), inverse))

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
        shape = _real_shape(Shape(x.shape), Shape(length.shape), length.ravel().tolist(), inverse)
        if x.size and shape.size:
            return getattr(xp.fft, name.lower())(x, length.item())
        return xp.zeros(tuple(shape), Treal if inverse else Tcomplex)


_define_real("RFFT", "Treal", "Tcomplex")
_define_real("IRFFT", "Tcomplex", "Treal")
