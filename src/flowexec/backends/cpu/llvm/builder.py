"""This module extends llvmlite's IR builder with the types and control flow that kernels share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.records import LANES
from flowexec.core.types.dtypes import DType

VOID, POINTER = ir.VoidType(), ir.PointerType()
BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))


def stored_type(dtype: DType) -> Any:
    """Return the LLVM type of an element in memory. A 16-bit float is stored as an integer."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def vector_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


class _Splat(ir.values.Value):  # type: ignore[misc]
    """A constant vector. Writing out every lane would take a third of the time to compile."""

    def __init__(self, vector_type: Any, value: float) -> None:
        self.type = vector_type
        self._text = f"splat ({vector_type.element(value)})"

    def get_reference(self) -> str:
        return self._text


class _Callee(ir.values.Value):  # type: ignore[misc]
    """An opaque function pointer with a signature, which llvmlite would read from a typed one."""

    def __init__(self, pointer: Any, signature: Any) -> None:
        self.type, self.get_reference = pointer.type, pointer.get_reference
        self.function_type = signature


def with_opaque_type(pointer: Any) -> Any:
    """Give a new pointer value the opaque type `ptr`, and return the value.

    llvmlite gives allocas, globals and the results of `gep` typed pointers, and then refuses to
    store another type through them. LLVM has only opaque pointers, so the change loses nothing.
    """
    pointer.type = POINTER
    return pointer


def filled(vector_type: Any, value: float) -> Any:
    """Return a constant vector with `value` in every lane."""
    return _Splat(vector_type, value)


def suffix(vector_type: Any) -> str:
    """Return a vector type as it is spelt in the name of an intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


class Module(ir.Module):  # type: ignore[misc]
    """The code of one object file, and the CPU that it is for."""

    def __init__(self, target: Target, data_layout: str) -> None:
        super().__init__()
        self.target, self.triple, self.data_layout = target, target.triple, data_layout


class Builder:
    """A wrapper of an `IRBuilder` for a new function. It forwards the methods that it lacks."""

    def __init__(self, module: Any, name: str, result: Any, arguments: list[Any]) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self.target: Target = module.target
        self.function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(self.function.append_basic_block())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def invoke(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic or an imported function, declaring it if need be."""
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.call(module.globals[name], arguments)

    def call_at(self, address: Any, result: Any, *arguments: Any) -> Any:
        """Call the function at an integer address."""
        signature = ir.FunctionType(result, [x.type for x in arguments])
        return self.call(_Callee(self.inttoptr(address, POINTER), signature), arguments)

    def at(self, pointer: Any, index: Any, element: Any) -> Any:
        """Return the address of `pointer[index]`."""
        index = INT64(index) if isinstance(index, int) else index
        return with_opaque_type(self.gep(pointer, [index], source_etype=element))

    def read(self, pointer: Any, index: Any, element: Any) -> Any:
        return self.load(self.at(pointer, index, element), typ=element)

    def masked_load(self, address: Any, vector_type: Any, mask: Any) -> Any:
        """Load a vector. A lane outside the mask touches no memory, and is 0."""
        name = f"llvm.masked.load.{suffix(vector_type)}.p0"
        return self.invoke(name, vector_type, address, INT32(1), mask, filled(vector_type, 0))

    def masked_store(self, vector: Any, address: Any, mask: Any) -> None:
        name = f"llvm.masked.store.{suffix(vector.type)}.p0"
        self.invoke(name, VOID, vector, address, INT32(1), mask)

    def stack_alloc(self, element: Any, count: int = 1) -> Any:
        """Return stack space that is allocated once per call, even if this is inside a loop."""
        with self.goto_entry_block():
            return with_opaque_type(self.alloca(element, count))

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        first = self.insert_element(empty, scalar, INT32(0))
        return self.shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(None))

    def word(self, value: Any) -> Word:
        return Word(self, INT64(value) if isinstance(value, int) else value)

    def opaque(self, x: Word) -> Word:
        """Return `x` through empty inline assembly, so that LLVM cannot tell how it was computed.

        In a loop, LLVM would otherwise give each address its own counter, and run out of registers.
        """
        return self.word(self.asm(ir.FunctionType(x.type, [x.type]), "", "=r,0", [x], False))

    def pinned(self, vector: Any) -> Any:
        """Return a machine vector that is computed here, in a register, before all that follows.

        LLVM would reorder an unrolled loop that needs all the registers, and then spill some.
        """
        registers = "=v,0" if self.target.triple.startswith("x86") else "=w,0"
        return self.asm(ir.FunctionType(vector.type, [vector.type]), "", registers, [vector], True)

    def minimum(self, a: Any, b: Any) -> Word:
        return self.choose(self.word(a) < b, a, b)

    def choose(self, condition: Any, a: Any, b: Any) -> Word:
        return self.word(self.select(condition, self.word(a), self.word(b)))

    def divmod_of(self, x: Word, y: Word) -> tuple[Word, Word]:
        """Return `divmod(x, y)`. A small launch has only quotients of 0, which need no division."""
        before = self.block
        with self.if_then(x >= y):
            results, inside = (x // y, x % y), self.block
        quotient = self.phi_of((INT64(0), before), (results[0], inside))
        rest = self.phi_of((x, before), (results[1], inside))
        return self.word(quotient), self.word(rest)

    def merged(self, *incoming: Any) -> Any:
        """Return a phi of these instructions, each from the block that it is in."""
        return self.phi_of(*[(value, value.parent) for value in incoming])

    def phi_of(self, *incoming: tuple[Any, Any]) -> Any:
        """Return a phi of these values, each paired with the block that control comes from."""
        phi = self.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value, block)
        return phi

    def prefetch(self, address: Any) -> None:
        """Prefetch data for reading, into every level of the cache."""
        self.invoke("llvm.prefetch.p0", VOID, address, INT32(0), INT32(3), INT32(1))

    @contextlib.contextmanager
    def for_range(
        self, start: Any, stop: Any, step: Any = 1, carried: Sequence[Any] = ()
    ) -> Iterator[Counter]:
        """Write the loop `while counter.value < stop:`, and yield its counter for the body.

        `carried` has the first values of the loop-carried variables. The body may replace
        `counter.carried`, and may set `counter.next` to override `step`. After the loop,
        `counter.carried` has the final values.
        """
        before = self.block
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        counter = Counter(self, before, self.word(start), carried)
        self.cbranch(counter.value < stop, body, end)
        self.position_at_end(body)
        yield counter
        counter.close(counter.value + step if counter.next is None else counter.next)
        self.branch(head)
        self.position_at_end(end)


