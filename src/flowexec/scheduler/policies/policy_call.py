"""Present a node with policies to its step as one call, however many attempts it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowexec.compiler.plan import Unit
from flowexec.core.errors import OpError, copy_error
from flowexec.core.system.workers import Job
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node
from flowexec.scheduler.counters import NodeCounts
from flowexec.scheduler.frame import Frame
from flowexec.scheduler.hosting.contract import Contract, Expected
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.scope import Scope


class PolicyEntry(NamedTuple):
    """The outermost stage of a node, with the contract for its outputs and its counts.

    A node that holds a subgraph has no contract.
    """

    stage: Stage
    contract: Contract | None
    counts: NodeCounts


class PolicyCall:
    """A call that makes one request of the node's stages, and ends when that request does."""

    __slots__ = (
        "_contract",
        "_expected",
        "_request",
        "_stage",
        "began",
        "counts",
        "ended",
        "frame",
        "inputs",
        "job",
        "outputs",
        "scope",
        "unit",
    )

    runs_on_loop = False

    def __init__(
        self,
        scope: Scope,
        frame: Frame,
        unit: Unit,
        entry: PolicyEntry,
        inputs: list[Array],
        began: float,
    ) -> None:
        self.scope, self.frame, self.unit, self.inputs = scope, frame, unit, inputs
        self.outputs: list[Array] = []
        self._stage, self._contract, self.counts = entry
        self.counts.calls += 1
        self.began, self.ended = began, False
        self.job: Job | None = None
        self._expected: Sequence[Expected] = ()
        self._request = Request(scope, unit, frame.watch, inputs, scope.deadline, self._conclude)

    @property
    def nodes(self) -> Sequence[Node]:
        return self.unit.nodes

    def start(self) -> None:
        self.scope.running[self] = True
        try:
            if self._contract is not None:  # No policy can make up for inputs that do not fit.
                self._expected = self._contract.fixed or self._contract.expect(self.inputs)
            self._stage(self._request)
        except Exception as error:
            self._request.settle(error)

    def cancel(self) -> None:
        if self._request.withdraw():
            self.scope.end_call(self)

    def delays_caller(self) -> bool:
        return False

    def strand(self, is_left_behind: bool) -> None:
        self.cancel()

    def _conclude(self, outcome: Outcome) -> None:
        """Check the request's outputs or report its error, and end the call, on any thread."""
        if not isinstance(outcome, list):
            self._fail(outcome)
        elif self._contract is None:
            # The subgraph bound its own symbolic sizes, and each must have one value in the whole
            # step.
            try:
                for output, tensor in zip(outcome, self.unit.nodes[0].outputs, strict=True):
                    self.frame.sizes.check(output.shape, tensor.shape)
                self.outputs = outcome.copy()
            except OpError as error:
                self._fail(error)
        else:
            accept, sizes = self._contract.accept, self.frame.sizes
            try:
                self.outputs = [
                    accept(index, output, self._expected[index], sizes)
                    for index, output in enumerate(outcome)
                ]
            except OpError as error:
                self._fail(error)
        self.scope.end_call(self)

    def _fail(self, error: BaseException) -> None:
        scope = self.scope
        if self._contract is not None or not (isinstance(error, OpError) and error.node_name):
            scope.fail_call(self, error)
            return
        scope.check_deadline()
        if not scope.failures:
            self.counts.failures += 1
            # The error already names the node at fault, within the subgraph.
            scope.fail(copy_error(error))
