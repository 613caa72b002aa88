"""This module makes every call into ONNX Runtime."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import re
import reprlib
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
    UnknownError,
    missing_extra,
)
from flowexec.core.ops.context import current_context
from flowexec.core.system.cores import thread_budget
from flowexec.core.system.forks import ForkAware
from flowexec.core.types.dtypes import Array

# flowexec's error class for each of ONNX Runtime's exceptions, by name.
_ERRORS: dict[str, type[OpError]] = {
    "InvalidArgument": InvalidArgumentError,
    "InvalidGraph": InvalidArgumentError,
    "InvalidProtobuf": DataLossError,
    "NotImplemented": UnimplementedError,
}
# Whatever else ONNX Runtime would log is also raised, or is about a trial of shapes.
_LOG_ONLY_FATAL = 4
_EXIT_GRACE_SECONDS = 5
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_FOLD_LIMIT = "optimization.constant_folding_max_output_size_in_bytes"
# A trial needs only the arithmetic on shapes to be folded.
_TRIAL_FOLD_BYTES = 2**16
# A real session should also fold what it derives from weights, such as floats from 4-bit integers,
# but a small file must not take gigabytes as it loads. The most is ONNX Runtime's own default.
_LEAST_FOLD_BYTES, _FOLD_GROWTH, _MOST_FOLD_BYTES = 2**24, 8, 2**30

# The garbage collector runs each time this much has been loaded. A session counts for some bytes
# too, because of its threads.
_COLLECT_AFTER_BYTES, _SESSION_BYTES = 2**26, 2**23

_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()
_loaded_bytes = 0


def runtime() -> Any:
    """Import and return `onnxruntime`."""
    # Its telemetry starts as it is imported, and hangs a forked child as that exits.
    if is_ours := "onnxruntime" not in sys.modules and _NO_TELEMETRY not in os.environ:
        os.environ[_NO_TELEMETRY] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise missing_extra("onnx", "ONNX Runtime", error) from None
    finally:
        if is_ours:
            os.environ.pop(_NO_TELEMETRY, None)
    return onnxruntime


def open_session(model: bytes, external_data: Mapping[str, bytes], folder: str | None) -> Any:
    """Open a model that `external_data.detached` has prepared. `folder` is the path that it
    yielded.
    """
    size = len(model) + sum(map(len, external_data.values()))
    _free_unused_sessions(size)
    options = runtime().SessionOptions()
    # Its default is every core of the machine, with threads pinned outside the process's affinity.
    options.intra_op_num_threads = thread_budget()
    # With reuse, it puts a tensor in the buffer of another whose sizes merely have the same names.
    options.enable_mem_reuse = False
    if buffers := list(external_data.values()):
        options.add_external_initializers_from_files_in_memory(
            list(external_data), buffers, list(map(len, buffers))
        )
    if folder is not None:
        options.add_session_config_entry(_DATA_FOLDER, folder)
    fold_bytes = min(max(_LEAST_FOLD_BYTES, _FOLD_GROWTH * size), _MOST_FOLD_BYTES)
    options.add_session_config_entry(_FOLD_LIMIT, str(fold_bytes))
    _SESSIONS.add(session := _session(model, options))
    # The session keeps the whole file only so that it can change providers. If a later version
    # drops the attribute, this line is harmless.
    session._model_bytes = None
    return session


def _free_unused_sessions(size: int) -> None:
    """Run the garbage collector now and then, before a model of `size` bytes is opened.

    A graph has reference cycles, so only the collector frees it. The collector counts objects and
    not bytes, so a process that makes few objects would keep any number of old models in memory.
    """
    global _loaded_bytes
    if _loaded_bytes >= _COLLECT_AFTER_BYTES and _SESSIONS and gc.isenabled():
        gc.collect()
        _loaded_bytes = 0
    _loaded_bytes += size + _SESSION_BYTES


def session_for_shapes(model: bytes) -> Any:
    """Open a model with just enough optimisation to infer its shapes."""
    options = runtime().SessionOptions()
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.add_session_config_entry(_FOLD_LIMIT, str(_TRIAL_FOLD_BYTES))
    return _session(model, options)


def _session(model: bytes, options: Any) -> Any:
    options.log_severity_level = _LOG_ONLY_FATAL
    with _failures_as_ours():
        # With its fallback on, it prints a failure and tries again.
        return runtime().InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False
        )


class _Runs(ForkAware):
    """The runs in progress. They are ended at exit, since one that returns during shutdown aborts
    the process.
    """

    def _reset_threads(self) -> None:
        self._changed = threading.Condition()
        self._options: list[Any] = []
        # A forked child must never free a session, which would wait for its parent's threads.
        for session in _SESSIONS:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))

    @contextlib.contextmanager
    def one(self) -> Iterator[Any]:
        """Register a run for the duration of the block, and yield its options."""
        options = runtime().RunOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        with self._changed:
            self._options.append(options)
        try:
            yield options
        finally:
            with self._changed:
                self._options.remove(options)
                self._changed.notify_all()

    def end_all(self) -> None:
        """Cancel every run, and wait a few seconds for them to return."""
        with self._changed, contextlib.suppress(KeyboardInterrupt):
            for options in self._options:
                options.terminate = True
            self._changed.wait_for(lambda: not self._options, _EXIT_GRACE_SECONDS)


_RUNS = _Runs()
atexit.register(_RUNS.end_all)


def compute(session: Any, names: list[str], *arrays: Array) -> object:
    """Run a model, as its op's kernel. Concurrent calls share the session, but not their
    options.
    """
    feeds = {name: _as_feed(name, array) for name, array in zip(names, arrays, strict=True)}
    with _RUNS.one() as options:
        current_context().on_cancel(lambda: setattr(options, "terminate", True))
        with _failures_as_ours():
            results = session.run(None, feeds, options)
    return results[0] if len(results) == 1 else tuple(results)


def _as_feed(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
    # ONNX Runtime would take the `str` of anything, and so turn b"a" into "b'a'".
    texts = []
    for item in array.flat:
        with contextlib.suppress(UnicodeDecodeError):
            item = item.decode() if isinstance(item, bytes) else item
        if not isinstance(item, str):
            raise InvalidArgumentError(
                f"input {name!r} takes text, or bytes in UTF-8, not {reprlib.repr(item)}"
            )
        texts.append(item)
    return np.array(texts, object).reshape(array.shape)


@contextlib.contextmanager
def _failures_as_ours() -> Iterator[None]:
    """Raise ONNX Runtime's exceptions in the block as flowexec's errors."""
    try:
        yield
    except Exception as error:  # Its exceptions share no other base.
        said = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
        raise _ERRORS.get(type(error).__name__, UnknownError)(f"ONNX Runtime: {said}") from error
