"""`fx.emit`: what is emitted, in which order, and where it is refused."""

import asyncio
import collections

import numpy as np
import pytest

import flowexec as fx
from support.gates import Gate
from support.processes import run_python

Pair = collections.namedtuple("Pair", ["left", "right"])


@fx.function(inputs=["n: int32[]"])
def count(n):
    def body(i):
        fx.emit(i)
        return i + 1

    return fx.while_loop(lambda i: i < n, body, 0)


@pytest.fixture(params=[{}, {"optimize": False}, {"check_numerics": True}], ids=str)
def emitted(request):
    def run(function, *inputs):
        with function.with_options(**request.param) as served:
            return list(served.stream(*inputs))

    return run


def test_a_plain_call_drops_the_values_and_has_nothing_to_schedule():
    assert count(1000) == 1000
    assert asyncio.run(count.run_async(3)) == 3
    assert list(count.map([1, 2])) == [1, 2]
    assert count._executable.direct is not None


def test_unused_equal_and_constant_values_are_all_emitted_in_order(emitted):
    @fx.function(inputs=["x: int32[]"])
    def f(x):
        fx.emit(x * x + 1)
        fx.emit(7)
        fx.emit(7)
        fx.cond(x > 0, lambda: fx.emit(-1), lambda: fx.emit(-2))
        count(x)
        fx.emit(x)

    assert emitted(f, 3) == [10, 7, 7, -1, 0, 1, 2, 3]
    assert emitted(f, 0) == [1, 7, 7, -2, 0]


def test_the_test_of_a_loop_and_loops_within_loops_emit(emitted):
    @fx.function
    def f():
        def goes_on(i):
            fx.emit("test")
            return i < 3

        def body(i):
            count(i)
            return i + 1

        fx.while_loop(goes_on, body, 1)

    assert emitted(f) == ["test", 0, "test", 0, 1, "test"]


async def test_order_holds_though_a_later_value_is_ready_first_and_the_waits_overlap():
    slow, quick = Gate("coroutine"), Gate("coroutine").finish()

    @fx.function(inputs=["x: int32[]"])
    def f(x):
        fx.emit(slow(x))
        fx.emit(quick(x * 10))

    values = f.stream_async(1)
    first = asyncio.ensure_future(anext(values))
    await quick.ended
    slow.finish()
    assert [await first, *[x async for x in values]] == [2, 11]


async def test_an_assertion_comes_after_the_emits_before_it_and_stops_those_after_it():
    gate = Gate("coroutine").finish()

    @fx.function(inputs=["x: int32[]"])
    def f(x):
        fx.emit(gate(x))
        fx.assert_that(x < 0, "too large")
        fx.emit(x)

    values = f.stream_async(1)
    assert await anext(values) == 2
    with pytest.raises(fx.InvalidArgumentError, match="too large"):
        await anext(values)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_emit_what_python_would(seed):
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def later(x):
        for _ in range(x % 4):
            await asyncio.sleep(0)
        return x

    def block(tools, key, values, depth):
        emit, wait, cond, loop = tools
        rng = np.random.default_rng(key)
        for place in range(5):
            x, y = (values[index] for index in rng.integers(len(values), size=2))

            def inner(branch, *more, key=(*key, place), outer=tuple(values)):
                return block(tools, (*key, branch), [*outer, *more], depth - 1)

            match rng.integers(6 if depth else 4):
                case 0 | 1:
                    value = emit(x)
                case 2:
                    value = wait(x)
                case 3:
                    value = (x * 3 + y) % 101
                case 4:
                    value = cond(x < y, lambda: inner(1), lambda: inner(2))
                case _:
                    value = loop(lambda i: i < 3, lambda i: [inner(1, i), i + 1][-1], x % 3)
            values.append(value)
        return values[-1]

    def loop(goes_on, body, i):
        while goes_on(i):
            i = body(i)
        return i

    expected = []
    python = lambda x: expected.append(x) or x, int, lambda c, a, b: a() if c else b(), loop
    result = block(python, (seed,), [7, 30], 2)
    tools = fx.emit, later, fx.cond, fx.while_loop
    specs = ["x: int32[]", "y: int32[]"]
    with fx.function(lambda x, y: block(tools, (seed,), [x, y], 2), inputs=specs) as f:
        values = f.stream(7, 30)
        assert (list(values), values.result, f(7, 30)) == (expected, result, result)


def test_an_inlined_function_emits_nothing_unless_its_inputs_fit():
    inner = fx.function(lambda x: fx.emit(1), inputs=["x: int32[2]"])
    outer = fx.function(lambda x: inner(x), inputs=["x: int32[...]"])
    assert list(outer.stream([1, 2])) == [1]
    with pytest.raises(fx.InvalidArgumentError):
        next(outer.stream([1, 2, 3]))


