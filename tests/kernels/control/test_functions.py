"""What cond, while_loop, map_fn and batched all ask of the functions that they are given."""

import collections
import dataclasses

import pytest

import flowexec as fx

BUILDERS = {
    "cond": lambda fn, x: fx.cond(True, lambda: fn(x), lambda: fn(x)),
    "map_fn": fx.map_fn,
    "batched": fx.batched,
}


@dataclasses.dataclass
class Box:
    content: object


async def waiting(*tensors):
    return tensors


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fx.cond(True, waiting, waiting),
        lambda x: fx.while_loop(lambda x: False, waiting, x),
        lambda x: fx.map_fn(waiting, x),
        lambda x: fx.batched(waiting, x),
    ],
)
def test_an_async_function_is_refused(graph, build):
    with pytest.raises(fx.InvalidArgumentError, match=r"cannot be async; .* make it an @fx\.op"):
        build(fx.constant([1.0]))


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("fn", [Box, lambda x: {x}, lambda x: iter([x]), lambda x: fx.relu])
def test_a_result_that_would_become_an_opaque_constant_is_refused(graph, builder, fn):
    x = fx.constant([1.0])
    with pytest.raises(fx.InvalidArgumentError, match="put several in a tuple"):
        BUILDERS[builder](fn, x)
    assert graph.nodes == (x.node,)


def test_objects_that_are_meant_as_data_are_still_results(session):
    words = fx.map_fn(lambda row: ("a", fx.constant(Box(1))), [1, 2])
    assert [x.tolist() for x in session.run(words)] == [["a", "a"], [Box(1), Box(1)]]


def test_any_sequence_of_text_can_be_mapped_over(session):
    words = fx.map_fn(fx.identity, collections.deque(["a", "b"]))
    assert session.run(words).tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda x: fx.cond(True, fx.relu, lambda: x), "then_fn is called with no arguments"),
        (lambda x: fx.while_loop(lambda both: True, fx.add, (x, x)), "cond_fn is called with one"),
        (lambda x: fx.while_loop(lambda a, b: True, fx.relu, (x, x)), "body_fn is called with one"),
        (lambda x: fx.map_fn(lambda both: both, (x, x)), "fn is called with one .* 2 were given"),
        (lambda x: fx.batched(lambda both: both, [x, x]), "fn is called with one .* 2 were given"),
    ],
)
def test_a_function_that_takes_other_arguments_is_told_what_it_gets(graph, build, why):
    with pytest.raises(fx.InvalidArgumentError, match=why):
        build(fx.constant([1.0]))


def test_a_type_error_in_the_function_itself_is_left_alone(graph):
    with pytest.raises(TypeError, match="has no len"):
        fx.map_fn(lambda row: len(row), [1.0])
