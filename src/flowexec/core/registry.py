"""The ops and kernels that exist in this process.

Each kernel registration advances a generation, and each node remembers the generation it was
built in. That is how a re-run notebook cell replaces a kernel for new nodes only.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from flowexec.core.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, suggestion
from flowexec.core.kernel import KernelDef
from flowexec.core.op_def import OpDef

_Version = tuple[int, KernelDef]


class Registry:
    def __init__(self) -> None:
        self.generation = 0
        self._ops: dict[str, OpDef] = {}
        # op name -> (device, constraints) -> every kernel registered so, with its generation
        self._kernels: dict[str, dict[Hashable, list[_Version]]] = {}

    def add_op(self, op: OpDef) -> None:
        existing = self._ops.get(op.name)
        if existing is None or existing.module == op.module:
            self._ops[op.name] = op
        elif not existing.same_interface(op):
            origin = f"in module {existing.module}" if existing.module else "as a built-in"
            raise AlreadyExistsError(
                f"op {op.name} is already defined {origin}, with other arguments or attrs"
            )

    def op(self, name: str) -> OpDef:
        if not isinstance(name, str) or name not in self._ops:
            raise NotFoundError(f"there is no op {name!r}{suggestion(str(name), self._ops)}")
        return self._ops[name]

    def add_kernel(self, kernel: KernelDef) -> None:
        if kernel.op in self._ops:  # A kernel may also come before its op.
            _check_fits(kernel, self._ops[kernel.op])
        slot = kernel.device, frozenset(kernel.constraints.items()), kernel.module is None
        versions = self._kernels.setdefault(kernel.op, {}).setdefault(slot, [])
        if versions and (existing := versions[-1][1]).module != kernel.module:
            if existing.implementation is kernel.implementation:
                return
            raise AlreadyExistsError(f"op {kernel.op} already has a kernel for {existing}")
        self.generation += 1
        versions.append((self.generation, kernel))

    def kernel(
        self, op: OpDef, device: str, attrs: Mapping[str, Any], generation: int
    ) -> KernelDef:
        """The best kernel for a node that was built in `generation`."""
        visible = []
        for versions in list(self._kernels.get(op.name, {}).values()):
            visible.append(
                next((v for v in reversed(versions) if v[0] <= generation), versions[-1])
            )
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


REGISTRY = Registry()
