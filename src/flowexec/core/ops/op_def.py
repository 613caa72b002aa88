"""This module defines `OpDef`, which checks a node's inputs and attrs and infers its outputs.

An *argument* is an input or output as the op declares it, and may be a list of tensors. A node
stores its inputs and outputs *flat*, with one entry for each tensor.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.ops.attrs import REQUIRED, AttrDef, fingerprint
from flowexec.core.ops.inference import InferenceContext, ShapeFn, ValueFn
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.patterns import PatternMatch
from flowexec.core.ops.specs import ArgDef, parse_arg, parse_attr
from flowexec.core.types.dtypes import DType, as_dtype
from flowexec.core.types.facts import MAX_FOLLOWED, Facts, Tracker
from flowexec.core.types.shapes import Shape


class _Typed(Protocol):
    @property
    def dtype(self) -> DType: ...


class Inferred(NamedTuple):
    """The result of inference for one node.

    `asked_for_shapes` has the indices of the inputs whose values the shape function read, and
    `asked_for_values` has those that the value function read.
    """

    outputs: list[Facts]
    asked_for_shapes: tuple[int, ...]
    asked_for_values: tuple[int, ...]


@dataclass(eq=False)
class OpDef:
    """The definition of an op: its inputs, outputs and attrs, and the functions that infer outputs.

    `module` is the module that defined the op, or None for a built-in op. An op from `@fx.op`
    carries its function as `own_kernel`, so that two closures with the same name keep their own
    kernels.
    """

    name: str
    inputs: tuple[ArgDef, ...]
    outputs: tuple[ArgDef, ...]
    attrs: dict[str, AttrDef]
    module: str | None = None
    pure: bool = False
    shape_fn: ShapeFn | None = None
    value_fn: ValueFn | None = None
    own_kernel: KernelDef | None = None
    # If the op stands in for an imported node that could not be built, this is the reason.
    obstacle: str | None = None
    # This is added to the error if an output does not have the shape that was inferred.
    shape_advice: str | None = None

    def __post_init__(self) -> None:
        self.type_attrs = [attr.name for attr in self.attrs.values() if attr.kind == "type"]
        self.function_attrs = [attr.name for attr in self.attrs.values() if attr.kind == "func"]
        self.gives_several = len(self.outputs) > 1 or any(arg.length_attr for arg in self.outputs)
        # These pairs of a type attr and a dtype have been accepted, so they need no second check.
        self._known_types: set[tuple[str, DType]] = set()
        self._has_patterns = any(arg.pattern for arg in self.inputs + self.outputs)

    @classmethod
    def parse(
        cls,
        name: str,
        inputs: Iterable[str],
        outputs: Iterable[str],
        attrs: Iterable[str | AttrDef],
        **fields: Any,
    ) -> OpDef:
        """Return the definition that these spec strings describe, with `fields` added."""
        try:
            if (shape_fn := fields.get("shape_fn")) is not None and not callable(shape_fn):
                raise InvalidArgumentError(f"shape_fn must be a function, not {shape_fn!r}")
            attr_defs = [a if isinstance(a, AttrDef) else parse_attr(a) for a in spec_list(attrs)]
            by_name = {attr.name: attr for attr in attr_defs}
            ins = tuple(parse_arg(spec, by_name) for spec in spec_list(inputs))
            outs = tuple(parse_arg(spec, by_name) for spec in spec_list(outputs))
            for names in (
                [*(a.name for a in ins), *(a.name for a in attr_defs)],
                [a.name for a in outs],
            ):
                if len(set(names)) < len(names):
                    raise InvalidArgumentError(
                        f"the name {max(names, key=names.count)!r} is used twice"
                    )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"op {name}: {error}") from None
        return cls(name, ins, outs, by_name, **fields)

    @property
    def writes_a_variable(self) -> bool:
        return self.name in ("VariableAssign", "VariableAdd")

    @property
    def has_effects(self) -> bool:
        """Whether the op may have side effects, so that running a node twice could repeat them.

        A user's op may unless it is pure. Among the built-in ops, only writes to variables count,
        and an op that runs an ONNX model never does.
        """
        if self.module is None:
            return self.writes_a_variable
        return not (self.pure or self.module.startswith("flowexec.formats.onnx"))

    def same_interface(self, other: OpDef) -> bool:
        """Return whether both ops have the same inputs, outputs and attrs, with the same defaults.

        Declared shapes and the order of the dtypes in a set are ignored.
        """
        mine = self.inputs, self.outputs, self.attrs
        return mine == (other.inputs, other.outputs, other.attrs) and all(
            fingerprint(attr.default) == fingerprint(other.attrs[name].default)
            for name, attr in self.attrs.items()
        )

    def accept_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the attrs that a caller gave, and return them in the form that nodes store."""
        for name in given:
            if name not in self.attrs:
                hint = suggestion(str(name), self.attrs) or f"; it has {list(self.attrs)}"
                raise InvalidArgumentError(f"the op has no attr {name!r}{hint}")
        return {name: self.attrs[name].accept(value) for name, value in given.items()}

    def complete_attrs(self, attrs: dict[str, Any], inputs: Sequence[Sequence[_Typed]]) -> None:
        """Add to `attrs` the dtypes and lengths that the inputs imply, and then the defaults.

        `inputs` has a list of tensors for each input argument.
        """
        for arg, group in zip(self.inputs, inputs, strict=True):
            if arg.length_attr is not None:
                if arg.length_attr == arg.type_attr:
                    self._imply(attrs, arg, arg.length_attr, [x.dtype for x in group])
                    continue
                self._imply(attrs, arg, arg.length_attr, len(group))
            for tensor in group:
                if (name := arg.type_attr) is not None:
                    dtype = tensor.dtype
                    is_known = (name, dtype) in self._known_types
                    if not (is_known and attrs.setdefault(name, dtype) is dtype):
                        self._imply(attrs, arg, name, dtype)
                        self._known_types.add((name, dtype))
                elif tensor.dtype != as_dtype(arg.dtype_name):
                    raise InvalidArgumentError(
                        f"input {arg.name!r} must be {arg.dtype_name}, not {tensor.dtype}"
                    )
        for name, attr in self.attrs.items():
            if name not in attrs:
                if attr.default is REQUIRED:
                    raise InvalidArgumentError(f"attr {name!r} is required")
                attrs[name] = attr.default

    def _imply(self, attrs: dict[str, Any], arg: ArgDef, name: str, value: Any) -> None:
        """Set the attr `name` to the value that the input `arg` implies, or raise on a conflict."""
        if name not in attrs:
            try:
                attrs[name] = self.attrs[name].accept(value)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"input {arg.name!r} breaks {error}") from None
        elif attrs[name] != value:
            advice = "; nothing is promoted, so use fx.cast" if name == arg.type_attr else ""
            raise InvalidArgumentError(
                f"input {arg.name!r} makes {name} {value}, but it is {attrs[name]} already{advice}"
            )

    def group_inputs(self, flat: Sequence[Any], attrs: Mapping[str, Any]) -> list[Sequence[Any]]:
        """Split flat inputs into a list for each argument.

        One length attr may be missing from `attrs`, since the number of inputs then determines it.
        """
        lengths = [arg_length(arg, attrs) for arg in self.inputs]
        unknown = [
            arg.length_attr for arg, n in zip(self.inputs, lengths, strict=True) if n is None
        ]
        if len(set(unknown)) > 1:
            raise InvalidArgumentError(f"cannot tell the lists apart; give the attrs {unknown}")
        spare = len(flat) - sum(filter(None, lengths))
        each = max(spare, 0) // max(len(unknown), 1)
        if spare != each * len(unknown):
            names = ", ".join(arg.name + "..." * bool(arg.length_attr) for arg in self.inputs)
            raise InvalidArgumentError(f"the op takes inputs ({names}), but got {len(flat)}")
        return split(flat, [each if length is None else length for length in lengths])

    def infer(
        self,
        node_name: str,
        inputs: Sequence[Facts],
        attrs: Mapping[str, Any],
        names_large_sizes: bool = False,
    ) -> Inferred:
        """Return what is known of the outputs, given what is known of the inputs.

        A size whose expression grows too large becomes unknown. With `names_large_sizes`, it gets a
        new name instead.
        """
        tracker = Tracker(node_name if names_large_sizes else None)
        for x in inputs:
            if x.tracked is not None:
                tracked = [x.tracked or x for x in inputs]
                # An error about hidden sizes would be unreadable, since they all print as `?`. So
                # inference runs again without them.
                try:
                    return self._infer(node_name, inputs, tracked, attrs, tracker)
                except InvalidArgumentError:
                    break
        return self._infer(node_name, inputs, inputs, attrs, tracker)

    def _infer(
        self,
        node_name: str,
        inputs: Sequence[Facts],
        tracked: Sequence[Facts],
        attrs: Mapping[str, Any],
        tracker: Tracker,
    ) -> Inferred:
        dtypes = arg_dtypes(self.outputs, attrs)
        # A user's shape function is promised None for an unknown size.
        seen = tracked if self.module is None else inputs
        context = InferenceContext(node_name, seen, attrs, len(dtypes))
        if self.shape_fn is not None and self.shape_fn(context) is not None:
            raise InvalidArgumentError("a shape function returns nothing: it calls c.set_output")
        shapes = context._outputs
        if self._has_patterns:
            shapes = self._apply_patterns(node_name, tracked, attrs, shapes)
        if len(shapes) == 1 and inputs and shapes[0] is tracked[0].shape and not context._lists:
            outputs = [inputs[0].shape_with(dtypes[0])]
        else:
            lists = map(context._lists.get, range(len(shapes)))
            outputs = list(map(tracker.with_shape, dtypes, shapes, lists))
        asked_for_shapes, context._values_asked = tuple(context._values_asked), []
        # The value of a constant is recorded whatever its dtype and size. A computed value is
        # recorded only if it is a small tensor of ints or bools.
        if self.value_fn is not None and not inputs:
            outputs[0] = Facts(dtypes[0], shapes[0], self.value_fn(context))
        elif self.value_fn is not None and any(map(_is_followed, outputs)):
            answer = self.value_fn(context)
            for index, elements in enumerate((answer or ()) if self.gives_several else [answer]):
                if _is_followed(output := outputs[index]):
                    outputs[index] = tracker.with_value(output.dtype, output.shape, elements)
        return Inferred(outputs, asked_for_shapes, tuple(context._values_asked))

    def _apply_patterns(
        self, node_name: str, inputs: Sequence[Facts], attrs: Mapping[str, Any], shapes: list[Shape]
    ) -> list[Shape]:
        """Check the inputs against their declared shapes, and refine `shapes` by the outputs'."""
        declared = zip(flat_args(self.inputs, attrs), inputs, strict=True)
        match = PatternMatch(
            node_name, [(arg.name, arg.pattern, x.shape) for arg, x in declared if arg.pattern]
        )
        return [
            shape if arg.pattern is None else shape.merge(match.shape(arg.pattern))
            for arg, shape in zip(flat_args(self.outputs, attrs), shapes, strict=True)
        ]


