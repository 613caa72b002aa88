"""What cond, while_loop, map_fn and batched all ask of the functions that they are given."""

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