def structured(x):
    return {"pair": Pair(x, None), 3: [x + 1, ("text", x.shape[0])]}


def test_a_structure_is_given_back_and_arrives_as_it_is(emitted):
    @fx.function(inputs=["x: int32[n]"])
    def f(x):
        return fx.emit(structured(x))[3][0]

    assert str(f.outputs["0"].shape) == "[n]"
    assert f([5]) == [6]
    (value,) = emitted(f, [5])
    assert value == {"pair": ([5], None), 3: [[6], ("text", 1)]}
    assert type(value["pair"]) is Pair


@pytest.mark.parametrize("size", [3, 300_000])
def test_an_emitted_array_is_the_consumers_own(size):
    @fx.function(inputs=["x: float32[n]"])
    def f(x):
        return fx.while_loop(lambda y: y[0] < 30, lambda y: fx.emit(y) + x, x)

    ones, kept = np.ones(size, np.float32), []
    values = f.stream(ones)
    ones[:] = 100
    for value in values:
        kept.append(value)
        value *= -1
    assert [(x.min(), x.max()) for x in kept] == [(-i, -i) for i in range(1, 30)]
    assert (values.result == 30).all()


def test_an_emitted_object_is_a_copy():
    @fx.op(inputs=["items: object[]"], outputs=["longer: object[]"])
    def grow(items):
        items.append(len(items))
        return items

    @fx.function(inputs=["items: object[]"])
    def f(items):
        return fx.emit(grow(fx.emit((grow(fx.emit(items)), 1))[0]))

    first, (second, _), third = f.stream([])
    assert [x.item() for x in (first, second, third)] == [[], [0], [0, 1]]


def test_in_a_graph_built_by_hand_the_needed_emits_run_in_order(graph, session):
    x, unfed = fx.placeholder("int32", []), fx.placeholder("int32", [])
    fx.emit(unfed)
    gate = Gate("thread").finish()
    first = fx.emit(gate(x) * 10)
    loop = fx.while_loop(lambda i: i < x, lambda i: [fx.emit(-i), fx.emit(i), i + 1][-1], 1)
    last = fx.emit(x)
    values = session.compile([last, loop, first], [x]).stream(3)
    assert list(values) == [40, -1, 1, -2, 2, 3]
    assert values.result == [3, 3, 40]
    assert session.run(last, {x: 3}) == 3


def test_a_saved_graph_emits_the_same_in_another_process(tmp_path):
    @fx.function(inputs=["x: int32[n]"])
    def f(x):
        fx.emit(Pair(x[0], {1: None}))
        count(x[0])
        return x

    with fx.Graph() as graph:
        fx.identity(f(fx.placeholder("int32", ["n"], name="x")), name="y")
    graph.save(tmp_path / "f.pb")
    script = """
        pair, *rest = fx.Session(fx.load("f.pb")).compile("y", ["x"]).stream([2])
        print(pair.left, pair.right, *rest)
    """
    assert run_python(script, cwd=tmp_path) == "2 {1: None} 0 1"


def in_a_branch(x):
    fx.cond(fx.constant(True), lambda: fx.emit(1), lambda: 2)
    return x


def in_a_function(x):
    count(fx.constant(2))
    return x


@pytest.mark.parametrize("body", [fx.emit, in_a_branch, in_a_function])
@pytest.mark.parametrize("builder", ["map_fn", "batched"])
def test_it_is_refused_where_calls_are_shared_or_overlap(graph, builder, body):
    x = fx.placeholder("int32", ["n"])
    with pytest.raises(fx.InvalidArgumentError, match=f"cannot be used inside fx.{builder}"):
        getattr(fx, builder)(body, x)
    assert list(graph.nodes) == [x.node]


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "no tensor to emit"), ({}, "no tensor to emit"), ({(1, 2): 3}, "text or numbers")],
)
def test_what_cannot_be_emitted_is_refused(graph, value, message):
    with pytest.raises(fx.InvalidArgumentError, match=message):
        fx.emit(value)
    assert not graph.nodes


@pytest.mark.parametrize("structure", ["{", '{"list": []}', '{"set": 1}'])
def test_a_damaged_structure_is_named(graph, session, structure):
    node = graph.create_node("fx.Emit", [fx.constant(1)], {"structure": structure})
    with pytest.raises(fx.InvalidArgumentError, match="attr 'structure' is not valid"):
        list(session.compile(node).stream())


def test_it_cannot_be_overridden():
    with pytest.raises(fx.InvalidArgumentError, match="part of the engine"):
        count.with_options(overrides={"fx.Emit": lambda values: values})
