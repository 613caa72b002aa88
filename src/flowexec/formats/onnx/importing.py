"""This module is the reader that `fx.load_model` uses for an ONNX model."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from flowexec.core.errors import DataLossError, NotFoundError, UnimplementedError, suggestion
from flowexec.core.types.dtypes import DType, as_dtype
from flowexec.core.types.shapes import UNKNOWN
from flowexec.formats.graph_def import limits
from flowexec.formats.importing.interfaces import keep_only
from flowexec.formats.importing.obstacles import stand_in_op
from flowexec.formats.onnx.bodies import Body, read_function, read_graph, read_opsets
from flowexec.formats.onnx.converting import BLOCKED, Converter, Job
from flowexec.formats.onnx.reading import DAMAGED, ModelFiles
from flowexec.formats.onnx.weights import Weight, read_dtype
from flowexec.formats.signatures import Declared, Request, Signature, input_shapes
from flowexec.formats.sources import Source
from flowexec.graph.building import add_node, build, current_graph
from flowexec.graph.node import Origin
from flowexec.graph.subgraph import set_origin
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.sources import placeholder

# Each node counts several times toward the budget, since it may expand to a whole ONNX function.
_NODES_PER_ENTRY = 8


def read_model(source: Source, request: Request) -> Signature:
    """Add the nodes that the outputs need to the graph in scope, and return the signature."""
    if request.signature is not None:
        raise NotFoundError("an ONNX model has no signatures; pick its tensors with outputs=")
    with ModelFiles(source) as files:
        model = files.parse()
        main = read_graph(model.graph, files)
        functions = {
            (x.domain, x.name, x.overload): read_function(x, files) for x in model.functions
        }
        count = len(main.entries) + sum(len(x.body.entries) for x in functions.values())
        job = Job(files, functions, limits.Budget(_NODES_PER_ENTRY * count))
        wanted = _wanted(main, request.outputs)
        # Older exporters list every weight among the inputs.
        declared = {x.name: x.type for x in model.graph.input if x.name not in main.weights}
        inputs = _inputs(declared, request, job)
        arguments = {name: _argument(inputs.get(name)) for name in declared}
        results = Converter(job, read_opsets(model.opset_import)).build(main, arguments, wanted)
        outputs = {name: _output(name, x, job) for name, x in zip(wanted, results, strict=True)}
    if job.obstacles:
        outputs = _with_stand_ins(outputs, {x.name: x.type for x in model.graph.output}, job)
    # With the model's own outputs, even unused inputs are kept, as on any other runtime.
    graph = current_graph()
    keep_only(graph, [*outputs.values(), *(inputs.values() if request.outputs is None else ())])
    set_origin(graph.nodes, Origin())
    return Signature({name: x for name, x in inputs.items() if name in graph._by_name}, outputs)


def _wanted(main: Body, names: Sequence[str] | None) -> list[str]:
    """Return the names of the tensors to compute, which are `names` or else the model's outputs."""
    if names is None and not (main.outputs and all(main.outputs)):
        raise DataLossError(DAMAGED)
    known = dict.fromkeys([*main.inputs, *main.weights, *main.producers])
    for name in names or ():
        if name not in known:
            hint = suggestion(name, known) or f"; its outputs are {main.outputs}"
            raise NotFoundError(f"outputs: the model has no tensor {name!r}{hint}")
    return list(dict.fromkeys(names or main.outputs))


def _inputs(types: Mapping[str, onnx.TypeProto], request: Request, job: Job) -> dict[str, Tensor]:
    """Add a placeholder for each input, and record an obstacle for any of an unsupported type."""
    shapes = input_shapes({name: _declared(x) for name, x in types.items()}, request.shapes)
    inputs = {}
    for name, proto in types.items():
        try:
            inputs[name] = placeholder(_dtype(proto), shapes[name], name=name)
        except UnimplementedError as error:
            job.obstacles[name] = "input", str(error)
    return inputs


def _tensor_type(proto: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """Return the tensor type in `proto`. An optional tensor is treated as a required one."""
    return (proto.optional_type.elem_type if proto.HasField("optional_type") else proto).tensor_type


def _dtype(proto: onnx.TypeProto) -> DType:
    if not (code := _tensor_type(proto).elem_type):
        raise UnimplementedError("only tensors can be a model's inputs and outputs")
    return read_dtype(code)


def _declared(proto: onnx.TypeProto) -> Declared:
    if not _tensor_type(proto).HasField("shape"):
        return None
    return list(map(_declared_size, _tensor_type(proto).shape.dim))


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return str(dim.dim_param) or None


def _argument(x: Tensor | None) -> Any:
    """Return an input as the rules take it, with strings as text. An unsupported input is
    `BLOCKED`.
    """
    if x is None:
        return BLOCKED
    return add_node("fx.ToText", x, name=f"{x.node.name}/text") if x.dtype.hasobject else x


def _output(name: str, value: Any, job: Job) -> Any:
    try:
        if isinstance(value, Weight):
            return value.tensor()
        if isinstance(value, Tensor) or value is BLOCKED:
            return value
        raise UnimplementedError("only tensors can be a model's inputs and outputs")
    except UnimplementedError as error:
        job.obstacles[name] = "output", str(error)
        return BLOCKED


def _with_stand_ins(
    outputs: Mapping[str, Any], types: Mapping[str, onnx.TypeProto], job: Job
) -> dict[str, Tensor]:
    """Add a stand-in for each obstacle, and return the outputs with the blocked ones waiting for
    those.
    """
    graph = current_graph()
    attrs: dict[str, Any] = {"Tout": [], "shapes": [], "original": {}}
    stand_ins = [
        build(stand_in_op(op, why), [[]], attrs, graph._names.free(name))
        for name, (op, why) in job.obstacles.items()
    ]

    def waiting(name: str) -> Tensor:
        dtype = as_dtype("object")
        with contextlib.suppress(KeyError, UnimplementedError):
            dtype = _dtype(types[name])
        with graph.control_dependencies(stand_ins):
            empty, name = np.empty(0, dtype), graph._names.free(name)
            return add_node("PlaceholderWithDefault", empty, shape=UNKNOWN, name=name)

    return {name: waiting(name) if x is BLOCKED else x for name, x in outputs.items()}
