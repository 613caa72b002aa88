"""Generate a region's Python function, with one line for each node or segment.

Each value is deleted after its last use. No user text reaches the source: attrs and constants are
objects in the function's namespace, and a variable keeps only the ASCII letters, digits and
underscores of its node's name.
"""

from __future__ import annotations

import itertools
import linecache
import re
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from flowexec.compiler.calls import SegmentCall, Statement, last_uses
from flowexec.compiler.failures import LINES
from flowexec.compiler.ir import Instruction, Value
from flowexec.core.types.ownership import read_only
from flowexec.devices import CPU

_NOT_IN_A_NAME = re.compile(r"^[^A-Za-z]+|[^A-Za-z0-9_]")
_file_numbers = itertools.count(1)


class Routine:
    """One generated function, `fn(inputs, sizes, failures) -> outputs`, and its source.

    The function empties the list `inputs`, so that each input can be freed after its last use.
    Before each costly line it checks `failures`, and returns None if the step has failed. The
    outputs in `sealed` are returned read-only. With `is_watched`, the function takes a `Watch` as a
    fourth argument and reports each node to it.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        statements: Sequence[Statement],
        outputs: Sequence[Value],
        sealed: Container[Value] = (),
        is_watched: bool = False,
    ) -> None:
        self.calls: dict[str, SegmentCall] = {}  # by the name that the code uses
        self._is_watched = is_watched
        self._names: dict[Value, str] = {}
        self._lines = [f"def region(inputs, sizes, failures{', watch' * is_watched}):"]
        self._sites: dict[int, tuple[Instruction, list[str] | None]] = {}  # by line number
        self._namespace: dict[str, Any] = {
            "asarray": np.asarray,
            "read_only": read_only,
            LINES: self._sites,
        }
        if inputs:
            self._lines += [f"[{self._listed(inputs)}] = inputs", "inputs.clear()"]
        for statement, dead in zip(statements, last_uses(statements, outputs), strict=True):
            if isinstance(statement, SegmentCall):
                self._write_segment(statement)
            else:
                self._write_instruction(statement)
            if dead:
                self._lines[-1] += f"; del {self._listed(dead)}"
        results = [f"read_only({self._name(x)})" if x in sealed else self._name(x) for x in outputs]
        self._lines.append(f"return [{', '.join(results)}]")
        self.source = "\n    ".join(self._lines) + "\n"
        self.fn = self._compile()

    def _write_instruction(self, instruction: Instruction) -> None:
        kernel = instruction.builtin
        assert kernel is not None
        if (kernel.cost is not None and not kernel.is_view) or instruction.nested:
            self._lines.append("if failures: return")
        arguments = list(map(self._name, instruction.inputs))
        function = self._global(instruction.op.name.rpartition(".")[2], instruction.bind())
        keywords = [f"{key}={key}" for key in instruction.keywords if key != "watched"]
        if self._is_watched and "watched" in instruction.keywords:
            keywords.append("watched=(watch, begun)")
        line = f"{function}({', '.join(arguments + keywords)})"
        results = self._listed(instruction.outputs)
        # NumPy returns a scalar in place of a 0-d array. CuPy never does.
        gives_arrays = all(output.tensor.shape.dims for output in instruction.outputs)
        gives_arrays = gives_arrays or any(x.device != CPU for x in instruction.outputs)
        if kernel.gives_several:
            line = f"[{results}] = {line if gives_arrays else f'map(asarray, {line})'}"
        elif results:
            line = f"{results} = {line if gives_arrays else f'asarray({line})'}"
        if self._is_watched:
            nodes = self._global("nodes", [instruction.node])
            begin = f"begun = watch.begin({nodes}, [{', '.join(arguments)}])"
            line = f"{begin}; {line}; watch.end(begun, [{results}]); del begun"
        self._lines.append(line)
        self._sites[len(self._lines)] = instruction, arguments

    def _write_segment(self, call: SegmentCall) -> None:
        name, arguments = self._global("compiled", call), self._listed(call.inputs)
        self.calls[name] = call
        if self._is_watched:  # The call itself reports each of its pieces.
            line = f"{name}.run([{arguments}], sizes, failures, watch)"
        else:
            line = f"{name}.quick({arguments}) or {name}.run([{arguments}], sizes, failures)"
        self._lines += ["if failures: return", f"[{self._listed(call.outputs)}] = {line}"]
        self._sites[len(self._lines)] = call.instructions[-1], None

    def _listed(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self._name, values))

    def _name(self, value: Value) -> str:
        """Return the variable for a value. A constant becomes a global of the function."""
        if (name := self._names.get(value)) is None:
            name = self._names[value] = f"{_stem(value.tensor.node.name)}_{len(self._names)}"
            if value.constant is not None:
                self._namespace[name] = value.constant
        return name

    def _global(self, stem: str, thing: object) -> str:
        """Add an object to the function's namespace, and return its name.

        The name starts with a capital, so it cannot clash with a variable.
        """
        name = stem[0].upper() + stem[1:]
        if self._namespace.get(name, thing) is not thing:
            name = f"{name}_{len(self._namespace)}"
        self._namespace[name] = thing
        return name

    def _compile(self) -> Callable[..., Any]:
        """Compile the source, and keep it in `linecache` for the function's tracebacks."""
        source, filename = self.source, f"<flowexec region {next(_file_numbers)}>"
        # Storing the function in its own globals would make a reference cycle.
        made: dict[str, Callable[..., Any]] = {}
        exec(compile(source, filename, "exec"), self._namespace, made)
        fn = made["region"]
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
        weakref.finalize(fn, linecache.cache.pop, filename, None).atexit = False
        return fn


def _stem(node_name: str) -> str:
    """Return a short, lower-case ASCII identifier that resembles a node's name."""
    stem = node_name.rstrip("_0123456789")[-24:]
    if not (stem.isascii() and stem.isidentifier()):
        stem = _NOT_IN_A_NAME.sub("_", stem)
    return stem.lower() or "value"
