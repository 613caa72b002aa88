"""`@fx.function`: what it accepts, and what it tells of itself."""

import collections
import dataclasses
import functools
import inspect

import numpy as np
import pytest

import flowexec as fx

Pair = collections.namedtuple("Pair", ["low", "high"])
vector = fx.function(inputs=["x: float32[n]"])


def test_the_python_function_is_called_once_where_it_is_defined():
    seen = []

    @fx.function(inputs=["y: int64[]", "x: float32[n, 2]"])
    def f(x, y):
        seen.append((str(x.shape), y.dtype))
        return x * fx.cast(y, "float32")

    assert seen == [("[n, 2]", "int64")]
    assert list(f.inputs) == ["x", "y"]
    assert f([[1, 2]], 3).tolist() == [[3, 6]]
    assert f(np.ones((3, 2)), 2).shape == (3, 2)
    with fx.Graph():
        f(fx.ones([4, 2]), 1)
    assert len(seen) == 1


def test_a_shape_error_shows_at_the_definition_with_the_users_line():
    with pytest.raises(fx.InvalidArgumentError, match="3 columns but b has 4 rows") as caught:

        @fx.function(inputs=["x: float32[n, 3]"])
        def f(x):
            return x @ np.ones((4, 2))

    assert caught.value.phase == "build"
    assert "return x @ np.ones((4, 2))" in str(caught.value)
    with pytest.raises(fx.FailedPreconditionError, match="no graph"):
        fx.constant(1)


