"""Random nests of conds, loops and TensorArrays, as TensorFlow writes them and as it runs them."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import flowexec as fx

v1 = tf.compat.v1
SEEDS = range(*map(int, os.environ.get("FLOWEXEC_TEST_SEEDS", "0:30").split(":")))
# TensorFlow's optimizer breaks some of these graphs.
AS_WRITTEN = v1.ConfigProto()
AS_WRITTEN.graph_options.rewrite_options.disable_meta_optimizer = True
AS_WRITTEN.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0


def expression(seed, depth, vectors, numbers, tests):
    """An int32[3]. Each part has a seed of its own, since TensorFlow may trace it twice."""
    rng = random.Random(seed)
    x, y, n = rng.choice(vectors[-2:]), rng.choice(vectors), rng.choice(numbers)
    if not depth:
        return rng.choice(
            [lambda: x, lambda: x + y, lambda: y - n, lambda: tf.constant([1, 2, 3])]
        )()
    test = rng.choice(tests) if rng.random() < 0.4 else (x[0] + n) % 2 > 0

    def part(number, *more, counter=n):
        below = random.Random(f"{seed}/{number}").choice([0, depth - 1, depth - 1])
        known = [*vectors, *more], [*numbers, counter], [*tests, test]
        return expression(f"{seed}.{number}", below, *known)

    def two_results():
        a, b = tf.cond(test, lambda: (part(0), y), lambda: (part(1),) * 2)
        return a - 2 * b

    def loop():
        def step(i, a, b):
            return i + 1, part(0, b, a, counter=i), a

        return tf.while_loop(lambda i, a, b: i < n % 3, step, (0, x, y))[kept]

    def loop_with_a_nested_test():
        def goes_on(i, a):
            return tf.cond(i < 2, lambda: part(0, a, counter=i)[0] % 3 > 0, lambda: False)

        return tf.while_loop(goes_on, lambda i, a: (i + 1, part(1, a, counter=i)), (0, x))[1]

    def written():
        def step(i, array):
            return i + 1, tf.cond(
                test, lambda: array.write(i, part(0, counter=i)), lambda: array.write(i, y)
            )

        array = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[3])
        _, array = tf.while_loop(lambda i, _: i <= n % 2, step, (0, array))
        return tf.reduce_sum(array.stack(), 0) + array.size()

    def waiting():
        with tf.control_dependencies([part(0)]):
            return part(1) + 1

    kept, rows = rng.choice([1, 2]), tf.stack([x, y])
    return rng.choice(
        [
            lambda: tf.cond(test, lambda: part(0), lambda: part(1)),
            lambda: tf.cond(test, lambda: part(0), lambda: part(1)),
            lambda: part(0, part(1)) + part(2),
            lambda: tf.switch_case(n % 4, [lambda: part(0), lambda: part(1), lambda: y]),
            lambda: tf.map_fn(lambda row: part(0, row), rows)[1],
            lambda: tf.scan(lambda a, row: part(0, a, row), rows, x)[-1],
            *(two_results, loop, loop, loop_with_a_nested_test, written, waiting),
        ]
    )()


def written_by_tensorflow(seed, style):
    def model(x, n):
        return tf.identity(expression(seed, 3, [x], [n], [n > 1]), "y")

    if style != "frames":
        specs = tf.TensorSpec([3], tf.int32), tf.TensorSpec([], tf.int32)
        function = tf.function(model, autograph=False).get_concrete_function(*specs)
        return convert_variables_to_constants_v2(function, style == "lowered").graph
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            model(v1.placeholder("int32", [3], "x"), v1.placeholder("int32", [], "n"))
    finally:
        v1.enable_control_flow_v2()
    return graph


@pytest.mark.parametrize("style", ["frames", "lowered"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_nest(seed, style):
    graph_def = written_by_tensorflow(seed, style).as_graph_def()
    ours = fx.Session(fx.import_graph_def(graph_def.SerializeToString()))
    with tf.Graph().as_default(), v1.Session(config=AS_WRITTEN) as theirs, ours:
        tf.import_graph_def(graph_def, name="")
        for n in range(6):
            feeds = {"x:0": np.array([n // 2, 5, -3], np.int32), "n:0": n}
            want = theirs.run("y:0", feeds)
            np.testing.assert_array_equal(ours.run("y:0", feeds), want, strict=True)
