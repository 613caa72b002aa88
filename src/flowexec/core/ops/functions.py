"""Check the users' functions that serve as kernels: `@fx.op` functions, fallbacks and overrides."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.options import invalid_option

if TYPE_CHECKING:
    from flowexec.core.ops.op_def import OpDef


def keyword_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the keyword-only parameters of `fn`."""
    parameters = inspect.signature(fn).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def check_function(role: str, fn: Callable[..., Any]) -> None:
    """Raise an error unless `fn` is a function with a readable signature, and is no generator.

    `role` names the function in the error, as in "fallback".
    """
    if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise invalid_option(role, "a function that returns the op's outputs", fn)
    try:
        inspect.signature(fn)
    except ValueError:
        raise InvalidArgumentError(f"{fn!r} hides its parameters; wrap it in a def") from None


def check_parameters(role: str, fn: Callable[..., Any], op: OpDef, *offered: str) -> None:
    """Raise an error unless `fn` can be called as a kernel of `op`.

    The function is given the op's inputs by position. Each of its keyword-only parameters must name
    an attr of the op, name one of the `offered` extras, or have a default.
    """
    keywords, known = keyword_parameters(fn), [*op.attrs, *offered]
    if stray := [x.name for x in keywords if x.default is x.empty and x.name not in known]:
        raise InvalidArgumentError(f"the op has no attr {stray[0]!r} to give {role}")
    try:
        inspect.signature(fn).bind(*op.inputs, **dict.fromkeys(x.name for x in keywords))
    except TypeError as error:
        raise InvalidArgumentError(
            f"{role} cannot take the inputs {[arg.name for arg in op.inputs]}: {error}."
            " Attrs must be keyword-only parameters, after a *"
        ) from None
