"""Cache a session's constants on its GPUs."""

from __future__ import annotations

import threading
import weakref

from flowexec.core.system.forks import ForkAware
from flowexec.core.types.dtypes import Array
from flowexec.devices import find_gpu

_Key = tuple[int, str]


class Uploads(ForkAware):
    """The GPU copies of constants. Each is made on first use, and freed with the host array."""

    def __init__(self) -> None:
        self._copies: dict[_Key, tuple[Array, object]] = {}
        super().__init__()

    def _reset_threads(self) -> None:
        self._lock = threading.Lock()

    def get(self, device: str, constant: Array) -> Array:
        key = id(constant), device
        if (entry := self._copies.get(key)) is None:
            with self._lock:
                entry = self._copies.get(key) or self._upload(key, constant)
        return entry[0]

    def clear(self) -> None:
        self._copies.clear()

    def _upload(self, key: _Key, constant: Array) -> tuple[Array, object]:
        owner = weakref.ref(self)  # A cycle would hold the device's memory until a collection.

        def forget(_: object) -> None:
            if (uploads := owner()) is not None:
                uploads._copies.pop(key, None)

        entry = self._copies[key] = find_gpu(key[1]).upload(constant), weakref.ref(constant, forget)
        return entry
