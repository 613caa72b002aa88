"""Calls with arrays: binding, defaults, `map`, options and closing."""

import csv
import gc
import io
import weakref

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.arrays import constant_array
from flowexec.functions import arguments
from flowexec.functions.definition import Definition


@pytest.fixture
def affine():
    @fx.function(inputs=["x: float32[n]", "scale: float32[]", "shift: float32[]"])
    def affine(x, scale=2, *, shift=0):
        return x * scale + shift

    with affine:
        yield affine


@pytest.fixture(params=["blocking", "awaited"])
def call(request):
    async def call(f, /, *inputs, **named):
        if request.param == "blocking":
            return f(*inputs, **named)
        return await f.run_async(*inputs, **named)

    return call


def counter():
    return fx.function(inputs=["x: int32[]"])(lambda x: fx.Variable(0, name="v").assign_add(x))


async def test_inputs_go_by_position_or_by_name(affine, call):
    x, three = np.array([1, 2], "float32"), np.array(3, "float32")
    for _ in range(3):  # A call with shapes that have been seen takes a shorter way.
        assert (await call(affine, x)).tolist() == [2, 4]
        assert (await call(affine, x, three)).tolist() == [3, 6]
        assert (await call(affine, shift=three, x=x)).tolist() == [5, 7]
        with pytest.raises(fx.InvalidArgumentError, match=r"\['shift'\] by name, but got 3"):
            await call(affine, x, three, three)
    stats = affine.session.stats()
    assert (stats["steps"], stats["failures"], stats["running"]) == (12, 3, 0)


@pytest.mark.parametrize(
    ("inputs", "named", "complaint"),
    [
        ([], {"scale": 1}, "function 'affine' got no value for the input 'x'"),
        ([[1]], {"scael": 1}, "no input 'scael'; did you mean 'scale'"),
        ([[1]], {"x": [1]}, "the input 'x' twice"),
        ([[[1]]], {}, r"cannot feed 'x:0': shape \[1, 1\] does not fit \[n\]"),
        ([[1]], {"scale": "2"}, "cannot feed 'scale:0'"),
    ],
)
async def test_a_bad_call_names_the_input(affine, call, inputs, named, complaint):
    with pytest.raises(fx.InvalidArgumentError, match=complaint) as caught:
        await call(affine, *inputs, **named)
    assert (caught.value.phase, caught.value.step_id > 0) == ("feed", True)
    assert await call(affine, [1]) == [2]


async def test_an_input_may_be_called_like_a_keyword_of_the_call(call):
    names = ["self", "timeout", "trace", "timeout_", "inputs", "first"]

    @fx.function(inputs=[f"{name}: int32[]" for name in names])
    def f(self, timeout, trace, timeout_, inputs, first):
        return fx.stack([self, timeout, trace, timeout_, inputs, first])

    named = {"self": 1, "timeout__": 2, "trace_": 3, "timeout_": 4, "inputs": 5, "first": 6}
    result = await call(f, **named, timeout=60, trace=(trace := fx.Trace()))
    assert (result.tolist(), len(trace.steps), list(f.inputs)) == ([1, 2, 3, 4, 5, 6], 1, names)
    assert next(f.map([dict(zip(names, range(6), strict=True))])).tolist() == list(range(6))
    with pytest.raises(fx.InvalidArgumentError, match="pass 'trace' as trace_="):
        await call(f, 1, 2, trace=3)


def test_an_unused_input_is_still_checked():
    f = fx.function(inputs=["x: int32[n]", "unused: int32[n]"])(lambda x, unused: -x)
    assert f([1], [2]) == [-1]
    with pytest.raises(fx.InvalidArgumentError, match="n is 1 elsewhere"):
        f([1], [2, 3])


