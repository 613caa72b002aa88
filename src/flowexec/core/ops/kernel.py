"""The forms that a kernel takes, and the record that ties one to an op."""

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
    """A kernel that has ended when `compute`, a `def` or an `async def`, returns.

    One instance serves a node for the life of a session, so concurrent steps share it. Set
    `expensive` on a `def` kernel that blocks or computes for long, to let it move to a thread.
    """

    expensive: bool = False
    # True leaves it to the kernel to refuse bad shapes first, in its own words.
    _checks_its_inputs = False

    def __init__(self, ctx: ConstructionContext) -> None:
        """Read attrs and acquire what the kernel needs."""

    def compute(self, ctx: ComputeContext) -> Any:
        """Set every output."""
        raise NotImplementedError

    def close(self) -> Any:
        """Undo `__init__`. Called once, after the last call has ended; may be `async def`."""


class AsyncOpKernel(OpKernel):
    """A kernel that has ended when it calls `done`."""

    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        """Start the work. Once every output is set, call `done()`, now or later, on any thread."""
        raise NotImplementedError


class ScriptedLink(NamedTuple):
    kernel: Any  # a `PluginKernel`
    reads: Sequence[int]  # slots: the chain's inputs, then the outputs of each link in turn
    shapes: Sequence[tuple[int, ...]]  # what its outputs must have
    dead: Sequence[int]  # the slots to empty after it


# `script(step_id, inputs, failures, reached)` counts the links that did as expected in a c_int64.
Script: TypeAlias = Callable[[int, list[Array], list[Any], Any], list[Array]]


class PluginKernel(OpKernel):
    """A sync kernel that is too quick to pay for a context.

    `call(step_id, inputs)` gives read-only outputs of the right dtypes. With `is_measured`, the
    kernel has not said whether it is expensive, and is judged by the time that it takes.
    """

    call: Callable[[int, list[Array]], list[Array]]
    is_measured: bool

    def freeze(self, inputs: Sequence[Array], constants: Sequence[Array | None]) -> list[Array]:
        """Return the inputs as aligned arrays that nothing can change, copying those that are not.

        `constants` has the value of each input that is the same in every step, and otherwise None.
        """
        raise NotImplementedError

    def script(
        self, links: Sequence[ScriptedLink], input_count: int, outputs: Sequence[int]
    ) -> Script | None:
        """A chain that starts with this kernel as one call, unless it spans several libraries."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FunctionKernel:
    """The function under `@fx.op`."""

    fn: Callable[..., Any]
    expensive: bool


class StaticShapes(NamedTuple):
    """The inferred shapes of a node's first input and first output."""

    input: Shape = UNKNOWN
    output: Shape = UNKNOWN


@dataclass(frozen=True, eq=False)
class ArrayKernel:
    """A built-in kernel: a trusted function from arrays to arrays, called with no context.

    `bind(xp, attrs, shapes)` gives that function for one node, on the array namespace `xp`.
    """

    bind: Callable[[ModuleType, Mapping[str, Any], StaticShapes], Callable[..., Any]]
    # For an elementwise op: the rule that fuses a node with these attrs, if one does.
    fusion: Callable[[Mapping[str, Any]], FusionRule | None] | None = None
    # The function gives a sequence of arrays: the op has several outputs, or a list of them.
    gives_several: bool = False
    # Each output may share the buffer of an input: `viewed_input(output_index)` says which.
    is_view: bool = False
    viewed_input: Callable[[int], int] = lambda output: 0
    # The function takes the step's `Sizes` as the keyword `sizes`.
    needs_sizes: bool = False
    # `cost(input_shapes, output_shape)`, in elementwise operations, where that is not simply
    # the size of the largest of them. Of several outputs, it is told the first.
    cost: Callable[[list[tuple[int, ...]], tuple[int, ...]], int] | None = None
    # The op's other compiled forms: within a loop over rows, given its attrs and what is known of
    # its inputs; and as statements of its own.
    row_fusion: Callable[[Mapping[str, Any], Sequence[Facts]], RowFusion | None] | None = None
    lowering: Lowering | None = None
    # For an elementwise op that broadcasts less than NumPy does: `check(tape, *extents)`.
    check_operands: Callable[..., None] | None = None
    # `on_sizes(site, *inputs)` computes the op on small arrays of symbolic integers, where neither
    # a fusion rule nor a move does. If it `reads_only_shapes`, its inputs are their shapes.
    on_sizes: Callable[..., Any] | None = None
    reads_only_shapes: bool = False


@dataclass(eq=False)
class KernelDef:
    """`module` is where the kernel was registered, or None for a built-in one.

    For a kernel of a native library, `module` is the library's path. As registered, `device` is a
    kind of device; once the kernel is chosen for a node, it is that node's very device.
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
        """Whether some node could be served by both, at one priority."""
        if (self.op, self.device, self.priority) != (other.op, other.device, other.priority):
            return False
        mine, theirs = self.constraints, other.constraints
        return all(mine.get(x, dtypes.ALL) & theirs.get(x, dtypes.ALL) for x in {*mine, *theirs})

    def redefines(self, other: KernelDef) -> bool:
        """Whether this is the class of `other` written anew. A factory's classes share code."""
        new, old = self.implementation, other.implementation
        if not (_is_kernel_class(new) and _is_kernel_class(old)):
            return False
        is_namesake = (self.module, new.__qualname__) == (other.module, old.__qualname__)
        return is_namesake and _code_of(new) is not _code_of(old)

    @property
    def precedence(self) -> tuple[bool, int, int, int]:
        """A user's kernel beats a built-in one; then priority, more constraints, narrower ones."""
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
