"""Random uses of a TensorArray, with flows that fork and go stale, against TensorFlow."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf

import flowexec as fx

v1 = tf.compat.v1
SEEDS = range(*map(int, os.environ.get("FLOWEXEC_TEST_SEEDS", "0:150").split(":")))
AS_WRITTEN = v1.ConfigProto()
AS_WRITTEN.graph_options.rewrite_options.disable_meta_optimizer = True
AS_WRITTEN.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
SIZE = 24


class Program:
    """Each use waits for the one before, so TensorFlow's result does not depend on its schedule.

    Writes go to ever higher indexes, as TensorFlow refuses a second write or one after a read.
    """

    def __init__(self, seed, is_chained):
        self.rng, self.is_chained = random.Random(seed), is_chained
        self.n = v1.placeholder("int32", [], "n")
        is_dynamic = self.rng.random() < 0.5
        array = tf.TensorArray(
            tf.float32, 0 if is_dynamic else SIZE, is_dynamic, False, element_shape=[1]
        )
        self.handle = array.handle
        flows, _, total = self.block(2, [array.flow], tf.constant(0), tf.constant(0.0))
        with tf.control_dependencies([total]):
            flow = self.pick(flows)
            whole = tf.raw_ops.TensorArrayConcatV3(
                handle=self.handle, flow_in=flow, dtype=tf.float32, element_shape_except0=[]
            )
            tf.identity(whole.value, "whole")
        tf.identity(total, "total")

    def pick(self, flows):
        if self.is_chained or self.rng.random() < 0.7:
            return flows[-1]
        return self.rng.choice(flows) if self.rng.random() < 0.9 else flows[0] + flows[-1]

    def block(self, depth, flows, count, total):
        """`count` items have been written. `total` sums up what was read, and orders the uses."""
        for _ in range(self.rng.randint(1, 3)):
            kinds = [self.write, self.write, self.read, self.size, *[self.cond, self.loop] * depth]
            flows, count, total = self.rng.choice(kinds)(depth - 1, flows, count, total)
        return flows, count, total

    def write(self, _, flows, count, total):
        flow = tf.raw_ops.TensorArrayWriteV3(
            handle=self.handle, index=count, value=[total % 7 + 1], flow_in=self.pick(flows)
        )
        with tf.control_dependencies([flow]):
            return [*flows, flow], count + 1, tf.identity(total)

    def read(self, _, flows, count, total):
        with tf.control_dependencies([total]):
            items = tf.raw_ops.TensorArrayGatherV3(
                handle=self.handle,
                indices=tf.range(count),
                flow_in=self.pick(flows),
                dtype=tf.float32,
                element_shape=[1],
            )
        return flows, count, total + tf.reduce_sum(items)

    def size(self, _, flows, count, total):
        with tf.control_dependencies([total]):
            size = tf.raw_ops.TensorArraySizeV3(handle=self.handle, flow_in=self.pick(flows))
        return flows, count, total + tf.cast(size, tf.float32)

    def inner(self, depth, flows, count, total):
        flows, count, total = self.block(depth, flows, tf.identity(count), tf.identity(total))
        return self.pick(flows), count, total

    def cond(self, depth, flows, count, total):
        branch = lambda: self.inner(depth, flows, count, total)  # noqa: E731
        flow, count, total = tf.cond((self.n + count) % 2 > 0, branch, branch)
        return [*flows, flow], count, total

    def loop(self, depth, flows, count, total):
        _, flow, count, total = tf.while_loop(
            lambda i, *_: i < self.n,
            lambda i, flow, *rest: (i + 1, *self.inner(depth, [*flows, flow], *rest)),
            (0, self.pick(flows), count, total),
        )
        return [*flows, flow], count, total


@pytest.mark.parametrize("is_chained", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_result_agrees_or_is_refused_and_chained_flows_always_run(seed, is_chained):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            Program(seed, is_chained)
    finally:
        v1.enable_control_flow_v2()
    ours = fx.Session(fx.import_graph_def(graph.as_graph_def().SerializeToString()))
    with v1.Session(graph=graph, config=AS_WRITTEN) as theirs, ours:
        for n in range(3):
            for fetch in "total:0", "whole:0":
                try:
                    want = theirs.run(fetch, {"n:0": n})
                except tf.errors.InvalidArgumentError:  # It wrote more than SIZE items.
                    assert n > 1
                    continue
                try:
                    np.testing.assert_array_equal(ours.run(fetch, {"n:0": n}), want, strict=True)
                except fx.UnimplementedError:
                    if is_chained:
                        raise
