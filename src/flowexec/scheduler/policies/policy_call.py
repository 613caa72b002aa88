"""A node that has policies, as its step sees it: one call, however many attempts that takes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowexec.compiler.plan import Unit
from flowexec.core.dtypes import Array
from flowexec.core.errors import OpError, copy_of
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.hosting.contract import Contract, Expected
from flowexec.scheduler.policies.request import Outcome, Request, Stage

if TYPE_CHECKING:
    from flowexec.scheduler.frame import Frame
    from flowexec.scheduler.step import Step


class PolicyCall:
    """Whatever gives the outputs, they are held to `contract`. A subgraph has none."""

    __slots__ = (
        "_contract",
        "_expected",
        "_request",
        "began",
        "counts",
        "ended",
        "frame",
        "inputs",
        "outputs",
        "step",
        "unit",
    )

    def __init__(
        self, step: Step, frame: Frame, unit: Unit, inputs: list[Array], contract: Contract | None
    ) -> None:
        self.step, self.frame, self.unit, self.inputs = step, frame, unit, inputs
        self.outputs: list[Array] = []
        self.ended = False
        self.counts = step.runtime.counters.of_node(unit.nodes[0].name)
        self.counts.calls += 1
        self.began = time.perf_counter()
        self._contract = contract
        self._expected: Sequence[Expected] = ()
        self._request = Request(step, unit, frame.watch, inputs, step.deadline, self._end)

    @property
    def nodes(self) -> Sequence[Node]:
        return self.unit.nodes

    def start(self, stage: Stage) -> None:
        self.step.running[self] = None
        try:
            if self._contract is not None:  # No policy can make up for inputs that do not fit.
                self._expected = self._contract.fixed or self._contract.expect(self.inputs)
            stage(self._request)
        except Exception as error:
            self._request.settle(error)

    def cancel(self) -> None:
        if self._request.withdraw():
            self.step.end_call(self)

    def holds_caller(self) -> bool:
        return False

    def _end(self, outcome: Outcome) -> None:
        if not isinstance(outcome, list):
            self._fail(outcome)
        elif self._contract is None:
            self.outputs = outcome.copy()
        else:
            accept, sizes = self._contract.accept, self.frame.sizes
            try:
                self.outputs = [
                    accept(index, output, self._expected[index], sizes)
                    for index, output in enumerate(outcome)
                ]
            except OpError as error:
                self._fail(error)
        self.step.end_call(self)

    def _fail(self, error: BaseException) -> None:
        step = self.step
        step.check_deadline()
        if step.failures:
            return
        self.counts.failures += 1
        if self._contract is None and isinstance(error, OpError) and error.node_name is not None:
            step.fail(copy_of(error))  # It names the node at fault, within the subgraph.
        else:
            shapes = [array.shape for array in self.inputs]
            step.fail(node_error(self.unit.nodes[0], error, "compute", shapes))
