"""Write and read the file of `Session.save_variables`.

Every later release must read every version of it. Version 1 is an uncompressed zip archive, whose
checksums reveal damage:

    variables.json   {"format": "flowexec variables", "version": 1,
                      "variables": [{"name": "count", "dtype": "int64"}, ...]}
    0.npy, 1.npy     the value of each, in NumPy's format; for bfloat16, its bits as uint16
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from flowexec.core.errors import (
    DataLossError,
    ResourceExhaustedError,
    UnimplementedError,
)
from flowexec.core.system.files import file_error
from flowexec.core.types.dtypes import Array, as_dtype, name_of

VERSION = 1

_FORMAT = "flowexec variables"
_MANIFEST = "variables.json"
_STORED_AS = {"bfloat16": "uint16"}


def encode(values: Mapping[str, Array]) -> bytes:
    listed = [{"name": name, "dtype": name_of(value.dtype)} for name, value in values.items()]
    manifest = {"format": _FORMAT, "version": VERSION, "variables": listed}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for index, value in enumerate(values.values()):
            stored = value.view(_STORED_AS.get(name_of(value.dtype), value.dtype))
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.save(member, stored, allow_pickle=False)
    return content.getvalue()


def read(path: Path) -> dict[str, Array]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise file_error(error) from None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _decode(archive)
    except UnimplementedError:
        raise
    except MemoryError:
        raise ResourceExhaustedError("there is not enough memory") from None
    except Exception as error:  # zipfile and NumPy raise a dozen kinds of error between them.
        raise DataLossError(f"it is damaged, or not from save_variables ({error})") from None


def _decode(archive: zipfile.ZipFile) -> dict[str, Array]:
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != _FORMAT:
        raise ValueError(f"its format is {manifest['format']!r}")
    if manifest["version"] != VERSION:
        raise UnimplementedError(
            f"it has format version {manifest['version']}, and this flowexec reads version"
            f" {VERSION}; upgrade flowexec"
        )
    values = {}
    for index, entry in enumerate(manifest["variables"]):
        # The member is read whole, since zipfile only then verifies its checksum.
        stored = np.load(io.BytesIO(archive.read(f"{index}.npy")), allow_pickle=False)
        stored_as = as_dtype(_STORED_AS.get(entry["dtype"], entry["dtype"]))
        native = stored.astype(stored_as, casting="equiv", copy=False)
        values[entry["name"]] = native.view(as_dtype(entry["dtype"]))
    return values
