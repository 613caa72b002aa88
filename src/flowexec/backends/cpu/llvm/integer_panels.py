"""The arithmetic of a product of integers, which takes two terms of each sum at a time.

An element of either side is a pair of neighbouring terms. On the left it is two int16 in an int32.
On the right it is the same, or two int8 in an int16.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import BYTE, INT32, Word
from flowexec.backends.cpu.llvm.panels import Panels

_INT16 = ir.IntType(16)
# By the lanes of a vector: the feature that has `pmaddwd`, and its intrinsic.
_PMADDWD = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


class IntegerPanels(Panels):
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
        products = b.mul(*[b.sext(side, ir.VectorType(INT32, 2 * lanes)) for side in (x, y)])
        picks = [self.vector([*range(first, 2 * lanes, 2)]) for first in (0, 1)]
        return b.add(total, b.add(*[b.shuffle_vector(products, products, pick) for pick in picks]))
