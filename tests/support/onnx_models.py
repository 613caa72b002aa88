"""Small ONNX models, written on the spot, and a comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import flowexec as fx
from flowexec.core.types import dims as d
from flowexec.formats.onnx.runtime.sessions import runtime

OTHER_DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1, "local": 1}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def integers(high, *shape, dtype="int64", low=0):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def parsed(text, opset=18, **weights):
    """A model from ONNX's text form, without the header. `weights` are its initializers."""
    opsets = ", ".join(f'"{name}": {n}' for name, n in {"": opset, **OTHER_DOMAINS}.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def loaded(model, **options):
    return fx.load_model(model.SerializeToString(), **options)


class Fed:
    """An input of `one_node`, whose sizes on the axes `named` are left open."""

    def __init__(self, array, named=(0,), names="bcdefg"):
        self.array = np.asarray(array)
        self.shape = [names[i] if i in named else n for i, n in enumerate(self.array.shape)]


def one_node(op, *inputs, outputs=1, opset=18, **attrs):
    """A model of one node and its feeds. An input is `Fed`, None, or else an initializer."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    given = dict(zip(names, inputs, strict=True))
    fed = {name: x for name, x in given.items() if isinstance(x, Fed)}
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "node", domain=domain, **attrs)],
        op,
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.array.dtype), x.shape
            )
            for name, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in given.items()
            if name and name not in fed
        ],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {"": opset, **OTHER_DOMAINS}.items()]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return model, {name: x.array for name, x in fed.items()}


def on_onnx_runtime(model, feeds):
    ort = runtime()
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def agrees(model, feeds, *, exact_shapes=True, tolerance=1e-4, expected=None):
    """Check that a model gives what ONNX Runtime does, in the shapes that it was said to have."""
    expected = on_onnx_runtime(model, feeds) if expected is None else expected
    with loaded(model) as function:
        results = function(**feeds)
    sizes = {
        str(size): real
        for name, x in function.inputs.items()
        for size, real in zip(x.shape.dims or (), np.shape(feeds[name]), strict=False)
    }
    for (name, got), want in zip(results.items(), expected, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, strict=True, err_msg=name)
        shape = function.outputs[name].shape
        if shape or exact_shapes:
            stated = [d.substitute(size, sizes) for size in shape]
            for size, real in zip(stated, got.shape, strict=True):
                assert size == real or not (exact_shapes or isinstance(size, int)), (name, shape)
    return function
