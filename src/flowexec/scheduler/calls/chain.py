"""Call a chain of C and C++ kernels, each of which is a *link*.

A chain first runs link by link. Once it has been quick on inputs of some shapes, and each link's
output shapes are known for them, the plugin's runtime runs the whole chain in one call, as a
*script*.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from flowexec.compiler.passes.chains import Chain
from flowexec.compiler.plan import Unit
from flowexec.core.ops.kernel import Script, ScriptedLink
from flowexec.core.types.dtypes import Array
from flowexec.core.types.templates import template
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.frame import Bindings
from flowexec.scheduler.hosting.kernels import HostedKernel, HostedPlugin
from flowexec.scheduler.scope import Scope

# A chain is quick if it takes less than about ten round trips to a worker thread.
_QUICK_SECONDS = 0.001
_BLOCKING_HINT = "make it an async kernel, or in C++ have IsExpensive() return true"


class _Scripted(NamedTuple):
    """The script of a chain, for inputs of certain shapes."""

    run: Script
    shapes: list[tuple[int, ...]]  # Each slot of the chain has a shape.
    reads_constants: bool


class ChainCall(Call):
    """A call of a chain. While it runs, `kernel` and `inputs` are those of the current link."""

    __slots__ = ("_kernels", "_reached")

    def __init__(
        self,
        scope: Scope,
        frame: Bindings,
        unit: Unit,
        kernels: Sequence[HostedKernel],
        inputs: list[Array],
        began: float,
    ) -> None:
        super().__init__(scope, frame, unit, kernels[0], inputs, began)
        self._kernels = kernels  # Each link has a kernel.

    @property
    def nodes(self) -> Sequence[Node]:
        if (reached := getattr(self, "_reached", None)) is None:
            return super().nodes
        return self.unit.nodes[reached.value :][:1]

    def is_expensive(self) -> bool:
        """Return True unless the kernels leave their cost to be measured, and have been quick."""
        assert self.unit.chain is not None
        return self.kernel.style != "measured" or not self.unit.chain.was_quick.get(self._shapes())

    def _shapes(self) -> Hashable:
        return tuple([array.shape for array in self.inputs])

    def _compute(self, blocks_a_loop: bool) -> None:
        step, chain, shapes, started = self.scope, self.unit.chain, self._shapes(), time.monotonic()
        assert chain is not None
        # A script can neither check a deadline nor report each link to a trace.
        is_free = step.deadline is None and self.frame.watch is None
        try:
            if is_free and chain.was_quick.get(shapes) and (script := self._script(chain, shapes)):
                self._run_script(chain, script)
            else:
                self._run_links(chain, blocks_a_loop)
        finally:
            is_slow = time.monotonic() - started >= _QUICK_SECONDS
            if is_slow or not step.failures:
                chain.was_quick.keep(shapes, not is_slow)

    def _freeze_inputs(self) -> None:
        kernel = self.kernel.unwatched()
        assert isinstance(kernel, HostedPlugin)
        self.inputs = kernel.instance.freeze(self.inputs, self.unit.constants)

    def _run_links(self, chain: Chain, blocks_a_loop: bool) -> None:
        step = self.scope
        # This is done once for all the links, which may each read the same feed.
        self._freeze_inputs()
        if step.failures:  # The caller may have left, and reused a feed before it was copied.
            return
        values: list[Any] = self.inputs
        failures, has_deadline = step.failures, step.deadline is not None
        for kernel, (_, read, _, dead) in zip(self._kernels, chain.links, strict=True):
            self.kernel = kernel
            self.inputs = read(values)
            self._begin(_BLOCKING_HINT if blocks_a_loop else None)
            if has_deadline:
                step.check_deadline()
            if failures:
                return
            values += kernel.collect(self)
            for slot in dead:
                values[slot] = None
        self.outputs = chain.read_outputs(values)

    def _run_script(self, chain: Chain, script: _Scripted) -> None:
        # The script copies its inputs itself, but would copy a constant again in every step.
        if script.reads_constants:
            self._freeze_inputs()
        reached = self._reached = ctypes.c_int64()
        try:
            self.outputs = script.run(self.scope.id, self.inputs, self.scope.failures, reached)
        finally:
            if has_broken := reached.value < len(chain.links):
                node, _, reads, _ = chain.links[reached.value]
                self.kernel = self._kernels[reached.value]
                pairs = zip(reads, node.inputs, strict=True)
                self.inputs = [template(script.shapes[slot], x.dtype) for slot, x in pairs]
        if has_broken and not self.scope.failures:
            self.result = self.outputs
            self.kernel.collect(self)  # This raises the error that says which output is wrong.

    def _script(self, chain: Chain, shapes: Hashable) -> _Scripted | None:
        if shapes not in chain.scripts:
            return chain.scripts.keep(shapes, self._write_script(chain))  # type: ignore[no-any-return]
        return chain.scripts.get(shapes)

    def _write_script(self, chain: Chain) -> _Scripted | None:
        """Return the chain's script for the current inputs, or None if it cannot have one.

        Every link's output shapes must follow from its input shapes.
        """
        values: list[Array] = self.inputs.copy()
        links = []
        for kernel, (_, read, reads, dead) in zip(self._kernels, chain.links, strict=True):
            assert isinstance(kernel, HostedPlugin)
            expected = kernel.contract.known_for(read(values))
            if expected is None or any(x.exact is None for x in expected):
                return None
            shapes: list[Any] = [x.exact for x in expected]
            values += map(template, shapes, kernel.output_dtypes)
            links.append(ScriptedLink(kernel.instance, reads, shapes, dead))
        run = links[0].kernel.script(links, len(self.inputs), chain.output_slots)
        reads_constants = any(x is not None for x in self.unit.constants)
        return None if run is None else _Scripted(run, [x.shape for x in values], reads_constants)
