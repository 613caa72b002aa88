"""The ops and kernels that exist in this process.

Each kernel registration advances a generation, and each node remembers the generation it was
built in. That is how a re-run notebook cell replaces a kernel for new nodes only, and a
rebuilt native library all of its kernels.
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

# A built-in op whose name starts with this leaves the rest of the name free for a user's op.
BUILTIN_PREFIX = "fx."


class Registry:
    def __init__(self) -> None:
        self.generation = 0
        self.ops: dict[str, OpDef] = {}
        # Ops that are too large to keep: those still in use, and how to make each again.
        self._in_use: weakref.WeakValueDictionary[str, OpDef] = weakref.WeakValueDictionary()
        self._makers: dict[str, Callable[[], OpDef]] = {}
        # op name -> (device, constraints) -> every kernel registered so, with its generation
        self._kernels: dict[str, dict[Hashable, list[_Version]]] = {}
        # a native library's path -> the kernels of each of its builds, with its generation
        self._libraries: dict[str, list[tuple[int, Sequence[KernelDef]]]] = {}
        # `flowexec.kernels` sets this to a function that registers the built-in op of a name. It is
        # called even if the op is here, since another thread may not have added its kernel yet.
        self.load_builtins: Callable[[str], None] = lambda name: None

    def add_op(self, op: OpDef) -> None:
        self.ops[op.name] = self._winner(op)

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

    def _winner(self, op: OpDef) -> OpDef:
        """The definition that a name should have, once `op` has been offered for it."""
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
        """Register all that a native library holds, in place of its earlier build; or nothing."""
        winners = {op.name: self._winner(op) for op in ops}
        rivals = [
            kernel
            for other, builds in self._libraries.items()
            if other != path
            for kernel in builds[-1][1]
        ]
        for kernel in kernels:
            if kernel.device != "CPU":
                continue  # It is never chosen.
            self.load_builtins(kernel.op)
            if op := winners.get(kernel.op) or self.ops.get(kernel.op):
                _check_fits(kernel, op)
            if rival := next(filter(kernel.competes_with, rivals), None):
                raise AlreadyExistsError(
                    f"op {kernel.op} already has a kernel for {rival}; load only one of the two,"
                    " or give them different type constraints or priorities"
                )
            rivals.append(kernel)
        for name in [name for name, op in self.ops.items() if op.module == path]:
            del self.ops[name]  # Those that the new build still has come back.
        self.ops.update(winners)
        self.generation += 1
        self._libraries.setdefault(path, []).append((self.generation, kernels))

    def op(self, name: str) -> OpDef:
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
        if kernel.op in self.ops:  # A kernel may also come before its op.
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
        self.load_builtins(op)
        kernels = (versions[-1][1] for versions in list(self._kernels[op].values()))
        return next(x for x in kernels if x.module is None and x.device == "CPU")

    def kernel(
        self, op: OpDef, device: str, attrs: Mapping[str, Any], generation: int
    ) -> KernelDef:
        """The best kernel for a node that was built in `generation`."""
        slots = list(self._kernels.get(op.name, {}).values())
        visible = [_as_of(generation, versions) for versions in slots]
        for builds in list(self._libraries.values()):
            born, kernels = _as_of(generation, builds)
            visible += [(born, kernel) for kernel in kernels if kernel.op == op.name]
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
    """What was newest when a node was built, or if that was before them all, what is newest now."""
    return next((v for v in reversed(versions) if v[0] <= generation), versions[-1])


def _is_outdated(version: _Version, rivals: list[_Version], generation: int) -> bool:
    """Whether a cell was re-run with other constraints, which leaves the old class registered."""
    born, kernel = version
    return any(born < later <= generation and rival.redefines(kernel) for later, rival in rivals)


def _check_fits(kernel: KernelDef, op: OpDef) -> None:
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
