"""Save a session's variables to a file, and load them from one."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.system.files import write_atomically
from flowexec.core.system.forks import ForkAware
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, node_names
from flowexec.graph.subgraph import all_nodes
from flowexec.kernels.state.variables import CELL, Cell, CellKernel, fitted
from flowexec.scheduler.binding import Binder
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.runtime import Runtime


class SessionVariables(ForkAware):
    """The saver and loader of one session's variables."""

    def __init__(self, graph: Graph, runtime: Runtime, binder: Binder) -> None:
        self._graph = graph
        self._runtime, self._binder = runtime, binder
        super().__init__()

    def _reset_threads(self) -> None:
        # The lock keeps a save or a load from seeing half of another load. It is reentrant, since a
        # signal handler may save.
        self._lock = threading.RLock()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every variable to a file, even after `close`, when the values are final."""
        from flowexec.session import variable_files

        target, variables = _checked_path(path), self._variables()
        with self._lock:
            values = {name: self._value(node) for name, node in variables.items()}
            write_atomically(target, variable_files.encode(values))

    def load(self, path: str | os.PathLike[str]) -> None:
        from flowexec.session import variable_files

        source, variables = _checked_path(path), self._variables()
        self._runtime.check_open()
        try:
            values = variable_files.read(source)
            _check_fit(values, variables)
        except OpError as error:
            raise type(error)(f"cannot load {source}: {error}") from None
        definition = KernelDef(CELL, CellKernel)
        kernels = {name: self._binder.kernel(x, definition) for name, x in variables.items()}
        with self._lock:
            for name, kernel in kernels.items():
                _cell_of(kernel).assign(values[name])

    def _variables(self) -> dict[str, Node]:
        variables: dict[str, Node] = {}
        for node in all_nodes(self._graph):
            if node.op == CELL and variables.setdefault(node.name, node) is not node:
                raise InvalidArgumentError(f"two variables are named {node.name!r}; rename one")
        return variables

    def _value(self, node: Node) -> Array:
        kernel = self._runtime.constructed(node)
        return node._attrs["initial"] if kernel is None else _cell_of(kernel).read()


def _cell_of(kernel: HostedKernel) -> Cell:
    cell: Cell = kernel._instance.cell  # type: ignore[attr-defined]
    return cell


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"variables are kept at a path, not in {path!r}")
    return Path(path)


def _check_fit(values: dict[str, Array], variables: dict[str, Node]) -> None:
    if missing := [node for name, node in variables.items() if name not in values]:
        raise InvalidArgumentError(f"it has no value for {node_names(missing)}")
    for name, value in values.items():
        if name not in variables:
            raise InvalidArgumentError(f"it holds {name!r}, which is no variable of the graph")
        dtype, shape = variables[name]._attrs["dtype"], variables[name]._attrs["shape"]
        try:
            if value.dtype != dtype:
                raise InvalidArgumentError(f"the file has {value.dtype}, but it is {dtype}")
            fitted(Shape(value.shape), shape)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"variable {name!r}: {error}") from None
