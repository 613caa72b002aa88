"""Graphs that go between flowexec and real TensorFlow; see `make test-tensorflow`."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from support.saved_graphs import OWN_OPS

v1 = tf.compat.v1
X = np.random.default_rng(0).standard_normal((4, 5, 3)).astype(np.float32)


def on_tensorflow(content, fetches, feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(content), name="")
        return session.run(fetches, feeds)


def assert_same(content, fetches, feeds):
    expected = on_tensorflow(content, fetches, feeds)
    with fx.Session(fx.import_graph_def(content)) as session:
        compiled = session.compile(fetches, list(feeds))
        for got in (session.run(fetches, feeds), compiled(*feeds.values())):
            for ours, theirs in zip(got, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_built_in_ops_have_tensorflows_names_for_their_outputs_and_attrs():
    ours = {name: op for name, op in REGISTRY.ops.items() if op.module is None}
    ours = {name: op for name, op in ours.items() if not name.startswith("fx.")}
    assert {name for name in ours if op_def_registry.get(name) is None} == OWN_OPS
    for name in ours.keys() - OWN_OPS:
        theirs = op_def_registry.get(name)
        assert [x.name for x in ours[name].outputs] == [x.name for x in theirs.output_arg], name
        assert ours[name].attrs.keys() <= {x.name for x in theirs.attr}, name


def test_tensorflow_runs_a_saved_graph(tmp_path):
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", "seq", 3], name="x")
        n = fx.placeholder("int32", [], name="n")
        rows = fx.softmax(fx.ensure_shape(x, ["batch", "seq", 3]) @ np.eye(3, 2) + 0.1)[:, -1]

        def step(i, acc):
            with graph.control_dependencies([fx.assert_that(i >= 0, "négative")]):
                best = fx.top_k(rows, 1)[1]
            more = fx.cond(i % 2 == 0, lambda: rows, lambda: rows * fx.cast(best, "float32"))
            return i + 1, fx.concat([acc, fx.leaky_relu(more, 0.3)], 0)

        _, grown = fx.while_loop(lambda i, _: i < n, step, (0, rows), ([], [None, 2]))
        fx.identity(grown, name="grown")
        fx.identity(x[x > 0], name="positive")
        fx.cond(n > 0, lambda: fx.assert_that(n < 9), lambda: None)
    graph.save(tmp_path / "graph.pb")
    content = (tmp_path / "graph.pb").read_bytes()
    assert_same(content, ["grown:0", "positive:0"], {"x:0": X, "n:0": 3})


def branches(x, n):
    inner = lambda: tf.cond(n > 2, lambda: (x + 1, n), lambda: (x[:2] * 2, -n))  # noqa: E731
    a, b = tf.cond(n > 0, inner, lambda: (tf.zeros_like(x), n))
    return a, b, tf.cond(n > 0, lambda: a + 1, lambda: -a)


def cases(x, n):
    by_test = tf.case([(n < 1, lambda: x), (n < 3, lambda: -x)], lambda: x * x, exclusive=False)
    return by_test, tf.switch_case(n, [lambda: x, lambda: x + 1, lambda: x * 3])


def growing(x, n):
    def step(i, acc):
        return [i + 1, tf.cond(tf.equal(i % 2, 0), lambda: tf.concat([acc, x], 0), lambda: -acc)]

    shapes = [tf.TensorShape([]), tf.TensorShape([None, 5, 3])]
    return tf.while_loop(lambda i, _: i < n, step, [0, x], shapes, maximum_iterations=10)


def loop_in_a_branch(x, n):
    loop = lambda: tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (0, x))  # noqa: E731
    return tf.cond(n > 1, loop, lambda: (n, x))


def maps_and_scans(x, n):
    nested = tf.map_fn(lambda m: tf.map_fn(lambda row: tf.reduce_sum(row) + row, m), x)
    return nested, tf.scan(lambda a, b: a * 0.5 + b, x), tf.foldr(tf.subtract, x)


def dynamic_array(x, n):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[5, 3])
    step = lambda i, a: (i + 1, a.write(i, x[i % 4]))  # noqa: E731
    _, array = tf.while_loop(lambda i, _: i < n, step, (0, array))
    pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 3])
    return array.stack(), array.size(), pieces.read(1)


@pytest.mark.parametrize("style", ["frames", "functions", "lowered"])
@pytest.mark.parametrize(
    "model", [branches, cases, growing, loop_in_a_branch, maps_and_scans, dynamic_array]
)
def test_control_flow_as_tensorflow_writes_it(model, style):
    def named(x, n):
        return [tf.identity(y, f"y{i}") for i, y in enumerate(model(x, n))]

    if style == "frames":
        v1.disable_control_flow_v2()
        try:
            with tf.Graph().as_default() as graph:
                named(
                    v1.placeholder("float32", [None, 5, 3], "x"), v1.placeholder("int32", [], "n")
                )
        finally:
            v1.enable_control_flow_v2()
    else:
        specs = tf.TensorSpec([None, 5, 3]), tf.TensorSpec([], tf.int32)
        function = tf.function(named, autograph=False).get_concrete_function(*specs)
        graph = convert_variables_to_constants_v2(function, style == "lowered").graph
    graph_def = graph.as_graph_def()
    fetches = [f"{x.name}:0" for x in graph_def.node if x.name in ("y0", "y1", "y2")]
    for n in range(5):
        assert_same(graph_def.SerializeToString(), fetches, {"x:0": X, "n:0": n})
    as_text = fx.import_graph_def(text_format.MessageToString(graph_def).encode())
    assert as_text.tensor("y0").dtype == graph.get_tensor_by_name("y0:0").dtype.as_numpy_dtype


@pytest.mark.parametrize("lowered", [True, False])
def test_a_frozen_keras_model(lowered):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input([None, 3]),
            layers.Masking(),
            layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
            layers.LayerNormalization(),
            layers.GRU(4),
            layers.Dropout(0.5),
            layers.BatchNormalization(),
            layers.Dense(2, "softmax"),
        ]
    )
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, None, 3]))
    content = convert_variables_to_constants_v2(function, lowered).graph.as_graph_def()
    assert_same(content.SerializeToString(), ["Identity:0"], {"x:0": X})


def test_tensorflows_other_files_are_recognised(tmp_path):
    model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(2)])
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    model.export(tmp_path / "exported", verbose=False)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.identity(v1.Variable(1.0), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "ckpt"))
    for name, kind in [
        ("model.keras", "Keras"),
        ("model.weights.h5", "Keras"),
        ("exported", "SavedModel"),
        ("exported/saved_model.pb", "SavedModel"),
        ("ckpt.meta", "checkpoint"),
        ("ckpt.index", "checkpoint"),
        ("checkpoint", "checkpoint"),
    ]:
        with pytest.raises(fx.InvalidArgumentError, match=f": it is .*{kind}"):
            fx.import_graph_def(tmp_path / name)
    with pytest.raises(fx.OpError, match="variables are not frozen"):
        fx.Session(fx.import_graph_def(graph.as_graph_def().SerializeToString())).run("y")
