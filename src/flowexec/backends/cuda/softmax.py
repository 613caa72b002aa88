"""Softmax with its elementwise steps as kernels of our own.

CuPy's `exp` and `divide` would make 0 of a float32 share below 1e-38, and so -inf of its logarithm.
This also takes one pass fewer over the data.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.compiler.ir import Instruction, Program
from flowexec.core.dtypes import Array
from flowexec.devices import CPU, find_gpu
from flowexec.devices.elementwise import ElementwiseKernel, KernelSource

_FLOAT32 = np.dtype("float32")
_RAISE = KernelSource((_FLOAT32, _FLOAT32), (), _FLOAT32, "out = expf(in0 - in1);")
_DIVIDE = KernelSource((_FLOAT32, _FLOAT32), (), _FLOAT32, "out = in0 / in1;")


def replace_softmaxes(program: Program) -> None:
    for x in program.instructions:
        if x.node.op == "Softmax" and x.kernel.device != CPU and x.node._attrs["T"] == _FLOAT32:
            _replace(x)


def _replace(instruction: Instruction) -> None:
    if (plain := instruction.builtin) is None:
        return
    gpu = find_gpu(instruction.kernel.device)
    raise_, divide = ElementwiseKernel(gpu, _RAISE), ElementwiseKernel(gpu, _DIVIDE)

    def softmax(logits: Array) -> Array:
        last = range(logits.ndim)[-1]  # This refuses a scalar.
        if not logits.size:
            return logits.copy()
        raised = raise_([logits, logits.max(last, keepdims=True)], ())
        return divide([raised, raised.sum(last, keepdims=True)], ())

    def bind(xp: Any, *node: Any) -> Callable[..., Any]:
        return plain.bind(xp, *node) if xp is np else softmax

    instruction.builtin = dataclasses.replace(plain, bind=bind)
