"""The devices that nodes can run on, each with the array namespace its built-in kernels use."""

from __future__ import annotations

import re
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from flowexec.core.errors import InvalidArgumentError, NotFoundError


@dataclass(frozen=True)
class Device:
    kind: str
    xp: ModuleType


CPU = Device("CPU", np)


def canonical_device(name: str) -> str:
    """`CPU` or `GPU:1`, from any case, and from TensorFlow's `/device:GPU:1` too."""
    match = re.fullmatch(r"/?(?:DEVICE:)?([A-Z][A-Z_]*)(?::(\d+))?", str(name).upper())
    if not isinstance(name, str) or match is None:
        raise InvalidArgumentError(f'{name!r} is not a device; write one like "CPU" or "GPU:1"')
    return f"{match[1]}:{int(match[2])}" if int(match[2] or 0) else match[1]


def device_kind(name: str) -> str:
    return name.partition(":")[0]


def find_device(name: str) -> Device:
    if name != CPU.kind:
        raise NotFoundError(f"there is no device {name}; nodes run on {CPU.kind} only")
    return CPU
