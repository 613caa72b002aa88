"""What a function does beside its result is the same in a call and when it is inlined."""

import pytest

import flowexec as fx

scalar = fx.function(inputs=["x: int32[]"])


@pytest.fixture(params=["called", "in a function", "in a graph"])
def runner(request):
    def runner(f):
        if request.param == "called":
            return f
        if request.param == "in a function":
            return scalar(lambda x: f(x))
        with fx.Graph() as graph:
            x = fx.placeholder("int32", [])
            return fx.Session(graph).compile(f(x), [x])

    return runner


def test_the_uses_of_a_variable_run_in_the_order_written(runner):
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def late(x):
        return x

    @scalar
    def f(x):
        total = fx.Variable(0)
        before = total.read()
        total.assign_add(late(x))
        middle = total.read()
        total.assign_add(100)
        return before, middle

    run = runner(f)
    assert [run(1), run(2)] == [(0, 1), (101, 103)]


def test_writes_in_branches_and_loops_run(runner):
    @scalar
    def f(x):
        total = fx.Variable(0)

        def body(i):
            total.assign_add(10)
            return i + 1

        def add_one():
            total.assign_add(1)

        fx.while_loop(lambda i: i < x, body, 0)
        fx.cond(x > 2, add_one, lambda: None)
        return total.read()

    run = runner(f)
    assert [run(2), run(3)] == [20, 51]


def test_an_op_with_no_outputs_runs_and_an_unused_result_is_not_computed(runner):
    log = []

    @fx.op(inputs=["x: int32[]"])
    def record(x):
        log.append(x)

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    def unused(x):
        log.append("unused")
        return x

    @scalar
    def f(x):
        unused(x)
        record(x)

    assert runner(f)(4) is None
    assert log == [4]


def test_an_assertion_fails_the_call_before_a_later_write(runner):
    @fx.op(inputs=["x: int32[]"], outputs=["ok: bool[]"])
    async def is_allowed(x):
        return x > 0

    @scalar
    def f(x):
        fx.assert_that(is_allowed(x), "not allowed")
        return fx.Variable(0).assign_add(x)

    run = runner(f)
    with pytest.raises(fx.InvalidArgumentError, match="not allowed"):
        run(-5)
    assert run(1) == 1


def test_calls_within_a_function_keep_their_order():
    @scalar
    def swap(x):
        held = fx.Variable(0)
        old = held.read()
        held.assign(x)
        return old

    @scalar
    def f(x):
        swap(x)
        return swap(x + 1), swap(x + 2)

    assert [f(10), f(20)] == [(10, 11), (20, 21)]


def test_an_effect_on_mixed_rows_is_refused_in_a_batch():
    record = fx.op(inputs=["x: float32[n]"])(lambda x: None)

    def f(x):
        def body(rows):
            record(fx.cumsum(rows))
            return rows

        return fx.batched(body, [x])

    with pytest.raises(fx.InvalidArgumentError, match=r"cannot be in fx\.batched"):
        fx.function(inputs=["x: float32[n]"])(f)


def test_an_assertion_on_what_no_call_could_feed_is_left_out():
    @scalar
    def f(x):
        fx.assert_that(fx.placeholder("bool", []))
        return -x

    assert f(1) == -1
