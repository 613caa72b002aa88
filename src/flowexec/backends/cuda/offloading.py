"""The passes of this package, in their order."""

from __future__ import annotations

from flowexec.backends.cuda.copies import insert_copies
from flowexec.backends.cuda.settling import settle
from flowexec.compiler.ir import Program
from flowexec.devices.uploads import Uploads


def offload(program: Program, to_host: bool, *, uploads: Uploads, fuses: bool) -> None:
    settle(program, to_host)
    insert_copies(program, uploads, to_host, fuses)
