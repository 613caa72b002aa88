"""One chain of elementwise ops (add, mul, tanh, sub, and round again), built in each library."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import flowexec as fx

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

_CYCLE = ("Add", "Mul", "Tanh", "Sub")


def steps(length: int) -> list[tuple[str, float]]:
    """Each op with its constant. No two constants are equal, so nothing can be merged."""
    constants = np.random.default_rng(0).uniform(0.5, 1.5, length).astype(np.float32).tolist()
    return [(_CYCLE[i % len(_CYCLE)], constant) for i, constant in enumerate(constants)]


def apply(x: Any, length: int, tanh: Callable[[Any], Any]) -> Any:
    for op, c in steps(length):
        x = x + c if op == "Add" else x * c if op == "Mul" else x - c if op == "Sub" else tanh(x)
    return x


def flowexec_graph(length: int, size: int) -> tuple[fx.Session, fx.Tensor, fx.Tensor]:
    with fx.Graph() as graph:
        x = fx.placeholder("float32", [size])
        return fx.Session(graph), x, apply(x, length, fx.tanh)


def flowexec_compiled(length: int, data: np.ndarray) -> Callable[[], np.ndarray]:
    session, x, y = flowexec_graph(length, data.size)
    function = session.compile(y, [x])
    return lambda: function(data)


def flowexec_session(length: int, data: np.ndarray) -> Callable[[], np.ndarray]:
    session, x, y = flowexec_graph(length, data.size)
    return lambda: session.run(y, {x: data})


def onnx_runtime(length: int, data: np.ndarray) -> Callable[[], np.ndarray]:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []
    for i, (op, constant) in enumerate(steps(length)):
        operands = [f"t{i}"]
        if op != "Tanh":
            constants.append(numpy_helper.from_array(np.array(constant, np.float32), f"c{i}"))
            operands.append(f"c{i}")
        nodes.append(helper.make_node(op, operands, [f"t{i + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [data.size]) for i in (0, length)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [last.name]
    return lambda: session.run(names, {"t0": data})[0]


def tensorflow_xla(length: int, data: np.ndarray) -> Callable[[], Any]:
    """It is given its own tensor type and may return one, so it pays for no copy either way."""
    import tensorflow as tf

    tensor = tf.constant(data)
    function = tf.function(lambda x: apply(x, length, tf.tanh), jit_compile=True)
    concrete = function.get_concrete_function(tensor)
    return lambda: concrete(tensor)


def tensorflow_from_scratch(length: int, data: np.ndarray) -> np.ndarray:
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder("float32", [data.size])
        return session.run(apply(x, length, tf.tanh), {x: data})
