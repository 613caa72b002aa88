"""This module defines `@fx.op`, which makes an op and its kernel from one Python function."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.functions import check_function, check_parameters, keyword_parameters
from flowexec.core.ops.inference import ShapeFn
from flowexec.core.ops.kernel import FunctionKernel, KernelDef
from flowexec.core.ops.op_def import OpDef, spec_list
from flowexec.core.ops.policies import Batch, Cache, ErrorTypes, Limit, parse_policies
from flowexec.core.ops.policy_checks import check_policies_fit
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.ops.specs import attrs_mentioned, parse_attr
from flowexec.core.system.source import user_module
from flowexec.core.types.dtypes import canonical_name
from flowexec.graph.scopes import checked_name
from flowexec.graph.user_ops import OpBuilder

_KINDS = {"int": "int", "float": "float", "bool": "bool", "str": "string"}


class FunctionOp(OpBuilder):
    """The builder that `@fx.op` returns. Calling it adds a node. `fn` is the original function."""

    def __init__(self, fn: Callable[..., Any], op: OpDef) -> None:
        functools.update_wrapper(self, fn, updated=())
        super().__init__(op.name)
        self.fn = fn
        self._def = op

    def _definition(self) -> OpDef:
        return self._def


def op(
    *,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    attrs: Iterable[str] = (),
    shape_fn: ShapeFn | None = None,
    pure: bool = False,
    expensive: bool = False,
    name: str | None = None,
    limit: int | Limit | None = None,
    retries: int | None = None,
    retry_on: ErrorTypes | None = None,
    timeout: float | None = None,
    fallback: Callable[..., Any] | None = None,
    fallback_on: ErrorTypes | None = None,
    budget: float | None = None,
    reserve: float | None = None,
    batch: Batch | None = None,
    cache: int | Cache | None = None,
) -> Callable[[Callable[..., Any]], FunctionOp]:
    """Turn a `def` or an `async def` into an op. Calling the decorated function adds a node.

    `inputs`, `outputs` and `attrs` are spec strings, such as `"x: float32[n, 3]"`. The function
    gets a read-only array for each input, or a Python scalar for an input that is declared with the
    shape `[]`. It returns its output, or a tuple if it has several. Its keyword-only parameters are
    attrs.

    `expensive=True` lets a `def` move to a thread. The op is named `module.function` unless `name`
    is given. See `register_op` for `pure`.

    The other keywords are policies. They apply in this order, from the outside in:

    - `fallback` is a function that gives the outputs instead. It is called after an error among
      `fallback_on`, once the node has taken `budget` seconds, or once the step has only `reserve`
      seconds left.
    - `cache`, a size or an `fx.Cache`, keeps results by the contents of the inputs.
    - `retries` is how many times to call again after a timeout or an error among `retry_on`.
    - `batch`, an `fx.Batch`, joins the calls of concurrent steps.
    - `limit`, a number or an `fx.Limit`, is the most calls that may run at once in a session.
    - `timeout` is the number of seconds that one call may take.
    """
    policies = parse_policies(
        limit, retries, retry_on, timeout, fallback, fallback_on, budget, reserve, batch, cache
    ).or_none()
    input_specs, output_specs, attr_specs = map(spec_list, (inputs, outputs, attrs))

    def define(fn: Callable[..., Any]) -> FunctionOp:
        check_function("what @fx.op decorates", fn)
        module = user_module()
        function_name = getattr(fn, "__name__", type(fn).__name__)
        op_name = f"{module}.{function_name}" if name is None else checked_name(name)
        attr_defs = _attr_defs(fn, attr_specs, input_specs + output_specs)
        op_def = OpDef.parse(
            op_name,
            input_specs,
            output_specs,
            attr_defs,
            module=module,
            pure=pure,
            shape_fn=shape_fn,
        )
        try:
            check_parameters("the function", fn, op_def)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"op {op_name}: {error}") from None
        check_policies_fit(policies, op_def)
        kernel = FunctionKernel(fn, expensive)
        op_def.own_kernel = KernelDef(op_name, kernel, module=module, policies=policies)
        REGISTRY.add_op(op_def)
        return FunctionOp(fn, op_def)

    return define


def _attr_defs(
    fn: Callable[..., Any], attr_specs: list[str], arg_specs: list[str]
) -> list[AttrDef]:
    """Return the attrs of the op that `fn` defines.

    The declared attrs come first, then those such as `T` and `N` that the arguments' specs use, and
    then the function's keyword-only parameters.
    """
    declared = [parse_attr(spec) for spec in attr_specs]
    found = {attr.name: attr for attr in declared}
    if len(found) < len(declared):
        raise InvalidArgumentError(f"an attr is declared twice in {attr_specs}")
    for count, type_word in map(attrs_mentioned, arg_specs):
        if count:
            found.setdefault(count, AttrDef(count, "int", minimum=0))
        if type_word and _names_a_type_attr(type_word):
            found.setdefault(type_word, AttrDef(type_word, "type"))
    for parameter in keyword_parameters(fn):
        if parameter.name == "name":
            raise InvalidArgumentError("an attr cannot be called `name`, which names the node")
        attr = found.get(parameter.name) or _attr_for(parameter)
        if parameter.default is not parameter.empty:
            attr = dataclasses.replace(attr, default=attr.accept(parameter.default))
        found[parameter.name] = attr
    return list(found.values())


def _names_a_type_attr(word: str) -> bool:
    """Return whether the type in a spec, such as `T`, implicitly declares a type attr.

    The word must start with a capital and must not be a dtype's name in any case, so that a
    misspelt dtype such as `flaot32` or `Float32` is an error.
    """
    return word[0].isupper() and not (canonical_name(word) or canonical_name(word.lower()))


def _attr_for(parameter: inspect.Parameter) -> AttrDef:
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    kind = _KINDS.get(str(annotation), "any") if parameter.default is not None else "any"
    return AttrDef(parameter.name, kind)
