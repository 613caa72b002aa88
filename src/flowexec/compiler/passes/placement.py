"""Choose the kernel and the device of each node. A chosen kernel names its device in full."""

from __future__ import annotations

import dataclasses

from flowexec.core.errors import FailedPreconditionError, NotFoundError, OpError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.devices import CPU, Unplaced, canonical_device, device_kind, find_gpu
from flowexec.devices.uploads import Uploads
from flowexec.graph.node import Node, node_error
from flowexec.kernels.on_gpu import register_gpu_kernels
from flowexec.kernels.state.variables import CELL


class Placer:
    """A session's placement rules.

    `device` is the default for nodes that were given none. With `is_soft`, a node runs on the CPU
    if its device or its kernel for that device is missing.
    """

    def __init__(self, device: str = CPU, is_soft: bool = False) -> None:
        self._device = canonical_device(device)
        self._is_soft = is_soft
        # Equal nodes are merged only if they have the very same kernel.
        self._placed: dict[tuple[KernelDef, str], KernelDef] = {}
        self.uploads = Uploads()

    def kernel_for(self, node: Node) -> KernelDef:
        try:
            return self._away_from_cpu(node) or _registered(node, CPU)
        except OpError as error:
            raise node_error(node, error, "construction") from None

    def has_users_gpu_kernel(self, node: Node) -> bool:
        """Return whether the node would run a user's GPU kernel, on a machine that has the GPU."""
        device = self._device if isinstance(node.device, Unplaced) else node.device
        try:
            return device != CPU and _registered(node, device).module is not None
        except OpError:
            return False

    def _away_from_cpu(self, node: Node) -> KernelDef | None:
        """Return the node's kernel on a GPU, or None if the node is to run on the CPU."""
        is_unplaced = isinstance(node.device, Unplaced)
        device = self._device if is_unplaced else node.device
        # These compute nothing themselves, and the nodes of a subgraph have their own devices.
        if device == CPU or node.op in ("Const", "NoOp", CELL) or node._def.function_attrs:
            return None
        register_gpu_kernels()
        if is_unplaced and not self._is_soft:
            # A misspelt default device has no kernels, so it would otherwise silently mean the CPU.
            find_gpu(device)
        try:
            kernel = _registered(node, device)
            find_gpu(device)
        except (NotFoundError, FailedPreconditionError):
            if is_unplaced or self._is_soft:
                return None
            raise
        return self._placed.setdefault((kernel, device), dataclasses.replace(kernel, device=device))


def _registered(node: Node, device: str) -> KernelDef:
    return REGISTRY.kernel(node._def, device_kind(device), node._attrs, node._generation)
