"""The sizes that named dimensions take in one step."""

from __future__ import annotations

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.shapes import Shape


class Sizes:
    """Holds each name to the first size it is seen with. Threads may share one."""

    __slots__ = ("_open", "_sizes")

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        # Expressions that were seen before enough of their names were.
        self._open: dict[Symbolic, int] = {}

    def copy(self) -> Sizes:
        copy = Sizes.__new__(Sizes)
        copy._sizes, copy._open = self._sizes.copy(), self._open.copy()
        return copy

    def resolve(self, dim: Dim) -> int | None:
        """Return its size, or None unless it has been seen, or all its names have."""
        if isinstance(dim, Symbolic) and dim in self._open:
            return self._open[dim]
        size = d.substitute(dim, self._sizes)
        return size if isinstance(size, int) else None

    def check(self, real: tuple[int, ...], declared: Shape) -> None:
        """Refuse a real shape that contradicts `declared` or the sizes seen so far."""
        if declared.dims is None or declared.dims == real:
            return
        if len(real) != len(declared.dims):
            raise InvalidArgumentError(f"shape {list(real)} does not fit {declared}")
        for dim, size in zip(declared.dims, real, strict=True):
            if dim is None or dim == size:
                continue
            clash = "" if isinstance(dim, int) else self._bind(dim, size)
            if clash is not None:
                raise InvalidArgumentError(f"shape {list(real)} does not fit {declared}{clash}")

    def _bind(self, dim: Symbolic, size: int) -> str | None:
        """Record that `dim` is `size`, or say why it cannot be."""
        if (name := dim.name) is not None:
            known = self._sizes.setdefault(name, size)
        else:
            known = self._open.setdefault(dim, size)
        if known != size:
            what = "the size that inference took it to share" if d.is_unknown(dim) else dim
            return f": {what} is {known} elsewhere in this step"
        return self._settle() if self._open else None

    def _settle(self) -> str | None:
        for dim, size in list(self._open.items()):
            rest = d.substitute(dim, self._sizes)
            if d.provably_differ(rest, size):
                if d.is_unknown(dim):  # Its names mean nothing to the user.
                    return f": a size of {size} breaks a relation between sizes that a shape needs"
                seen = [f"{n} is {self._sizes[n]}" for n in sorted(dim.names) if n in self._sizes]
                return f": {dim} cannot be {size}{' when ' * bool(seen)}{' and '.join(seen)}"
            if not isinstance(rest, Symbolic):
                self._open.pop(dim, None)
            elif linear := d.as_linear(rest):
                name, factor, constant = linear
                return self._bind(d.named(name), (size - constant) // factor)
        return None
