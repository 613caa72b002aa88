"""Lower If and While, whose subprograms become blocks of the same tape.

A value that passes from one block to another is *carried*. A scalar integer is carried in a
variable, an array in a buffer that each block copies its result to, and a TensorList in the one
buffer that it always has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.lists import AbstractList
from flowexec.backends.statements import Assign, Block, If, Mark, StatementTape, While
from flowexec.compiler.fusion.pieces import Control
from flowexec.compiler.fusion.sizes import is_counter
from flowexec.compiler.ir import Value
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import LARGEST, Expr, equal, is_fixed, range_of, variable
from flowexec.core.types.dims import is_unknown
from flowexec.core.types.dtypes import DType

if TYPE_CHECKING:
    from flowexec.backends.lowering import Lowered, Scope

OPS = "If", "While"


class _Carried:
    """A carried value. `current` is the value as the block that receives it sees it.

    `integers` holds the value of a counter, the length of a list, or the sizes of an array. An
    integer that is given as None may change, and gets a variable. Blocks must preserve the others.
    """

    def __init__(self, like: Lowered, dtype: DType, integers: Sequence[Int | None]) -> None:
        low, high = range_of(dtype) if isinstance(like, np.ndarray) else (0, LARGEST)
        self.variables = {
            i: variable(low, high, is_fixed=False) for i, x in enumerate(integers) if x is None
        }
        self.integers = [self.variables[i] if x is None else x for i, x in enumerate(integers)]
        self.current: Lowered
        if isinstance(like, np.ndarray):
            self.current = np.array(self.integers[0], object)
        elif isinstance(like, AbstractList):
            self.current = AbstractList(like.storage, self.integers[0], version=object())
        else:
            buffer = Buffer(variable(0, is_fixed=is_fixed(*self.integers)), 0)
            self.current = AbstractArray.dense(buffer, dtype, self.integers)
            buffer.nbytes = self.current.size * dtype.itemsize


def _integers_of(x: Lowered) -> Sequence[Int]:
    """Return the value of a counter, the length of a list, or the sizes of an array."""
    if isinstance(x, np.ndarray):
        return [x.item() if x.dtype.hasobject else int(x)]
    return [x.length] if isinstance(x, AbstractList) else x.shape


def _carry(tape: StatementTape, carried: Sequence[_Carried], values: Sequence[Lowered]) -> None:
    """Give all the carried values new contents, which may be views of their old ones."""
    targets = [x.current for x in carried]
    buffers = {x.buffer for x in targets if isinstance(x, AbstractArray)}
    values = [
        tape.copied(x) if isinstance(x, AbstractArray) and x.buffer in buffers else x
        for x in values
    ]
    changes: dict[Expr, Int] = {}
    for slot, target, x in zip(carried, targets, values, strict=True):
        for index, (own, new) in enumerate(zip(slot.integers, _integers_of(x), strict=True)):
            if index in slot.variables:
                changes[slot.variables[index]] = new
            else:
                tape.require(equal(own, new))
        if isinstance(target, AbstractList):
            target.receive(x)
        elif isinstance(target, AbstractArray):
            assert isinstance(x, AbstractArray)
            tape.reserve(target.buffer, x.size * x.itemsize)
            tape.copy(AbstractArray.dense(target.buffer, x.dtype, x.shape), x)
    tape.add(Assign(list(changes), list(changes.values())))


def _as_carried(scope: Scope, value: Value, like: Value) -> Lowered:
    """Return a value in the form in which `like` is carried."""
    if is_counter(like):
        x = scope.integers(value)
        scope.tape.merge(x.shape, ())
        return x
    found = scope.get(value)
    return found if isinstance(found, AbstractList) else scope.array(value)


def _passed_on(scope: Scope, value: Value) -> Lowered:
    """Return a value as a read-only argument of a subprogram."""
    x = scope.integers(value) if is_counter(value) else scope.whole(value)
    return x.as_read_only() if isinstance(x, AbstractList) else x


def _enter(scope: Scope, piece: Control, attr: str, arguments: Sequence[Lowered]) -> Scope:
    """Lower a subprogram into the block that is being written, and return its scope."""
    parent, inner = piece.instruction, scope.inner()
    assert parent.nested is not None
    scope.tape.add(Mark("enter", parent.nested.plans[attr]))
    for parameter, x in zip(parent.subprograms[attr].feeds, arguments, strict=True):
        inner.define(parameter, x)
    for each in piece.bodies[attr]:
        inner.lower(each)
    return inner


def truth(scope: Scope, value: Value) -> Int:
    """Return a scalar condition as a flag."""
    if not is_counter(value):
        raise Unsupported
    return 1 - equal(_integers_of(scope.integers(value))[0], 0)


def lower(scope: Scope, piece: Control) -> None:
    results = (_lower_while if piece.instruction.op.name == "While" else _lower_if)(scope, piece)
    for value, x in zip(piece.outputs, results, strict=True):
        scope.define(value, x)


def _lower_if(scope: Scope, piece: Control) -> list[Lowered]:
    tape, (condition, *others) = scope.tape, piece.inputs
    flag, arguments = truth(scope, condition), [_passed_on(scope, x) for x in others]
    blocks: list[Block] = []
    results: list[list[Lowered]] = []
    for attr in "then_branch", "else_branch":
        with tape.writing([], is_conditional=True) as block:
            inner = _enter(scope, piece, attr, arguments)
            pairs = zip(piece.instruction.subprograms[attr].fetches, piece.outputs, strict=True)
            results.append([_as_carried(inner, x, output) for x, output in pairs])
        blocks.append(block)
    carried = []
    for output, first, second in zip(piece.outputs, *results, strict=True):
        if isinstance(first, AbstractList) or isinstance(second, AbstractList):
            raise Unsupported
        sizes = zip(_integers_of(first), _integers_of(second), strict=True)
        kept = [a if a == b and is_fixed(a) else None for a, b in sizes]
        carried.append(_Carried(first, output.dtype, kept))
    for block, values in zip(blocks, results, strict=True):
        with tape.writing(block, is_conditional=True):
            _carry(tape, carried, values)
    tape.add(If(flag, *blocks))
    return [x.current for x in carried]


def _lower_while(scope: Scope, piece: Control) -> list[Lowered]:
    tape, parent = scope.tape, piece.instruction
    body = parent.subprograms["body"]
    changing = [i for i in range(len(body.feeds)) if body.fetches[i] is not body.feeds[i]]
    _refuse_open_names(piece)
    initial = [_as_carried(scope, piece.inputs[i], body.feeds[i]) for i in changing]
    carried = [
        _Carried(x, body.feeds[i].dtype, _kept_integers(piece, i, x))
        for i, x in zip(changing, initial, strict=True)
    ]
    _carry(tape, carried, initial)
    current = {i: x.current for i, x in zip(changing, carried, strict=True)}
    arguments = [
        current[i] if i in current else _passed_on(scope, x) for i, x in enumerate(piece.inputs)
    ]
    with tape.writing([]) as test:
        read_only = [x.as_read_only() if isinstance(x, AbstractList) else x for x in arguments]
        flag = truth(_enter(scope, piece, "cond", read_only), parent.subprograms["cond"].fetches[0])
    with tape.writing([]) as iteration:
        inner = _enter(scope, piece, "body", arguments)
        _carry(
            tape, carried, [_as_carried(inner, body.fetches[i], body.feeds[i]) for i in changing]
        )
    tape.add(While(test, flag, iteration))
    return [current[i] if i in current else scope.get(x) for i, x in enumerate(piece.inputs)]


def _refuse_open_names(piece: Control) -> None:
    """Refuse a loop whose shape invariant has a symbolic size that is not known to hold on entry.

    The NumPy kernel binds such a size for the whole step, which compiled code cannot do.
    """
    parent = piece.instruction
    assert parent.nested is not None
    if not parent.nested.kernel.needs_sizes:
        return
    for parameter, x in zip(parent.subprograms["body"].feeds, piece.inputs, strict=True):
        invariant = parameter.shape.dims or ()
        for dim, inferred in zip(invariant, x.shape.dims or [None] * len(invariant), strict=True):
            if not (isinstance(dim, int) or is_unknown(dim) or dim == inferred):
                raise Unsupported


def _kept_integers(piece: Control, index: int, first: Lowered) -> list[Int | None]:
    """Return the integers of a loop variable, with None for each that an iteration may change."""
    if isinstance(first, np.ndarray):
        return [None]
    if isinstance(first, AbstractList):
        return [None if first.grows else first.length]
    parameter = piece.instruction.subprograms["body"].feeds[index]
    invariant, given = parameter.shape.dims, piece.inputs[index].shape.dims
    if invariant is None or given is None:
        raise Unsupported
    kept: list[Int | None] = []
    for dim, inferred, size in zip(invariant, given, first.shape, strict=True):
        is_kept = isinstance(dim, int) or (dim is not None and dim == inferred)
        kept.append((dim if isinstance(dim, int) else size) if is_kept else None)
    return kept
