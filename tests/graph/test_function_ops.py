import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, refused, run


@fx.op(inputs=["x: T[n]"], outputs=["y: T[n]"])
def shift(x, *, by: int = 1, label=None):
    """Adds `by`."""
    return x + by


def test_calling_adds_a_node_and_fn_is_the_plain_function():
    with fx.Graph():
        y = shift(np.int8([1, 2]))
    assert (y.name, y.shape, y.node.op) == ("shift:0", [2], f"{__name__}.shift")
    assert_same(run(y), np.int8([2, 3]))
    assert (shift.fn(1, by=2), shift.__doc__, shift.__name__) == (3, "Adds `by`.", "shift")


def test_keyword_only_parameters_are_attrs_checked_by_their_annotation():
    label = object()
    with fx.Graph():
        y = shift([1], by=10, label=label, name="moved")
        with refused("attr 'by': expected int, got 0.5"):
            shift([1], by=0.5)
    assert (y.name, y.node.attrs["label"], run(y).tolist()) == ("moved:0", label, [11])


def test_a_keyword_with_no_default_is_required_and_a_spec_may_constrain_it():
    @fx.op(outputs=["y: string[]"], attrs=["mode: {'up', 'down'}"])
    def direction(*, mode):
        return mode

    with fx.Graph():
        assert run(direction(mode="up")).item() == "up"
        with refused("attr 'mode' is required"):
            direction()
        with refused("left is not one of {down, up}"):
            direction(mode="left")


def test_an_input_declared_scalar_arrives_as_a_python_value_and_others_as_arrays():
    seen = []

    @fx.op(inputs=["i: int64[]", "f: float[]", "b: bool[]", "s: string[]", "any: float"])
    def look(*inputs):
        seen.extend(map(type, inputs))

    with fx.Graph():
        run(look(1, 2, True, "text", 3))
    assert seen == [int, float, bool, str, np.ndarray]


def test_list_arguments_arrive_and_leave_as_lists():
    @fx.op(inputs=["xs: N * T[n]"], outputs=["ys: N * T[n]", "count: int32[]"])
    async def reverse(xs):
        return xs[::-1], len(xs)

    with fx.Graph():
        ys, count = reverse([[1, 2], [3, 4]])
    assert [y.tolist() for y in run([*ys, count])] == [[3, 4], [1, 2], 2]


def test_results_convert_like_feeds():
    @fx.op(outputs=["rows: float32[k, 4]", "raw: uint8[2]"])
    def nothing_found():
        return [], b"\1\2"

    with fx.Graph():
        rows, raw = run(nothing_found())
    assert_same(rows, np.empty((0, 4), "float32"))
    assert_same(raw, np.uint8([1, 2]))


def test_closures_of_one_name_each_keep_their_function():
    def always(value):
        return fx.op(outputs=["y: int32[]"])(lambda: value)

    one, two = always(1), always(2)
    with fx.Graph():
        assert run([one(), two()]) == [1, 2]


def test_functions_of_one_name_in_two_modules_do_not_collide():
    def defined_in(module, dtype):
        source = f"fx.op(outputs=['y: {dtype}[]'])(lambda: 1)"
        return eval(source, {"__name__": module, "fx": fx})

    first, second = defined_in("first", "int8"), defined_in("second", "double")
    with fx.Graph():
        assert [y.dtype for y in run([first(), second()])] == ["int8", "float64"]


def generator(x):
    yield x


@pytest.mark.parametrize(
    ("specs", "fn", "saying"),
    [
        ({"inputs": ["x: float"]}, lambda x, factor: x, "Attrs must be keyword-only"),
        ({"inputs": ["x: float"]}, lambda: 1, "cannot take the inputs ['x']"),
        ({"inputs": ["x: float"]}, generator, "must be a function that returns"),
        ({"inputs": ["x: float"]}, max, "wrap it in a def"),
        ({"inputs": ["x: flaot32"]}, lambda x: x, "did you mean 'float32'"),
        ({"inputs": ["x: Float32"]}, lambda x: x, "did you mean 'float32'"),
        ({"attrs": ["k: int", "k: float"]}, lambda *, k: k, "declared twice"),
        ({}, lambda *, name: name, "an attr cannot be called `name`"),
    ],
)
def test_a_definition_that_cannot_work_is_refused_at_once(specs, fn, saying):
    with refused(saying):
        fx.op(**specs)(fn)