def test_a_default_is_held_to_named_sizes_and_never_changes():
    weights = np.array([1, 2], "int32")
    f = fx.function(inputs=["x: int32[n]", "w: int32[n]"])(lambda x, w=weights: (x * w, w))
    weights[:] = 0
    product, given_back = f([3, 4])
    assert (product.tolist(), given_back.flags.writeable) == ([3, 8], False)
    assert f([3], [5])[0] == [15]
    with pytest.raises(fx.InvalidArgumentError, match=r"'w:0'.*n is 1 elsewhere"):
        f([3])


def test_each_call_gets_its_own_objects_from_a_default():
    @fx.op(inputs=["log: object[]"], outputs=["length: int32[]"])
    def append(log):
        log.append(1)
        return len(log)

    log = []
    f = fx.function(inputs=["log: object[]", "tag: string[]"])(
        lambda log=log, tag=None: (append(log), tag)
    )
    log.append("later")
    assert [[x.item() for x in f()] for _ in range(2)] == [[1, None], [1, None]]
    assert f(tag="tea")[1].item() == "tea"


def test_only_a_list_that_does_not_convert_is_searched_for_tensors(affine, graph, monkeypatch):
    searched, real = [], arguments.holds_tensors
    monkeypatch.setattr(arguments, "holds_tensors", lambda x, *_: searched.append(x) or real(x))
    assert affine([1, 2], np.float32(3), shift=1).tolist() == [4, 7]
    assert not searched
    result = affine([1, fx.constant(2.0)])
    assert fx.Session(graph).run(result).tolist() == [2, 4]
    assert searched
    assert affine.session.stats()["steps"] == 1


def test_a_call_with_tensors_refuses_a_timeout(affine, graph):
    with pytest.raises(fx.InvalidArgumentError, match="takes no timeout"):
        affine(fx.ones([2]), timeout=1)


def test_map_binds_dicts_by_name_and_tuples_by_position(affine):
    items = [{"x": [1], "shift": 1}, ([1], 5), [1, 2], np.ones(1), {"y": 1}, {}]
    *results, unknown, missing = affine.map(items, return_exceptions=True)
    assert [x.tolist() for x in results] == [[3], [5], [2, 4], [2]]
    assert ("no input 'y'" in str(unknown), unknown.item_index) == (True, 4)
    assert "no value for the input 'x'" in str(missing)
    assert affine.session.stats()["failures"] == 2


async def test_map_takes_the_rows_of_a_csv_file():
    specs = ["word: string[]", "count: int64[]", "price: float32[]", "sold: bool[]"]
    f = fx.function(inputs=specs)(lambda word, count, price, sold: [word, count, price, sold])
    text = "count,word,price,sold\r\n007,12,.5,True\r\n1.5,b,1,0\r\n1,c,1,0,extra\r\n"
    rows = csv.DictReader(io.StringIO(text))
    good, fraction, long = [x async for x in f.map_async(rows, return_exceptions=True)]
    assert [x.item() for x in good] == ["12", 7, 0.5, True]
    assert "cannot feed 'count:0'" in str(fraction)
    assert "no input None" in str(long)


async def test_items_are_copied_as_they_are_taken_before_there_is_a_plan(affine):
    def refilled(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    assert [x[0] async for x in affine.map_async(refilled(np.zeros(1, "float32")))] == [0, 2, 4]


def test_options_carry_over_and_variables_start_afresh():
    @fx.op(outputs=["value: int32[]"])
    def resource():
        return fx.current_context().resources["value"]

    f = fx.function(lambda: fx.Variable(0).assign_add(resource()))
    resources = {"value": 5}
    first = f.with_options(resources=resources, max_steps=1)
    resources["value"] = 0
    assert (first(), first()) == (5, 10)
    second = first.with_options(max_queued=0)  # It needs the earlier max_steps.
    assert (second(), first()) == (5, 15)
    assert second.with_options(overrides={resource: lambda: 7}).with_options(threads=1)() == 7
    assert second.graph is f.graph
    assert f._preparation.runtime is None


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"max_step": 1}, "did you mean 'max_steps'"), ({"threads": 0}, "threads must be")],
)
def test_a_bad_option_is_refused_where_it_is_written(affine, options, complaint):
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        affine.with_options(**options)


