"""A batch that fails is run again in halves only if that repeats no effect."""

import asyncio

import numpy as np
import onnx
import pytest

import flowexec as fx
from support.gates import start_step
from support.policies import LONG, op_from

BAD = 3
FULL = fx.Batch(4, LONG)


class Till:
    """It charges each card up to the bad one."""

    def __init__(self):
        self.charged = []

    def __call__(self, cards):
        for card in cards.tolist():
            if card == BAD:
                raise fx.InvalidArgumentError("bad card")
            self.charged.append(card)
        return cards


async def four_steps(session, x, y, mode="awaited"):
    steps = [start_step(mode, session, y, {x: [card]}) for card in range(4)]
    return await asyncio.gather(*steps, return_exceptions=True)


def in_a_loop(op):
    return lambda x: fx.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, op(x)), (0, x))[1]


PLACES = {
    "op": lambda fn, style, x, **options: op_from(style, fn, batch=FULL, **options)(x),
    "body": lambda fn, style, x, **options: fx.batched(op_from(style, fn, **options), x, 4, LONG),
    "loop in a body": lambda fn, style, x, **options: fx.batched(
        in_a_loop(op_from(style, fn, **options)), x, 4, LONG
    ),
}


@pytest.mark.parametrize("place", PLACES)
async def test_a_batch_with_effects_runs_once_and_all_its_callers_fail(
    session, x, style, mode, place
):
    till = Till()
    errors = await four_steps(session, x, PLACES[place](till, style, x), mode)
    assert all("bad card" in str(error) for error in errors)
    assert len({error.step_id for error in errors}) == 4
    assert len(till.charged) == len(set(till.charged))
    assert session.stats()["batch_sizes"] == {4: 1}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("options", [{"pure": True}, {"retries": 1}])
async def test_purity_or_retries_let_the_bad_request_fail_alone(session, x, place, options):
    *good, bad = await four_steps(session, x, PLACES[place](Till(), "inline", x, **options))
    assert (good, type(bad)) == ([0, 1, 2], fx.InvalidArgumentError)


@pytest.mark.parametrize("options", [{"retries": 0}, {"cache": fx.Cache(8)}, {"limit": 1}])
async def test_no_other_policy_says_that_an_effect_may_repeat(session, x, options):
    await four_steps(session, x, PLACES["op"](Till(), "inline", x, **options))
    assert session.stats()["batch_sizes"] == {4: 1}


async def test_one_ops_retries_do_not_repeat_anothers_effects(session, x):
    charge, check = op_from("inline", till := Till()), op_from("inline", Till(), retries=1)
    await four_steps(session, x, fx.batched(lambda x: check(charge(x + 4) - 4), x, 4, LONG))
    assert till.charged == [4, 5, 6, 7]


async def test_a_write_to_a_variable_is_an_effect(graph, session, x):
    total = fx.Variable(0.0)

    def body(x):
        with graph.control_dependencies([total.assign_add(fx.sum(x))]):
            return fx.gather(np.zeros(BAD), fx.cast(x, "int32"))

    await four_steps(session, x, fx.batched(body, x, 4, LONG))
    assert session.run(total.read()) == 0 + 1 + 2 + 3


async def test_an_onnx_model_is_trusted_with_rows_and_has_no_effects(session, x, tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]>
    lookup (int64[n] ids) => (float[n] y) <float[3] table = {0, 1, 2}> { y = Gather(table, ids) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "lookup.onnx")
    lookup = fx.onnx_op(tmp_path / "lookup.onnx")
    y = fx.batched(lambda x: lookup(fx.cast(x, "int64")), x, 4, LONG)
    *good, bad = await four_steps(session, x, y)
    assert (good, bad.node_name) == ([0, 1, 2], "Batched/body/lookup")


async def test_each_caller_of_a_failed_batch_gets_its_own_fallback(session, x):
    y = op_from("inline", Till(), batch=FULL, fallback=lambda x: -x)(x)
    assert await four_steps(session, x, y) == [0, -1, -2, -3]
