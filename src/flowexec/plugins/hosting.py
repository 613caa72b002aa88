"""The Python kernels that stand for native ones."""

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
from flowexec.plugins.completions import NEWS
from flowexec.plugins.describing import describe
from flowexec.plugins.scripts import write_script

_EXPENSE_UNSTATED = -1

# The aligned copy of each constant that a kernel has read, by the constant's id, while that lives.
_frozen_constants: dict[int, Array] = {}


def kernel_class(runtime: bridge.Runtime, registration: Any, takes_strings: bool) -> type[OpKernel]:
    base = _AsyncKernel if registration.start else _SyncKernel
    members = {"_runtime": runtime, "_registration": registration, "_takes_strings": takes_strings}
    return type(base.__name__, (base,), members)


class _Kernel(OpKernel):
    _runtime: ClassVar[bridge.Runtime]
    _registration: ClassVar[Any]
    _takes_strings: ClassVar[bool]
    # As on TensorFlow, which runs no shape function in a step.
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
        if array.dtype.hasobject:  # The runtime copies the strings themselves, in each call.
            return array.copy()
        if constant is None:
            return self._runtime.freeze(array, array.nbytes)  # type: ignore[no-any-return]
        if (frozen := _frozen_constants.get(id(constant))) is None:
            frozen = self._runtime.freeze(constant, constant.nbytes)
            if frozen is not constant:  # Or the entry would keep its own key alive.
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
        return write_script(self._runtime, links, input_count, outputs)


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
        if ctx.cancelled:  # The caller may have left, and reused a feed before it was copied.
            done()
            return
        token, pipe = NEWS.listen(finish, ctx._call.fail)
        try:
            ended = self._runtime.start(self._address, ctx.step_id, inputs, token, pipe)
        except (OpError, MemoryError):
            NEWS.forget(token)
            raise
        if ended:
            NEWS.forget(token)
            finish(ended)
