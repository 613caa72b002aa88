"""Build the nodes of an ONNX graph or function in the graph in scope."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
    reason_of,
)
from flowexec.core.ops.op_def import OpDef
from flowexec.core.system import progress
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.shapes import Shape
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx import custom_ops, schemas
from flowexec.formats.onnx.bodies import Attribute, Body, Entry, Function, read_function
from flowexec.formats.onnx.reading import ModelFiles
from flowexec.formats.onnx.rules import RULES, Blocked, Rule, Site
from flowexec.formats.onnx.weights import tensor_of
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.node import Origin
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import set_origin
from flowexec.graph.tensor import Tensor

# This stands for each output of a node that cannot run, or that depends on such a node.
BLOCKED: Any = object()
# A rule assumes that its node follows ONNX's specification. Otherwise it may raise one of these.
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, ArithmeticError
# Nodes of these ops cannot be replaced, since other objects refer to them. A weight refers to its
# constant, and a subgraph to its parameters and its parent node.
_NEVER_RENAMED = "Const", "Placeholder", "If", "While"


@dataclass
class Job:
    """The state that all the bodies of one model share."""

    files: ModelFiles
    functions: Mapping[tuple[str, str, str], Function]
    budget: limits.Budget
    # The op of each node that cannot run, and the reason, by the node's name.
    obstacles: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The shape invariants found so far for the variables of each loop, by the loop's body.
    invariants: dict[Body, list[Shape]] = field(default_factory=dict)


@dataclass
class Converter:
    """A single-use builder of one body. `values` maps each visible name to its tensor or weight."""

    job: Job
    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    # The attributes of the call, if the body is a function or is inside one.
    bindings: Mapping[str, Attribute] = field(default_factory=dict)
    depth: int = 0
    # See `Site`. A branch has its own set, since its convolutions may not run.
    window_counts: set[Symbolic] = field(default_factory=set)

    def build(self, body: Body, arguments: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
        """Add the nodes that the tensors `wanted` need, and return the values of those tensors."""
        limits.check_nesting(self.depth, "loops, branches and calls")
        self.values.update({**body.weights, **arguments})
        entries = body.needed_for(wanted)
        used = {*wanted, *(name for entry in entries for name in entry.reads())}
        for entry in entries:
            progress.count("nodes")
            results = self._results(entry, [name in used for name in entry.outputs])
            self.values.update(zip(entry.outputs, results, strict=False))
        return [self._value(name, "an output") for name in wanted]

    def _value(self, name: str, user: str) -> Any:
        if name and name not in self.values:
            raise DataLossError(f"it is damaged: {user} needs {name!r}, which nothing gives")
        return self.values[name] if name else None

    def _results(self, entry: Entry, used: list[bool]) -> Sequence[Any]:
        """Build one node and return its outputs, which are `BLOCKED` if the node cannot run."""
        graph = current_graph()
        name = graph._names.free(current_scope.get().prefix + entry.name)
        reads = [self._value(x, f"node {entry.name!r}") for x in entry.reads()]
        self.job.budget.spend(1 + len(reads) + len(entry.outputs))
        mark = len(graph._nodes)
        try:
            if any(x is BLOCKED for x in reads):
                self._note_missing_ops(entry, name)
                raise Blocked
            with _naming_node(name, entry.label), scope_with(prefix=f"{name}/"):
                results = self._convert(entry, name, used)
                if any(used[len(results) :]):
                    raise UnimplementedError(f"only {len(results)} of its outputs are supported")
            self.job.budget.spend(max(len(graph._nodes) - mark, 0) // 4)
            results = _named(results, name, mark)
            # A rule, or ONNX's own definition of the op, is no part of the model's structure.
            is_one_op = not (entry.bodies or self._function(entry))
            origin = Origin("/".join([*entry.modules, name]), entry.op, entry.classes)
            set_origin(graph._nodes[mark:], origin, replaces=is_one_op)
            return results
        except UnimplementedError as error:
            self.job.obstacles[name] = entry.label, reason_of(error)
        except Blocked:
            pass
        return [BLOCKED] * len(entry.outputs)

    def _function(self, entry: Entry) -> Function | None:
        """Return the model's own function that a node calls, if it calls one."""
        return self.job.functions.get((entry.domain, entry.op, entry.overload))

    def _note_missing_ops(self, entry: Entry, name: str, depth: int = 0) -> None:
        """Record the unsupported ops of a blocked node and of its bodies, without building
        anything.
        """
        limits.check_nesting(self.depth + depth, "loops, branches and calls")
        self.job.budget.spend(1)
        function = self._function(entry)
        for body in [function.body] if function else entry.bodies:
            inner = replace(self, opsets={**self.opsets, **function.opsets}) if function else self
            for other in body.needed_for(body.outputs):
                inner._note_missing_ops(other, f"{name}/{other.name}", depth + 1)
        try:
            if function is None:
                self._rule(entry, schemas.find(entry, self.opsets))
        except UnimplementedError as error:
            self.job.obstacles[name] = entry.label, str(error)

    def _rule(self, entry: Entry, schema: onnx.defs.OpSchema | None) -> Rule | OpDef | None:
        """Return the node's rule or a user's op, or None if ONNX defines the op by a function."""
        if (rule := RULES.get(entry.label)) is not None or schemas.has_body(schema):
            return rule
        if schema is None and (op := custom_ops.find(entry.op)):
            return op
        raise UnimplementedError("the op is not supported")

    def _convert(self, entry: Entry, name: str, used: list[bool]) -> Sequence[Any]:
        inputs = [self._value(x, "") for x in entry.inputs]
        attrs = dict(self._attributes(entry))
        if function := self._function(entry):
            return self._call(function, inputs, attrs, used)
        schema = schemas.find(entry, self.opsets)
        rule = self._rule(entry, schema)
        if isinstance(rule, OpDef):
            return custom_ops.build(rule, inputs, _values(attrs), entry.op)
        defaults = schemas.checked_defaults(schema, attrs, self.job.files)
        if rule is None:
            tensors = list(map(tensor_of, inputs))
            proto = schemas.body_of(schema, self.opsets[entry.domain], entry, attrs, tensors)
            return self._call(read_function(proto, self.job.files), tensors, defaults | attrs, used)
        version = schema.since_version if schema else self.opsets.get(entry.domain, 1)
        site = Site(name, version, used, self._subgraph, self.job.invariants, self.window_counts)
        return rule.apply(site, inputs, _values(attrs), _values(defaults))

    def _attributes(self, entry: Entry) -> Iterator[tuple[str, Attribute]]:
        """Yield a node's attributes, with references to the enclosing function's attributes
        resolved.
        """
        for key, attr in entry.attrs.items():
            if not (reference := attr.proto.ref_attr_name):
                yield key, attr
            elif reference in self.bindings:
                yield key, self.bindings[reference]

    def _call(
        self,
        function: Function,
        inputs: list[Any],
        attrs: Mapping[str, Attribute],
        used: list[bool],
    ) -> Sequence[Any]:
        """Inline a function, building only the outputs that are used."""
        body = function.body
        if len(inputs) > len(body.inputs):
            raise InvalidArgumentError(f"it takes {len(body.inputs)} inputs, not {len(inputs)}")
        arguments = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        opsets, bindings = {**self.opsets, **function.opsets}, {**function.defaults, **attrs}
        callee = Converter(self.job, opsets, ChainMap(), bindings, self.depth + 1)
        wanted = [
            name if is_used else "" for name, is_used in zip(body.outputs, used, strict=False)
        ]
        return callee.build(body, arguments, wanted)

    def _subgraph(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        """Build a node's subgraph in the graph in scope. Rules call this as `Site.build`."""
        names = [name for name in body.inputs if name not in body.weights]
        if len(arguments) != len(names):
            raise InvalidArgumentError(f"its body takes {len(names)} inputs, not {len(arguments)}")
        values, counts = self.values.new_child(), set(self.window_counts)
        inner = replace(self, values=values, depth=self.depth + 1, window_counts=counts)
        results = inner.build(body, dict(zip(names, arguments, strict=True)), body.outputs)
        if any(x is BLOCKED for x in results):
            raise Blocked
        return list(map(tensor_of, results))


def _values(attrs: Mapping[str, Attribute]) -> dict[str, Any]:
    return {key: attr.value for key, attr in attrs.items()}


@contextlib.contextmanager
def _naming_node(name: str, op: str) -> Iterator[None]:
    """Make each error in the block name the node of the file that it is about."""
    try:
        yield
    except InvalidArgumentError as error:
        if error.node_name is not None or str(error).startswith("node "):
            raise
        raise InvalidArgumentError(f"node {name!r} (op {op}): {error}") from None
    except OpError:
        raise
    except _MALFORMED as error:
        raise InvalidArgumentError(f"node {name!r} (op {op}) is malformed: {error!r}") from error


def _named(results: Sequence[Any], name: str, mark: int) -> Sequence[Any]:
    """Give the file's name for a node to the last node built for it, and return the updated
    results.

    `mark` is the index of the first node that was built. If the last one cannot be renamed, an
    Identity takes the name.
    """
    graph = current_graph()
    tensors = [x for x in results if isinstance(x, Tensor)]
    if not tensors or name in graph._by_name:
        return results
    last = graph._nodes[-1] if len(graph._nodes) > mark else None
    with scope_with(prefix=""):
        if last is None or last.op in _NEVER_RENAMED or not any(x.node is last for x in tensors):
            renamed = {tensors[0]: add_node("Identity", tensors[0], name=name)}
        else:
            # The node is added again, since the names of its outputs' sizes derive from its own
            # name.
            graph._roll_back(last._index)
            groups = last._def.group_inputs(last.inputs, last._attrs)
            with scope_with(control_inputs=last.control_inputs):
                node = graph._add(last._def, groups, last._attrs, name)
            node._origin = last._origin
            renamed = dict(zip(last.outputs, node.outputs, strict=True))
    return [renamed.get(x, x) if isinstance(x, Tensor) else x for x in results]