def _is_followed(output: Facts) -> bool:
    """Return whether inference tracks the value of `output`: a small tensor of ints or bools."""
    if output.dtype.kind not in "bi" or not output.shape.is_static:
        return False
    size = output.shape.size
    if size == 0:  # An empty tensor's other sizes may still be larger than NumPy allows.
        return math.prod(filter(None, output.shape.as_list())) <= sys.maxsize // 8
    return isinstance(size, int) and size <= MAX_FOLLOWED


def spec_list(specs: Any) -> list[Any]:
    """Return `specs` as a list. A bare string is rejected, rather than split into characters."""
    if isinstance(specs, str) or not isinstance(specs, Iterable):
        raise InvalidArgumentError(f"expected a list of spec strings, got {specs!r}")
    return list(specs)


def arg_length(arg: ArgDef, attrs: Mapping[str, Any]) -> int | None:
    """Return how many tensors an argument stands for, or None if `attrs` does not say yet."""
    if arg.length_attr is None:
        return 1
    length = attrs.get(arg.length_attr)
    if isinstance(length, int) and length < 0:
        raise InvalidArgumentError(f"attr {arg.length_attr!r} is a length, so cannot be {length}")
    return len(length) if isinstance(length, list) else length


def arg_dtypes(args: Sequence[ArgDef], attrs: Mapping[str, Any]) -> list[DType]:
    """Return the dtype of each flat input or output."""
    dtypes: list[DType] = []
    for arg in args:
        dtype = attrs[arg.type_attr] if arg.type_attr else as_dtype(arg.dtype_name)
        if arg.length_attr is None:
            dtypes.append(dtype)
        else:
            dtypes += dtype if type(dtype) is list else [dtype] * (arg_length(arg, attrs) or 0)
    return dtypes


def flat_args(args: Sequence[ArgDef], attrs: Mapping[str, Any]) -> list[ArgDef]:
    """Return the argument that each flat input or output belongs to."""
    return [arg for arg in args for _ in range(arg_length(arg, attrs) or 0)]


def split(flat: Sequence[Any], lengths: Iterable[int]) -> list[Sequence[Any]]:
    items = iter(flat)
    return [[next(items) for _ in range(length)] for length in lengths]


def regroup(args: Sequence[ArgDef], attrs: Mapping[str, Any], flat: Sequence[Any]) -> list[Any]:
    """Group flat items by argument. A list argument gets a list, and any other its one item."""
    groups = split(flat, [arg_length(arg, attrs) or 0 for arg in args])
    return [group if arg.length_attr else group[0] for arg, group in zip(args, groups, strict=True)]
