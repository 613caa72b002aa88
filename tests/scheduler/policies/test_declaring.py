import math
import pickle

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused, unique_op_name

ROWS = {"inputs": ["x: float32[n, seq]"], "outputs": ["y: float32[n, seq]"]}


def same(x):
    return x


@pytest.mark.parametrize(
    ("policies", "saying"),
    [
        ({"limit": 0}, "a limit must be a whole number, 1 or more, not 0"),
        ({"limit": 2.5}, "not 2.5"),
        ({"limit": True}, "not True"),
        ({"retries": -1}, "retries must be a whole number, 0 or more"),
        ({"retries": 1, "retry_on": "OSError"}, "retry_on must be a subclass of Exception"),
        ({"retries": 1, "retry_on": (KeyboardInterrupt,)}, "retry_on must be"),
        ({"retry_on": OSError}, "retry_on does nothing without retries"),
        ({"timeout": 0}, "timeout must be a positive number of seconds"),
        ({"timeout": math.nan}, "not nan"),
        ({"timeout": "1"}, "not '1'"),
        ({"fallback": 0.0}, "fallback must be a function"),
        ({"fallback": same, "fallback_on": [OSError()]}, "fallback_on must be"),
        ({"fallback": same, "budget": -1}, "budget must be a positive number"),
        ({"budget": 1}, "budget does nothing without a fallback"),
        ({"fallback_on": OSError}, "fallback_on does nothing without a fallback"),
        ({"batch": 32}, "batch must be an fx.Batch"),
        ({"cache": 0}, "a cache's size must be a whole number"),
        ({"cache": True}, "not True"),
    ],
)
def test_a_bad_value_is_refused_where_it_is_written(policies, saying):
    with refused(saying):
        fx.op(**ROWS, **policies)
    with refused(saying):
        fx.register_kernel("Anything", **policies)


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (lambda: fx.Limit(-1), "a limit must be"),
        (lambda: fx.Cache(8, ttl=0), "ttl must be a positive number"),
        (lambda: fx.Batch(max_size=0), "max_size must be"),
        (lambda: fx.Batch(max_wait=-1), "max_wait must be"),
        (lambda: fx.Batch(max_wait=math.inf), "max_wait must be a finite"),
        (lambda: fx.Batch(pad="seq"), "pad must be a dict"),
        (lambda: fx.Batch(pad={"seq": [0]}), "pad must be a dict"),
    ],
)
def test_policy_objects_check_their_values(make, saying):
    with refused(saying):
        make()


@pytest.mark.parametrize(
    ("specs", "policies", "saying"),
    [
        (ROWS, {"cache": 8}, "needs pure=True"),
        (ROWS, {"fallback": lambda: 0}, "the fallback cannot take the inputs ['x']"),
        (ROWS, {"batch": fx.Batch(pad={"len": 0})}, "cannot pad 'len'"),
        (ROWS, {"batch": fx.Batch(pad={"n": 0})}, "other than the first"),
        (ROWS, {"batch": fx.Batch(pad={"seq": "x"})}, "cannot pad input 'x'"),
        ({"outputs": ["y: float32"]}, {"batch": fx.Batch(pad={"seq": 0})}, "where to trim"),
        ({"outputs": ["y: float32[n, 2*seq]"]}, {"batch": fx.Batch(pad={"seq": 0})}, "only part"),
        ({"outputs": ["y: float32[]"]}, {"batch": fx.Batch()}, "must have n rows"),
        ({"outputs": ["y: float32[k]"]}, {"batch": fx.Batch()}, "must have n rows"),
        ({"outputs": ["y: float32[n, n]"]}, {"batch": fx.Batch()}, "would change with the calls"),
        ({"inputs": ["x: float32[1, 4]"]}, {"batch": fx.Batch()}, "any number of rows"),
        ({"inputs": ["x: float32[]"]}, {"batch": fx.Batch()}, "an input that has rows"),
    ],
)
def test_policies_that_do_not_suit_the_op_are_refused(specs, policies, saying):
    specs, name = ROWS | specs, unique_op_name()
    with refused(saying):
        fx.op(**specs, **policies)(same)

    class Kernel(fx.OpKernel):
        def compute(self, ctx):
            ctx.set_output(0, ctx.input(0))

    fx.register_op(name, **specs)
    with refused(saying):
        fx.register_kernel(name, **policies)(Kernel)


def test_policies_that_ask_for_nothing_leave_the_node_plain(session, x):
    op = fx.op(inputs=["x: T"], outputs=["y: T"], retries=0, retry_on=OSError, timeout=math.inf)
    assert "inline" in session.compile(op(same)(x), [x]).explain()


def test_numpy_numbers_are_numbers(session):
    op = fx.op(**ROWS, limit=np.int64(2), retries=np.uint8(1), timeout=np.float32(60))(same)
    assert session.run(op([[1.0]])) == 1


def test_declarations_pickle_and_a_shared_limit_stays_shared():
    limit = fx.Limit(3)
    a, b, batch, cache = pickle.loads(
        pickle.dumps([limit, limit, fx.Batch(4, 0.5, {"seq": 1}), fx.Cache(2, ttl=3)])
    )
    assert a is b
    assert (a.size, batch.max_size, batch.pad, cache.ttl) == (3, 4, {"seq": 1}, 3)


@pytest.mark.parametrize("policies", [{}, {"retries": 1}, {"cache": fx.Cache(1)}])
def test_resources_reach_both_contexts(graph, policies):
    name = unique_op_name()
    build = fx.register_op(name, outputs=["y: int32[]"])

    @fx.register_kernel(name, **policies)
    class Kernel(fx.OpKernel):
        def __init__(self, ctx):
            self.tens = ctx.resources["tens"]

        def compute(self, ctx):
            ctx.set_output(0, 10 * self.tens + ctx.resources["ones"])

    with fx.Session(graph, resources={"tens": 4, "ones": 2}) as session:
        assert session.run(build()) == 42
