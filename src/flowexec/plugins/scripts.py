"""Writing the scripts that runtime/scripts.c runs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from flowexec.core.ops.kernel import Script, ScriptedLink
from flowexec.plugins import bridge


def write_script(
    runtime: bridge.Runtime, links: Sequence[ScriptedLink], input_count: int, outputs: Sequence[int]
) -> Script:
    """The kernel of each link has an `_address` and a `_node` in `runtime`."""
    read_as: dict[int, int] = {}  # the dtype of each slot
    made_as: list[Any] = [None] * input_count  # and its NumPy dtype
    body, widest = [], 0
    for kernel, reads, shapes, dead in links:
        node = kernel._node
        read_as.update((slot, node.inputs.slots[i].dtype) for i, slot in enumerate(reads))
        made_as += [node.outputs.slots[i].numpy_dtype for i in range(len(shapes))]
        sizes = [word for shape in shapes for word in (len(shape), *shape)]
        body += [kernel._address, *reads, *sizes, len(dead), *dead]
        widest = max(widest, len(reads) + len(shapes))
    words = [
        *(input_count, len(made_as), len(links), len(outputs)),
        *(read_as[slot] for slot in range(input_count)),
        *body,
        *(word for slot in outputs for word in (slot, id(made_as[slot]))),
    ]
    script = (ctypes.c_int64 * len(words))(*words)
    return lambda step_id, inputs, failures, reached: runtime.run_script(
        script, step_id, inputs, failures, widest, reached
    )
