"""This module defines the forms that a kernel can take, and `KernelDef`, which ties one to an op.

Users write an `OpKernel`, an `AsyncOpKernel`, or a function that becomes a `FunctionKernel`. Most
built-in ops have an `ArrayKernel`, and an op in C or C++ may have a `PluginKernel`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from flowexec.core.ops.context import ComputeContext, ConstructionContext
from flowexec.core.ops.control import ControlKernel
from flowexec.core.ops.emitter import FusionRule, RowFusion
from flowexec.core.ops.lowering import Lowering
from flowexec.core.ops.policies import Policies
from flowexec.core.types import dtypes
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape


class OpKernel:
    """The base class of a kernel whose call ends when `compute` returns.

    `compute` may be a `def` or an `async def`. One instance serves a node for the life of a
    session, so concurrent steps share it. Set `expensive = True` on a `def` kernel that blocks or
    computes for long, so that it can move to a thread.
    """

    expensive: bool = False
    # If this is True, the kernel gets to reject bad shapes with its own message before the shape
    # function does.
    _checks_its_inputs = False

    def __init__(self, ctx: ConstructionContext) -> None:
        """Read attrs and acquire what the kernel needs."""

    def compute(self, ctx: ComputeContext) -> Any:
        """Read the inputs from `ctx`, and set every output."""
        raise NotImplementedError

    def close(self) -> Any:
        """Release what `__init__` acquired.

        This is called once, after the last call has ended. It may be an `async def`.
        """


class AsyncOpKernel(OpKernel):
    """The base class of a callback kernel, whose call ends when it calls `done`."""

    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        """Start the work. Once every output is set, call `done()`, now or later, on any thread."""
        raise NotImplementedError


class ScriptedLink(NamedTuple):
    """One kernel of a chain of C or C++ kernels that runs as a single call, a `Script`.

    Values are passed in numbered slots: first the chain's inputs, and then the outputs of each link
    in turn. `kernel` is a `PluginKernel`, `reads` are the slots of its inputs, and `shapes` are the
    shapes that its outputs must have. The slots in `dead` are emptied after it has run.
    """

    kernel: Any
    reads: Sequence[int]
    shapes: Sequence[tuple[int, ...]]
    dead: Sequence[int]


# A script is called as `script(step_id, inputs, failures, reached)`, and returns the chain's
# outputs. It sets the `c_int64` `reached` to the number of links that ran as expected.
Script: TypeAlias = Callable[[int, list[Array], list[Any], Any], list[Array]]


class PluginKernel(OpKernel):
    """A synchronous kernel in C or C++, which is called directly to save the cost of a context.

    `call(step_id, inputs)` returns read-only outputs of the right dtypes. If `is_measured` is true,
    the kernel has not declared whether it is expensive, so the scheduler times it to find out.
    """

    call: Callable[[int, list[Array]], list[Array]]
    is_measured: bool

    def freeze(self, inputs: Sequence[Array], constants: Sequence[Array | None]) -> list[Array]:
        """Return the inputs as aligned arrays that nothing can change, copying them if necessary.

        `constants` has an entry for each input: its value if that is the same in every step, and
        otherwise None.
        """
        raise NotImplementedError

    def script(
        self, links: Sequence[ScriptedLink], input_count: int, outputs: Sequence[int]
    ) -> Script | None:
        """Return one function that runs a chain, of which this kernel is the first link.

        Return None if the links come from more than one library.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FunctionKernel:
    """The kernel of an op that `@fx.op` defined, which is the decorated function."""

    fn: Callable[..., Any]
    expensive: bool


class StaticShapes(NamedTuple):
    """The inferred shapes of a node's first input and first output."""

    input: Shape = UNKNOWN
    output: Shape = UNKNOWN


