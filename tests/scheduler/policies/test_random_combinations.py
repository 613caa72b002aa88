"""Policies combined at random, under callers on several threads and loops, some of which leave."""

import asyncio
import random
import threading

import numpy as np
import pytest

import flowexec as fx
from support.gates import in_thread
from support.policies import LONG, STYLES, op_from, user

POISON = 13
FALLEN_BACK = -1
FLAKY = frozenset(range(0, 20, 5))


def random_policies(rng):
    choices = {
        "limit": rng.randint(1, 3),
        "retries": 4,  # One for each row that a request may have.
        "timeout": LONG,
        "fallback": lambda x: np.full(len(x), FALLEN_BACK),
        "batch": fx.Batch(rng.randint(2, 6), rng.choice([0, 0.001])),
        "cache": fx.Cache(
            rng.randint(1, 8), by_row=rng.random() < 0.5, finish_within=rng.choice([None, LONG])
        ),
    }
    policies = {key: value for key, value in choices.items() if rng.random() < 0.55}
    if "fallback" in policies and rng.random() < 0.5:
        policies["budget"] = LONG
    return policies


class Backend:
    """It always refuses `POISON`, and if it is flaky, each of `FLAKY` the first time."""

    def __init__(self, is_flaky):
        self.lock = threading.Lock()
        self.flaky = set(FLAKY) if is_flaky else set()
        self.running = self.most_running = self.most_rows = 0
        self.users = set()

    def __call__(self, x):
        with self.lock:
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            self.most_rows = max(self.most_rows, len(x))
            self.users.add(user.get())
            fails_once = self.flaky.intersection(x.tolist())
            self.flaky -= fails_once
        threading.Event().wait(0.0001)  # Lets the other threads in.
        with self.lock:
            self.running -= 1
        if POISON in x:
            raise fx.InvalidArgumentError("poison")
        if fails_once:
            raise LookupError  # An OSError would be an outage, which fails the whole batch.
        return 2 * x + 1


async def ask(f, rows, way):
    """The result, the error, or None if the caller left."""
    try:
        if way == "blocking":
            return f(rows)
        if way == "hurried":
            return await f.run_async(rows, timeout=0.001)
        step = asyncio.ensure_future(f.run_async(rows))
        if way == "leaving":
            await asyncio.sleep(0)
            step.cancel()
        return await step
    except (asyncio.CancelledError, fx.DeadlineExceededError):
        assert way in ("leaving", "hurried")
        return None
    except fx.OpError as error:
        return error


async def ask_all(f, requests):
    user.set("ann")
    return await asyncio.gather(*(ask(f, *request) for request in requests))


@pytest.mark.parametrize("seed", range(120))
async def test_every_step_ends_with_its_own_outcome(graph, x, seed):
    rng = random.Random(seed)
    policies = random_policies(rng)
    backend = Backend(is_flaky="retries" in policies)
    style, place = rng.choice(STYLES), rng.choice(["plain", "cond", "batched", "guarded"])
    # A batch of an op with effects fails as a whole, which `test_effects.py` covers.
    op = op_from(style, backend, pure="retries" not in policies, **policies)
    y = {
        "plain": lambda: op(x),
        "cond": lambda: fx.cond(fx.size(x) > 0, lambda: op(x), lambda: x),
        "batched": lambda: fx.batched(op, [x], 4, 0.001),
        "guarded": lambda: fx.guarded(op, [x], limit=2, timeout=LONG),
    }[place]()

    def request(ways):
        return [rng.randrange(20) for _ in range(rng.randint(1, 4))], rng.choice(ways)

    awaited = ["awaited", "awaited", "leaving", "hurried"]
    crowds = [[request(ways) for _ in range(12)] for ways in [awaited, ["blocking"]] * 2]
    async with fx.Session(graph) as session:
        f = session.compile(y, [x])
        outcomes = await asyncio.gather(*(in_thread(asyncio.run, ask_all(f, c)) for c in crowds))
        assert await f.run_async([1]) == 3  # No slot was lost.

    for crowd, its_outcomes in zip(crowds, outcomes, strict=True):
        for (rows, way), outcome in zip(crowd, its_outcomes, strict=True):
            if outcome is None:
                continue
            right = [2 * row + 1 for row in rows]
            # A hurried caller has no time for a retry's pause, so it gets its row's first failure.
            may_miss_a_retry = way == "hurried" and "retries" in policies and bool(FLAKY & {*rows})
            if "fallback" in policies:
                # Inside `fx.batched`, one call of the op is for all the steps of a batch.
                may_be_shed = way == "hurried" and "batch" in policies
                may_be_right = POISON not in rows
                may_fail = POISON in rows or may_be_shed or may_miss_a_retry
                may_fall_back = may_fail or place == "batched"
                allowed = [right] * may_be_right + [[FALLEN_BACK] * len(rows)] * may_fall_back
                assert outcome.tolist() in allowed
            elif may_miss_a_retry and isinstance(outcome, fx.UnknownError):
                assert isinstance(outcome.__cause__, LookupError)
            elif POISON in rows:
                assert isinstance(outcome, fx.InvalidArgumentError)
            else:
                assert outcome.tolist() == right
    assert backend.most_running <= policies.get("limit", np.inf)
    assert backend.most_rows <= (policies["batch"].max_size if "batch" in policies else 4)
    is_shared = place == "batched" or "batch" in policies or "cache" in policies
    assert ("ann" in backend.users) != is_shared
