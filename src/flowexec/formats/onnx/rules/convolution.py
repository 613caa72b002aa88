"""These rules build convolutions. Images keep their channels first, and filters get theirs last."""

from __future__ import annotations

from typing import Any

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types.dims import Symbolic, provably_differ
from flowexec.formats.onnx.rules.operands import (
    Stored,
    along,
    arranged,
    cast,
    larger,
    rank_of,
    reshaped,
    size,
    sizes,
    sliced,
    vector,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.rules.windows import Pads, Windows, pad_spatial, plain_pads
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor

CONVOLUTION_ATTRS = "auto_pad dilations group pads strides"


def _spatial_axes(filters: Stored) -> list[int]:
    """Return the spatial axes of a filter."""
    if rank_of(filters) not in (3, 4, 5):
        raise UnimplementedError("only convolutions of one to three dimensions are supported")
    return list(range(2, rank_of(filters)))


def in_layout(filters: Stored, last: tuple[int, int]) -> Tensor:
    """Return a filter with its spatial axes first, followed by the channel axes in the order
    `last`.

    A filter with one spatial axis gains another of size 1 before it.
    """
    order = [*_spatial_axes(filters), *last]
    if rank_of(filters) == 3:
        return arranged(filters, last, lambda w: w.transpose(order)[None])
    return arranged(filters, last, lambda w: w.transpose(order))


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if y.shape.rank == 4:
        return add_node("BiasAdd", y, bias, data_format="NCHW")
    return y + along(bias, 1, rank_of(y))


@rule("Conv", stored=[1], ignore="kernel_shape", passed_on=CONVOLUTION_ATTRS)
def _conv(
    x: Tensor, filters: Stored, bias: Tensor | None = None, *, site: Site, **attrs: Any
) -> Tensor:
    y = convolve(x, filters, bias, **attrs)
    if not attrs["auto_pad"].startswith("SAME"):  # SAME padding lets an empty input have no window.
        site.window_counts.update(count for count in y.shape[2:] if isinstance(count, Symbolic))
    return y


def convolve(
    x: Tensor,
    filters: Stored,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Build a convolution of one to three dimensions, given the inputs and attributes of ONNX's
    Conv.
    """
    windows = Windows.of(sizes(filters, _spatial_axes(filters)), strides, dilations, pads, auto_pad)
    count, per_group = filters.shape[0], filters.shape[1]
    if isinstance(per_group, int) and x.shape[1] != per_group * group:
        if provably_differ(x.shape[1], per_group * group):
            raise InvalidArgumentError(
                f"the input has {x.shape[1]} channels, but {group} groups of {per_group} are needed"
            )
        # Conv2D infers the number of groups, so it would accept any multiple of the channels.
        x = add_node(
            "EnsureShape", x, shape=[None, per_group * group, *[None] * len(windows.kernel)]
        )
    if is_line := len(windows.kernel) == 1:
        x, windows = add_node("ExpandDims", x, 2), windows.as_plane()
    op = "Conv2D" if len(windows.kernel) == 2 else "Conv3D"
    if op == "Conv2D" and per_group == 1 and count == group > 1:
        op = "DepthwiseConv2dNative"
    attrs: dict[str, Any] = {"padding": "SAME" if auto_pad == "SAME_UPPER" else "VALID"}
    if auto_pad != "SAME_UPPER":
        amounts = plain_pads(widths := windows.pads(x))
        if op == "Conv3D" or amounts is None:
            x = pad_spatial(x, widths)
        elif any(amounts):
            attrs = {"padding": "EXPLICIT", "explicit_paddings": amounts}
    kernel = in_layout(filters, (0, 1) if op == "DepthwiseConv2dNative" else (1, 0))
    attrs |= {"strides": [1, 1, *windows.strides], "dilations": [1, 1, *windows.dilations]}
    y = add_node(op, x, kernel, data_format=windows.layout, **attrs)
    return _with_bias(add_node("Squeeze", y, squeeze_dims=[2]) if is_line else y, bias)


@rule("ConvTranspose", stored=[1], ignore="kernel_shape")
def _convolve_transposed(
    x: Tensor,
    filters: Stored,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    plane = _spatial_axes(filters)
    windows = Windows.of(sizes(filters, plane), strides, dilations, pads, auto_pad)
    y = (
        _full_transposed(x, filters, windows)
        if group == 1
        else _full_transposed_in_groups(x, filters, windows, group)
    )
    widths = []
    for index, extra in enumerate(output_padding or [0] * len(plane)):
        before, after = windows.explicit[index]
        if output_shape:
            excess = size(y, 2 + index) + extra - output_shape[index - len(plane)]
            before, after = windows.halves(larger(excess, 0))
            after = excess - before
        elif windows.is_same:
            before, after = windows.halves(
                larger(windows.extents[index] + extra - windows.strides[index], 0)
            )
        widths.append((-before, extra - after))
    return _with_bias(pad_spatial(y, widths), bias)


def _full_transposed(x: Tensor, filters: Stored, windows: Windows) -> Tensor:
    """Return the full transposed convolution, before any padding is cropped."""
    if is_line := len(windows.kernel) == 1:
        x, windows = add_node("ExpandDims", x, 2), windows.as_plane()
    steps = enumerate(zip(windows.strides, windows.extents, strict=True), 2)
    plane = [(size(x, axis) - 1) * stride + extent for axis, (stride, extent) in steps]
    y = add_node(
        "Conv2DBackpropInput" if len(plane) == 2 else "Conv3DBackpropInputV2",
        cast(vector(plane), "int32"),
        in_layout(filters, (1, 0)),
        x,
        strides=[1, 1, *windows.strides],
        dilations=[1, 1, *windows.dilations],
        padding="VALID",
        data_format=windows.layout,
    )
    return add_node("Squeeze", y, squeeze_dims=[2]) if is_line else y


def _with_gaps(x: Tensor, rank: int, axis: int, stride: int) -> Tensor:
    """Return `x` with `stride - 1` zeros between neighbouring elements along `axis`."""
    own = sizes(x, range(rank))
    widths: Pads = [(0, 0)] * (rank + 1)
    widths[axis + 1] = 0, stride - 1
    own[axis] *= stride
    spaced = reshaped(padded(add_node("ExpandDims", x, axis + 1), widths), own)
    return sliced(spaced, {axis: slice(own[axis] - stride + 1)})


def _full_transposed_in_groups(x: Tensor, filters: Stored, windows: Windows, groups: int) -> Tensor:
    """Return the full transposed convolution for more than one group.

    It is an ordinary convolution with flipped filters, over an input that is dilated with zeros.
    """
    for axis, stride in enumerate(windows.strides, 2):
        if stride > 1:
            x = _with_gaps(x, rank_of(filters), axis, stride)
    inward, outward, *kernel = sizes(filters)

    def flipped(w: Any) -> Any:
        w = w.reshape(groups, inward // groups, outward, *kernel).swapaxes(1, 2)
        w = w.reshape(groups * outward, inward // groups, *kernel)
        return w[(..., *[slice(None, None, -1)] * len(kernel))]

    x = pad_spatial(x, [(extent - 1, extent - 1) for extent in windows.extents])
    plain = arranged(filters, ("flipped", groups), flipped)
    return convolve(x, plain, group=groups, dilations=windows.dilations)
