"""This module defines `fx.load_op_library`."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from flowexec.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    suggestion,
)
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.forks import ForkAware
from flowexec.graph.user_ops import OpBuilder
from flowexec.plugins import cache, toolchain
from flowexec.plugins.definitions import read_definitions
from flowexec.plugins.linked import LinkedLibraries
from flowexec.plugins.opening import open_library
from flowexec.plugins.recipes import write_recipes


class OpLibrary:
    """The builders of a library's ops, as attributes. `load_op_library` returns one.

    Each op that the library defines, or has a kernel for, has a builder under two names: `MyAdd` is
    both `.my_add` and `.MyAdd`. There are no other public attributes.
    """

    def __init__(self, path: Path, docs: Mapping[str, str]) -> None:
        self._description = f"<op library {path.name}: {', '.join(map(_snake_case, docs))}>"
        for name, doc in docs.items():
            builder = vars(self)[name] = OpBuilder(name)
            builder.__doc__ = doc or OpBuilder.__doc__
            vars(self).setdefault(_snake_case(name), builder)

    def __getattr__(self, name: str) -> OpBuilder:
        raise AttributeError(f"the library has no op {name!r}{suggestion(name, vars(self))}")

    def __repr__(self) -> str:
        return self._description


def _snake_case(name: str) -> str:
    """Convert an op's name by TensorFlow's rule.

    `TopKV2` becomes `top_kv2`, and `Addons>LSTMCell` becomes `addons_lstm_cell`.
    """
    return re.sub(r">|(?<=[a-z])(?=[A-Z])|(?<=[^_>])(?=[A-Z][a-z])", "_", name).lower()


class _Loaded(ForkAware):
    """The libraries that this process has loaded, and the lock that makes loads take turns."""

    def __init__(self) -> None:
        self.by_path: dict[Path, tuple[tuple[bytes, bool], OpLibrary]] = {}
        self.linked = LinkedLibraries()
        super().__init__()

    def _reset_threads(self) -> None:
        self.lock = threading.Lock()


_LOADED = _Loaded()


def load_op_library(
    path: str | os.PathLike[str],
    *,
    flags: str | Iterable[str | os.PathLike[str]] = (),
    infer_shapes: bool = True,
) -> OpLibrary:
    """Register the ops and kernels of a C or C++ library, and return a builder for each op.

    `path` is a library from `python -m flowexec build`, or a C or C++ source, which is built and
    cached. `flags` are for that build, and may name more sources: a list of words, or one string
    that is split as a shell would split it.

    With `infer_shapes=False`, the library's shape functions are ignored, and its ops' outputs have
    unknown shapes. That suits a library whose shape functions are untrue.

    Loading a path again does nothing unless it or `infer_shapes` has changed, and then replaces it
    for the nodes built afterwards. A load that fails raises an `OpError`, and registers nothing.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"give the path of one library or source, not {path!r}")
    if not isinstance(infer_shapes, bool):
        raise InvalidArgumentError(f"infer_shapes must be True or False, not {infer_shapes!r}")
    try:
        origin, words = Path(path).resolve(), _words(flags)
        if not origin.is_file():
            raise NotFoundError("there is no such file")
        if origin.suffix in toolchain.LANGUAGES:
            return _load(origin, cache.built_library(origin, words), infer_shapes)
        if words:
            raise InvalidArgumentError("it is built already, so it takes no compiler flags")
        return _load(origin, origin, infer_shapes)
    except (OpError, OSError) as error:
        kind = type(error) if isinstance(error, OpError) else FailedPreconditionError
        raise kind(f"cannot load {path}: {error}") from None


def _words(flags: str | Iterable[str | os.PathLike[str]]) -> list[str]:
    try:
        return shlex.split(flags) if isinstance(flags, str) else list(map(os.fsdecode, flags))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"flags={flags!r} is not a list of words: {error}") from None


def _load(origin: Path, library: Path, infer_shapes: bool) -> OpLibrary:
    """Open and register `library`, unless the same build is already loaded from `origin`.

    `origin` is the path that the user gave, which is either the library or its source.
    """
    content = library.read_bytes()
    version = hashlib.sha256(content).digest(), infer_shapes
    with _LOADED.lock:
        _LOADED.linked.check_unchanged(origin, content)
        if origin not in _LOADED.by_path or _LOADED.by_path[origin][0] != version:
            with _LOADED.linked.recording(origin, library):
                runtime = open_library(library, content)
            definitions = read_definitions(runtime, str(origin), infer_shapes)
            write_recipes(definitions, origin, content, infer_shapes)
            ops, kernels, docs = definitions
            REGISTRY.add_library(str(origin), ops, kernels)
            docs = {kernel.op: "" for kernel in kernels} | docs
            _LOADED.by_path[origin] = version, OpLibrary(origin, docs)
        return _LOADED.by_path[origin][1]
