"""Define what a model's reader takes and returns, and name the unknown sizes of the model's
inputs.
"""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from flowexec.core.errors import InvalidArgumentError, NotFoundError, suggestion
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.tensor import Tensor

# An input's shape as its file declares it. None stands for an unknown rank or an unnamed size.
Declared: TypeAlias = Sequence[int | str | None] | None


@dataclass(frozen=True)
class Request:
    """The arguments of `fx.load_model` that choose what to load."""

    signature: str | None = None
    shapes: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs that a reader built, by name, and the defaults of the optional
    inputs.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    defaults: Mapping[str, Array] = field(default_factory=dict)


def input_shapes(
    declared: Mapping[str, Declared], overrides: Mapping[str, Any]
) -> dict[str, Shape]:
    """Return the shape of each input, with a name for every unknown size.

    Every step checks that sizes of the same name are equal. So two sizes share a name only if the
    file gives both that name and never repeats it within one input. Exporters repeat a name in that
    way when they mean "any size".
    """
    shapes = {name: _override(name, shape, declared) for name, shape in overrides.items()}
    taken = {word for shape in shapes.values() for word in re.findall(r"\w+", str(shape))}
    rest = {name: sizes for name, sizes in declared.items() if name not in shapes}
    vague = {x for sizes in rest.values() for x, n in Counter(sizes or ()).items() if n > 1}
    claimed = [
        size
        for sizes in rest.values()
        for size in sizes or ()
        if isinstance(size, str) and size not in vague and _is_name(size)
    ]
    # A name that is an identifier already keeps its spelling, and may be one that the user gave.
    names = {size: size for size in claimed if size == _identifier(size)}
    taken |= names.keys()
    for size in claimed:
        if size not in names:
            names[size] = _take(_identifier(size), taken)

    def dim(name: str, axis: int, size: int | str | None) -> int | str:
        if isinstance(size, int):
            return size
        return names.get(size or "") or _take(_identifier(f"{name}_{axis}"), taken)

    for name, sizes in rest.items():
        dims = None if sizes is None else [dim(name, *pair) for pair in enumerate(sizes)]
        shapes[name] = Shape(dims)
    return {name: shapes[name] for name in declared}


def _override(name: str, shape: Any, declared: Mapping[str, Declared]) -> Shape:
    """Return the shape that the user gave for the input `name`, after checking both."""
    if name not in declared:
        hint = suggestion(str(name), declared) or f"; it has {list(declared)}"
        raise NotFoundError(f"shapes: the model has no input {name!r}{hint}")
    try:
        return Shape(shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"shapes: input {name!r}: {error}") from None


def _is_name(size: str) -> bool:
    """Return whether the text of a size names it, rather than saying that it is unknown."""
    return bool(re.search(r"[^\W\d_]", size)) and size.lower() not in ("none", "unknown")


def _identifier(text: str) -> str:
    """Return `text` as an identifier that can name a size in a shape expression."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "size"
    if keyword.iskeyword(name) or name in ("min", "max"):
        return f"{name}_"
    return f"_{name}" if name[0].isdigit() else name


def _take(wanted: str, taken: set[str]) -> str:
    """Return `wanted`, with a numeric suffix if it is taken, and add the result to `taken`."""
    name, count = wanted, 1
    while name in taken:
        name = f"{wanted}_{(count := count + 1)}"
    taken.add(name)
    return name
