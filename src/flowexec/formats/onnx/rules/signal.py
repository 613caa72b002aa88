"""These rules build Fourier transforms. ONNX keeps real and imaginary parts on a last axis of size
2.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.formats.onnx.rules.control import choose
from flowexec.formats.onnx.rules.operands import (
    Size,
    axis_of,
    cast,
    constant_list,
    count_to,
    elements,
    moved,
    rank_of,
    scalar,
    size,
    vector,
    widened,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.table import rule
from flowexec.formats.onnx.weights import read_dtype
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.math.complex_numbers import imag, real


def _fitted(x: Tensor, length: Size) -> Tensor:
    """Return `x` with its last axis cut or filled with zeros to `length`."""
    return padded(x, [*[(0, 0)] * (rank_of(x) - 1), (0, length - size(x, -1))])


def _transformed(x: Tensor, length: Size | None, inverse: int, onesided: int) -> Tensor:
    """Transform `x` along its second-to-last axis. The last holds the real and any imaginary
    part.
    """
    if not isinstance(parts := x.shape[-1], int):
        raise UnimplementedError("it must be known before the run whether the signal is complex")
    if parts not in (1, 2):
        raise InvalidArgumentError(f"the last axis must have 1 or 2 parts, not {parts}")
    wide = widened(x)
    types: dict[str, Any] = {
        "Treal": wide.dtype,
        "Tcomplex": np.result_type(wide.dtype, np.complex64),
    }
    signal = wide[..., 0]
    if parts == 2 or inverse or not onesided:
        rest = wide[..., 1] if parts == 2 else add_node("ZerosLike", signal)
        signal = add_node("Complex", signal, rest, Tout=types["Tcomplex"])
    if inverse and onesided:
        length = 2 * (size(signal, -1) - 1) if length is None else length
        count = cast(vector([length]), "int32")
        y = add_node("IRFFT", _fitted(signal, length // 2 + 1), count, **types)
        return cast(y, x.dtype)[..., None]
    signal = signal if length is None else _fitted(signal, length)
    if onesided and parts == 1:
        y = add_node("RFFT", signal, cast(vector([size(signal, -1)]), "int32"), **types)
    else:
        y = add_node("IFFT" if inverse else "FFT", signal)
        y = y[..., : size(y, -1) // 2 + 1] if onesided else y
    return cast(stack([real(y), imag(y)], -1), x.dtype)


@rule("DFT")
def _dft(
    x: Tensor, length: Tensor | None = None, axis: Any = -2, *, inverse: int, onesided: int
) -> Tensor:
    count = None if length is None else elements(length)[0]

    def along_axis(axis: int) -> Tensor:
        return moved(_transformed(moved(x, axis, -2), count, inverse, onesided), -2, axis)

    if (given := constant_list(axis)) is not None:
        return along_axis(axis_of(x, given[0]))
    return choose(scalar(axis) % rank_of(x), rank_of(x) - 1, along_axis)


@rule("STFT")
def _stft(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    signal = signal[..., None] if signal.shape.rank == 2 else signal
    if window is not None:
        length = size(window, 0)
    else:
        length = size(signal, 1) if frame_length is None else elements(frame_length)[0]
    hop = elements(step)[0]
    starts = count_to((size(signal, 1) - length) // hop + 1) * hop
    frames = add_node("GatherV2", signal, starts[:, None] + count_to(length), 1)
    return _transformed(frames if window is None else frames * window[:, None], None, 0, onesided)


@rule("MelWeightMatrix")
def _mel_weights(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    """Build the mel filters. Each is a triangle over whole bins, between the peaks of its
    neighbours.
    """
    (count,), (samples,) = elements(bands), elements(length)
    low, high = (add_node("Log1p", cast(scalar(x), "float64") / 700) for x in (lowest, highest))
    steps = cast(count_to(count + 2), "float64") / cast(count + 2, "float64")
    hertz = 700 * add_node("Expm1", low + steps * (high - low))
    edges = add_node("Floor", cast(samples + 1, "float64") * hertz / cast(scalar(rate), "float64"))
    left, peak, right = edges[:count], edges[1 : count + 1], edges[2:]
    bins = cast(count_to(samples // 2 + 1), "float64")[:, None]
    slope = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = where(bins == peak, 1, where((bins > left) & (bins < right), slope, 0))
    return cast(weights, read_dtype(output_datatype))
