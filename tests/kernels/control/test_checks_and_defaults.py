import numpy as np
import pytest

import flowexec as fx
from support.ops import FLOATS, assert_refused, assert_same, compute, refused, run, sample


@pytest.fixture(params=[False, True], ids=["plain", "optimized"])
def session(graph, request):
    with fx.Session(graph, optimize=request.param) as session:
        yield session


@pytest.mark.parametrize("dtype", FLOATS)
def test_check_numerics_passes_finite_values_and_counts_the_others(dtype):
    x = sample(dtype, (2, 3))
    assert_same(compute(fx.check_numerics, x), x)
    x[0] = np.nan, -np.inf, np.nan
    with refused("scores: found 2 NaN and 1 infinite among 6 values") as caught:
        compute(lambda t: fx.check_numerics(t, "scores"), x)
    assert caught.value.phase == "compute"


def test_an_assertion_guards_what_depends_on_it(graph, session):
    x = fx.placeholder("int32", [None])
    check = fx.assert_that(fx.sum(x) < 9, "too much:", x, b"in", fx.size(x), name="check")
    with graph.control_dependencies([check]):
        guarded = [fx.identity(x), x + 1, fx.constant(1)]
    assert session.run(check, {x: [1]}) is None
    assert session.run(guarded[1], {x: [1]}) == 2
    for fetch in [check, *guarded]:
        with refused("'check' (op Assert): assertion failed: too much: [1 2 3 ...] in 4"):
            session.run(fetch, {x: [1, 2, 3, 4]})


@pytest.mark.parametrize(("most", "shown"), [(-1, "[1 2 3 4]"), (4, "[1 2 3 4]"), (0, "[...]")])
def test_an_assertion_of_constants_fails_every_step(session, most, shown):
    check = fx.assert_that(False, [[1, 2], [3, 4]], summarize=most)
    for _ in range(2):
        with refused(f"assertion failed: {shown}\n"):
            session.run(check)


def test_a_condition_must_be_a_scalar():
    assert_refused(fx.assert_that, [True], saying="the condition must be a scalar")


def test_a_default_serves_until_it_is_fed(session):
    sizes = fx.placeholder_with_default([2, 3], [None])
    zeros = fx.zeros(sizes)
    assert (str(sizes.shape), str(zeros.shape)) == ("[?]", "[...]")
    assert session.run(zeros).shape == (2, 3)
    assert session.run(zeros, {sizes: [4]}).shape == (4,)
    assert session.run(zeros).shape == (2, 3)


def test_equal_defaults_are_fed_apart(session):
    a, b = (fx.placeholder_with_default(1, []) for _ in range(2))
    assert session.run(fx.zeros([a, b]), {b: 5}).shape == (1, 5)


def test_a_default_must_fit_its_shape_and_the_names_of_the_step(session):
    with refused("shapes [3] and [2] do not match"):
        fx.placeholder_with_default([1, 2], [3])
    x, blind = fx.placeholder("int32", ["n"]), fx.placeholder("int32")
    with refused("n is 1 elsewhere in this step"):
        session.run(x + fx.placeholder_with_default([1, 2], ["n"]), {x: [1]})
    with refused("do not match"):
        session.run(fx.placeholder_with_default(blind, [3]), {blind: [1]})


def test_stop_gradient_passes_anything_on():
    with fx.Graph():
        assert run(fx.stop_gradient(["a"])).tolist() == ["a"]
