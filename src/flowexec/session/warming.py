"""What `warm_up` does once there is a plan, and the check of the sizes that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowexec.compiler.plan import Plan
from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.options import checked_count
from flowexec.core.system.workers import Job
from flowexec.functions.definition import Definition
from flowexec.graph.subgraph import all_nodes
from flowexec.scheduler.loops import lowest_free_level
from flowexec.scheduler.runtime import Runtime


def check_sizes(definition: Definition, given: Mapping[str, Any]) -> None:
    """Refuse a name that the function lacks, or a bad size. One plan serves all the good ones."""
    needed = sorted({name for x in definition.inputs.values() for name in x.shape.names})
    if others := given.keys() - set(needed):
        # A size that depends on data may be given too.
        outputs = (x for node in all_nodes(definition.graph) for x in node.outputs)
        if unknown := sorted(others.difference(*(x.shape.names for x in outputs))):
            hint = suggestion(unknown[0], needed) or f"; the inputs have {needed or 'none'}"
            raise InvalidArgumentError(f"there is no size named {unknown[0]!r}{hint}")
    for name, size in given.items():
        checked_count(f"the size {name}", size, least=0)


def start_threads(runtime: Runtime, plan: Plan) -> None:
    """Start the helpers of compiled calls, and the loop and a worker if a step would use them."""
    for call in plan.calls():
        call.code.warm_up()
    if not any(unit.launched for unit in plan.units):
        return
    holder = object()
    try:
        runtime.hold_threads(holder)  # Before the check, so that `close` cannot miss them.
        runtime.check_open()
        runtime.loops.at_level(lowest_free_level.get())
        runtime.workers.submit(Job(lambda: None))
    finally:
        runtime.release_threads(holder)
