"""No two steps repeat each other's random numbers, and a seed's do not depend on the worker."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from support.clusters import compiled, held_op, tell
from support.ops import unique_op_name


@fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"], pure=True)
def process(x):
    return os.getpid()


def noise(shape=(), seed=7):
    return fx.random_uniform(shape, dtype="float64", seed=seed)


def in_a_loop():
    def draw_again(index, drawn):
        return index + 1, fx.concat([drawn[1:], noise([1])], 0)

    return fx.while_loop(lambda index, _: index < 3, draw_again, [0, np.zeros(3)])[1]


def in_a_batch():
    # There are more rows than one batch takes.
    return fx.batched(lambda rows: rows + noise([1, 1]), np.zeros((3, 1)), max_size=1)


def one_number(values):
    weights = np.random.default_rng(0).integers(2**48, size=30)
    return fx.sum(values * weights, keepdims=True)


# Each gives numbers that differ from each other, and from those of any other step.
DRAWS = {
    "uniform": lambda: noise([2]),
    "integers": lambda: fx.random_uniform([2], 0, 2**62, dtype="int64", seed=7),
    "normal": lambda: fx.random_normal([2], dtype="float64", seed=7),
    "truncated": lambda: fx.truncated_normal([2], dtype="float64", seed=7),
    "shuffle": lambda: one_number(fx.random_shuffle(np.arange(30), seed=7)),
    "categorical": lambda: one_number(fx.random_categorical(np.zeros((1, 99)), 30, seed=7)[0]),
    "branch": lambda: fx.cond(noise(seed=1) < 0.5, noise, lambda: -noise()),
    "loop": in_a_loop,
    "map": lambda: fx.map_fn(lambda x: x + noise(), np.zeros(3)),
    "batch": in_a_batch,
}


def on_both_workers(client, graph, drawn, **options):
    """What at least 16 steps give, in order. Each worker has run some of them."""
    with graph:
        x = fx.placeholder("int64", [])
        fetches = [process(x), drawn]
    steps = []
    with fx.Session(graph, cluster=client, **options) as session:
        f = session.compile(fetches, [x])
        while len({int(pid) for pid, _ in steps}) < 2:
            steps += f.map([0] * 16)
    return np.array([numbers for _, numbers in steps])


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seed_gives_fresh_numbers_and_the_same_sequence_in_every_session(client, graph, draw):
    drawn = draw()
    spread = on_both_workers(client, graph, drawn)
    assert len(np.unique(spread)) == spread.size
    with fx.Session(graph, cluster=client) as session:
        in_turn = [session.run(drawn) for _ in range(6)]
    np.testing.assert_array_equal(in_turn, spread[:6])


def test_with_no_seed_no_two_steps_or_sessions_agree(client, graph):
    drawn = noise(seed=None)
    numbers = np.concatenate([on_both_workers(client, graph, drawn) for _ in range(2)])
    assert len(set(numbers)) == len(numbers)


def test_a_node_owes_nothing_to_the_steps_that_do_not_run_it(client, graph):
    drawn, other = noise(), noise(seed=8)
    with fx.Session(graph, cluster=client) as session:
        alone = [session.run(drawn) for _ in range(2)]
    with fx.Session(graph, cluster=client) as session:
        first = session.compile(drawn)()
        session.run(other)
        assert [first, session.run([drawn, other])[0]] == alone
    assert alone[0] != alone[1]


async def test_steps_that_share_batches_get_fresh_numbers(session):
    x = fx.placeholder("float64", [1])
    y = fx.batched(lambda rows: rows + noise(fx.shape(rows)), x, max_size=4, max_wait=0.05)
    f = await asyncio.to_thread(session.compile, y, [x])
    numbers = await asyncio.gather(*[f.run_async([0.0]) for _ in range(64)])
    assert len(np.unique(numbers)) == 64
    assert max(session.stats()["batch_sizes"]) > 1


def test_a_step_that_is_run_again_and_a_new_worker_keep_to_the_sequence(client, desk):
    held, port = held_op(desk.port, only=[1], pure=True), desk.port

    @fx.op(inputs=["x: int64[]", "number: float64[]"], outputs=["y: int64[]"], pure=True)
    def report(x, number):
        if x == 1:
            tell(port, repr(number))
        return x

    def drawn(x, name):
        return [number := noise(), held(report(x, number)), process(x)]

    f, session = compiled(client, drawn)
    with session, ThreadPoolExecutor() as pool:
        steps = [f(0)]
        step = pool.submit(f, 1)
        first_try = desk.next().says
        os.kill(desk.next().pid, signal.SIGKILL)
        assert desk.next().says == first_try
        desk.next().let_go()
        steps.append(step.result())
        client.wait_for_workers(2, timeout=60)
        while not {int(pid) for *_, pid in steps} >= set(client.run(os.getpid).values()):
            steps += f.map([0] * 8)
    f, session = compiled(client, drawn)
    with session:
        expected = [float(number) for number, *_ in f.map([0] * len(steps))]
    assert [float(number) for number, *_ in steps] == expected
    assert len(set(expected)) == len(expected)


def test_a_kernel_draws_the_same_weights_on_every_worker_from_a_users_generator(client, graph):
    generator = np.random.default_rng(1)
    weight = fx.register_op(name := unique_op_name(), outputs=["y: float64[]"])

    @fx.register_kernel(name)
    class Weight(fx.OpKernel):
        def __init__(self, ctx):
            self.weight = generator.random()

        def compute(self, ctx):
            ctx.set_output(0, self.weight)

    assert set(on_both_workers(client, graph, weight()).flat) == {generator.random()}
