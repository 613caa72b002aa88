"""Say which instructions every back end has kernels for, so that all fuse in the same way."""

from __future__ import annotations

import numpy as np

from flowexec.backends import checks
from flowexec.compiler.backend import Form
from flowexec.compiler.ir import Instruction
from flowexec.core.types.dtypes import ALL, FLOATS, INTEGERS, DType, accumulator, name_of

NARROW_INTEGERS = frozenset({"int8", "uint8", "int16", "uint16"})
LOOP_DTYPES = FLOATS | NARROW_INTEGERS | {"int32", "int64", "bool"}
# A copy takes elements of up to 8 bytes.
MOVABLE = ALL - {"complex128", "object"}


def computed_in(dtype: DType) -> DType:
    """Return the dtype that kernels compute in. Numbers of 8 or 16 bits are widened to 32."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else accumulator(dtype)


def data_dtypes(instruction: Instruction) -> set[str]:
    """Return the dtype names of the outputs, and of the inputs other than axes and shapes."""
    inputs = zip(instruction.inputs, instruction.host_input_mask(), strict=True)
    data = [x for x, is_host_input in inputs if not is_host_input]
    return {name_of(x.dtype) for x in data + instruction.outputs}


def has_kernels_for(instruction: Instruction, form: Form) -> bool:
    """Return whether the instruction can be compiled in `form`, which is not control flow."""
    if form is Form.SIZES or (form is Form.LAYER and checks.has_rule(instruction)):
        return True
    dtypes = data_dtypes(instruction)
    if form is Form.ELEMENTWISE:
        return dtypes <= LOOP_DTYPES and not _is_left_to_ml_dtypes(instruction)
    if form is Form.ROWS:
        return dtypes <= FLOATS | NARROW_INTEGERS
    if instruction.lowering_kind == "sum":
        return dtypes <= FLOATS or instruction.op.name == "fx.MatMulInteger"
    return instruction.lowering_kind is not None and dtypes <= MOVABLE


def _is_left_to_ml_dtypes(instruction: Instruction) -> bool:
    """Return whether the instruction is a bfloat16 cast on which releases of ml-dtypes disagree.

    They differ in whether a value that float32 cannot hold is rounded once or twice, and in what
    becomes of a value that is out of an integer's range.
    """
    if instruction.op.name != "Cast":
        return False
    source, target = (name_of(instruction.attrs[x]) for x in ("SrcT", "DstT"))
    if target == "bfloat16":
        return source in ("float64", "int32", "int64")
    return source == "bfloat16" and target in INTEGERS
