"""Cache converted models, so that a later load needs neither a reader nor shape inference.

A cache entry is keyed by the model's path, and lists the spans of the files that the reader read. A
later load rereads those spans, and uses the entry only if every digest still matches. The weights
are made from the same bytes that were checked, so a file cannot change between the check and the
use.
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

# An upgrade of one of these libraries invalidates the cache. They are used by the readers, or by
# the kernels that a SavedModel's initialiser may run.
_LIBRARIES = "onnx protobuf ml_dtypes google_crc32c cramjam google_re2 pyfarmhash siphash24 xxhash"
_INSTALLED = rf"({_LIBRARIES.replace(' ', '|')})[-_].*\.(dist|egg)-info"


class _Entry(NamedTuple):
    """A cached model: the graph, and the hash seed, file sizes and spans that validate it."""

    seed: int
    sizes: dict[str | None, int]
    spans: list[Span]
    graph: PickledGraph


def load_or_convert(
    file: Source, request: Request, convert: Callable[[Source, Request], Converted]
) -> Converted:
    """Return the result of `convert(file, request)`, from the cache if the model is unchanged."""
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
    """Return a cache key, or None if this load cannot be cached.

    The key covers everything that affects the graph, apart from the content of the files.
    """
    if (origin := _origin(file)) is None or (shapes := _shapes(request)) is None:
        return None
    # A user's op or kernel may override a built-in one, unless its name has the form `module.f`. A
    # load that uses a user's code is never cached, so the key needs only the names.
    users = REGISTRY.users_ops(), REGISTRY.ops_with_users_kernels()
    overrides = [
        sorted(x for x in names if "." not in x.removeprefix(BUILTIN_PREFIX)) for names in users
    ]
    bounds = {name: value for name, value in vars(limits).items() if name.isupper()}
    arguments = request.signature, shapes, request.outputs
    return ascii(("model", origin, arguments, overrides, bounds, _library_versions()))


def _origin(file: Source) -> object:
    """Return the part of the key that identifies the model, or None if it is not a plain file or
    bytes.
    """
    if isinstance(file, bytes | bytearray | memoryview):
        return digest_of(bytes(file), 0)
    if not isinstance(file, str | os.PathLike) or not os.path.isfile(file):
        return None
    # The file itself may be a link, but its name and its folder are those that the reader sees.
    folder, name = os.path.split(file)
    return os.path.realpath(folder), name


def _shapes(request: Request) -> object:
    """Return the part of the key for the requested shapes, or None if they cannot be part of a
    key.
    """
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
    """Return the names of the libraries' metadata folders, which contain their versions.

    This avoids `importlib.metadata`, which is slow to import.
    """
    names: list[str] = []
    pattern = re.compile(_INSTALLED, re.IGNORECASE)
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names += sorted(filter(pattern.fullmatch, os.listdir(folder or ".")))
    return names


def _load(key: str, file: Source) -> Converted | None:
    """Return the cached graph, or None if there is no entry or the files have changed."""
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
    """Open a file in the way that the reader did, so that the same files are refused."""
    if name is None:
        return stack.enter_context(open_source(file))
    folder = Folder(Path(file) if isinstance(file, str | os.PathLike) else None)
    return stack.enter_context(folder.open(name))[0]


def _weight_in(content: bytes, weight: Weight) -> Array:
    dtype, (_, offset, strides) = as_dtype(weight.dtype), weight.place
    if strides is None:
        return frozen_view(content, dtype).reshape(weight.shape)
    return frozen(np.ndarray(weight.shape, dtype, content, offset, strides))
