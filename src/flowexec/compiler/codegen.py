"""Generated Python: a line per node, with each value dropped after its last use.

Attrs and constants reach the code as objects in its namespace. Of a node's name, only ASCII
letters, digits and underscores are kept, as part of a numbered variable's name.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import re
import traceback
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from flowexec.compiler.native.call import NativeCall
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.statements import Segment, Statement
from flowexec.core.dtypes import Array
from flowexec.core.errors import OpError, ResourceExhaustedError, UnknownError
from flowexec.core.facts import Facts
from flowexec.core.ownership import read_only
from flowexec.devices import CPU
from flowexec.graph.node import Node, node_error

_NOT_IN_A_NAME = re.compile(r"^[^A-Za-z]+|[^A-Za-z0-9_]")
_NATIVE_CALL = re.compile(r"\.repeat\(.*\.run\(")
_LINES = "__lines__"
_file_numbers = itertools.count(1)


class MemberFailure(Exception):
    """Raised by a line that computes several nodes, with the error of the one at fault."""

    def __init__(self, error: OpError) -> None:
        self.error = error


class Routine:
    """One generated function, `fn(inputs, sizes, failures) -> outputs`.

    It empties the list `inputs`, so that they can be freed as it goes. If `failures` is no longer
    empty when it reaches a costly line, it gives up and returns None. The outputs in `sealed`
    come back read-only. `watched_fn` is the same, line for line, but also reports to a `Watch`.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        statements: Sequence[Statement],
        outputs: Sequence[Value],
        sealed: Container[Value] = (),
    ) -> None:
        self.segments: dict[str, Segment] = {}  # by the name that the code calls
        self._names: dict[Value, str] = {}
        self._lines = ["def region(inputs, sizes, failures):"]
        # line number -> the node computed there, and the variables that hold its inputs
        self._nodes: dict[int, tuple[Node, list[str] | None]] = {}
        self._namespace: dict[str, Any] = {
            "asarray": np.asarray,
            "read_only": read_only,
            _LINES: self._nodes,
        }
        self._statements: dict[int, Statement] = {}  # by line number
        self._write_body(inputs, statements, outputs, sealed)
        self.source = "\n    ".join(self._lines) + "\n"
        self.fn = self._compile(self.source)

    @functools.cached_property
    def watched_fn(self) -> Callable[..., Any]:
        lines = ["def region(inputs, sizes, failures, watch):", *self._lines[1:]]
        self._namespace["sites"] = {number: [node] for number, (node, _) in self._nodes.items()}
        for number, statement in self._statements.items():
            if isinstance(statement, Segment):  # It reports each of its pieces.
                lines[number - 1] = _NATIVE_CALL.sub(r".run_watched(watch, ", lines[number - 1])
                continue
            call, semicolon, deletion = lines[number - 1].partition("; ")
            call = call.replace("failures=failures", "failures=failures, watched=(watch, begun)")
            inputs, outputs = (
                ", ".join(map(self._name, x)) for x in (statement.inputs, statement.outputs)
            )
            lines[number - 1] = (
                f"begun = watch.begin(sites[{number}], [{inputs}]); {call}; "
                f"watch.end(begun, [{outputs}]); del begun{semicolon}{deletion}"
            )
        return self._compile("\n    ".join(lines) + "\n")

    def native_calls(self) -> list[tuple[Segment, NativeCall]]:
        return [(segment, self._namespace[name]) for name, segment in self.segments.items()]

    def sole_call(
        self, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[NativeCall, list[int]] | None:
        """If one native call takes all of `inputs` and gives `outputs`: it, and their order."""
        if len(self._statements) != 1 or not self.segments:
            return None
        ((name, segment),) = self.segments.items()
        if set(segment.inputs) != set(inputs) or segment.outputs != list(outputs):
            return None
        return self._namespace[name], list(map(inputs.index, segment.inputs))

    def _write_body(
        self,
        inputs: Sequence[Value],
        statements: Sequence[Statement],
        outputs: Sequence[Value],
        sealed: Container[Value],
    ) -> None:
        if inputs:
            self._lines += [f"[{', '.join(map(self._name, inputs))}] = inputs", "inputs.clear()"]
        for statement, dead in zip(statements, _last_uses(statements, outputs), strict=True):
            if isinstance(statement, Segment):
                self._write_segment(statement)
            else:
                self._write_call(statement)
            self._statements[len(self._lines)] = statement
            if dead:
                self._lines[-1] += f"; del {', '.join(map(self._name, dead))}"
        results = [f"read_only({self._name(x)})" if x in sealed else self._name(x) for x in outputs]
        self._lines.append(f"return [{', '.join(results)}]")

    def _write_call(self, instruction: Instruction) -> None:
        node, kernel = instruction.node, instruction.builtin
        assert kernel is not None
        if (kernel.cost is not None and not kernel.is_view) or instruction.nested:
            self._lines.append("if failures: return")
        arguments = list(map(self._name, instruction.inputs))
        function = self._global(node.op.rpartition(".")[2], instruction.bind())
        keywords = ["sizes=sizes"] * kernel.needs_sizes
        if instruction.nested:
            keywords = ["sizes=sizes", "failures=failures"]
        call = f"{function}({', '.join(arguments + keywords)})"
        results = ", ".join(map(self._name, instruction.outputs))
        # NumPy gives a scalar where a 0-d array is due. CuPy never does.
        gives_arrays = all(output.tensor.shape.dims for output in instruction.outputs)
        gives_arrays = gives_arrays or any(x.device != CPU for x in instruction.outputs)
        if kernel.gives_several:
            call = f"[{results}] = {call if gives_arrays else f'map(asarray, {call})'}"
        elif results:
            call = f"{results} = {call if gives_arrays else f'asarray({call})'}"
        self._lines.append(call)
        self._nodes[len(self._lines)] = node, arguments

    def _write_segment(self, segment: Segment) -> None:
        name = self._global("native", NativeCall(segment, Routine))
        self.segments[name] = segment
        arguments = ", ".join(map(self._name, segment.inputs))
        call = f"{name}.repeat({arguments}) or {name}.run(failures, [{arguments}])"
        self._lines.append("if failures: return")
        self._lines.append(f"[{', '.join(map(self._name, segment.outputs))}] = {call}")
        self._nodes[len(self._lines)] = segment.instructions[-1].node, None

    def _name(self, value: Value) -> str:
        if (name := self._names.get(value)) is None:
            name = self._names[value] = f"{_stem(value.tensor.node.name)}_{len(self._names)}"
            if value.constant is not None:
                self._namespace[name] = value.constant
        return name

    def _global(self, stem: str, thing: object) -> str:
        """A name for a function or a loop. It has a capital, which no variable has."""
        name = stem[0].upper() + stem[1:]
        if self._namespace.get(name, thing) is not thing:
            name = f"{name}_{len(self._namespace)}"
        self._namespace[name] = thing
        return name

    def _compile(self, source: str) -> Callable[..., Any]:
        filename = f"<flowexec region {next(_file_numbers)}>"
        made: dict[str, Callable[..., Any]] = {}  # Apart from its namespace, or they are a cycle.
        exec(compile(source, filename, "exec"), self._namespace, made)
        fn = made["region"]
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
        weakref.finalize(fn, linecache.cache.pop, filename, None).atexit = False
        return fn


def _last_uses(statements: Sequence[Statement], outputs: Sequence[Value]) -> list[list[Value]]:
    """For each statement, the variables that nothing needs after it."""
    needed, last_uses = set(outputs), []
    for statement in reversed(statements):
        dead = []
        for value in statement.inputs + statement.outputs:
            if value.constant is None and value not in needed:
                needed.add(value)
                dead.append(value)
        last_uses.append(dead)
    return last_uses[::-1]


def _stem(node_name: str) -> str:
    stem = node_name.rstrip("_0123456789")[-24:]
    if not (stem.isascii() and stem.isidentifier()):
        stem = _NOT_IN_A_NAME.sub("_", stem)
    return stem.lower() or "value"


def blame(error: Exception) -> OpError:
    """The failure of generated code, told as that of the node on whose line it happened."""
    if isinstance(error, MemberFailure):
        return error.error
    frames = [
        pair for pair in traceback.walk_tb(error.__traceback__) if _LINES in pair[0].f_globals
    ]
    frame, line = frames[-1]
    node, names = frame.f_globals[_LINES][line]
    variables = {**frame.f_globals, **frame.f_locals}
    inputs = None if names is None else [variables[name] for name in names]
    shapes = None if inputs is None else [array.shape for array in inputs]
    return node_error(node, _reason(node, inputs, error), "compute", shapes)


def _reason(node: Node, inputs: list[Array] | None, error: Exception) -> OpError:
    """The shape function's words if it objects to the real inputs, since NumPy's name no axis."""
    try:
        if inputs is not None:
            node._def.infer(node.name, list(map(Facts.of, inputs)), node._attrs)
    except OpError as objection:
        return objection.with_traceback(None)
    if isinstance(error, OpError):
        return error.with_traceback(None)
    kind = ResourceExhaustedError if isinstance(error, MemoryError) else UnknownError
    reason = kind(f"{type(error).__name__}: {error}")
    reason.__cause__ = error
    return reason
