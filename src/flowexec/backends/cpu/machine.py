"""This module defines the instructions and the frame of the register machine.

Each call has its own *frame* of 64-bit registers, which starts as a copy of the program's initial
frame. `execute(frame)` runs until the program stops, and can be called again to resume it. The
machine therefore never calls Python, and Python can check for a timeout between two time slices.

A program begins with a prologue that checks the inputs and works out how much memory and time the
call needs. It then stops with `READY`, and its caller allocates the arena and the outputs.
"""

from __future__ import annotations

import enum


class Opcode(enum.IntEnum):
    """The first word of an instruction. The operands follow, and are registers unless noted."""

    MULTIPLY_ADD = enum.auto()  # result, a, b, c: a * b + c. An overflow declines the call.
    DIVIDE = enum.auto()  # result, a, b: rounded down, or 0 if b is 0
    MIN = enum.auto()  # result, a, b
    MAX = enum.auto()  # result, a, b
    LESS = enum.auto()  # result, a, b
    EQUAL = enum.auto()  # result, a, b
    SELECT = enum.auto()  # result, flag, then, otherwise
    SQRT = enum.auto()  # result, a
    SAME = enum.auto()  # result, a
    LOAD = enum.auto()  # result, address, and a number: the bytes to read
    STORE = enum.auto()  # value, address, and a number: the bytes to write
    REQUIRE = enum.auto()  # flag: declines the call unless it is set
    JUMP_UNLESS = enum.auto()  # flag, and a number: the words from this instruction to the next
    STOP_IF = enum.auto()  # flag, and a number: the `Status`, or the index of a request
    # The operands are the time, and the first of the registers that hold a `records.Launch` and its
    # kernel's record. Then comes a number of words to copy there first, and a register for each.
    LAUNCH = enum.auto()


class Status(enum.IntEnum):
    """The reason that `execute` has returned. A number from 0 up indexes the program's requests."""

    DONE = -1
    DECLINED = -2
    READY = -3
    PAUSED = -4  # The time slice has ended, or the program wants more helper threads.


# Every frame starts with these registers.
(
    POSITION,  # the address of the next instruction
    ARGUMENTS,  # the address of the inputs' addresses, as Python objects
    ARENA,  # the address of an array object
    ARENA_BYTES,
    TIME,  # the call's estimate, in nanoseconds
    HELPERS,  # how many threads have been asked to join
    MAY_SHARE,  # whether any thread may join
    IS_TRACED,
    TIME_SLICE,  # how many nanoseconds to run before a pause
    FRAME_WORDS,
    INPUT_COUNT,
    OUTPUT_COUNT,
    # A `records.Input` follows for each input, and then a `records.Output` for each output.
    HEADER_WORDS,
) = range(13)

# This is the estimate for a program with a loop, or with a size that its prologue cannot know.
UNKNOWN_TIME = 2**62
# For a call of fewer nanoseconds than this, keeping the GIL is cheaper than releasing it.
WORTH_RELEASING_THE_GIL = 60_000
# Calls that keep the GIL cannot overlap, so they share one arena, which then stays in the cache.
SHARED_ARENA_BYTES = 2**20
