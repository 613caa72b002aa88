"""The passes of this package, in their order."""

from __future__ import annotations

from flowexec.compiler.gpu.copies import insert_copies
from flowexec.compiler.gpu.fusing import fuse_on_gpus
from flowexec.compiler.gpu.settling import settle
from flowexec.compiler.gpu.softmax import replace_softmaxes
from flowexec.compiler.program import Program
from flowexec.devices.uploads import Uploads


def offload(program: Program, to_host: bool, *, uploads: Uploads, fuses: bool) -> None:
    settle(program)
    if fuses:
        fuse_on_gpus(program)
        replace_softmaxes(program)
    insert_copies(program, uploads, to_host)
