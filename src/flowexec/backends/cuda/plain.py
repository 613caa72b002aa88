"""Fitting the plain kernels to a GPU, for the nodes that are not compiled and for calls that fail.

CuPy compiles its kernels to read and write float32 subnormals as zero, and has no setting against
it. It never does that to float64. So arithmetic on float32, and on bfloat16, which has the same
range, is done in float64 between two conversions of our own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowexec.backends.support import data_dtypes
from flowexec.compiler.ir import Instruction
from flowexec.core.dtypes import Array, DType, name_of
from flowexec.core.kernel import StaticShapes
from flowexec.devices import CPU, find_gpu
from flowexec.devices.gpu import Gpu
from flowexec.devices.uploads import Uploads
from flowexec.kernels.on_gpu import COPYING, IN_OWN_DTYPE

_FLOAT64, _UINT16 = np.dtype(np.float64), np.dtype(np.uint16)


def fit_to_gpu(instruction: Instruction, uploads: Uploads) -> None:
    """Change the kernel of a built-in instruction whose inputs are settled."""
    plain, gpu = instruction.builtin, find_gpu(instruction.kernel.device)
    assert plain is not None
    places = zip(instruction.inputs, instruction.input_devices(), strict=True)
    # A compiled call takes these from the host as they are, so no instruction copies them.
    brought = {
        index: functools.partial(uploads.get, gpu.name) if x.constant is not None else gpu.upload
        for index, (x, device) in enumerate(places)
        if x.device == CPU != device
    }
    stand_ins, convert = _stand_ins(instruction, gpu)
    results = [x.dtype for x in instruction.outputs]

    def bind(xp: Any, attrs: Mapping[str, Any], shapes: StaticShapes) -> Callable[..., Any]:
        if xp is np or not (brought or stand_ins):
            return plain.bind(xp, attrs, shapes)
        changed = {
            k: stand_ins.get(name_of(x), x) for k, x in attrs.items() if isinstance(x, np.dtype)
        }
        fn = plain.bind(xp, {**attrs, **changed}, shapes)

        def changed_to(dtype: DType, x: Array) -> Array:
            return x if x.dtype == dtype or not gpu.owns(x) else convert(x, dtype)

        def run(*inputs: Array, **keywords: Any) -> Any:
            arrays = [brought[i](x) if i in brought else x for i, x in enumerate(inputs)]
            arrays = [changed_to(stand_ins.get(name_of(x.dtype), x.dtype), x) for x in arrays]
            made = fn(*arrays, **keywords)
            if plain.gives_several:
                return list(map(changed_to, results, made))
            return changed_to(results[0], made) if results else made

        return run

    instruction.builtin = dataclasses.replace(plain, bind=bind)


def _stand_ins(
    instruction: Instruction, gpu: Gpu
) -> tuple[Mapping[str, DType], Callable[[Array, DType], Array]]:
    """Return the dtype that its kernel gets in the place of others, and the way there and back."""
    name, dtypes = instruction.op.name, data_dtypes(instruction)
    if name in IN_OWN_DTYPE:
        return {}, gpu.converted
    if name in COPYING:  # CuPy's support for bfloat16 is new, and a copy needs only the bits.
        return dict.fromkeys(dtypes & {"bfloat16"}, _UINT16), lambda x, dtype: x.view(dtype)
    return dict.fromkeys(dtypes & {"float32", "bfloat16"}, _FLOAT64), gpu.converted
