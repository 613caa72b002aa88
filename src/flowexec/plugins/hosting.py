"""This module defines the Python kernels that call a plugin's kernels."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from flowexec.core.errors import OpError, UnimplementedError
from flowexec.core.ops.context import ComputeContext, ConstructionContext
from flowexec.core.ops.kernel import AsyncOpKernel, OpKernel, PluginKernel, Script, ScriptedLink
from flowexec.core.ops.op_def import arg_dtypes
from flowexec.core.system import cpython
from flowexec.core.types.dtypes import Array
from flowexec.plugins import bridge
from flowexec.plugins.completions import COMPLETIONS
from flowexec.plugins.describing import describe

_EXPENSE_UNSTATED = -1

# This maps the id of each constant that a kernel has read to its aligned copy, for as long as the
# constant lives.
_frozen_constants: dict[int, Array] = {}


def kernel_class(runtime: bridge.Runtime, registration: Any, takes_strings: bool) -> type[OpKernel]:
    """Return a new kernel class that is bound to one registration in a library."""
    base = _AsyncKernel if registration.start else _SyncKernel
    members = {"_runtime": runtime, "_registration": registration, "_takes_strings": takes_strings}
    return type(base.__name__, (base,), members)


class _Kernel(OpKernel):
    """The owner of the plugin's kernel for one node, which lives at `_address` in the runtime."""

    _runtime: ClassVar[bridge.Runtime]
    _registration: ClassVar[Any]
    _takes_strings: ClassVar[bool]
    # A plugin's kernel checks its own inputs, since TensorFlow runs no shape function in a step.
    _checks_its_inputs = True

    def __init__(self, ctx: ConstructionContext) -> None:
        op, attrs = ctx._op, ctx._attrs
        has_strings = any(dtype.hasobject for dtype in arg_dtypes(op.inputs + op.outputs, attrs))
        if has_strings and not self._takes_strings:
            raise UnimplementedError(
                "a kernel in the C API cannot take or give strings or objects; one in C++ can take"
                " and give strings"
            )
        self._node = describe(ctx.node_name, op, attrs)  # The runtime reads it until `close`.
        self._address: int = self._runtime.create(self._registration, self._node)

    def freeze(self, inputs: Sequence[Array], constants: Sequence[Array | None]) -> list[Array]:
        return [self._frozen(x, constant) for x, constant in zip(inputs, constants, strict=True)]

    def _frozen(self, array: Array, constant: Array | None) -> Array:
        """Return an input as an array that nothing can change. A constant is copied only once."""
        if array.dtype.hasobject:  # The runtime copies the strings themselves, in each call.
            return array.copy()
        if constant is None:
            return self._runtime.freeze(array, array.nbytes)  # type: ignore[no-any-return]
        if (frozen := _frozen_constants.get(id(constant))) is None:
            frozen = self._runtime.freeze(constant, constant.nbytes)
            if frozen is not constant:  # Otherwise the entry would keep its own constant alive.
                _frozen_constants[id(constant)] = frozen
                weakref.finalize(constant, _frozen_constants.pop, id(constant), None)
        return frozen

    def close(self) -> None:
        self._runtime.destroy(self._address)


class _SyncKernel(_Kernel, PluginKernel):
    def __init__(self, ctx: ConstructionContext) -> None:
        super().__init__(ctx)
        expense = ctypes.c_int.from_address(self._address).value
        self.expensive, self.is_measured = expense == 1, expense == _EXPENSE_UNSTATED
        self.call = cpython.builtin_function(self._runtime.compute_method, self._address)

    def script(
        self, links: Sequence[ScriptedLink], input_count: int, outputs: Sequence[int]
    ) -> Script | None:
        if any(link.kernel._runtime is not self._runtime for link in links):
            return None
        return _write_script(self._runtime, links, input_count, outputs)


class _AsyncKernel(_Kernel, AsyncOpKernel):
    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        def finish(call: int) -> None:
            try:
                for index, output in enumerate(self._runtime.finish(call)):
                    ctx.set_output(index, output)
            except (OpError, MemoryError) as error:
                ctx.fail(error.with_traceback(None))
            done()

        call: Any = ctx._call
        inputs = self.freeze(call.inputs, call.unit.constants)
        if ctx.cancelled:  # The caller may have returned, and changed a feed before it was copied.
            done()
            return
        token, pipe = COMPLETIONS.listen(finish, ctx._call.fail)
        try:
            ended = self._runtime.start(self._address, ctx.step_id, inputs, token, pipe)
        except (OpError, MemoryError):
            COMPLETIONS.forget(token)
            raise
        if ended:
            COMPLETIONS.forget(token)
            finish(ended)


def _write_script(
    runtime: bridge.Runtime, links: Sequence[ScriptedLink], input_count: int, outputs: Sequence[int]
) -> Script:
    """Return a function that runs a chain of kernels in one call into the runtime.

    runtime/scripts.c gives the format of the script. Every link's kernel must belong to `runtime`.
    """
    read_as: dict[int, int] = {}  # This maps each slot that is read to its dtype code.
    # This has the NumPy dtype of each slot that a link fills.
    made_as: list[Any] = [None] * input_count
    body, widest = [], 0
    for kernel, reads, shapes, dead in links:
        node = kernel._node
        read_as.update((slot, node.inputs.slots[i].dtype) for i, slot in enumerate(reads))
        made_as += [node.outputs.slots[i].numpy_dtype for i in range(len(shapes))]
        sizes = [word for shape in shapes for word in (len(shape), *shape)]
        body += [kernel._address, *reads, *sizes, len(dead), *dead]
        widest = max(widest, len(reads) + len(shapes))
    words = [
        *(input_count, len(made_as), len(links), len(outputs)),
        *(read_as[slot] for slot in range(input_count)),
        *body,
        *(word for slot in outputs for word in (slot, id(made_as[slot]))),
    ]
    script = (ctypes.c_int64 * len(words))(*words)
    return lambda step_id, inputs, failures, reached: runtime.run_script(
        script, step_id, inputs, failures, widest, reached
    )
