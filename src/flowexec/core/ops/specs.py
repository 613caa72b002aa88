"""Parse spec strings, such as the argument `"xs: N * T[n, 3]"` and the attr `"N: int >= 1"`."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.ops.attrs import KINDS, AttrDef
from flowexec.core.ops.patterns import ShapePattern
from flowexec.core.types import dtypes
from flowexec.core.types.arrays import constant_array

_ARG = re.compile(
    r"(?P<name>\w+) \s*:\s* (?:(?P<count>\w+) \s*\*\s*)? (?P<type>\w+) \s* (?:\[(?P<shape>.*)\])?",
    re.VERBOSE,
)
_ATTR = re.compile(
    r"""(?P<name>\w+) \s*:\s* (?P<list>list\s*\(\s*)? (?P<kind>\w+|\{[^{}]*\}) (?(list)\s*\))
        \s* (?:>=\s*(?P<minimum>-?\d+))? \s* (?:=\s*(?P<default>.+))?""",
    re.VERBOSE | re.DOTALL,
)

# TensorFlow's type sets may name dtypes that flowexec lacks. Those are skipped.
_FOREIGN_TYPE = re.compile(r"qu?int(8|16|32)|u?int[24]|float[48]_\w+|resource|variant")
_TYPE_SETS: dict[str, frozenset[str]] = {
    "numbertype": dtypes.NUMBERS,
    "realnumbertype": dtypes.REALS,
    "numerictype": dtypes.NUMBERS,
    "quantizedtype": frozenset(),
}


@dataclass(frozen=True)
class ArgDef:
    """The definition of one input or output of an op.

    Its dtype is either `dtype_name` or the value of the attr `type_attr`. If it has a
    `length_attr`, it is a list of tensors. That attr is either an int, which gives the list's
    length, or a list of dtypes, which gives the dtype of each tensor.
    """

    name: str
    dtype_name: str | None = None
    type_attr: str | None = None
    length_attr: str | None = None
    pattern: ShapePattern | None = field(default=None, compare=False)


def attrs_mentioned(arg_spec: str) -> tuple[str | None, str | None]:
    """Return the count and the type in an argument's spec: `N` and `T` for `"xs: N * T"`."""
    match = _ARG.fullmatch(arg_spec.strip()) if isinstance(arg_spec, str) else None
    return (match["count"], match["type"]) if match else (None, None)


def parse_arg(spec: str, attrs: Mapping[str, AttrDef]) -> ArgDef:
    try:
        match = _match(_ARG, spec, '"x: float32[n, 3]", "x: T" or "xs: N * T"')
        name, count, type_word = match["name"], match["count"], match["type"]
        pattern = None if match["shape"] is None else ShapePattern.parse(match["shape"])
        if count and (count not in attrs or attrs[count].kind != "int" or attrs[count].is_list):
            raise InvalidArgumentError(f"the count {count!r} must be an int attr of the op")
        if (attr := attrs.get(type_word)) and attr.kind == "type":
            if attr.is_list and count:
                raise InvalidArgumentError(f"{type_word!r} is a list of types, so takes no count")
            return ArgDef(name, None, type_word, type_word if attr.is_list else count, pattern)
        if dtype_name := dtypes.canonical_name(type_word):
            return ArgDef(name, dtype_name, None, count, pattern)
        raise InvalidArgumentError(
            f"{type_word!r} is neither a dtype nor a type attr of the op"
            + suggestion(type_word, [*dtypes.ALL, *attrs])
        )
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"bad spec {spec!r}: {error}") from None


def parse_attr(spec: str) -> AttrDef:
    try:
        match = _match(_ATTR, spec, '"T: {float, double}", "N: int >= 1" or "k: list(int) = []"')
        kind, allowed = _parse_kind(match["kind"])
        minimum = None if match["minimum"] is None else int(match["minimum"])
        if minimum is not None and kind != "int" and not match["list"]:
            raise InvalidArgumentError("only an int or a list can have a minimum")
        attr = AttrDef(match["name"], kind, bool(match["list"]), allowed, minimum)
        if match["default"] is None:
            return attr
        return dataclasses.replace(
            attr, default=attr.accept(_parse_default(match["default"], kind))
        )
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"bad spec {spec!r}: {error}") from None


def _match(grammar: re.Pattern[str], spec: object, examples: str) -> re.Match[str]:
    match = grammar.fullmatch(spec.strip()) if isinstance(spec, str) else None
    if match is None or not match["name"].isidentifier():
        raise InvalidArgumentError(f"expected something like {examples}")
    return match


def _parse_kind(text: str) -> tuple[str, frozenset[str] | None]:
    """Return the kind of an attr, and the names that it is limited to if it is a set."""
    if text in KINDS:
        return text, None
    if text in _TYPE_SETS:
        return "type", _TYPE_SETS[text]
    if not text.startswith("{"):
        raise InvalidArgumentError(f"an attr's type is a set or one of {dtypes.listing(KINDS)}")
    if "'" in text or '"' in text:
        choices = _literal(text)
        if not all(isinstance(choice, str) for choice in choices):
            raise InvalidArgumentError("a set holds either dtypes or quoted strings")
        return "string", frozenset(choices)
    allowed: set[str] = set()
    for word in map(str.strip, text[1:-1].rstrip(", ").split(",")):
        if word in _TYPE_SETS:
            allowed |= _TYPE_SETS[word]
        elif name := dtypes.canonical_name(word):
            allowed.add(name)
        elif not _FOREIGN_TYPE.fullmatch(word):
            raise InvalidArgumentError(f"{word!r} is not a dtype{suggestion(word, dtypes.ALL)}")
    return "type", frozenset(allowed)


def _parse_default(text: str, kind: str) -> Any:
    """Parse an attr's default, which TensorFlow writes as a text proto for a shape or a tensor."""
    if kind in ("shape", "tensor") and "{" in text:
        read = _shape_proto if kind == "shape" else _tensor_proto
        return [read(item) for item in _messages(text)] if text.startswith("[") else read(text)
    if kind == "bool":
        text = re.sub(r"\b[01]\b", lambda digit: str(digit[0] == "1"), text)
    return _literal(text)


def _messages(text: str) -> list[str]:
    """Split `[{...}, {...}]` into its items. Inside an item, no `{` directly follows a comma."""
    return re.split(r",\s*(?=\{)", text[1:-1])


def _shape_proto(text: str) -> list[int | None] | None:
    sizes = [int(size) for size in re.findall(r"size\s*:\s*(-?\d+)", text)]
    unknown_rank = re.search(r"unknown_rank\s*:\s*true", text)
    return None if unknown_rank else [None if size < 0 else size for size in sizes]


def _tensor_proto(text: str) -> dtypes.Array:
    """Parse a tensor that has a single value, which fills its shape."""
    dtype = re.search(r"dtype\s*:\s*(\w+)", text)
    values = re.findall(r"\b(?:int|int64|float|double|bool)_val\s*:\s*([^\s,}]+)", text)
    sizes = [size for size in _shape_proto(text) or [] if size is not None]
    if dtype is None or len(values) != 1:
        raise InvalidArgumentError("a tensor's default needs a dtype and exactly one number")
    return np.full(sizes, constant_array(_literal(values[0]), dtypes.as_dtype(dtype[1])))


def _literal(text: str) -> Any:
    """Parse a Python literal that may contain bare words, such as `true`, `inf` and `DT_FLOAT`."""

    class BareWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            words = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}
            return ast.Constant(words.get(node.id, node.id))

    try:
        return ast.literal_eval(BareWords().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError, TypeError):
        raise InvalidArgumentError(f"cannot read {text!r} as a value") from None
