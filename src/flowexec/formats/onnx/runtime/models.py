"""This module implements `fx.onnx_op`, which defines the op of a model and returns its builder."""

from __future__ import annotations

import functools
import keyword
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowexec.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
    suggestion,
)
from flowexec.core.ops.kernel import FunctionKernel, KernelDef
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.recipes import RECIPES
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.ops.specs import ArgDef
from flowexec.core.types.dtypes import canonical_name
from flowexec.formats.onnx.runtime import sessions
from flowexec.formats.onnx.runtime.external_data import detached
from flowexec.formats.onnx.runtime.files import Model, OnnxFile, read_onnx
from flowexec.formats.onnx.runtime.shapes import ShapeRule, take_claims
from flowexec.formats.sources import naming
from flowexec.graph.node import builder_error
from flowexec.graph.user_ops import OpBuilder

# The absolute paths from which each model was read, oldest first, by the model's digest.
_paths: dict[str, dict[Path, None]] = {}


def onnx_op(path: str | os.PathLike[str]) -> OpBuilder:
    """Return a builder of nodes that each run the ONNX model at `path`. This needs
    `flowexec[onnx]`.

    Call the builder with the model's inputs, by position or by name. It returns a tensor, or a
    tuple of several. The op is named after the model's content, so call `onnx_op` before `fx.load`
    reads a graph that has such a node. The model is freed with the last builder and graph that use
    it.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"give the path of an ONNX model, not {reprlib.repr(path)}")
    with naming(path, "load"):
        sessions.runtime()
        file = read_onnx(Path(path))
        remake = functools.partial(_reopen, file.digest)
        op = REGISTRY.add_transient_op(_op_name(file), lambda: _open(file), remake)
    paths, absolute = _paths.setdefault(file.digest, {}), Path(path).absolute()
    paths.pop(absolute, None)
    paths[absolute] = None
    return _OnnxBuilder(op, Path(path).stem)


class _OnnxBuilder(OpBuilder):
    """A builder of nodes that run one model. It takes the inputs by position or name, and `name=`.

    An input that is called `name`, or whose name is a Python keyword, takes a trailing underscore.
    Pass any other name that is not an identifier as `**{"input:0": x}`.
    """

    def __init__(self, op: OpDef, node_name: str) -> None:
        super().__init__(op.name)
        self._node_name = node_name
        self._kept_alive = op

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the session, which cannot be pickled. A copy finds its op by name."""
        return {"_op": self._op, "_node_name": self._node_name}

    def __call__(self, /, *inputs: Any, name: str | None = None, **by_name: Any) -> Any:
        name = self._node_name if name is None else name
        try:
            operands = self._in_order(inputs, by_name)
        except InvalidArgumentError as error:
            raise builder_error(error, self._op, name) from None
        return super().__call__(*operands, name=name)

    def _in_order(self, inputs: tuple[Any, ...], by_name: Mapping[str, Any]) -> list[Any]:
        names = [arg.name for arg in self._definition().inputs]
        if len(inputs) > len(names):
            raise InvalidArgumentError(f"the model's inputs are {names}, but it got {len(inputs)}")
        given = dict(zip(names, inputs, strict=False))
        spellings = {f"{x}_": x for x in names if x == "name" or keyword.iskeyword(x)}
        for word, operand in by_name.items():
            if (key := word if word in names else spellings.get(word)) is None:
                hint = suggestion(word, names) or f"; its inputs are {names}"
                raise InvalidArgumentError(f"the model has no input {word!r}{hint}")
            if key in given:
                raise InvalidArgumentError(f"input {key!r} is given twice")
            given[key] = operand
        if missing := [x for x in names if x not in given]:
            raise InvalidArgumentError(f"the model's inputs are {names}, but it lacks {missing}")
        return [given[x] for x in names]

    def __repr__(self) -> str:
        op = self._definition()
        inputs, outputs = (
            ", ".join(f"{arg.name}: {arg.dtype_name}" for arg in args)
            for args in (op.inputs, op.outputs)
        )
        return f"<builder of ONNX model {self._node_name}({inputs}) -> {outputs}>"


def _op_name(file: OnnxFile) -> str:
    return f"OnnxModel_{file.digest[:32]}"


def _read_again(digest: str) -> OnnxFile:
    """Read a model from any of its paths that still has the same content."""
    errors = []
    for path in reversed(list(_paths[digest])):
        try:
            with naming(path, "reread the ONNX model"):
                if (file := read_onnx(path)).digest == digest:
                    return file
                raise FailedPreconditionError("it has changed since fx.onnx_op read it")
        except OpError as error:
            errors.append(error)
    raise type(errors[0])(f"{errors[0]}; call fx.onnx_op on a copy of the model as it was")


def _reopen(digest: str) -> OpDef:
    return _open(_read_again(digest))


def _open(file: OnnxFile) -> OpDef:
    """Define a model's op, and tell the cluster how to send it."""
    op, name = _define(file), _op_name(file)
    RECIPES[op] = functools.partial(_recipe, file.digest)
    assert op.own_kernel is not None
    RECIPES[op.own_kernel] = lambda: (getattr, (REGISTRY.op(name), "own_kernel"))
    return op


def _recipe(digest: str) -> tuple[Any, ...]:
    """Return the function and arguments that define a model's op on a cluster's worker.

    The file is read again for this, so that only a process that uses a cluster holds the model
    twice.
    """
    file = _read_again(digest)
    return _define_copy, (file.model.SerializeToString(), *file[1:])


def _define_copy(model: bytes, *rest: Any) -> OpDef:
    return _define(OnnxFile(Model.FromString(model), *rest))


def _define(file: OnnxFile) -> OpDef:
    """Open a session for a model, and return an op whose kernel runs that session."""
    name, claims = _op_name(file), take_claims(file.model)
    with detached(file) as folder:
        session = sessions.open_session(file.model.SerializeToString(), file.external_data, folder)
    inputs = tuple(ArgDef(x.name, _dtype_name("input", x)) for x in session.get_inputs())
    outputs: dict[str, ArgDef] = {}
    for output in session.get_outputs():
        # A saved graph refers to an output by this name, between colons.
        word = re.sub(r"^(?=\d)|\W", "_", output.name)
        while word in outputs:
            word += "_"
        outputs[word] = ArgDef(word, _dtype_name("output", output))
    names = [arg.name for arg in inputs]
    shape_fn = ShapeRule(file.model, names, claims, sessions.session_for_shapes)
    kernel = FunctionKernel(functools.partial(sessions.compute, session, names), expensive=True)
    own_kernel = KernelDef(name, kernel, module=__name__)
    return OpDef(
        name, inputs, (*outputs.values(),), {}, __name__, shape_fn=shape_fn, own_kernel=own_kernel
    )


def _dtype_name(role: str, argument: Any) -> str:
    match = re.fullmatch(r"tensor\((\w+)\)", argument.type)
    # ONNX Runtime does not exchange bfloat16 with NumPy.
    if match and (name := canonical_name(match[1])) and name != "bfloat16":
        return name
    if match:
        hint = "that dtype is not supported; export the model with a Cast there"
    else:
        hint = "only tensors are supported; export the model without it"
        hint += " (in skl2onnx, with the option zipmap=False)" * ("map(" in argument.type)
    raise UnimplementedError(f"its {role} {argument.name!r} is a {argument.type}, and {hint}")
