"""This module records the values that the names in symbolic sizes take during one step."""

from __future__ import annotations

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.shapes import Shape


class Sizes:
    """The value of each name in one step. Threads may share an instance.

    The first real shape that has a name sets its value, and every later shape must agree.
    """

    __slots__ = ("_pending", "_sizes")

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        # These are the expressions whose values were seen before all of their names were known.
        self._pending: dict[Symbolic, int] = {}

    def copy(self) -> Sizes:
        copy = Sizes.__new__(Sizes)
        copy._sizes, copy._pending = self._sizes.copy(), self._pending.copy()
        return copy

    def resolve(self, dim: Dim) -> int | None:
        """Return the value of `dim` if it, or all of its names, have been seen, or else None."""
        if isinstance(dim, Symbolic) and dim in self._pending:
            return self._pending[dim]
        size = d.substitute(dim, self._sizes)
        return size if isinstance(size, int) else None

    def check(self, real: tuple[int, ...], declared: Shape) -> None:
        """Record the sizes that a real shape gives to the names in `declared`.

        Raise an error if the shape contradicts `declared`, or the sizes that were seen earlier.
        """
        if declared.dims is None or declared.dims == real:
            return
        if len(real) != len(declared.dims):
            raise InvalidArgumentError(f"shape {list(real)} does not fit {declared}")
        for dim, size in zip(declared.dims, real, strict=True):
            if dim is None or dim == size:
                continue
            conflict = "" if isinstance(dim, int) else self._bind(dim, size)
            if conflict is not None:
                raise InvalidArgumentError(f"shape {list(real)} does not fit {declared}{conflict}")

    def _bind(self, dim: Symbolic, size: int) -> str | None:
        """Record that `dim` is `size`. On a conflict, return the end of an error message."""
        if (name := dim.name) is not None:
            known = self._sizes.setdefault(name, size)
        else:
            known = self._pending.setdefault(dim, size)
        if known != size:
            what = "the size that inference took it to share" if d.is_unknown(dim) else dim
            return f": {what} is {known} elsewhere in this step"
        return self._check_pending() if self._pending else None

    def _check_pending(self) -> str | None:
        """Check the pending expressions against the known names, and solve those that are linear.

        Return None, or the end of an error message on a conflict.
        """
        for dim, size in list(self._pending.items()):
            rest = d.substitute(dim, self._sizes)
            if d.provably_differ(rest, size):
                if d.is_unknown(dim):  # Hidden names would mean nothing to the user.
                    return f": a size of {size} breaks a relation between sizes that a shape needs"
                seen = [f"{n} is {self._sizes[n]}" for n in sorted(dim.names) if n in self._sizes]
                return f": {dim} cannot be {size}{' when ' * bool(seen)}{' and '.join(seen)}"
            if not isinstance(rest, Symbolic):
                self._pending.pop(dim, None)
            elif linear := d.as_linear(rest):
                name, factor, constant = linear
                return self._bind(d.named(name), (size - constant) // factor)
        return None
