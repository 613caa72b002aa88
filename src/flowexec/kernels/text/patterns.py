"""Define the ops on regular expressions. They use RE2, whose searches take linear time."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank
from flowexec.kernels.text.encoding import (
    excerpt,
    map_strings,
    scalar_string,
    string_cost,
    text_package,
    to_bytes,
)

_GLOBAL = "replace_global: bool = true"


def _search_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 32 * string_cost(inputs, output)


@functools.lru_cache(maxsize=64)
def compiled_pattern(pattern: bytes, longest_match: bool = False) -> Any:
    re2 = text_package("re2")
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = to_bytes(error.args[0]).decode(errors="replace")
        raise InvalidArgumentError(f"the pattern {excerpt(pattern)} is invalid: {reason}") from None


def _template(rewrite: bytes, groups: int) -> list[bytes | int]:
    """Return the parts of a replacement: literal text, and the numbers of groups."""
    parts: list[bytes | int] = []
    for index, part in enumerate(re.split(rb"\\(.?)", rewrite, flags=re.DOTALL)):
        if index % 2 == 0 or part == b"\\":
            parts.append(part)
        elif part.isdigit() and int(part) <= groups:
            parts.append(int(part))
        else:
            raise InvalidArgumentError(
                f"in the rewrite {excerpt(rewrite)}, a backslash must come before another or before"
                f" the number of a group, of which the pattern has {groups}"
            )
    return parts


def _character_length(string: bytes, position: int) -> int:
    """Return the length in bytes of the character at `position`, or 1 if it is not valid UTF-8."""
    for length in range(1, 5):
        with contextlib.suppress(UnicodeDecodeError):
            string[position : position + length].decode(errors="surrogatepass")
            return length
    return 1


def _replace(regex: Any, template: list[bytes | int], is_global: bool, string: bytes) -> bytes:
    """Replace matches as RE2 does in C++. Its `sub` for Python differs on empty matches."""
    pieces: list[bytes] = []
    position, last_end = 0, -1
    while position <= len(string) and (match := regex.search(string, position)):
        start, end = match.span()
        pieces.append(string[position:start])
        if start == end == last_end:  # An empty match may not touch the match before it.
            position = end + _character_length(string, end)
            pieces.append(string[end:position])
            continue
        pieces += [x if isinstance(x, bytes) else match.group(x) or b"" for x in template]
        position = last_end = end
        if not is_global:
            break
    return b"".join([*pieces, string[position:]])


def _static_shape(c: InferenceContext) -> None:
    compiled_pattern(to_bytes(c.get_attr("pattern")))
    c.set_output(0, c.input(0))


def _static_replace_shape(c: InferenceContext) -> None:
    _template(
        to_bytes(c.get_attr("rewrite")), compiled_pattern(to_bytes(c.get_attr("pattern"))).groups
    )
    c.set_output(0, c.input(0))


def _dynamic_shape(c: InferenceContext) -> None:
    text_package("re2")
    for index, what in enumerate(["pattern", "rewrite"][: c.num_inputs - 1], 1):
        require_rank(c.input(index), what, 0)
    c.set_output(0, c.input(0))


@builtin(
    "fx.StaticRegexReplace",
    inputs=["input: string"],
    outputs=["output: string"],
    attrs=["pattern: string", "rewrite: string", _GLOBAL],
    shape_fn=_static_replace_shape,
    cost=_search_cost,
)
def _static_replace(
    x: Array, *, pattern: str | bytes, rewrite: str | bytes, replace_global: bool
) -> Array:
    regex = compiled_pattern(to_bytes(pattern))
    template = _template(to_bytes(rewrite), regex.groups)
    return map_strings(functools.partial(_replace, regex, template, replace_global), x)


@builtin(
    "fx.RegexReplace",
    inputs=["input: string", "pattern: string", "rewrite: string"],
    outputs=["output: string"],
    attrs=[_GLOBAL],
    shape_fn=_dynamic_shape,
    cost=_search_cost,
)
def _dynamic_replace(x: Array, pattern: Array, rewrite: Array, *, replace_global: bool) -> Any:
    return _static_replace(
        x,
        pattern=scalar_string(pattern, "pattern"),
        rewrite=scalar_string(rewrite, "rewrite"),
        replace_global=replace_global,
    )


@builtin(
    "fx.StaticRegexFullMatch",
    inputs=["input: string"],
    outputs=["output: bool"],
    attrs=["pattern: string"],
    shape_fn=_static_shape,
    cost=_search_cost,
)
def _static_full_match(x: Array, *, pattern: str | bytes) -> Array:
    regex = compiled_pattern(to_bytes(pattern))
    return map_strings(lambda string: regex.fullmatch(string) is not None, x, bool)


@builtin(
    "fx.RegexFullMatch",
    inputs=["input: string", "pattern: string"],
    outputs=["output: bool"],
    shape_fn=_dynamic_shape,
    cost=_search_cost,
)
def _dynamic_full_match(x: Array, pattern: Array) -> Any:
    return _static_full_match(x, pattern=scalar_string(pattern, "pattern"))
