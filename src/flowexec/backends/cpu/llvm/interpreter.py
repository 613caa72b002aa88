"""Generate `execute(frame)`, the interpreter of the register machine that `machine` defines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from flowexec.backends.cpu import machine
from flowexec.backends.cpu.llvm.builder import BIT, INT64, POINTER, Builder, Word
from flowexec.backends.cpu.llvm.floats import DOUBLE
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.llvm.sharing import acquire_pool, release_pool, run_launch
from flowexec.backends.cpu.machine import Opcode, Status
from flowexec.backends.cpu.records import Launch

# A jump counts as this many nanoseconds, so that even a loop with no launches pauses in time.
_TIME_OF_A_JUMP = 20
_INTEGER_BYTES = 1, 2, 4, 8


class Frame:
    """The registers of a call, in generated code."""

    def __init__(self, b: Builder, start: Any) -> None:
        self._b, self.start = b, start

    def address(self, register: Word | int) -> Word:
        return self._b.word(self._b.at(self.start, register, INT64))

    def __getitem__(self, register: Word | int) -> Word:
        return self._b.word(self._b.load(self.address(register), typ=INT64))

    def __setitem__(self, register: Word | int, value: Any) -> None:
        self._b.store(self._b.word(value), self.address(register))


def define_interpreter(module: Any) -> Any:
    b = Builder(module, "execute", INT64, [POINTER])
    _Interpreter(b, Frame(b, b.function.args[0])).write()
    return b.function


class _Interpreter:
    """The writer of the dispatch loop, which has a case for each opcode."""

    def __init__(self, b: Builder, frame: Frame) -> None:
        self._b, self._frame = b, frame
        self._may_share = frame[machine.MAY_SHARE] > 0
        self._owns = acquire_pool(b, b.and_(self._may_share, frame[machine.HELPERS] > 0))
        first, before = b.load(frame.address(machine.POSITION), typ=POINTER), b.block
        self._head, self._exit = b.append_basic_block(), b.append_basic_block()
        b.branch(self._head)
        b.position_at_end(self._exit)
        self._status, self._resume = b.phi(INT64), b.phi(POINTER)
        b.store(self._resume, frame.address(machine.POSITION))
        release_pool(b, self._owns)
        b.ret(self._status)
        b.position_at_end(self._head)
        self._phis = b.phi(POINTER), b.phi(INT64)
        for phi, value in zip(self._phis, (first, INT64(0)), strict=True):
            phi.add_incoming(value, before)
        # These are the instruction's address, and the estimated time since `execute` was called.
        self._position, self._elapsed = map(b.word, self._phis)

    def write(self) -> None:
        b = self._b
        cases: dict[Opcode, Callable[[], None]] = {
            Opcode.MULTIPLY_ADD: self._pure(3, self._multiply_add),
            Opcode.DIVIDE: self._pure(2, self._divide),
            Opcode.MIN: self._pure(2, b.minimum),
            Opcode.MAX: self._pure(2, lambda x, y: b.choose(x > y, x, y)),
            Opcode.LESS: self._pure(2, lambda x, y: b.zext(x < y, INT64)),
            Opcode.EQUAL: self._pure(2, lambda x, y: b.zext(x.equals(y), INT64)),
            Opcode.SELECT: self._pure(3, lambda flag, x, y: b.choose(flag.differs(0), x, y)),
            Opcode.SQRT: self._pure(1, self._sqrt),
            Opcode.SAME: self._pure(1, lambda x: x),
            Opcode.LOAD: self._load,
            Opcode.STORE: self._store,
            Opcode.REQUIRE: self._require,
            Opcode.JUMP_UNLESS: self._jump_unless,
            Opcode.STOP_IF: self._stop_if_asked,
            Opcode.LAUNCH: self._launch,
        }
        switch = b.switch(self._word(0), unknown := b.append_basic_block())
        b.position_at_end(unknown)
        b.unreachable()
        for opcode, write in cases.items():
            switch.add_case(INT64(int(opcode)), block := b.append_basic_block())
            b.position_at_end(block)
            write()

    def _word(self, index: Word | int) -> Word:
        """Return a word of the current instruction, in which word 0 is the opcode."""
        return self._b.word(self._b.read(self._position, index, INT64))

    def _operand(self, index: Word | int) -> Word:
        """Return the value of the register that a word of the current instruction names."""
        return self._frame[self._word(index)]

    def _advance(self, words: Word | int, time: Word | int = 0) -> None:
        """Continue with the instruction that is `words` further on, and count `time` as spent."""
        b = self._b
        following = b.at(self._position, words, INT64), self._elapsed + time
        for phi, value in zip(self._phis, following, strict=True):
            phi.add_incoming(value, b.block)
        b.branch(self._head)

    def _stop_if(self, condition: Any, status: Word | Status, words: int = 0) -> None:
        """Make `execute` return `status` if `condition` holds, to resume `words` further on."""
        b = self._b
        with b.if_then(condition, likely=False):
            self._resume.add_incoming(b.at(self._position, words, INT64), b.block)
            self._status.add_incoming(
                status if isinstance(status, Word) else INT64(int(status)), b.block
            )
            b.branch(self._exit)

    def _pure(self, count: int, compute: Callable[..., Any]) -> Callable[[], None]:
        """Return the writer of an instruction that sets a register from `count` other registers."""

        def write() -> None:
            result = compute(*[self._operand(2 + i) for i in range(count)])
            self._frame[self._word(1)] = result
            self._advance(2 + count)

        return write

    def _multiply_add(self, x: Word, y: Word, z: Word) -> Any:
        b, checked = self._b, ir.LiteralStructType([INT64, BIT])
        product = b.invoke("llvm.smul.with.overflow.i64", checked, x, y)
        total = b.invoke("llvm.sadd.with.overflow.i64", checked, b.extract_value(product, 0), z)
        overflows = b.or_(b.extract_value(product, 1), b.extract_value(total, 1))
        self._stop_if(overflows, Status.DECLINED)
        return b.extract_value(total, 0)

    def _divide(self, x: Word, y: Word) -> Word:
        b = self._b
        self._stop_if(b.and_(x.equals(-(2**63)), y.equals(-1)), Status.DECLINED)
        divisor = b.choose(y.equals(0), 1, y)
        rest = b.word(b.srem(x, divisor))
        was_rounded_up = b.and_(rest.differs(0), b.word(b.xor(rest, divisor)) < 0)
        return b.choose(y.equals(0), 0, b.word(b.sdiv(x, divisor)) - b.zext(was_rounded_up, INT64))

    def _sqrt(self, x: Word) -> Any:
        b = self._b
        root = b.invoke("llvm.sqrt.f64", DOUBLE, b.sitofp(b.choose(x > 0, x, 0), DOUBLE))
        return b.fptosi(root, INT64)

    def _load(self) -> None:
        b, address = self._b, self._b.inttoptr(self._operand(2), POINTER)
        for size in _INTEGER_BYTES:
            with b.if_then(self._word(3).equals(size)):
                self._frame[self._word(1)] = b.sext(
                    b.load(address, typ=ir.IntType(8 * size)), INT64
                )
        self._advance(4)

    def _store(self) -> None:
        b, address = self._b, self._b.inttoptr(self._operand(2), POINTER)
        for size in _INTEGER_BYTES:
            with b.if_then(self._word(3).equals(size)):
                b.store(b.trunc(self._operand(1), ir.IntType(8 * size)), address)
        self._advance(4)

    def _require(self) -> None:
        self._stop_if(self._operand(1).equals(0), Status.DECLINED)
        self._advance(2)

    def _jump_unless(self) -> None:
        self._stop_if(self._elapsed > self._frame[machine.TIME_SLICE], Status.PAUSED)
        # A branch can be predicted, whereas a select would stall all that follows.
        with self._b.if_then(self._operand(1).equals(0)):
            self._advance(self._word(2), _TIME_OF_A_JUMP)
        self._advance(3)

    def _stop_if_asked(self) -> None:
        self._stop_if(self._operand(1).differs(0), self._word(2), words=3)
        self._advance(3)

    def _launch(self) -> None:
        b, frame = self._b, self._frame
        time, area, count = self._operand(1), self._word(2), self._word(3)
        is_late = self._elapsed + time > frame[machine.TIME_SLICE]
        self._stop_if(b.and_(self._elapsed > 0, is_late), Status.PAUSED)
        with b.for_range(0, count) as index:
            frame[area + index.value] = self._operand(index.value + 4)
        helpers = RecordReader(b, frame.address(area)).read(Launch).helpers
        with b.if_then(b.and_(self._may_share, helpers > frame[machine.HELPERS]), likely=False):
            frame[machine.HELPERS] = helpers
            self._stop_if(BIT(1), Status.PAUSED)
        run_launch(b, frame.address(area), self._owns)
        self._advance(count + 4, time)