@dataclass(frozen=True, eq=False)
class ArrayKernel:
    """The kernel of a built-in op: a trusted function from arrays to arrays, with no context.

    `bind(xp, attrs, shapes)` returns that function for one node, on the array namespace `xp`. The
    other fields describe the op to the compiler. `kernels.define.builtin` fills them in.
    """

    bind: Callable[[ModuleType, Mapping[str, Any], StaticShapes], Callable[..., Any]]
    # For an elementwise op, `fusion(attrs)` returns the node's fusion rule, or None if it has none.
    fusion: Callable[[Mapping[str, Any]], FusionRule | None] | None = None
    # Whether the function returns a sequence, because the op has several outputs or a list of them.
    gives_several: bool = False
    # Whether an output may share memory with an input. `viewed_input(output_index)` says which
    # input.
    is_view: bool = False
    viewed_input: Callable[[int], int] = lambda output: 0
    # Whether the function takes the step's `Sizes` as the keyword `sizes`.
    needs_sizes: bool = False
    # `cost(input_shapes, output_shape)` estimates the work in elementwise operations, and is given
    # the shape of the first output only. The default is the size of the largest of those shapes.
    cost: Callable[[list[tuple[int, ...]], tuple[int, ...]], int] | None = None
    # An op that is not elementwise has two ways to be compiled. `row_fusion(attrs, input_facts)`
    # describes it as part of a loop over rows, and `lowering` as statements of its own.
    row_fusion: Callable[[Mapping[str, Any], Sequence[Facts]], RowFusion | None] | None = None
    lowering: Lowering | None = None
    # For an elementwise op that broadcasts less than NumPy does, `check_operands(tape, *extents)`
    # states the further requirements on the shapes of its operands.
    check_operands: Callable[..., None] | None = None
    # `on_sizes(site, *inputs)` computes the op on small arrays of symbolic integers. An op needs it
    # only if neither a fusion rule nor a "move" lowering can do that. With `reads_only_shapes`, it
    # is given the shapes of the inputs rather than their values.
    on_sizes: Callable[..., Any] | None = None
    reads_only_shapes: bool = False


@dataclass(eq=False)
class KernelDef:
    """A registered kernel, with the op, the device and the dtypes that it serves.

    `module` is the module that registered it, the library's path for a C or C++ kernel, or None for
    a built-in kernel. In the registry, `device` is a kind of device, such as "GPU". Once the kernel
    is chosen for a node, `device` is that node's particular device.
    """

    op: str
    implementation: type[OpKernel] | type[ControlKernel] | FunctionKernel | ArrayKernel
    device: str = "CPU"
    constraints: Mapping[str, frozenset[str]] = field(default_factory=dict)
    host_memory: frozenset[str] = frozenset()
    module: str | None = None
    priority: int = 0
    is_plugin: bool = False
    takes_objects: bool = True
    policies: Policies | None = None

    def accepts(self, attrs: Mapping[str, Any]) -> bool:
        """Return whether this kernel can serve a node with these attrs."""
        if self.is_plugin and self.device != "CPU":
            return False
        if not self.takes_objects and any(map(_holds_objects, attrs.values())):
            return False
        for name, allowed in self.constraints.items():
            if name not in attrs:
                return False
            types = attrs[name] if type(attrs[name]) is list else [attrs[name]]
            if not all(dtypes.name_of(dtype) in allowed for dtype in types):
                return False
        return True

    def competes_with(self, other: KernelDef) -> bool:
        """Return whether both kernels could serve the same node, with the same priority."""
        if (self.op, self.device, self.priority) != (other.op, other.device, other.priority):
            return False
        mine, theirs = self.constraints, other.constraints
        return all(mine.get(x, dtypes.ALL) & theirs.get(x, dtypes.ALL) for x in {*mine, *theirs})

    def redefines(self, other: KernelDef) -> bool:
        """Return whether this kernel's class is a new definition of the class of `other`.

        Running a notebook cell again makes a class with the same name and new code. The classes
        that one factory function makes have the same name too, but they share their code.
        """
        new, old = self.implementation, other.implementation
        if not (_is_kernel_class(new) and _is_kernel_class(old)):
            return False
        is_namesake = (self.module, new.__qualname__) == (other.module, old.__qualname__)
        return is_namesake and _code_of(new) is not _code_of(old)

    @property
    def precedence(self) -> tuple[bool, int, int, int]:
        """The sort key that ranks the kernels that could serve a node. The highest wins.

        A user's kernel beats a built-in one. Ties go to the higher priority, then to the kernel
        with more constraints, and then to the one with narrower constraints.
        """
        breadth = sum(map(len, self.constraints.values()))
        return self.module is not None, self.priority, len(self.constraints), -breadth

    def __str__(self) -> str:
        limits = [f"{name} in {dtypes.listing(types)}" for name, types in self.constraints.items()]
        host = [f"host memory for {sorted(self.host_memory)}"] if self.host_memory else []
        origin = "built in" if self.module is None else f"from {self.module}"
        return f"{', '.join([self.device, *limits, *host])} ({origin})"


def _holds_objects(attr: object) -> bool:
    items = attr if type(attr) is list else [attr]
    return any(isinstance(item, np.dtype) and item.hasobject for item in items)


def _is_kernel_class(implementation: object) -> TypeGuard[type[OpKernel]]:
    return isinstance(implementation, type) and issubclass(implementation, OpKernel)


def _code_of(cls: type[OpKernel]) -> object:
    method = cls.compute_async if issubclass(cls, AsyncOpKernel) else cls.compute
    return getattr(method, "__code__", None)
