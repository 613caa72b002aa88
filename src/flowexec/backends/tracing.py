"""Report the marks of a compiled call to its watch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flowexec.backends.statements import Mark
from flowexec.core.ops.watching import Watch
from flowexec.core.types.templates import template


class Tracer:
    """The state of one watched call: its current watch, and the pieces that have not yet ended."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._open: list[tuple[Watch, Any]] = []

    def report(self, mark: Mark, shapes: Iterable[Sequence[int]]) -> None:
        """Report a mark, given the real values of its symbolic shapes in this call."""
        arrays = [template(shape, np.dtype(bool)) for shape in shapes]
        if mark.event == "begin":
            nodes, main = mark.subject
            self._open.append((self._watch, self._watch.begin(nodes, arrays, main)))
        elif mark.event == "enter":
            parent, begun = self._open[-1]
            self._watch = parent.inside(begun, mark.subject)
        else:
            self._watch, begun = self._open.pop()
            self._watch.end(begun, arrays)
