"""C++ ops, each from one source file built for flowexec and for TensorFlow."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from peers import TENSORFLOW, session_callable
from rows import Row, race

import flowexec as fx

EXAMPLES = Path(__file__).parent.parent / "examples" / "native"

# Adds a graph's nodes, given the op library and the input.
Build = Callable[[Any, Any], Any]


def _on_flowexec(source: Path, build: Build, data: np.ndarray) -> Callable[[], np.ndarray]:
    ops = fx.load_op_library(source)
    with fx.Graph() as graph:
        y = build(ops, x := fx.placeholder(data.dtype, data.shape))
    session = fx.Session(graph)
    return lambda: session.run(y, {x: data})


def _on_tensorflow(source: Path, build: Build, data: np.ndarray) -> Callable[[], np.ndarray]:
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{source.stem}.so")
        flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
        command = ["c++", "-shared", "-fPIC", "-O3", "-DNDEBUG", "-w", source, "-o", library]
        subprocess.run([*command, *flags], check=True)
        ops = tf.load_op_library(str(library))
    with tf.Graph().as_default() as graph:
        y = build(ops, x := tf.compat.v1.placeholder(data.dtype, data.shape))
    function = session_callable(graph, [x.name], [y.name])
    return lambda: function(data)[0]


def _race(
    work: str, name: str, build: Build, data: np.ndarray, targets: dict[str, float]
) -> Iterator[Row]:
    peers = {TENSORFLOW: _on_tensorflow(EXAMPLES / name, build, data)}
    return race(work, _on_flowexec(EXAMPLES / name, build, data), peers, targets)


def c_chain() -> Iterator[Row]:
    def build(ops: Any, x: Any) -> Any:
        total = x
        for _ in range(200):
            total = ops.my_add(total, x)
        return total

    data, work = np.arange(4, dtype=np.int32), "200 C++ MyAdd nodes on 4 ints, `Session.run`"
    return _race(work, "my_add.cc", build, data, {TENSORFLOW: 1})


def c_threads() -> Iterator[Row]:
    queries, points = np.random.default_rng(0).random((2, 1000, 16), np.float32)
    work = "a C++ op that uses `Shard`: the nearest of 1,000 points to each of 1,000"
    return _race(work, "nearest.cc", lambda ops, x: ops.nearest(x, points), queries, {})
