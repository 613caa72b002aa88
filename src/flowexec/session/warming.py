"""What `warm_up` does once there is a plan, and the check of the sizes that it is given."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any

from flowexec.compiler.plan import Plan
from flowexec.compiler.warming import specialise_ahead
from flowexec.core import dims as d
from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.facts import Facts
from flowexec.core.options import checked_count
from flowexec.core.shapes import Shape
from flowexec.core.sizes import Sizes
from flowexec.functions.definition import Definition
from flowexec.graph.subgraph import all_nodes
from flowexec.scheduler.runtime import Runtime
from flowexec.session.executable import Executable


def checked_sizes(definition: Definition, given: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes given, and for other names those that a default's shape supplies."""
    needed = sorted({name for x in definition.inputs.values() for name in x.shape.names})
    if others := given.keys() - set(needed):
        # A size that depends on data may be given too.
        outputs = (x for node in all_nodes(definition.graph) for x in node.outputs)
        if unknown := sorted(others.difference(*(x.shape.names for x in outputs))):
            hint = suggestion(unknown[0], needed) or f"; the inputs have {needed or 'none'}"
            raise InvalidArgumentError(f"there is no size named {unknown[0]!r}{hint}")
    sizes = {name: checked_count(f"the size {name}", x, least=0) for name, x in given.items()}
    for name, default in definition.defaults.items():
        for dim, size in zip(definition.inputs[name].shape.dims or (), default.shape, strict=False):
            if isinstance(dim, d.Symbolic) and dim.name is not None:
                sizes.setdefault(dim.name, size)
    return sizes


def specialise_for_sizes(executable: Executable, sizes: Mapping[str, int]) -> None:
    # A constant may be an input, so its facts are not those of what will be fed.
    feeds = {x: Facts(dtype=x.dtype, shape=x.shape) for x in executable.feeds.tensors}
    specialise_ahead(executable.plan, feeds, sizes)


def specialise_for_shapes(executable: Executable, shapes: Sequence[Shape], sizes: Sizes) -> None:
    """Specialise for feeds of these shapes, which have given their names these `sizes`."""
    tensors = executable.feeds.tensors
    feeds = {x: Facts(dtype=x.dtype, shape=shape) for x, shape in zip(tensors, shapes, strict=True)}
    named = {name: sizes.resolve(d.named(name)) for x in tensors for name in x.shape.names}
    specialise_ahead(executable.plan, feeds, {k: x for k, x in named.items() if x is not None})


def start_threads(runtime: Runtime, plan: Plan) -> None:
    """Start the session's loop and a worker, if a step would launch anything."""
    if not any(unit.launched for unit in plan.units):
        return
    holder = object()
    try:
        runtime.hold_threads(holder)  # Before the check, so that `close` cannot miss them.
        runtime.check_open()
        runtime.loops.for_blocking_step(contextvars.copy_context())
        runtime.workers.submit(lambda: None)
    finally:
        runtime.release_threads(holder)
