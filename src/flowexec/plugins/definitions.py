"""This module turns what a library registered into definitions of ops and kernels."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple

from flowexec.core.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import ALL, TF_CODES
from flowexec.plugins import bridge
from flowexec.plugins.hosting import kernel_class
from flowexec.plugins.shape_functions import infer


class Definitions(NamedTuple):
    ops: list[OpDef]
    kernels: list[KernelDef]
    docs: dict[str, str]


class _Entry(NamedTuple):
    text: str
    number: int


def read_definitions(runtime: bridge.Runtime, path: str, infer_shapes: bool) -> Definitions:
    """Initialise a library and return its definitions, without adding them to the registry."""
    ops: dict[str, OpDef] = {}
    kernels, docs = [], {}
    for registration in runtime.initialise():
        name, entries = _text(registration.op), defaultdict[str, list[_Entry]](list)
        if not name:
            raise InvalidArgumentError("it registers an op or a kernel with no name")
        for entry in bridge.linked_list(bridge.Entry, registration.entries):
            entries[_text(entry.key)].append(_Entry(_text(entry.text), entry.number))
        if registration.device is not None:
            kernels.append(_kernel(runtime, registration, entries, path))
            continue
        op = _op(registration, entries, path)
        if registration.infer and infer_shapes:
            op.shape_fn = functools.partial(infer, runtime, registration, op)
            op.shape_advice = (
                "TensorFlow never checks an op's shape function; if this one is untrue, load its"
                f" library with fx.load_op_library({path!r}, infer_shapes=False)"
            )
        if not ops.setdefault(name, op).same_interface(op):
            raise AlreadyExistsError(f"it defines op {name} twice, with other arguments or attrs")
        docs[name] = "\n".join(entry.text.strip() for entry in entries["doc"])
    if not ops and not kernels:
        raise FailedPreconditionError(
            "it registers nothing. Register ops and kernels with REGISTER_OP and"
            " REGISTER_KERNEL_BUILDER, from a static initialiser, or from TF_InitKernel"
        )
    return Definitions([*ops.values()], kernels, docs)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _op(registration: Any, entries: dict[str, list[_Entry]], path: str) -> OpDef:
    inputs, outputs, attrs = ([x.text for x in entries[key]] for key in ("input", "output", "attr"))
    return OpDef.parse(_text(registration.op), inputs, outputs, attrs, module=path)


def _kernel(
    runtime: bridge.Runtime, registration: Any, entries: dict[str, list[_Entry]], path: str
) -> KernelDef:
    constraints: dict[str, frozenset[str]] = {}
    for attr, bits in entries["constraint"]:
        allowed = {name for name, code in TF_CODES.items() if bits >> code & 1}
        constraints[attr] = constraints.get(attr, ALL) & allowed
    op, takes_strings = _text(registration.op), bool(entries["strings"])
    # A built-in op accepts any objects and returns them unchanged, so its own kernel still serves
    # nodes that have objects.
    is_built_in = REGISTRY.is_built_in(op)
    return KernelDef(
        op=op,
        implementation=kernel_class(runtime, registration, takes_strings),
        device=_text(registration.device),
        constraints=constraints,
        host_memory=frozenset(entry.text for entry in entries["host_memory"]),
        module=path,
        priority=entries["priority"][-1].number if entries["priority"] else 0,
        is_plugin=True,
        takes_objects=takes_strings and not is_built_in,
    )