@pytest.mark.parametrize(
    ("specs", "fn", "complaint"),
    [
        (["idz: int32[]"], lambda ids: ids, "'idz' names no parameter; did you mean 'ids'"),
        (["x: int32[]"], lambda x, y: x, "parameter 'y' has no spec"),
        (["x: int32[]", "x: int64[]"], lambda x: x, "'x' has two specs"),
        (["x: T[n]"], lambda x: x, "bad spec 'x: T"),
        (["x: float32[..., 3]"], lambda x: x, "lists all its dimensions"),
        ("x: int32[]", lambda x: x, "a list of spec strings"),
        (["x: int32[2]"], lambda x=(1, 2, 3): x, r"default of 'x' does not fit int32\[2\]"),
        (["x: int32[]"], lambda x=0.5: x, "default of 'x' does not fit"),
        (["x: int32[n]"], lambda x=None: x, "default of 'x' .* cannot test for None"),
        (["x: int32[]"], lambda x: x + fx.placeholder("int32"), "make it a parameter"),
        (["x: int32[]"], lambda x: (x for _ in range(2)), "the result of function 'lambda'"),
        (["x: int32[]"], dataclasses.make_dataclass("Box", ["x"]), "the result of function"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(specs, fn, complaint):
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        fx.function(inputs=specs)(fn)


def test_coroutines_and_generators_are_refused():
    async def waits(x):
        return x

    def yields(x):
        yield x

    with pytest.raises(fx.InvalidArgumentError, match="cannot be async"):
        vector(waits)
    with pytest.raises(fx.InvalidArgumentError, match="generator"):
        vector(yields)


def test_the_bare_decorator_suits_only_a_function_with_no_inputs():
    assert fx.function(lambda: fx.constant(2) + 1)() == 3
    with pytest.raises(fx.InvalidArgumentError, match=r"@fx.function\(inputs="):
        fx.function(lambda x: x)
    with pytest.raises(fx.InvalidArgumentError, match=r"@fx.function\(inputs="):
        fx.function(["x: int32[]"])


def test_a_spec_may_leave_the_shape_open():
    f = fx.function(inputs=["a: int32", "b: int32[...]", "c: int32[?]"])(lambda a, b, c: a + b + c)
    assert [str(x.shape) for x in f.inputs.values()] == ["[...]", "[...]", "[?]"]
    assert f(1, [[2]], [3]).tolist() == [[6]]


def test_stars_take_the_specs_that_name_no_parameter():
    specs = ["b: int32[]", "a: int32[]"]
    assert fx.function(inputs=specs)(lambda *xs: xs[0] - xs[1])(5, a=2) == 3
    assert fx.function(inputs=specs)(lambda **xs: xs["b"] - xs["a"])(a=2, b=5) == 3
    assert fx.function(inputs=specs)(functools.partial(lambda k, b, a: k * b - a, 2))(5, 2) == 8


def test_a_parameter_with_a_default_and_no_spec_stays_a_python_value():
    @fx.function(inputs=["x: int32[]", "y: int32[]"])
    def f(x, negate=True, y=1):
        return (-x if negate else x) + y

    assert (f(5), f(5, y=2)) == (-4, -3)
    assert str(inspect.signature(f)) == "(x, *, y=1)"
    with pytest.raises(fx.InvalidArgumentError, match="by position"):
        f(5, False)


def test_a_numpy_ufunc_can_be_the_function():
    if not hasattr(np.negative, "__signature__"):
        pytest.skip("this NumPy hides the parameters of its ufuncs")
    assert vector(np.negative)([1, 2]).tolist() == [-1, -2]


def test_results_keep_their_structure_and_outputs_name_their_places():
    @vector
    def f(x):
        return {"a": [x, (1.5, None)], "pair": Pair(-x, x + 1), "a/0": x * 2, 7: "text"}

    result = f([1])
    assert result == {"a": [[1], (1.5, None)], "pair": ([-1], [2]), "a/0": [2], 7: "text"}
    assert type(result["pair"]) is Pair
    assert list(f.outputs) == ["a/0", "a/1/0", "pair/low", "pair/high", "a/0_1", "7"]
    assert f.outputs["a/0"] is f.inputs["x"]
    assert list(vector(lambda x: -x).outputs) == ["0"]
    assert list(vector(lambda x: (-x, x)).outputs) == ["0", "1"]


@pytest.mark.parametrize("shape", ["[n, 2]", "[3, 2]"])
def test_a_size_or_a_shape_in_the_result_is_computed(shape):
    f = fx.function(inputs=[f"x: float32{shape}"])(
        lambda x: [x.shape[0] + 1, x[1:].shape, x[0, 0].shape]
    )
    results = f(np.ones((3, 2)))
    assert [x.tolist() for x in results] == [4, [2, 2], []]
    assert {x.dtype.name for x in results} == {"int32"}


@pytest.mark.parametrize("shape", ["[?, 2]", "[...]"])
def test_an_unknown_shape_in_the_result_is_refused(shape):
    with pytest.raises(fx.InvalidArgumentError, match=r"not known before a run; use fx\.shape"):
        fx.function(inputs=[f"x: float32{shape}"])(lambda x: x.shape)


@pytest.mark.parametrize("result", [None, [], {}, (None,)])
def test_a_function_may_return_no_tensor(result):
    f = vector(lambda x: result)
    assert [f(np.ones(1, "float32")) for _ in range(2)] == [result, result]
    assert (f.outputs, f.session.stats()["steps"]) == ({}, 2)


def test_the_blocks_around_a_definition_do_not_reach_into_it(graph):
    first = fx.no_op()
    with fx.name_scope("outer"), fx.device("GPU"), graph.control_dependencies([first]):
        f = vector(lambda x: fx.negative(x, name="y"))
        after = fx.no_op()
    assert [(x.name, x.control_inputs) for x in f.graph.nodes] == [("x", ()), ("y", ())]
    assert f([1]) == [-1]
    assert graph.nodes == (first, after)
    assert (after.name, after.control_inputs) == ("outer/NoOp", (first,))


def test_a_function_can_be_defined_inside_another_and_inside_a_branch():
    @vector
    def outer(x):
        return fx.cond(x[0] > 0, lambda: vector(lambda x: x + 1)(x), lambda: x)

    assert (outer([1]), outer([-1])) == ([2], [-1])


@pytest.mark.parametrize("use", [lambda x, w: x + w, lambda x, w: w * 2, lambda x, w: w])
def test_a_tensor_of_another_graph_is_refused(graph, use):
    w = fx.constant([1.0], name="w")
    with pytest.raises(fx.InvalidArgumentError, match=r"another graph|not from the graph being"):
        vector(lambda x: use(x, w))
    assert len(graph.nodes) == 1


def test_it_has_the_name_the_docstring_and_the_parameters_of_its_function():
    @fx.function(inputs=["x: float32[n]", "timeout: int32[]", "k: int32[]"])
    def scale(x, timeout=2, *, k=1):
        """Scales."""
        return {"y": x, "k": [k + timeout]}

    for f in (scale, scale.with_options(threads=1)):
        assert (f.__name__, f.__doc__, f.__module__) == ("scale", "Scales.", __name__)
        assert str(inspect.signature(f)) == "(x, timeout_=2, *, k=1)"
        assert type(f) is fx.CompiledFunction
        assert repr(f) == (
            "<CompiledFunction scale(x: float32[n], timeout: int32[] = ..., *, k: int32[] = ...)"
            " -> {'y': float32[n], 'k': [int32[]]}>"
        )


def test_a_notebook_shows_its_signature_as_text_and_its_drawing():
    f = vector(lambda x: {"<script>": -x})
    page = f._repr_html_()
    assert "lambda(x: float32[n]) -&gt; {&#x27;&lt;script&gt;&#x27;: float32[n]}" in page
    assert "<svg" in page
    assert "<script" not in page
    assert f._preparation.runtime is None
