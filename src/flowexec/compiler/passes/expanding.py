"""These rewrite rules expand an op into elementwise ops, so that loops can fuse it.

The emitted instructions round as the op's own kernel does. Each keeps the op's node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

import numpy as np

from flowexec.compiler.ir import Instruction, Value
from flowexec.core.ops.kernel import ArrayKernel
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import read_only
from flowexec.devices import device_kind
from flowexec.kernels.nn.channels import channel_axis
from flowexec.kernels.nn.normalization import batch_norm_factors

# This callback adds an instruction to the program, in the place of the one being rewritten.
Emit: TypeAlias = Callable[[Instruction], None]


def expand(devices: Container[str], instruction: Instruction, emit: Emit) -> list[Value] | None:
    """Apply the expansion for the instruction's op, if it has one and runs on one of `devices`."""
    if instruction.kernel.device not in devices:
        return None
    if instruction.op.name.startswith("FusedBatchNorm"):
        return _expand_batch_norm(instruction, emit)
    return _expand_bias_add(instruction, emit) if instruction.op.name == "BiasAdd" else None


def _expand_bias_add(instruction: Instruction, emit: Emit) -> list[Value] | None:
    """Rewrite a channels-first `BiasAdd(x, constant)` to `x + constant[:, None, ...]`."""
    if instruction.attrs["data_format"] != "NCHW" or not (vectors := _per_channel(instruction)):
        return None
    return _emit_chain(instruction, [("AddV2", vectors[0])], emit)


def _expand_batch_norm(instruction: Instruction, emit: Emit) -> list[Value] | None:
    """Rewrite `FusedBatchNorm(x, constants)` in inference to `(x - mean) * factor + offset`."""
    x, *others = instruction.inputs
    is_float32 = all(value.dtype == np.float32 for value in instruction.inputs)
    is_whole = x.shape.rank == len(instruction.attrs["data_format"])
    if instruction.attrs["is_training"] or not (is_float32 and is_whole):
        return None
    if not (vectors := _per_channel(instruction)):
        return None
    scale, offset, mean, variance = vectors
    factors = QUIET.copy().run(
        batch_norm_factors, np, scale, variance, instruction.attrs["epsilon"]
    )
    operations = [("Sub", mean), *[("Mul", factor) for factor in factors], ("AddV2", offset)]
    if not (results := _emit_chain(instruction, operations, emit)):
        return None
    statistics = [*others[2:], *others[2:], _constant(x, np.zeros((), np.float32))]
    return [*results, *statistics][: len(instruction.outputs)]


def _per_channel(instruction: Instruction) -> list[Array] | None:
    """Return the inputs after the first, shaped to broadcast against the first one's channels.

    Return None unless they are constants whose lengths are sure to match.
    """
    x, *others = instruction.inputs
    vectors = [value.constant for value in others if value.constant is not None]
    if x.shape.dims is None or len(vectors) < len(others):
        return None
    axis = channel_axis(instruction.attrs["data_format"]) % len(x.shape.dims)
    if any(vector.shape != (x.shape.dims[axis],) for vector in vectors):
        return None
    return [vector.reshape(-1, *[1] * (len(x.shape.dims) - 1 - axis)) for vector in vectors]


def _emit_chain(
    origin: Instruction, operations: Sequence[tuple[str, Array]], emit: Emit
) -> list[Value] | None:
    """Emit `x = op(x, constant)` for each operation, starting from the first input of `origin`.

    Return the last result. If a user has replaced one of the kernels, emit nothing and return None.
    """
    x, device, chain = origin.inputs[0], origin.kernel.device, []
    for name, operand in operations:
        op, attrs = REGISTRY.op(name), {"T": x.dtype}
        kernel = REGISTRY.kernel(op, device_kind(device), attrs, origin.node._generation)
        if not isinstance(kernel.implementation, ArrayKernel):
            return None
        if kernel.device != device:
            kernel = dataclasses.replace(kernel, device=device)
        emitted = Instruction(origin.node, kernel, [x, _constant(x, operand)], origin.after)
        emitted.op, emitted.attrs = op, attrs
        emitted.outputs = [x := Value(origin.outputs[0].tensor, emitted)]
        chain.append(emitted)
    for emitted in chain:
        emit(emitted)
    return [x]


def _constant(named_after: Value, array: Array) -> Value:
    return Value(named_after.tensor, None, read_only(array))
