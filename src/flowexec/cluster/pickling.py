"""Pickle arrays, and whatever objects users keep in them or around them."""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, except that built-in dtypes keep their identity."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: object) -> Any:
        # NumPy would unpickle a copy of the dtype, and the fast paths compare dtypes by identity.
        if isinstance(value, np.dtype) and value.isbuiltin:
            return np.dtype, (value.type,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
