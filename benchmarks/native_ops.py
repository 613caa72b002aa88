"""A chain of native nodes, from one source file built for flowexec and for TensorFlow."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from peers import TENSORFLOW, session_callable
from rows import Row, race

import flowexec as fx

SOURCE = Path(__file__).parent.parent / "examples" / "native" / "my_add.cc"


def _on_flowexec(length: int, data: np.ndarray) -> Callable[[], np.ndarray]:
    my_add = fx.load_op_library(SOURCE).my_add
    with fx.Graph() as graph:
        x = total = fx.placeholder(data.dtype, data.shape)
        for _ in range(length):
            total = my_add(total, x)
    session = fx.Session(graph)
    return lambda: session.run(total, {x: data})


def _on_tensorflow(length: int, data: np.ndarray) -> Callable[[], np.ndarray]:
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "my_add.so")
        flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
        command = ["c++", "-shared", "-fPIC", "-O3", "-DNDEBUG", "-w", SOURCE, "-o", library]
        subprocess.run([*command, *flags], check=True)
        my_add = tf.load_op_library(str(library)).my_add
    with tf.Graph().as_default() as graph:
        x = total = tf.compat.v1.placeholder(data.dtype, data.shape)
        for _ in range(length):
            total = my_add(total, x)
    function = session_callable(graph, [x.name], [total.name])
    return lambda: function(data)[0]


def native_chain() -> Iterator[Row]:
    data, work = np.arange(4, dtype=np.int32), "200 C++ MyAdd nodes on 4 ints, `Session.run`"
    peers = {TENSORFLOW: _on_tensorflow(200, data)}
    return race(work, _on_flowexec(200, data), peers, {TENSORFLOW: 1})
