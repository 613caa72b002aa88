"""This module holds the ops and kernels that are registered in this process.

Each registration of a kernel starts a new *generation*, and each node records the generation in
which it was built. So when a notebook cell is run again, or a C or C++ library is rebuilt, the new
kernels replace the old ones only for nodes that are built afterwards.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from flowexec.core.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, suggestion
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.policy_checks import check_policies_fit

T = TypeVar("T")
_Version = tuple[int, KernelDef]

# This prefix on a built-in op's name leaves the rest of the name free for a user's op.
BUILTIN_PREFIX = "fx."


class Registry:
    """The ops by name, and every version of their kernels."""

    def __init__(self) -> None:
        self.generation = 0
        self.ops: dict[str, OpDef] = {}
        # An op that is too large to keep, such as an ONNX model, is held weakly while it is in use,
        # along with a function that makes it again.
        self._in_use: weakref.WeakValueDictionary[str, OpDef] = weakref.WeakValueDictionary()
        self._makers: dict[str, Callable[[], OpDef]] = {}
        # For each op name, and each device and set of constraints, this lists the kernels that have
        # been registered, with their generations.
        self._kernels: dict[str, dict[Hashable, list[_Version]]] = {}
        # For each library's path, this lists the kernels of each build, with its generation.
        self._libraries: dict[str, list[tuple[int, Sequence[KernelDef]]]] = {}
        # `flowexec.kernels` sets this to a function that registers the built-in op with a given
        # name. It is called even if the op is registered, since another thread may not have added
        # the op's kernel yet.
        self.load_builtins: Callable[[str], None] = lambda name: None

    def add_op(self, op: OpDef) -> None:
        self.ops[op.name] = self._definition_to_keep(op)

    def add_transient_op(
        self, name: str, make: Callable[[], OpDef], remake: Callable[[], OpDef]
    ) -> OpDef:
        """Return the op `name`, calling `make` unless it is still in use.

        The registry does not keep it alive. Once it is freed, looking it up calls `remake`.
        """
        op = self._in_use.get(name) or self._in_use.setdefault(name, make())
        self._makers[name] = remake
        return op

    def has_op(self, name: str) -> bool:
        self.load_builtins(name)
        return name in self.ops or name in self._makers

    def is_built_in(self, name: str) -> bool:
        self.load_builtins(name)
        return name in self.ops and self.ops[name].module is None

    def _definition_to_keep(self, op: OpDef) -> OpDef:
        """Return the definition that the name of `op` should have once `op` is registered.

        A module may replace its own op. An op from another module is kept if it has the same
        interface as `op`, and otherwise this raises an error.
        """
        if op.module is not None:
            self.load_builtins(op.name)
        existing = self.ops.get(op.name)
        if existing is None or existing.module == op.module:
            return op
        if not existing.same_interface(op):
            origin = f"in module {existing.module}" if existing.module else "as a built-in"
            raise AlreadyExistsError(
                f"op {op.name} is already defined {origin}, with other arguments or attrs"
            )
        return existing

    def add_library(self, path: str, ops: Sequence[OpDef], kernels: Sequence[KernelDef]) -> None:
        """Register a C or C++ library's ops and kernels, in place of those of its earlier build.

        If any of them is rejected, nothing is registered.
        """
        kept = {op.name: self._definition_to_keep(op) for op in ops}
        others = [
            kernel
            for other, builds in self._libraries.items()
            if other != path
            for kernel in builds[-1][1]
        ]
        for kernel in kernels:
            if kernel.device != "CPU":
                continue  # A library's kernel for another device is never chosen.
            self.load_builtins(kernel.op)
            if op := kept.get(kernel.op) or self.ops.get(kernel.op):
                _check_fits(kernel, op)
            if existing := next(filter(kernel.competes_with, others), None):
                raise AlreadyExistsError(
                    f"op {kernel.op} already has a kernel for {existing}; load only one of the two,"
                    " or give them different type constraints or priorities"
                )
            others.append(kernel)
        for name in [name for name, op in self.ops.items() if op.module == path]:
            del self.ops[name]  # The ops that the new build still has are added back below.
        self.ops.update(kept)
        self.generation += 1
        self._libraries.setdefault(path, []).append((self.generation, kernels))

    def op(self, name: str) -> OpDef:
        """Return the op called `name`, or raise `NotFoundError`."""
        if isinstance(name, str):
            self.load_builtins(name)
            if name in self.ops:
                return self.ops[name]
            if remake := self._makers.get(name):
                return self.add_transient_op(name, remake, remake)
        raise NotFoundError(f"there is no op {name!r}{suggestion(str(name), self.ops)}")

    def add_kernel(self, kernel: KernelDef) -> None:
        if kernel.module is not None:
            self.load_builtins(kernel.op)
        if kernel.op in self.ops:  # A kernel may be registered before its op.
            _check_fits(kernel, self.ops[kernel.op])
        slot = kernel.device, frozenset(kernel.constraints.items()), kernel.module is None
        versions = self._kernels.setdefault(kernel.op, {}).setdefault(slot, [])
        if versions and (existing := versions[-1][1]).module != kernel.module:
            if existing.implementation is kernel.implementation:
                return
            raise AlreadyExistsError(f"op {kernel.op} already has a kernel for {existing}")
        self.generation += 1
        versions.append((self.generation, kernel))

    def users_ops(self) -> set[str]:
        """Return the names of the ops that are not built in."""
        return {name for name, op in list(self.ops.items()) if op.module is not None}

    def ops_with_users_kernels(self) -> set[str]:
        """Return the names of the ops for which a user or a library has registered a kernel."""
        kernels = [
            versions[-1][1]
            for slots in list(self._kernels.values())
            for versions in list(slots.values())
            if versions
        ]
        kernels += [x for builds in list(self._libraries.values()) for x in builds[-1][1]]
        return {kernel.op for kernel in kernels if kernel.module is not None}

    def builtin_kernel(self, op: str) -> KernelDef:
        """Return the built-in CPU kernel of `op`, ignoring any that a user has registered."""
        self.load_builtins(op)
        kernels = (versions[-1][1] for versions in list(self._kernels[op].values()))
        return next(x for x in kernels if x.module is None and x.device == "CPU")

    def kernel(
        self, op: OpDef, device: str, attrs: Mapping[str, Any], generation: int
    ) -> KernelDef:
        """Return the best kernel for a node that was built in `generation`."""
        slots = list(self._kernels.get(op.name, {}).values())
        visible = [_as_of(generation, versions) for versions in slots]
        for builds in list(self._libraries.values()):
            added_in, kernels = _as_of(generation, builds)
            visible += [(added_in, kernel) for kernel in kernels if kernel.op == op.name]
        if op.own_kernel is not None:
            visible.append((0, op.own_kernel))
        matching = [v for v in visible if v[1].device == device and v[1].accepts(attrs)]
        matching = [v for v in matching if not _is_outdated(v, matching, generation)]
        if matching:
            _, best = max(matching, key=lambda v: (v[1].precedence, v[0]))
            _check_fits(best, op)
            return best
        types = [f"{name}={attrs[name]}" for name in op.type_attrs]
        listing = "".join(f"\n    {kernel}" for _, kernel in visible)
        raise NotFoundError(
            f"no kernel for {', '.join([device, *types])}; "
            + (f"the op has these:{listing}" if visible else "register one with fx.register_kernel")
        )


def _as_of(generation: int, versions: list[tuple[int, T]]) -> tuple[int, T]:
    """Return the version that was newest in `generation`, or the latest if none existed yet."""
    return next((v for v in reversed(versions) if v[0] <= generation), versions[-1])


def _is_outdated(version: _Version, others: list[_Version], generation: int) -> bool:
    """Return whether the kernel's class had been redefined by `generation`.

    A notebook cell that is run again with other type constraints leaves the old class registered.
    """
    added_in, kernel = version
    return any(
        added_in < later <= generation and other.redefines(kernel) for later, other in others
    )


def _check_fits(kernel: KernelDef, op: OpDef) -> None:
    """Raise an error if the kernel's constraints, `host_memory` or policies do not suit `op`."""
    args = [arg.name for arg in op.inputs + op.outputs]
    for what, used, known in [
        ("type attr", kernel.constraints.keys(), op.type_attrs),
        ("input or output", kernel.host_memory, args),
    ]:
        if stray := sorted(set(used) - set(known)):
            raise InvalidArgumentError(
                f"a kernel names {stray[0]!r}, which is no {what} of op {op.name}; it has {known}"
            )
    check_policies_fit(kernel.policies, op)


REGISTRY = Registry()