def test_every_keyword_of_a_session_can_carry_over(session):
    # That one would keep the other session alive.
    assert {*session._options, "policies_from"} == fx.Session.__init__.__kwdefaults__.keys()


@pytest.mark.parametrize("runs", [0, 3])
async def test_a_closed_function_refuses_calls(call, runs):
    x, f = np.ones(2, "float32"), fx.function(inputs=["x: float32[n]"])(lambda x: x + 1)
    async with f as entered:
        assert entered is f
        for _ in range(runs):
            await call(f, x)
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await call(f, x)
    for refused in (lambda: f.map([x]), lambda: f.map_async([x]), lambda: f.warm_up(n=1)):
        with pytest.raises(fx.FailedPreconditionError, match="closed"):
            refused()
    assert (await call(f.with_options(), x)).tolist() == [2, 2]


async def test_a_closed_function_says_so_before_it_looks_at_the_inputs(affine, call):
    affine.close()
    with pytest.raises(fx.FailedPreconditionError, match="closed"):
        await call(affine)


def test_its_session_can_load_variables_before_the_first_call(tmp_path):
    with counter() as f:
        f(4)
    f.session.save_variables(tmp_path / "state.zip")
    with counter() as g:
        g.session.load_variables(tmp_path / "state.zip")
        assert g(1) == 5


async def test_a_dropped_function_frees_its_session_without_the_collector(call):
    f = counter()
    await call(f, 1)
    f.warm_up()
    session = weakref.ref(f.session)
    gc.disable()
    try:
        del f
        assert session() is None
    finally:
        gc.enable()


def test_a_function_from_compile_has_every_member(graph):
    x = fx.placeholder("float32", ["n", 2], name="in/x")
    left, right = fx.split(fx.identity(x), 2, axis=1, name="halves")
    session = fx.Session(graph, optimize=False)
    with session.compile({"sum": left + right, "done": fx.no_op()}, [left, right]) as f:
        assert (f.graph, f.session) == (graph, session)
        assert (list(f.inputs), list(f.outputs)) == (["halves", "halves:1"], ["sum"])
        f.warm_up(n=3)
        assert f(halves=[[1]], **{"halves:1": [[2]]}) == {"sum": [[3]], "done": None}
    assert session.compile(-x, x)(**{"in/x:0": [[1, 2]]}).tolist() == [[-1, -2]]
    with f.with_options(threads=1) as other:
        assert other([[1]], [[2]])["sum"] == [[3]]
        assert "compiled call" not in other.explain()
    assert other.session._runtime.closed
    assert not session._runtime.closed


def test_the_timeout_of_compile_carries_over(session):
    f = session.compile(fx.constant(1), timeout=0).with_options()
    with pytest.raises(fx.DeadlineExceededError):
        f()
    assert f(timeout=60) == 1


def test_to_a_function_from_compile_a_dict_item_is_one_value(session):
    x = fx.placeholder("object", [], name="x")
    assert [y.item() for y in session.compile(x, [x]).map([{"x": 1}])] == [{"x": 1}]


def test_a_function_can_be_made_of_any_graph_with_any_names(graph):
    x, k = fx.placeholder("int32", ["n"]), fx.placeholder("int32", [])
    inputs, defaults = {"input:0": x, "top k": k}, {"top k": constant_array(2)}
    f = fx.CompiledFunction(Definition(graph, inputs, {"y": x * k}, name="m", defaults=defaults))
    assert f(**{"input:0": [3]}) == {"y": [6]}
    assert list(f.map([{"input:0": [3], "top k": 3}])) == [{"y": [9]}]
    assert fx.function(inputs=["a: int32[b]"])(lambda a: f(a)["y"])([4]) == [8]
