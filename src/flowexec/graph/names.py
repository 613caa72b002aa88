"""Unique names for the nodes of a graph."""

from __future__ import annotations

from collections.abc import Container, Iterable

from flowexec.core.system.source import user_line, warn_at


class NameTable:
    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken
        # Where the search for a free suffix resumes, so that naming takes constant time.
        self._next_suffix: dict[str, int] = {}
        # A name that a user gave twice -> the name that its latest node got instead.
        self._repeats: dict[str, str] = {}

    def free(self, wanted: str) -> str:
        """`wanted`, with a suffix if it is taken."""
        if wanted not in self._taken:
            return wanted
        suffix = self._next_suffix.get(wanted, 1)
        while (name := f"{wanted}_{suffix}") in self._taken:
            suffix += 1
        self._next_suffix[wanted] = suffix
        return name

    def release(self, name: str) -> None:
        wanted, _, suffix = name.rpartition("_")
        if wanted in self._next_suffix and suffix.isdecimal():
            self._next_suffix[wanted] = min(self._next_suffix[wanted], max(int(suffix), 1))

    def note_repeat(self, wanted: str, given: str) -> None:
        self._repeats[wanted] = given

    def warn_if_repeated(self, name: str) -> None:
        if name in self._repeats:
            warn_at(
                user_line(),
                f"several nodes were named {name!r}; that name means the first of them,"
                f" and the latest is {self._repeats[name]!r}",
            )


class ScopeTable(NameTable):
    """Finds names for scopes that are clear of the first `count` nodes of a graph."""

    def __init__(self) -> None:
        self.count = 0
        self._used: set[str] = set()
        super().__init__(self._used)

    def add(self, node_names: Iterable[str]) -> None:
        for name in node_names:
            self.count += 1
            while name and name not in self._used:
                self._used.add(name)
                name = name.rpartition("/")[0]
