"""Describe how the windows of a convolution or a pooling slide over the spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules.operands import Size, larger, size
from flowexec.formats.onnx.rules.padding import padded
from flowexec.graph.tensor import Tensor

Pads = list[tuple[Size, Size]]


@dataclass
class Windows:
    """A node's sliding windows. Each list has an item for each spatial axis."""

    kernel: list[Size]
    strides: list[int]
    dilations: list[int]
    explicit: Pads
    auto_pad: str

    @classmethod
    def of(
        cls,
        kernel: Sequence[Size],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str,
    ) -> Windows:
        """Return the windows for a node's attributes, after checking them and filling in
        defaults.
        """
        count = len(kernel)
        steps, gaps = strides or [1] * count, dilations or [1] * count
        amounts = pads or [0] * 2 * count
        if not count or (len(steps), len(gaps), len(amounts)) != (count, count, 2 * count):
            raise InvalidArgumentError(f"its strides, dilations and pads must be for {count} axes")
        if min(*steps, *gaps, *(side for side in kernel if isinstance(side, int))) < 1:
            raise InvalidArgumentError("its window, strides and dilations must be positive")
        if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise InvalidArgumentError(f"auto_pad cannot be {auto_pad!r}")
        amounts = amounts if auto_pad in ("", "NOTSET") else [0] * 2 * count
        pairs = list(zip(amounts[:count], amounts[count:], strict=True))
        return cls(list(kernel), list(steps), list(gaps), pairs, auto_pad)

    @property
    def extents(self) -> list[Size]:
        """The size of a window on each axis, including the gaps from dilation."""
        return [(side - 1) * gap + 1 for side, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def halves(self, total: Size) -> tuple[Size, Size]:
        """Split `total` into the padding before and after. Only SAME_UPPER puts the odd cell at the
        end.
        """
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def pads(self, x: Tensor) -> Pads:
        """Return the padding before and after each spatial axis of `x`."""
        if not self.is_same:
            return self.explicit
        pairs = []
        for axis, (extent, stride) in enumerate(zip(self.extents, self.strides, strict=True), 2):
            spare = 0 if stride == 1 else (size(x, axis) - 1) % stride
            pairs.append(self.halves(larger(extent - 1 - spare, 0)))
        return pairs

    def as_plane(self) -> Windows:
        """Return one-dimensional windows as two-dimensional ones, for an input given a height
        of 1.
        """
        lists = [1, *self.kernel], [1, *self.strides], [1, *self.dilations]
        return Windows(*lists, [(0, 0), *self.explicit], self.auto_pad)

    @property
    def layout(self) -> str:
        return "NCHW" if len(self.kernel) == 2 else "NCDHW"


def pad_spatial(x: Tensor, pads: Pads, value: Any = None) -> Tensor:
    return padded(x, [(0, 0), (0, 0), *pads], value)


def plain_pads(pads: Pads) -> list[int] | None:
    """Return `pads` as the attr `explicit_paddings`, or None if any is unknown or negative."""
    flat = [0, 0, 0, 0, *(amount for pair in pads for amount in pair)]
    return flat if all(isinstance(amount, int) and amount >= 0 for amount in flat) else None
