"""This module is the reader that `fx.load_model` uses for a SavedModel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
    suggestion,
)
from flowexec.core.types.arrays import constant_array
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import limits, tensors
from flowexec.formats.graph_def.reading import Parsed
from flowexec.formats.importing.builder import BlockBuilder, Built, Job, controls
from flowexec.formats.importing.interfaces import keep_only
from flowexec.formats.importing.op_lookup import REWRITTEN_OPS, plain_op
from flowexec.formats.importing.op_nodes import as_bytes
from flowexec.formats.importing.outline import Block, Ref, needed_by
from flowexec.formats.importing.outlining import Outline, graph_ref
from flowexec.formats.saved_model import effects, meta_graphs, resources
from flowexec.formats.saved_model.extracting import Extract, extract, nodes_by_name
from flowexec.formats.saved_model.initialising import FILE_READS, Initialiser, Lazy
from flowexec.formats.saved_model.lowering import State
from flowexec.formats.saved_model.trimming import trim
from flowexec.formats.signatures import Declared, Request, Signature, input_shapes
from flowexec.formats.sources import Source
from flowexec.graph.building import current_graph
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, Origin
from flowexec.graph.scopes import scope_with
from flowexec.graph.subgraph import nodes_needed_by, set_origin
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.identity import identity, placeholder_with_default
from flowexec.kernels.array.sources import constant, placeholder
from flowexec.kernels.state.variables import CELL

# The ops that a SavedModel may use though none of them is registered. Those that read a file or
# write to a table run only as it is loaded.
HANDLED_OPS = (REWRITTEN_OPS | resources.OPS | {*effects.PRINTS, *FILE_READS}) - {resources.READ}

_TYPE_ATTRS = "dtype", "T"


class _Input(NamedTuple):
    ref: Ref
    info: Any  # The signature's TensorInfo, or None for a placeholder that is not listed there.


def read_model(source: Source, request: Request) -> Signature:
    """Add the nodes of one signature to the graph in scope. `source` is its `saved_model.pb`."""
    parsed = meta_graphs.parse(source)
    meta, signature = meta_graphs.choose(parsed.message, request.signature, not request.outputs)
    meta_graphs.drop_unknown_defaults(meta)
    folder = Folder(Path(source) if isinstance(source, str | os.PathLike) else None)
    try:
        return _Loader(parsed, meta, signature, folder).load(request)
    except RecursionError:
        raise ResourceExhaustedError("its initialiser has too long a chain of ops") from None


class _Loader:
    def __init__(self, parsed: Parsed, meta: Any, signature: Any, folder: Folder) -> None:
        self._parsed, self._meta, self._signature, self._folder = parsed, meta, signature, folder
        self._nodes = nodes_by_name(meta.graph_def)
        self._producer: int = meta.graph_def.versions.producer or meta.graph_def.version
        infos = meta_graphs.flattened(signature.inputs)
        self._inputs = {name: _Input(graph_ref(x.name), x) for name, x in infos.items()}
        if len({x.ref for x in self._inputs.values()}) < len(infos):
            raise InvalidArgumentError("two inputs of its signature are the same tensor")
        infos = meta_graphs.flattened(signature.outputs)
        self._outputs = {name: graph_ref(info.name) for name, info in infos.items()}

    def load(self, request: Request) -> Signature:
        names = list(dict.fromkeys(request.outputs or self._outputs))
        if not names:
            raise InvalidArgumentError("its signature has no outputs")
        wanted = {name: ref for name in names if (ref := self._find(name))}
        # Any other name may be that of a node inside a function that the signature calls.
        results = [*wanted.values(), *(self._outputs.values() if len(wanted) < len(names) else ())]
        part = self._extract(results)
        outline, main = self._resolved(part, results, [])
        pruned = effects.prune(trim(outline, main), outline.functions)
        outline.functions = pruned.functions
        initialiser, defaults = self._initialise()
        shapes = input_shapes(
            {name: self._declared(x) for name, x in self._inputs.items()}, request.shapes
        )
        inputs = {name: self._add_input(name, shapes[name], defaults) for name in self._inputs}
        state = State(self._folder)
        for resource in pruned.used:
            state.add(resource, resource in pruned.written, initialiser, self._producer)
        builder = BlockBuilder(Job(outline, state.handlers(), False), pruned.main, "")
        for name, x in inputs.items():
            feed = part.feeds[self._inputs[name].ref]
            builder.built[feed] = Built([as_bytes(x, x.node.name)], ())
        found, graph = self._build(builder, wanted), current_graph()
        waits = [node for ref in main.results for node in builder.built[ref.node].waits]
        inner = [name for name in names if name not in found]
        found |= {name: _keeping_state(self._inner_tensor(graph, name), waits) for name in inner}
        outputs = {x: _named(found[x], x) if x in self._outputs else found[x] for x in names}
        if request.outputs is not None:
            needed = set(nodes_needed_by(list(outputs.values()), [], set()))
            inputs = {name: x for name, x in inputs.items() if x.node in needed}
        keep_only(graph, [*inputs.values(), *outputs.values()])
        set_origin(graph.nodes, Origin())
        inputs = dict(sorted(inputs.items(), key=lambda pair: pair[0] in defaults))
        return Signature(inputs, outputs, {x: defaults[x] for x in inputs if x in defaults})

    def _find(self, name: str) -> Ref | None:
        """Return an output of the signature or a tensor of the main graph, if `name` is either."""
        if name in self._outputs:
            return self._outputs[name]
        if (ref := graph_ref(name)).node not in self._nodes:
            return None
        if (op := self._nodes[ref.node].op) in resources.HANDLES:
            raise InvalidArgumentError(
                f"outputs: {name!r} is only a handle (op {op}); pick a node that reads it"
            )
        return ref

    def _build(self, builder: BlockBuilder, wanted: dict[str, Ref]) -> dict[str, Tensor]:
        """Build the main block, and return the `wanted` tensors by name."""
        try:
            return dict(zip(wanted, builder.build()[0], strict=False))
        except DataLossError:
            for name, ref in zip(wanted, builder.block.results, strict=False):
                built = builder.built.get(ref.node)
                if name not in self._outputs and built and ref.slot >= len(built.outputs):
                    raise NotFoundError(f"outputs: the model has no tensor {name!r}") from None
            raise

    def _inner_tensor(self, graph: Graph, name: str) -> Tensor:
        """Find a tensor by its whole name, or by what follows the names of the calls around it."""
        ref = graph_ref(name)
        nodes = [x for x in graph.nodes if x.name == ref.node] or [
            x for x in graph.nodes if x.name.endswith(f"/{ref.node}")
        ]
        if len(nodes) > 1:
            names = [x.name for x in nodes[:4]]
            raise InvalidArgumentError(f"outputs: {name!r} could be any of {names}")
        if not nodes or ref.slot >= len(nodes[0].outputs):
            known = [*self._outputs, *(x.name for x in graph.nodes)]
            hint = suggestion(name, known) or f"; its outputs are {list(self._outputs)}"
            raise NotFoundError(f"outputs: the model has no tensor {name!r}{hint}")
        if nodes[0]._def.function_attrs:  # The passes have renumbered and trimmed its results.
            raise InvalidArgumentError(
                f"outputs: {name!r} is a branch or a loop inside a function; pick a node after it"
            )
        return nodes[0].outputs[ref.slot]

    def _extract(self, results: list[Ref]) -> Extract:
        """Cut the graph at the inputs. Any other placeholder that `results` need becomes an input
        too.
        """
        graph_def = self._meta.graph_def
        part = extract(graph_def, results, [x.ref for x in self._inputs.values()])
        fed = set(part.feeds.values())
        for node in part.node:
            if plain_op(node.op) == "Placeholder" and node.name not in fed:
                name = f"{node.name}:0" if node.name in self._inputs else node.name
                self._inputs[name] = _Input(Ref(node.name), None)
                part.feeds[Ref(node.name)] = node.name
        return part

    def _resolved(
        self, part: Extract, results: list[Ref], targets: list[str]
    ) -> tuple[Outline, Block]:
        """Return the outline of `part`, and its main block with the resources resolved."""
        outline = Outline(part, self._parsed.weights, writes=resources.writes)
        results = list(map(part.ref, results))
        for name in [*(x.node for x in results), *targets]:
            if name not in outline.main.names:
                raise InvalidArgumentError(f"its node {name!r} is inside a loop or a branch")
        main = dataclasses.replace(outline.main, results=results)
        return outline, resources.resolve(outline, main, self._unshared_names())

    def _unshared_names(self) -> set[bytes]:
        """Return the shared names that several nodes of a TensorFlow 2 model have.

        TensorFlow 2 distinguishes resources by object identity, so those nodes are different
        resources.
        """
        nodes = self._nodes.values() if self._meta.HasField("object_graph_def") else ()
        counts = Counter(x.attr["shared_name"].s for x in nodes if "shared_name" in x.attr)
        return {name for name, count in counts.items() if count > 1}

    def _initialise(self) -> tuple[Initialiser, dict[str, Array]]:
        """Follow the restore op and the initialiser, and find the values of optional inputs."""
        meta, saver = self._meta, self._meta.saver_def
        files = {graph_ref(x): f"assets/{name}" for x, name in meta_graphs.assets(meta).items()}
        ops = [graph_ref(x) for x in [saver.restore_op_name, *meta_graphs.initialisers(meta)] if x]
        if saver.filename_tensor_name:
            files[graph_ref(saver.filename_tensor_name)] = "variables/variables"
        optional = {
            name: x.ref
            for name, x in self._inputs.items()
            if self._op_of(x) == "PlaceholderWithDefault"
        }
        fed = [ref for ref in files if ref.node in self._nodes]
        part = extract(meta.graph_def, [*ops, *optional.values()], fed)
        outline, main = self._resolved(part, list(optional.values()), [x.node for x in ops])
        slices = None if saver.restore_op_name else meta_graphs.variable_slices(meta)
        initialiser = Initialiser(outline, self._folder, slices)
        paths: dict[str, Lazy] = {
            name: functools.partial(np.array, os.fsencode(self._folder.path_of(files[ref])), object)
            for ref, name in part.feeds.items()
        }
        entries = {entry.name: entry for entry in main.entries}
        # Each op is a separate run, so that the initialiser sees the restored values.
        for op in ops:
            initialiser.run(Block([], needed_by([op.node], entries), []), paths)
        needed = needed_by([ref.node for ref in main.results], entries)
        values = initialiser.run(Block([], needed, main.results), paths)
        defaults = self._stated_defaults()
        for name, value in zip(optional, values, strict=True):
            # A default that depends on other inputs is left out.
            with contextlib.suppress(UnimplementedError):
                defaults.setdefault(name, constant_array(value()))
        return initialiser, defaults

    def _stated_defaults(self) -> dict[str, Array]:
        """Return the default values that the signature itself gives for its inputs."""
        protos = {name: x for name, x in self._signature.defaults.items() if name in self._inputs}
        if sum(map(tensors.repeated_bytes, protos.values())) > limits.REPEATED_BYTES:
            raise ResourceExhaustedError("the defaults of its inputs are too large for its file")
        return {name: constant_array(tensors.read_array(x)) for name, x in protos.items()}

    def _op_of(self, x: _Input) -> str:
        return plain_op(self._nodes[x.ref.node].op)

    def _declared(self, x: _Input) -> Declared:
        """Return the shape of an input's placeholder, or else the shape that the signature gives
        it.
        """
        attrs = self._nodes[x.ref.node].attr
        protos = [x.info.tensor_shape] if x.info and x.info.HasField("tensor_shape") else []
        if self._op_of(x).startswith("Placeholder") and "shape" in attrs:
            protos.insert(0, attrs["shape"].shape)
        for proto in protos:
            if proto.dim or not (proto.unknown_rank or tensors.has_vague_scalars(self._producer)):
                return [dim.size if dim.size >= 0 else dim.name or None for dim in proto.dim]
        return None

    def _dtype(self, name: str) -> DType:
        ref, info = self._inputs[name]
        attrs = self._nodes[ref.node].attr
        own = next((attrs[key].type for key in _TYPE_ATTRS if key in attrs), 0)
        is_placeholder = self._op_of(self._inputs[name]).startswith("Placeholder")
        try:
            return tensors.read_dtype(own if is_placeholder or not info.dtype else info.dtype)
        except UnimplementedError as error:
            raise UnimplementedError(f"input {name!r}: {error}") from None

    def _add_input(self, name: str, shape: Shape, defaults: dict[str, Array]) -> Tensor:
        dtype, node = self._dtype(name), name or "input"
        if name in defaults and defaults[name].dtype == dtype:
            with contextlib.suppress(InvalidArgumentError):
                shape.merge(Shape(defaults[name].shape))
                default = constant(defaults[name], name=f"{node}/default")
                return placeholder_with_default(default, shape, name=node)
        defaults.pop(name, None)  # The default does not fit the input's dtype or shape.
        return placeholder(dtype, shape, name=node)


def _named(output: Tensor, name: str) -> Tensor:
    """Give an output's node the signature's name for it, as an input's node has its name."""
    return output if output.name == f"{name}:0" else identity(output, name=name or "output")


def _keeping_state(inner: Tensor, effects: Sequence[Node]) -> Tensor:
    """Make a tensor inside a call wait for the call's effects, if the tensor depends on a variable.

    Otherwise the writes that follow the tensor would be dropped, and the variable would never
    change.
    """
    if not any(node.op == CELL for node in nodes_needed_by([inner], [], set())):
        return inner
    with scope_with(control_inputs=controls(effects)):
        return identity(inner, name=f"{inner.node.name}/result")
