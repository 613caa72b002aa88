"""Types and control flow that the generated functions share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from flowexec.core.dtypes import DType

# Several machine vectors wide, so that a chain of dependent operations keeps the CPU busy.
LANES = 32

VOID, POINTER = ir.VoidType(), ir.PointerType()
BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))


def stored_type(dtype: DType) -> Any:
    if dtype.kind == "f":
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


def filled(vector_type: Any, value: float) -> Any:
    return _Splat(vector_type, value)


def suffix(vector_type: Any) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{LANES}{vector_type.element.intrinsic_name}"


class Builder:
    """An `IRBuilder`, whose methods it passes on, at the start of a new function."""

    def __init__(self, module: Any, name: str, result: Any, arguments: list[Any]) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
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

    def at(self, pointer: Any, index: Any, element: Any) -> Any:
        """The address of `pointer[index]`."""
        index = INT64(index) if isinstance(index, int) else index
        address = self.gep(pointer, [index], source_etype=element)
        address.type = POINTER
        return address

    def read(self, pointer: Any, index: Any, element: Any) -> Any:
        return self.load(self.at(pointer, index, element), typ=element)

    def reserve(self, element: Any, count: int = 1) -> Any:
        """Room on the stack, taken once per call."""
        with self.goto_entry_block():
            room = self.alloca(element, count)
        room.type = POINTER
        return room

    def splat(self, scalar: Any) -> Any:
        empty = vector_of(scalar.type)(ir.Undefined)
        first = self.insert_element(empty, scalar, INT32(0))
        return self.shuffle_vector(first, empty, vector_of(INT32)([0] * LANES))

    def least(self, a: Any, b: Any) -> Any:
        return self.select(self.icmp_signed("<", a, b), a, b)

    @contextlib.contextmanager
    def counting(self, start: Any, stop: Any) -> Iterator[Counter]:
        """`while counter.value < stop:`, where the body sets `counter.next`."""
        before = self.block
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        counter = Counter(self.phi(INT64))
        self.cbranch(self.icmp_signed("<", counter.value, stop), body, end)
        self.position_at_end(body)
        yield counter
        counter.value.add_incoming(start, before)
        counter.value.add_incoming(counter.next, self.block)
        self.branch(head)
        self.position_at_end(end)


class Counter:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.next: Any = None