class Counter:
    """The induction variable and the loop-carried variables of a `for_range` loop."""

    def __init__(self, b: Builder, before: Any, start: Word, carried: Sequence[Any]) -> None:
        self._b, self._before, self._head = b, before, b.block
        self._phis: list[Any] = []
        self.carried: list[Any] = []
        for first in (start, *carried):
            self.carry(first)
        self.value: Word = self.carried.pop(0)
        self.next: Any = None
        self._at_head = self.carried.copy()

    def carry(self, first: Any) -> Any:
        """Add a loop-carried variable, and return its value at the start of each iteration."""
        phi = ir.PhiInstr(self._head, first.type, "")
        phi.add_incoming(first, self._before)
        self._head.instructions.insert(0, phi)
        self._b.position_at_end(self._b.block)  # The builder counts instructions to keep its place.
        self._phis.append(phi)
        self.carried.append(self._b.word(phi) if isinstance(first, Word) else phi)
        return self.carried[-1]

    def close(self, following: Word) -> None:
        """Feed the values at the end of the body back to the loop's phis."""
        for phi, later in zip(self._phis, [following, *self.carried], strict=True):
            phi.add_incoming(later, self._b.block)
        self.carried = self._at_head


def _arithmetic(instruction: str) -> Callable[[Word, Any], Word]:
    return lambda x, y: x.b.word(getattr(x.b, instruction)(x, x.b.word(y)))


def _comparison(operator: str) -> Callable[[Word, Any], Any]:
    return lambda x, y: x.b.icmp_signed(operator, x, x.b.word(y))


class Word(ir.values.Value):  # type: ignore[misc]
    """A 64-bit integer or an address, with operators. Adding to an address moves it by bytes."""

    def __init__(self, b: Builder, value: Any) -> None:
        self.b, self.type, self.get_reference = b, value.type, value.get_reference

    def __add__(self, other: Any) -> Word:
        if isinstance(other, int) and other == 0:  # Less IR compiles sooner.
            return self
        if self.type == POINTER:
            return self.b.word(self.b.at(self, other, BYTE))
        return _arithmetic("add")(self, other)

    __sub__, __mul__ = _arithmetic("sub"), _arithmetic("mul")
    # Neither operand may be negative.
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    equals, differs = _comparison("=="), _comparison("!=")
