"""The passes of this package, in their order."""

from __future__ import annotations

from flowexec.backends.cuda.copies import insert_copies
from flowexec.backends.cuda.settling import settle
from flowexec.backends.cuda.softmax import replace_softmaxes
from flowexec.compiler.ir import Program
from flowexec.devices.uploads import Uploads


def offload(program: Program, to_host: bool, *, uploads: Uploads, fuses: bool) -> None:
    settle(program)
    if fuses:
        replace_softmaxes(program)
    insert_copies(program, uploads, to_host, fuses)
