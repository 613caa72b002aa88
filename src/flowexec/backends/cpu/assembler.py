"""Assemble a tape's statements into a program for the register machine.

Every expression gets a register of its own. A fixed expression is computed once, before the first
launch, and any other is computed where it is needed.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from flowexec.backends import statements as s
from flowexec.backends.buffers import lay_out
from flowexec.backends.cpu import machine, records
from flowexec.backends.cpu.machine import Opcode, Status
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import Atom, Expr, atoms_of, is_fixed, maximum, variable
from flowexec.core.system import cpython
from flowexec.core.types.dtypes import DType

# This is in nanoseconds. Between time slices, a call checks for a failed step or a Ctrl-C.
_TIME_SLICE = 20_000_000


class Grow(NamedTuple):
    """A request to Python for a larger block. Each field is a register."""

    address: int
    capacity: int
    nbytes: int


class Allocate(NamedTuple):
    """A request to Python for an output whose shape the prologue could not know."""

    output: int


class Report(NamedTuple):
    """A request to Python to report marks to a trace. Their sizes and ranks are registers."""

    marks: list[s.Mark]


class OutputPlace(NamedTuple):
    record: int  # the first register of its `records.Output`
    dtype: DType
    is_fixed: bool


class Program(NamedTuple):
    """An assembled segment. When it stops with a status from 0 up, that indexes `requests`."""

    code: array[int]
    frame: array[int]  # the initial registers, which each call copies
    requests: list[Grow | Allocate | Report]
    outputs: list[OutputPlace]


class Assembler:
    """The assembler of one program.

    `arguments` is the variable for the address of the inputs, and `inputs` has the words of a
    `records.Input` for each input.
    """

    def __init__(self, arguments: Expr, inputs: Sequence[tuple[int, int]]) -> None:
        self._frame = [0] * machine.HEADER_WORDS + [word for x in inputs for word in x]
        self._frame[machine.INPUT_COUNT] = len(inputs)
        self._constants: dict[int, int] = {}
        # These cache the registers of atoms, of their products and of polynomials. Those that are
        # not fixed are forgotten wherever a variable may change or control flow merges.
        self._fixed: dict[Hashable, int] = {}
        self._changing: dict[Hashable, int] = {}
        self._variables: dict[Atom, int] = {}
        self._start: list[int] = []  # the prologue, and then all else that is fixed
        self._code = self._start
        self._requests: list[Grow | Allocate | Report] = []
        self._marks: list[s.Mark] = []
        self._blocks: dict[Buffer, tuple[int, int]] = {}  # an address and a capacity
        self._outputs: dict[Buffer, tuple[int, AbstractArray, Int]] = {}
        self._places: list[OutputPlace] = []
        self._launch_areas: dict[int, int] = {}  # the first register, by the number of words
        self._loop_depth = 0
        self._bind(arguments, machine.ARGUMENTS)

    def assemble(
        self, tape: s.StatementTape, outputs: Sequence[tuple[AbstractArray, Int]]
    ) -> Program:
        """Return the program. Each output is the whole of a buffer, and comes with its rank."""
        for index, (x, rank) in enumerate(outputs):
            self._outputs[x.buffer] = index, x, rank
            self._places.append(OutputPlace(len(self._frame), x.dtype, is_fixed(x.address)))
            self._frame += [0, id(x.dtype), 0, x.ndim, *[0] * x.ndim]  # a `records.Output`
        layout = lay_out(tape.body, self._outputs)
        self._write(tape.prologue)
        time, helpers = _estimate(tape.body)
        needs = {
            machine.TIME: time,
            machine.HELPERS: helpers,
            machine.ARENA_BYTES: layout.arena_bytes,
        }
        for register, value in needs.items():
            self._set(register, value)
        fixed = [buffer for buffer in self._outputs if is_fixed(buffer.address)]
        for buffer in fixed:
            self._describe_output(buffer)
        self._stop_if(self._register(1), Status.READY)

        for buffer in fixed:
            self._load_output(buffer)
        self._load_data(arena := variable(0, is_fixed=True), machine.ARENA)
        for buffer, offset in layout.offsets.items():
            self._bind(buffer.address, self._register(arena + offset))
        for buffers in layout.blocks:
            self._blocks |= dict.fromkeys(buffers, block := (self._new(), self._new()))
            for buffer in buffers:
                self._bind(buffer.address, block[0])
        self._code = []
        self._write(tape.body)
        self._stop_if(self._register(1), Status.DONE)
        return self._finish()

    def _finish(self) -> Program:
        code, frame = array("q", self._start + self._code), self._frame
        frame[machine.POSITION], frame[machine.TIME_SLICE] = code.buffer_info()[0], _TIME_SLICE
        frame[machine.FRAME_WORDS], frame[machine.OUTPUT_COUNT] = len(frame), len(self._places)
        return Program(code, array("q", frame), self._requests, self._places)

    def _write(self, block: s.Block) -> None:
        for statement in s.flat(block):
            if isinstance(statement, s.Mark):
                shapes = [(self._each(sizes), self._register(n)) for sizes, n in statement.shapes]
                self._marks.append(statement._replace(shapes=shapes))
            else:
                self._report()
                self._write_one(statement)
        self._report()

    def _write_one(self, statement: object) -> None:
        match statement:
            case s.Launch(kernel, record, tasks, helpers, time, _):
                self._launch([*records.Launch(kernel, tasks, helpers), *record], time)
            case s.Require(flag):
                self._add(Opcode.REQUIRE, self._register(flag))
            case s.Load(target, address, itemsize, _):
                self._add(Opcode.LOAD, *self._each([target, address]), itemsize)
            case s.Store(value, address, itemsize, _):
                self._add(Opcode.STORE, *self._each([value, address]), itemsize)
            case s.Assign(targets, values):
                self._assign(self._each(targets), self._each(values))
            case s.Reserve(buffer, nbytes):
                self._reserve(buffer, nbytes)
            case s.If(flag, then, otherwise):
                to_otherwise = self._jump_unless(flag)
                self._write(then)
                to_end = self._jump_unless(0)
                self._patch_jump(to_otherwise)
                self._write(otherwise)
                self._patch_jump(to_end)
            case s.While(test, flag, body):
                self._changing.clear()
                self._loop_depth += 1
                head = len(self._code)
                self._write(test)
                to_end = self._jump_unless(flag)
                self._write(body)
                self._add(Opcode.JUMP_UNLESS, self._register(0), head - len(self._code))
                self._patch_jump(to_end)
                self._loop_depth -= 1

    def _launch(self, words: Sequence[Int], time: Int) -> None:
        """Add a launch, whose words must lie in consecutive registers.

        Launches of equal length share those registers. A launch in a loop has its own, so that its
        fixed words are set only once.
        """
        count = len(words)
        if self._loop_depth:
            first = self._new_area(count)
            for register, word in enumerate(words, first):
                self._set(register, word, self._where(is_fixed(word))[1])
            self._add(Opcode.LAUNCH, self._register(time), first, 0)
        else:
            if count not in self._launch_areas:
                self._launch_areas[count] = self._new_area(count)
            first = self._launch_areas[count]
            self._add(Opcode.LAUNCH, self._register(time), first, count, *self._each(words))

    def _new_area(self, count: int) -> int:
        """Add `count` consecutive registers, and return the first."""
        self._frame += [0] * count
        return len(self._frame) - count

    def _assign(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        """Set all the targets at once, by first saving each source that is also a target."""
        sources = [
            self._compute(self._code, Opcode.SAME, x) if x in targets else x for x in sources
        ]
        for target, source in zip(targets, sources, strict=True):
            self._add(Opcode.SAME, target, source)
        self._changing.clear()

    def _reserve(self, buffer: Buffer, nbytes: Int) -> None:
        if buffer in self._outputs:
            self._describe_output(buffer)
            self._request(self._register(1), Allocate(self._outputs[buffer][0]))
            self._load_output(buffer)
            return
        (address, capacity), wanted = self._blocks[buffer], self._register(nbytes)
        is_short = self._compute(self._code, Opcode.LESS, capacity, wanted)
        self._request(is_short, Grow(address, capacity, wanted))
        self._changing.clear()

    def _describe_output(self, buffer: Buffer) -> None:
        """Write the rank and the sizes of an output to its `records.Output`."""
        index, x, rank = self._outputs[buffer]
        first, fields = self._places[index].record, records.Output._fields
        self._set(first + fields.index("rank"), rank)
        for register, size in enumerate(x.shape, first + len(fields)):
            self._set(register, size)

    def _load_output(self, buffer: Buffer) -> None:
        self._load_data(buffer.address, self._places[self._outputs[buffer][0]].record)

    def _load_data(self, target: Int, parent: int) -> None:
        """Set a variable to the data of the array object whose address is in a register."""
        one, offset = self._each([1, cpython.DATA])
        field = self._compute(self._code, Opcode.MULTIPLY_ADD, parent, one, offset)
        self._add(Opcode.LOAD, self._register(target), field, 8)

    def _set(self, register: int, value: Int, code: list[int] | None = None) -> None:
        """Set a register. A constant goes into the initial frame, and needs no instruction."""
        if isinstance(value, Expr):
            instruction = Opcode.SAME, register, self._register(value)
            (self._code if code is None else code).extend(instruction)
        else:
            self._frame[register] = value

    def _report(self) -> None:
        """Add one request that reports all the pending marks, if the call is traced."""
        if self._marks:
            self._request(machine.IS_TRACED, Report(self._marks))
            self._marks = []

    def _request(self, flag: int, request: Grow | Allocate | Report) -> None:
        """Add an instruction that stops for Python to serve `request`, if `flag` is set."""
        self._stop_if(flag, len(self._requests))
        self._requests.append(request)

    def _stop_if(self, flag: int, status: int) -> None:
        self._add(Opcode.STOP_IF, flag, status)

    def _jump_unless(self, flag: Int) -> int:
        """Add a jump forward, and return its place for `_patch_jump`."""
        self._add(Opcode.JUMP_UNLESS, self._register(flag), 0)
        return len(self._code) - 3

    def _patch_jump(self, jump: int) -> None:
        """Point a forward jump at the next instruction."""
        self._code[jump + 2] = len(self._code) - jump
        self._changing.clear()

    def _add(self, *words: int) -> None:
        self._code += words

    def _new(self, value: int = 0) -> int:
        self._frame.append(value)
        return len(self._frame) - 1

    def _compute(self, code: list[int], opcode: Opcode, *operands: int) -> int:
        """Add an instruction to `code`, and return the new register that holds its result."""
        code += opcode, (result := self._new()), *operands
        return result

    def _bind(self, x: Int, register: int) -> None:
        """Make an existing register the home of the variable `x`."""
        [atom] = atoms_of(x)
        self._variables[atom] = register

    def _each(self, values: Sequence[Int]) -> list[int]:
        return list(map(self._register, values))

    def _where(self, is_at_start: bool) -> tuple[dict[Hashable, int], list[int]]:
        """Return the register cache and the code for fixed expressions, or those for the others."""
        return (self._fixed, self._start) if is_at_start else (self._changing, self._code)

    def _register(self, x: Int) -> int:
        """Return the register that holds `x`, adding instructions to compute it if need be."""
        if not isinstance(x, Expr):
            return self._constants.get(x) or self._constants.setdefault(x, self._new(x))
        if register := self._fixed.get(x) or self._changing.get(x):
            return register
        for atom in self._missing_atoms(x):
            known, code = self._where(atom.is_fixed)
            opcode = Opcode[atom.operator.upper()]
            known[atom] = self._compute(code, opcode, *self._each(atom.operands))
        known, code = self._where(is_fixed(x))
        total = self._register(x.terms.get((), 0))
        for atoms, factor in x.terms.items():
            if atoms and factor == 1 and len(x.terms) == 1:
                total = self._product(atoms)
            elif atoms:
                operands = self._product(atoms), self._register(factor), total
                total = self._compute(code, Opcode.MULTIPLY_ADD, *operands)
        return known.setdefault(x, total)

    def _missing_atoms(self, x: Expr) -> list[Atom]:
        """Return the atoms that `x` needs and that have no register, each after its operands."""
        found: set[Atom] = set()
        waiting = list(atoms_of(x))
        while waiting:
            atom = waiting.pop()
            if atom.operands and not (atom in found or atom in self._where(atom.is_fixed)[0]):
                found.add(atom)
                waiting += [inner for operand in atom.operands for inner in atoms_of(operand)]
        return sorted(found)

    def _product(self, atoms: tuple[Atom, ...]) -> int:
        """Return the register that holds the product of the atoms."""
        known, code = self._where(all(atom.is_fixed for atom in atoms))
        if len(atoms) == 1 and atoms[0].operands:
            return known[atoms[0]]
        if len(atoms) == 1:
            return self._variables.get(atoms[0]) or self._variables.setdefault(
                atoms[0], self._new()
            )
        if atoms not in known:
            factors = self._product(atoms[:-1]), self._product(atoms[-1:]), self._register(0)
            known[atoms] = self._compute(code, Opcode.MULTIPLY_ADD, *factors)
        return known[atoms]


def _estimate(block: s.Block) -> tuple[Int, Int]:
    """Return how long the statements take, and how many helpers they are known to want."""
    times: list[Int] = []
    helpers: list[Int] = [0]
    is_known = True
    for x in s.flat(block):
        if isinstance(x, s.Launch) and is_fixed(x.time, x.helpers):
            times.append(x.time)
            helpers.append(x.helpers)
        elif isinstance(x, s.If | s.While):
            time, wanted = _estimate([y for y in x if isinstance(y, list)])
            is_known &= isinstance(x, s.If) and time != machine.UNKNOWN_TIME
            times.append(maximum(time, 0))  # The sizes of a branch are checked only if it is taken.
            helpers.append(wanted)
        elif isinstance(x, s.Launch | s.Reserve):
            is_known = False
    most = functools.reduce(maximum, dict.fromkeys(helpers))
    return sum(times) if is_known else machine.UNKNOWN_TIME, most
