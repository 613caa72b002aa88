"""Adapt the plain kernels to a GPU, for the nodes that are not compiled and for declined calls.

CuPy compiles its kernels to flush float32 subnormals to zero, and has no setting against that. So
they must do no arithmetic on float32, nor on bfloat16, which has the same range. An elementwise op
gets a generated kernel instead. Any other op computes in float64, between two generated
conversions.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowexec.backends.cuda import maps
from flowexec.backends.cuda.kernel import with_index_types
from flowexec.backends.support import data_dtypes, has_kernels_for
from flowexec.compiler.backend import Form
from flowexec.compiler.ir import Instruction
from flowexec.compiler.spec import Formula, LoopSpec
from flowexec.core.ops.emitter import FusionRule
from flowexec.core.ops.kernel import ArrayKernel, StaticShapes
from flowexec.core.ops.lowering import AbstractArray
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.types.dtypes import Array, DType, name_of
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape
from flowexec.devices import CPU, find_gpu
from flowexec.devices.gpu import Gpu
from flowexec.devices.uploads import Uploads
from flowexec.kernels.math.accumulating import finite_range
from flowexec.kernels.on_gpu import COPYING, IN_OWN_DTYPE

_FLUSHED = frozenset({"float32", "bfloat16"})
_PRODUCTS = "MatMul", "BatchMatMul", "BatchMatMulV2", "Conv2D", "Conv3D"
# All of a kernel's arguments must fit in 4 KiB.
_MOST_INPUTS = 8

_Function = Callable[..., Any]


def fit_to_gpu(instruction: Instruction, uploads: Uploads) -> None:
    """Adapt the kernel of a built-in instruction, whose inputs already have their devices."""
    plain, gpu = instruction.builtin, find_gpu(instruction.kernel.device)
    assert plain is not None
    places = zip(instruction.inputs, instruction.input_devices(), strict=True)
    # No instruction copies these inputs, since a compiled call takes them from the host.
    uploaders = {
        index: functools.partial(uploads.get, gpu.name) if x.constant is not None else gpu.upload
        for index, (x, device) in enumerate(places)
        if x.device == CPU != device
    }

    def bind(xp: Any, attrs: Mapping[str, Any], shapes: StaticShapes) -> _Function:
        if xp is np:
            return plain.bind(xp, attrs, shapes)
        fn = _Fitter(instruction, plain, gpu, shapes).function()

        def run(*inputs: Array, **keywords: Any) -> Any:
            return fn(
                *[uploaders[i](x) if i in uploaders else x for i, x in enumerate(inputs)],
                **keywords,
            )

        return run if uploaders else fn

    instruction.builtin = dataclasses.replace(plain, bind=bind)


class _Fitter:
    """The chooser of a way to run one plain kernel on a GPU without flushing subnormals."""

    def __init__(
        self, instruction: Instruction, plain: ArrayKernel, gpu: Gpu, shapes: StaticShapes
    ) -> None:
        self._instruction, self._plain, self._gpu, self._shapes = instruction, plain, gpu, shapes
        self._name, self._results = instruction.op.name, [x.dtype for x in instruction.outputs]

    def function(self) -> _Function:
        """Return the function that computes the instruction from arrays on the GPU."""
        instruction, flushed = self._instruction, data_dtypes(self._instruction) & _FLUSHED
        unchanged = self._plain.bind(self._gpu.xp, instruction.attrs, self._shapes)
        if not flushed or self._name in IN_OWN_DTYPE:
            return unchanged
        if self._name in COPYING:  # CuPy's support for bfloat16 is new, and a copy needs only bits.
            bits = {"bfloat16": np.dtype(np.uint16)}
            return self._in_other_dtypes(bits, _viewed) if "bfloat16" in flushed else unchanged
        rule = self._plain.fusion and self._plain.fusion(instruction.attrs)
        is_short = len(instruction.inputs) <= _MOST_INPUTS
        if rule and is_short and has_kernels_for(instruction, Form.ELEMENTWISE):
            return self._as_one_kernel(rule)
        in_float64 = self._in_other_dtypes(
            dict.fromkeys(flushed, np.dtype(np.float64)), self._converted
        )
        if self._name in _PRODUCTS and flushed == {"float32"}:
            return lambda a, b: (unchanged if self._goes_to_cublas(a, b) else in_float64)(a, b)
        return in_float64

    def _goes_to_cublas(self, a: Array, b: Array) -> bool:
        """Return whether CuPy calls cuBLAS. It does not for two vectors or one-channel filters."""
        if self._name.startswith("Conv"):
            return 1 not in b.shape[-2:-1]
        return any(x.size > max(x.shape, default=1) for x in (a, b))

    def _converted(self, x: Array, dtype: DType) -> Array:
        if self._name.startswith("MaxPool") and x.dtype == np.float64:
            # Max pooling starts from the lowest finite value of the original dtype.
            x = self._gpu.xp.maximum(x, float(finite_range(dtype)[0]))
        return self._gpu.converted(x, dtype)

    def _in_other_dtypes(
        self, stand_ins: Mapping[str, DType], convert: Callable[[Array, DType], Array]
    ) -> _Function:
        """Return the kernel with each dtype replaced by its stand-in, converting in and out."""

        def changed(x: Any) -> Any:
            return stand_ins.get(name_of(x), x) if isinstance(x, np.dtype) else x

        def cast_to(dtype: DType, x: Array) -> Array:
            return x if x.dtype == dtype or not self._gpu.owns(x) else convert(x, dtype)

        attrs = {name: changed(x) for name, x in self._instruction.attrs.items()}
        fn = self._plain.bind(self._gpu.xp, attrs, self._shapes)

        def run(*inputs: Array, **keywords: Any) -> Any:
            made = fn(*[cast_to(changed(x.dtype), x) for x in inputs], **keywords)
            if self._plain.gives_several:
                return list(map(cast_to, self._results, made))
            return cast_to(self._results[0], made)

        return run

    def _as_one_kernel(self, rule: FusionRule) -> _Function:
        """Return a function that runs an elementwise rule as one generated kernel."""
        instruction, gpu, [dtype] = self._instruction, self._gpu, self._results
        dtypes = [x.dtype for x in instruction.inputs]
        formula = Formula(rule, len(dtypes))
        scalars = formula.scalars(dtypes)
        spec = LoopSpec.of_one(formula, dtypes, dtype, [x.dtype for x in scalars])

        def run(*inputs: Array) -> Any:
            # The kernel broadcasts all that it can, which is more than some ops allow.
            instruction.infer([Facts(x.dtype, Shape(x.shape)) for x in inputs])
            result = gpu.xp.empty(np.broadcast_shapes(*[x.shape for x in inputs]), dtype)
            views = [_abstract(gpu.xp.broadcast_to(x, result.shape)) for x in inputs]
            launch = maps.loop(spec, views, scalars, [_abstract(result)])
            words = np.array([launch.blocks, *launch.words], np.int64)
            gpu.launch(with_index_types(launch.source, True), int(words[0]), words[1:])
            return result

        return run


def _viewed(x: Array, dtype: DType) -> Array:
    return x.view(dtype)


def _abstract(x: Any) -> AbstractArray:
    return AbstractArray(Buffer(x.data.ptr, x.nbytes), x.dtype, x.shape, x.strides)
