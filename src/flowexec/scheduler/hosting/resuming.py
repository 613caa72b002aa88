"""Wrapping each stretch that a coroutine runs between two waits."""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any


@types.coroutine
def resumed_through(
    run: Callable[[Callable[[Any], Any], Any], Any], coroutine: Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Await `coroutine`, with `run(resume, value)` in the place of each `resume(value)`."""
    resume, value = coroutine.send, None
    while True:
        try:
            wait = run(resume, value)
        except StopIteration as returned:
            return returned.value
        try:
            resume, value = coroutine.send, (yield wait)
        except BaseException as error:
            resume, value = coroutine.throw, error
