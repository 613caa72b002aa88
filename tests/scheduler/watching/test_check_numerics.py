import numpy as np
import pytest

import flowexec as fx


@pytest.fixture
def session(graph):
    with fx.Session(graph, check_numerics=True) as session:
        yield session


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
async def test_the_node_that_makes_it_is_named_even_amid_a_fusable_chain(session, dtype):
    x = fx.placeholder(dtype, [None])
    y = fx.tanh(fx.log(x * 2, name="log")) + 1
    f = session.compile(y, [x])
    assert f([0.5]) == 1
    why = r"node 'log' \(op Log\): it made a NaN: 2 of the 3 values of output 0, the first at \[1\]"
    for run in (f, f, lambda feed: session.run(y, {x: feed})):
        with pytest.raises(fx.InvalidArgumentError, match=why):
            run(np.array([1, -1, -2], x.dtype))
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'log' .* made an infinity") as caught:
        await f.run_async([0.0])
    assert (caught.value.phase, caught.value.step_id > 0) == ("compute", True)


def test_constants_are_not_folded_past_the_check(session):
    with pytest.raises(fx.InvalidArgumentError, match="node 'ratio'"):
        session.run(fx.divide(0.0, 0.0, name="ratio") + 1)


@pytest.mark.parametrize("through", [fx.identity, fx.async_identity])
def test_a_node_inside_a_loop_is_named(session, through):
    loop = fx.while_loop(lambda x: True, lambda x: fx.square(through(x), name="square"), 2.0)
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'While/body/square' .* an infinity"):
        session.run(loop)


def test_a_users_kernel_is_named(session):
    @fx.op(inputs=["text: string[]"], outputs=["y: complex64[]"])
    async def parse(text):
        return complex(text)

    assert session.run(parse("1")) == 1
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'bad' .* made a NaN"):
        session.run(parse("nanj", name="bad"))


def test_a_mask_of_infinities_passes_but_not_what_it_spoils(session):
    mask = fx.placeholder("float32", [2], name="mask")
    weights = fx.softmax(mask + [1, -np.inf], name="weights")  # noqa: RUF005
    assert session.run(weights, {mask: [0, -np.inf]}).tolist() == [1, 0]
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'weights' .* made a NaN"):
        session.run(weights, {mask: [-np.inf, 0]})
    with pytest.raises(
        fx.InvalidArgumentError, match=r"node 'mask' .* 1 of the 2 values fed are NaN"
    ):
        session.run(weights, {mask: [np.nan, 0]})


@pytest.mark.parametrize("policies", [{}, {"retries": 1}, {"batch": fx.Batch(1)}, {"cache": 2}])
def test_no_fallback_hides_a_nan(graph, policies):
    specs = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"]}
    spoil = fx.op(**specs, pure=True, fallback=lambda x: x, **policies)(lambda x: x * np.nan)
    y = spoil([1], name="spoil")
    with (
        fx.Session(graph, check_numerics=True) as session,
        pytest.raises(fx.InvalidArgumentError, match=r"'spoil'.*it made a NaN"),
    ):
        session.run(y)
