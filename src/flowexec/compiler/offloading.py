"""The passes for a program that uses a GPU. No other program loads or pays for them."""

from __future__ import annotations

from flowexec.compiler.copies import insert_copies
from flowexec.compiler.cuda.fusing import fuse_on_gpus
from flowexec.compiler.placement import settle
from flowexec.compiler.program import Program
from flowexec.devices.uploads import Uploads


def offload(program: Program, to_host: bool, *, uploads: Uploads, fuses: bool) -> None:
    settle(program)
    if fuses:
        fuse_on_gpus(program)
    insert_copies(program, uploads, to_host)
