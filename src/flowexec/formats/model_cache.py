"""Keeping converted models in the cache, so that a later load needs no reader and no inference.

An entry is found by the model's path, and lists the spans of its files that the reader got. A load
reads those spans again, and uses the entry only if each has the same digest. The weights are the
very bytes that were checked, so no change to a file can come between the check and the use.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from flowexec.core.errors import OpError
from flowexec.core.ops.registry import BUILTIN_PREFIX, REGISTRY
from flowexec.core.system import cache
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import Array, as_dtype
from flowexec.core.types.ownership import frozen, frozen_view
from flowexec.core.types.shapes import Shape
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import limits
from flowexec.formats.graph_pickles import PickledGraph, Weight, pickle_graph, unpickle_graph
from flowexec.formats.recording import Span, digest_of, recording_reads
from flowexec.formats.signatures import Request, Signature
from flowexec.formats.sources import Source, open_source
from flowexec.graph.graph import Graph

Converted: TypeAlias = tuple[Graph, Signature]

# The libraries that readers use, and those of the kernels that a SavedModel's initialiser may run.
_LIBRARIES = "onnx protobuf ml_dtypes google_crc32c cramjam google_re2 pyfarmhash siphash24 xxhash"
_INSTALLED = rf"({_LIBRARIES.replace(' ', '|')})[-_].*\.(dist|egg)-info"


class _Entry(NamedTuple):
    seed: int
    sizes: dict[str | None, int]
    spans: list[Span]
    graph: PickledGraph


def load_or_convert(
    file: Source, request: Request, convert: Callable[[Source, Request], Converted]
) -> Converted:
    """Return what `convert(file, request)` gives, from the cache if the model is unchanged."""
    if (key := _key(file, request)) is None:
        return convert(file, request)
    if found := _load(key, file):
        return found
    with recording_reads() as recording:
        graph, signature = convert(file, request)
    # The key differs by now if another thread has registered an op, or a library was upgraded.
    is_repeatable = recording.is_repeatable and key == _key(file, request)
    if is_repeatable and (pickled := pickle_graph(graph, signature, recording)):
        entry = _Entry(recording.seed, recording.sizes, list(recording.spans), pickled)
        cache.store(key, pickle.dumps(entry, pickle.HIGHEST_PROTOCOL))
    return graph, signature


def _key(file: Source, request: Request) -> str | None:
    """Return all that shapes the graph apart from the files' content, or None if no text can."""
    if (origin := _origin(file)) is None or (shapes := _shapes(request)) is None:
        return None
    # A user's op or kernel may take the place of ours, though not under a name like `module.f`.
    # A load that does use one is never kept, so their names are enough.
    users = REGISTRY.users_ops(), REGISTRY.ops_with_users_kernels()
    rivals = [
        sorted(x for x in names if "." not in x.removeprefix(BUILTIN_PREFIX)) for names in users
    ]
    bounds = {name: value for name, value in vars(limits).items() if name.isupper()}
    arguments = request.signature, shapes, request.outputs
    return ascii(("model", origin, arguments, rivals, bounds, _library_versions()))


def _origin(file: Source) -> object:
    if isinstance(file, bytes | bytearray | memoryview):
        return digest_of(bytes(file), 0)
    if not isinstance(file, str | os.PathLike) or not os.path.isfile(file):
        return None
    # The file itself may be a link, but its name and its folder are those that the reader sees.
    folder, name = os.path.split(file)
    return os.path.realpath(folder), name


def _shapes(request: Request) -> object:
    shapes = []
    for name, given in request.shapes.items():
        # An iterator can be read only once, and the reader says what is wrong with a bad shape.
        if type(name) is not str or not isinstance(given, list | tuple | np.ndarray | Shape | None):
            return None
        try:
            dims = Shape(given).dims
        except OpError:
            return None
        sizes = dims and [(x._terms, x._is_size) if isinstance(x, Symbolic) else x for x in dims]
        shapes.append((name, sizes))
    return shapes


def _library_versions() -> list[str]:
    """Return the names of their metadata folders, as `importlib.metadata` is slow to import."""
    names: list[str] = []
    pattern = re.compile(_INSTALLED, re.IGNORECASE)
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names += sorted(filter(pattern.fullmatch, os.listdir(folder or ".")))
    return names


def _load(key: str, file: Source) -> Converted | None:
    if (content := cache.load(key)) is None:
        return None
    entry: _Entry = pickle.loads(content)
    del content
    try:
        weights = _read_weights(entry, file)
    except (OpError, OSError):
        return None  # The reader says what is wrong with the files.
    return None if weights is None else unpickle_graph(entry.graph, weights)


def _read_weights(entry: _Entry, file: Source) -> list[Array] | None:
    """Read every span of an entry. Return its weights, or None if a file has changed."""
    spans_in: defaultdict[str | None, list[Span]] = defaultdict(list)
    for span in entry.spans:
        spans_in[span.file].append(span)
    weights_in: defaultdict[Span, list[Weight]] = defaultdict(list)
    for weight in dict.fromkeys(entry.graph.weights):
        weights_in[weight.place.span].append(weight)
    arrays: dict[Weight, Array] = {}
    for name, size in entry.sizes.items():
        with contextlib.ExitStack() as stack:
            opened = _open(file, name, stack)
            if opened.seek(0, os.SEEK_END) != size:
                return None
            for span in spans_in[name]:
                opened.seek(span.offset)
                content = opened.read(span.length)
                if digest_of(content, entry.seed) != span.digest:
                    return None
                arrays.update((x, _weight_in(content, x)) for x in weights_in[span])
    return [arrays[weight].view() for weight in entry.graph.weights]


def _open(file: Source, name: str | None, stack: contextlib.ExitStack) -> BinaryIO:
    """Open a file as its reader did, so that the same files are refused."""
    if name is None:
        return stack.enter_context(open_source(file))
    folder = Folder(Path(file) if isinstance(file, str | os.PathLike) else None)
    return stack.enter_context(folder.open(name))[0]


def _weight_in(content: bytes, weight: Weight) -> Array:
    dtype, (_, offset, strides) = as_dtype(weight.dtype), weight.place
    if strides is None:
        return frozen_view(content, dtype).reshape(weight.shape)
    return frozen(np.ndarray(weight.shape, dtype, content, offset, strides))
