"""Infer shapes from the patterns in spec strings, such as the `[..., n, 64]` of `T[..., n, 64]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.shapes import UNKNOWN, Shape


@dataclass(frozen=True)
class ShapePattern:
    """A declared shape: the sizes in `head`, any number more if `has_ellipsis`, and then `tail`."""

    head: tuple[Dim, ...]
    has_ellipsis: bool = False
    tail: tuple[Dim, ...] = ()

    @classmethod
    def parse(cls, text: str) -> ShapePattern:
        words = d.split_list(text)
        if "..." not in words:
            return cls(tuple(map(d.as_dim, words)))
        at = words.index("...")
        return cls(tuple(map(d.as_dim, words[:at])), True, tuple(map(d.as_dim, words[at + 1 :])))

    @property
    def names(self) -> set[str]:
        return Shape(self.head + self.tail).names

    def __str__(self) -> str:
        words = [*map(d.show, self.head), *["..."] * self.has_ellipsis, *map(d.show, self.tail)]
        return f"[{', '.join(words)}]"


class PatternMatch:
    """The sizes that the names and the ellipsis in an op's patterns stand for at one node.

    It is made from the name, the pattern and the shape of each input. The constructor raises an
    error if an input is proven not to match its pattern.
    """

    def __init__(self, node_name: str, inputs: Sequence[tuple[str, ShapePattern, Shape]]) -> None:
        self._node_name = node_name
        self._bound: dict[str, Dim] = {n: None for _, pattern, _ in inputs for n in pattern.names}
        self._middle = UNKNOWN
        pairs = [(entry, pair) for entry in inputs for pair in self._line_up(*entry)]
        for _, (wanted, actual) in pairs:
            if isinstance(wanted, Symbolic) and (name := wanted.name):
                self._bound[name] = d.most_precise(self._bound[name], actual)
        for _, (wanted, actual) in pairs:
            self._solve(wanted, actual)
        for entry, (wanted, actual) in pairs:
            if d.provably_differ(value := d.substitute(wanted, self._bound), actual):
                raise _mismatch(*entry, f", where {wanted} is {value}" if value != wanted else "")

    def shape(self, pattern: ShapePattern) -> Shape:
        """Return the shape of an output that is declared with `pattern`.

        A name that no input uses stands for a new size, which is called `<node>.<name>`.
        """
        if pattern.has_ellipsis and self._middle.dims is None:
            return UNKNOWN
        sizes = {name: d.named(f"{self._node_name}.{name}") for name in pattern.names} | self._bound
        head, tail = ([d.substitute(x, sizes) for x in end] for end in (pattern.head, pattern.tail))
        return Shape([*head, *(self._middle if pattern.has_ellipsis else ()), *tail])

    def _line_up(self, arg: str, pattern: ShapePattern, shape: Shape) -> list[tuple[Dim, Dim]]:
        """Pair the sizes of `pattern` and `shape`, and record what the ellipsis covers."""
        if shape.dims is None:
            return []
        start, stop = len(pattern.head), len(shape.dims) - len(pattern.tail)
        if stop < start or (stop > start and not pattern.has_ellipsis):
            raise _mismatch(arg, pattern, shape)
        if pattern.has_ellipsis:
            try:
                self._middle = self._middle.merge(shape[start:stop])
            except InvalidArgumentError:
                raise _mismatch(arg, pattern, shape, f", where ... is {self._middle}") from None
        ends = shape.dims[:start] + shape.dims[stop:]
        return list(zip(pattern.head + pattern.tail, ends, strict=True))

    def _solve(self, wanted: Dim, actual: Dim) -> None:
        """Solve a size such as `2*n+1` for `n`, if no input has given `n` directly."""
        if not (linear := d.as_linear(wanted)) or self._bound[linear[0]] is not None:
            return
        name, factor, constant = linear
        # If the division is inexact or negative, the constructor's final check reports a mismatch.
        scaled = d.subtract(actual, constant)
        if isinstance(scaled, int):
            self._bound[name] = max(scaled // factor, 0)
        else:
            self._bound[name] = d.as_size(d.floor_divide(scaled, factor))


def _mismatch(arg: str, pattern: ShapePattern, shape: Shape, why: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(f"input {arg!r} has shape {shape} but must be {pattern}{why}")
