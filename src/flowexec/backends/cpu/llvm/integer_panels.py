"""The arithmetic of a product of integers, which takes several terms of each sum at a time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import BYTE, INT32, Builder, Word
from flowexec.backends.cpu.llvm.panels import Panels

_INT16 = ir.IntType(16)
# By the lanes of a vector: the feature that has `pmaddwd`, and its intrinsic.
_PMADDWD = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_VNNI = {4: "avxvnni", 8: "avxvnni", 16: "avx512vnni"}


class PairPanels(Panels):
    """An element is two int16 in an int32. On the right it may be two int8 in an int16."""

    def load(self, address: Word) -> Any:
        b, count = self._b, 2 * self.vector.count
        term = BYTE if self.stored.element == _INT16 else _INT16
        terms = b.load(address, typ=ir.VectorType(term, count), align=1)
        return b.sext(terms, ir.VectorType(_INT16, count))

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        b, lanes = self._b, self.vector.count
        x, (feature, intrinsic) = b.bitcast(x, y.type), _PMADDWD[lanes]
        if b.target.has(feature):
            return b.add(total, b.invoke(intrinsic, self.vector, x, y))
        wide = ir.VectorType(INT32, 2 * lanes)
        return _add_neighbours(b, total, b.mul(b.sext(x, wide), b.sext(y, wide)))


class QuadPanels(Panels):
    """An element is four bytes: unsigned on the left, and signed on the right."""

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        b, lanes = self._b, self.vector.count
        if b.target.has(_VNNI[lanes]):
            return b.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", self.vector, total, x, y)
        x, y = (b.bitcast(side, ir.VectorType(BYTE, 4 * lanes)) for side in (x, y))
        wide = ir.VectorType(INT32, 4 * lanes)
        return _add_neighbours(b, total, b.mul(b.zext(x, wide), b.sext(y, wide)))


def _add_neighbours(b: Builder, total: Any, products: Any) -> Any:
    terms = products.type.count // total.type.count
    for first in range(terms):
        picks = total.type([*range(first, products.type.count, terms)])
        total = b.add(total, b.shuffle_vector(products, products, picks))
    return total
