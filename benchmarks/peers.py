"""One model, written once, as a callable of each library.

A model is a function `model(m, x)`. It uses arithmetic operators, and the functions of `m`, which
have flowexec's names and arguments.
"""

import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rows import Work

import flowexec as fx

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO reports each import through this package, and does without it if it is missing.
sys.modules["openvino_telemetry"] = None

Model = Callable[[Any, Any], Any]
ORT, TENSORFLOW, XLA, NUMPY = "ONNX Runtime", "TensorFlow", "TensorFlow with XLA", "NumPy by hand"
OPENVINO, FASTER = "OpenVINO", "the faster of the two"


def flowexec_graph(model: Model, data: np.ndarray) -> tuple[fx.Session, fx.Tensor, fx.Tensor]:
    with fx.Graph() as graph:
        x = fx.placeholder(data.dtype, data.shape)
        return fx.Session(graph), x, model(fx, x)


def flowexec_compiled(model: Model, data: np.ndarray) -> Work:
    session, x, y = flowexec_graph(model, data)
    function = session.compile(y, [x])
    return lambda: function(data)


def flowexec_session(model: Model, data: np.ndarray) -> Work:
    session, x, y = flowexec_graph(model, data)
    return lambda: session.run(y, {x: data})


def _softmax(x: np.ndarray) -> np.ndarray:
    raised = np.exp(x - x.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


_NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "tanh", "sqrt", "concat")},
    **{name: getattr(np.ndarray, name) for name in ("reshape", "sum", "mean", "max")},
    relu=lambda x: np.maximum(x, 0),
    softmax=_softmax,
)


def numpy_by_hand(model: Model, data: np.ndarray) -> Work:
    return lambda: model(_NUMPY, data)


def _tensorflow_functions() -> Any:
    import tensorflow as tf

    return types.SimpleNamespace(
        **{name: getattr(tf, name) for name in ("exp", "tanh", "sqrt", "concat", "reshape")},
        **{name: getattr(tf, f"reduce_{name}") for name in ("sum", "mean", "max")},
        relu=tf.nn.relu,
        softmax=tf.nn.softmax,
    )


def tensorflow(model: Model, data: np.ndarray) -> list[Work]:
    """Its quickest way into a session, and a concrete function."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(data.dtype, data.shape)
        y = model(_tensorflow_functions(), x)
    function = session_callable(graph, [x.name], [y.name])
    return [lambda: function(data)[0], tensorflow_function(model, data, jit_compile=False)]


def session_callable(graph: Any, feeds: Sequence[str], fetches: Sequence[str]) -> Any:
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    options = CallableOptions(feed=feeds, fetch=fetches)
    return tf.compat.v1.Session(graph=graph)._make_callable_from_options(options)


def tensorflow_function(model: Model, data: np.ndarray, jit_compile: bool = True) -> Work:
    """It is given its own tensor type and may return one, so it pays for no copy either way."""
    import tensorflow as tf

    tensor, m = tf.constant(data), _tensorflow_functions()
    function = tf.function(lambda x: model(m, x), jit_compile=jit_compile, autograph=False)
    concrete = function.get_concrete_function(tensor)
    return lambda: concrete(tensor)


def tensorflow_from_scratch(model: Model, data: np.ndarray) -> np.ndarray:
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(data.dtype, data.shape)
        return session.run(model(_tensorflow_functions(), x), {x: data})


class _Listing(list[tuple[str, str, tuple[Any, ...], dict[str, Any]]]):
    """A model as a list of calls: the result's name, the function, its arguments and keywords."""

    def __init__(self, model: Model) -> None:
        self.result = model(self, _Named(self, "x")).name

    def __getattr__(self, function: str) -> Callable[..., "_Named"]:
        def note(*arguments: Any, **keywords: Any) -> _Named:
            if function == "concat":
                arguments = arguments[0]
            self.append((name := f"t{len(self)}", function, arguments, keywords))
            return _Named(self, name)

        return note


class _Named:
    def __init__(self, listing: _Listing, name: str) -> None:
        self.listing, self.name = listing, name


_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "matmul": "MatMul"}
for _name in _OPERATORS:
    setattr(_Named, f"__{_name}__", lambda x, y, name=_name: getattr(x.listing, name)(x, y))


def onnx_runtime(model: Model, data: np.ndarray) -> Work:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    listing, nodes, constants = _Listing(model), [], []

    def named(x: Any, dtype: str = "float32") -> str:
        if isinstance(x, _Named):
            return x.name
        constants.append(numpy_helper.from_array(np.asarray(x, dtype), f"c{len(constants)}"))
        return constants[-1].name

    for name, function, arguments, attrs in listing:
        op = _OPERATORS.get(function, function.title())
        inputs = [named(x, "int64" if op == "Reshape" else "float32") for x in arguments]
        if function in ("sum", "mean", "max"):
            inputs.append(named([attrs["axis"]], "int64"))
            op, attrs = f"Reduce{op}", {"keepdims": int(attrs["keepdims"])}
        nodes.append(helper.make_node(op, inputs, [name], **attrs))
    first = helper.make_tensor_value_info("x", TensorProto.FLOAT, data.shape)
    last = helper.make_tensor_value_info(listing.result, TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "model", [first], [last], constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    session, names = onnxruntime.InferenceSession(proto.SerializeToString()), [last.name]
    return lambda: session.run(names, {"x": data})[0]


def _tasks(listing: _Listing) -> dict[str, tuple[Callable[..., Any], list[str]]]:
    """By result: a NumPy function of other results, and their names."""

    def task(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function = getattr(operator if name in _OPERATORS else _NUMPY, name)
        needs = list(dict.fromkeys(x.name for x in arguments if isinstance(x, _Named)))

        def run(*values: Any) -> Any:
            given = [values[needs.index(x.name)] if type(x) is _Named else x for x in arguments]
            return function(*([given] if name == "concat" else given), **keywords)

        return run, needs

    return {result: task(*call) for result, *call in listing}


def dask(model: Model, data: np.ndarray) -> Work:
    """On its quickest scheduler for small tasks, the synchronous one."""
    from dask.local import get_sync
    from dask.task_spec import DataNode, Task, TaskRef

    listing = _Listing(model)
    graph = {
        name: Task(name, fn, *map(TaskRef, needs)) for name, (fn, needs) in _tasks(listing).items()
    }
    return lambda: get_sync({**graph, "x": DataNode("x", data)}, listing.result)


def hamilton(model: Model, data: np.ndarray) -> Work:
    from hamilton import ad_hoc_utils, driver

    def node(name: str, function: Callable[..., Any], needs: list[str]) -> Callable[..., Any]:
        """Hamilton wires functions together by the names of their parameters."""

        def wired(**values: Any) -> Any:
            return function(*map(values.get, needs))

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(x, kind, annotation=np.ndarray) for x in needs]
        wired.__name__, wired.__signature__ = name, inspect.Signature(parameters)
        wired.__annotations__ = dict.fromkeys([*needs, "return"], np.ndarray)
        return wired

    listing = _Listing(model)
    nodes = [node(name, *task) for name, task in _tasks(listing).items()]
    flow = driver.Builder().with_modules(ad_hoc_utils.create_temporary_module(*nodes)).build()
    return lambda: flow.execute([listing.result], inputs={"x": data})[listing.result]
