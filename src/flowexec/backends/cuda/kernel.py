"""Write one CUDA kernel, together with the symbolic words that its launch passes.

The source holds only numbered names and numbers, so no user text can reach it. Sizes and strides
are arguments, so a new shape needs no new kernel.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flowexec.backends.support import computed_in
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.arrays import Buffer, dense_strides, merged_axes
from flowexec.core.types.dtypes import Array
from flowexec.devices.cuda_source import c_type, kernel_source


class KernelLaunch(NamedTuple):
    """A statement that runs a kernel over `elements` elements.

    The source leaves the integer types `Index` and `Unsigned` undefined, for each call to choose.
    """

    source: str
    blocks: Int
    elements: Int
    words: Sequence[Int]
    buffers: Sequence[Buffer]


@functools.cache
def with_index_types(source: str, is_wide: bool) -> str:
    """Return the source of a launch, complete with indices of 64 bits or else of 32."""
    kind = "long long" if is_wide else "int"
    return f"typedef {kind} Index;\ntypedef unsigned {kind} Unsigned;\n{source}"


class Kernel:
    """A kernel that is being written. A method that adds an argument returns its C++ name."""

    def __init__(self) -> None:
        self._fields: list[str] = []
        self._words: list[Int] = []
        self._buffers: list[Buffer] = []
        self._lines: list[str] = []
        self._indent = ""

    def number(self, stem: str, value: Int, kind: str = "Index") -> str:
        """Add an argument of the C++ type `kind`."""
        name = f"{stem}{len(self._fields)}"
        self._fields.append(f"{kind} {name}")
        self._words.append(value)
        return f"a.{name}"

    def scalar(self, value: Array) -> str:
        """Add a constant as an argument, in the dtype that it is computed in."""
        wide = value.astype(computed_in(value.dtype))
        word = np.frombuffer(wide.tobytes().ljust(8, b"\0"), np.int64).item()
        return self.number("scalar", word, c_type(wide.dtype))

    def pointer(self, x: AbstractArray, is_written: bool = False) -> str:
        self._buffers.append(x.buffer)
        kind = f"{'' if is_written else 'const '}{c_type(x.dtype)}*"
        return self.number("output" if is_written else "input", x.address, kind)

    def name(self, stem: str) -> str:
        """Return a name for the variable that the next line declares."""
        return f"{stem}{len(self._lines)}"

    def write(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    def reserve_line(self) -> int:
        """Add an empty line for `fill_line` to write later, and return its index."""
        self.write("")
        return len(self._lines) - 1

    def fill_line(self, place: int, line: str) -> None:
        self._lines[place] += line

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header} {{")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]
        self.write("}")

    def launch(self, blocks: Int, elements: Int) -> KernelLaunch:
        source = kernel_source(self._fields, "\n".join(self._lines))
        return KernelLaunch(source, blocks, elements, self._words, self._buffers)


class Walk:
    """The mapping from one flat index over `shape` to an offset in each of several arrays.

    Each axis costs a division for each element, so axes are merged wherever they can be.
    """

    def __init__(
        self, kernel: Kernel, shape: Sequence[Int], arrays: Sequence[AbstractArray]
    ) -> None:
        """Add the sizes and strides as arguments. Each array's first axes are those of `shape`."""
        axes = merged_axes(shape, *[x.strides for x in arrays])
        self._kernel, sizes = kernel, [size for size, _ in axes]
        # Each array has its nonzero strides by axis, or None if the index is its offset.
        self._strides: list[dict[int, str] | None] = []
        for number, x in enumerate(arrays):
            strides = tuple([each[number] for _, each in axes])
            if axes and strides == dense_strides(sizes, x.itemsize):
                self._strides.append(None)
                continue
            moving = {
                axis: stride // x.itemsize for axis, stride in enumerate(strides) if stride != 0
            }
            self._strides.append({axis: kernel.number("stride", n) for axis, n in moving.items()})
        self._sizes = [kernel.number("size", x) for x in sizes[1:] if any(self._strides)]

    def offsets(self, index: str, wanted: slice = slice(None)) -> list[str]:
        """Write the lines that split `index` by axis, and return each wanted array's offset."""
        kernel, arrays = self._kernel, self._strides[wanted]
        stem = kernel.name("at")
        if any(arrays):
            kernel.write(f"Unsigned {stem}_0 = {index};")
            for axis, size in reversed(list(enumerate(self._sizes, 1))):
                kernel.write(f"const Index {stem}_{axis} = {stem}_0 % {size}; {stem}_0 /= {size};")
        return [
            index
            if strides is None
            else " + ".join(f"(Index){stem}_{axis} * {x}" for axis, x in strides.items()) or "0"
            for strides in arrays
        ]
