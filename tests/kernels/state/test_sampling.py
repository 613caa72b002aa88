import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from support.ops import FLOATS, assert_refused, raw, refused, run, widened
from support.processes import run_python

MANY = 100_000

DRAWS = {
    "uniform": lambda **seed: fx.random_uniform([20], **seed),
    "integers": lambda **seed: fx.random_uniform([20], 0, 99, dtype="int32", **seed),
    "normal": lambda **seed: fx.random_normal([20], **seed),
    "truncated": lambda **seed: fx.truncated_normal([20], **seed),
    "shuffle": lambda **seed: fx.random_shuffle(np.arange(30), **seed),
    "categorical": lambda **seed: fx.random_categorical(np.zeros((1, 99)), 20, **seed),
}


def steps(tensor, count, **options):
    with fx.Session(tensor.graph, **options) as session:
        return [session.run(tensor).tobytes() for _ in range(count)]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seed_fixes_the_sequence_of_steps_and_each_step_is_fresh(draw):
    with fx.Graph():
        seeded = [draw(seed=seed) for seed in (0, 1, -1)]
    for tensor in seeded:
        assert steps(tensor, 3) == steps(tensor, 3, optimize=False)
    assert len({step for tensor in seeded for step in steps(tensor, 3)}) == 9


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_with_no_seed_no_two_nodes_or_sessions_agree(draw):
    with fx.Graph():
        pair = fx.stack([draw(), draw()])
    halves = [np.frombuffer(steps(pair, 1)[0], "u1").reshape(2, -1) for _ in range(2)]
    assert len(np.unique(np.concatenate(halves), axis=0)) == 4


def test_a_node_draws_once_in_a_step_and_owes_nothing_to_other_nodes(session):
    noise, other = fx.random_uniform([5], seed=1), fx.random_uniform([5], seed=2)
    alone = steps(noise, 2)
    assert not session.run([noise - noise, other])[0].any()
    assert session.run(noise).tobytes() == alone[1]


def test_concurrent_steps_share_out_the_same_sequence(session):
    noise = fx.truncated_normal([5000], seed=3)
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: session.run(noise).tobytes(), range(40)))
    assert sorted(drawn) == sorted(steps(noise, 40))


def test_a_forked_child_repeats_neither_its_parent_nor_past_steps():
    program = """
        import os, sys
        print("numpy.random" in sys.modules)
        with fx.Graph() as g:
            free, seeded = (fx.random_uniform([], dtype="f8", seed=seed) for seed in (None, 1))
        session = fx.Session(g)
        print(*session.run([free, seeded]), flush=True)
        for _ in range(2):
            if not os.fork():
                print(session.run(free), flush=True)
                os._exit(0)
            os.wait()
        if not os.fork():
            print(session.run(seeded), flush=True)
            os._exit(0)
        os.wait()
        print(session.run(free))
    """
    loaded_early, *numbers = run_python(program).split()
    assert loaded_early == "False"
    assert len(set(numbers)) == 6


def test_forked_copies_of_a_session_draw_apart_and_repeatably():
    program = """
        import os
        with fx.Graph() as g:
            early, late = (fx.random_uniform([], dtype="f8", seed=seed) for seed in (1, 2))
        session = fx.Session(g)
        session.compile(early)  # The other kernel is constructed after the forks.

        def in_a_child(action):
            if not os.fork():
                action()
                os._exit(0)
            os.wait()

        def draw():
            print(*session.run([early, late]), flush=True)

        in_a_child(draw)
        in_a_child(lambda: (in_a_child(draw), in_a_child(draw), draw()))
        draw()
        in_a_child(lambda: print(*fx.Session(g).run([early, late]), flush=True))
    """
    *numbers, early, late = run_python(program).split()
    assert len(set(numbers)) == 10
    assert numbers[-2:] == [early, late]  # A session that a child makes is like any other.
    assert run_python(program).split()[:10] == numbers


def test_a_seed_gives_the_numbers_of_one_numpy_generator(session):
    generator, noise = np.random.default_rng([0, 7 << 64 | 1]), fx.random_uniform([3], seed=7)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(noise), generator.random(3, np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, None), (100, 102), (-49152, 49152)])
def test_a_uniform_value_never_reaches_its_upper_bound(dtype, low, high):
    with fx.Graph():
        drawn = run(fx.random_uniform([MANY], low, high, dtype=dtype, seed=1))
    assert drawn.dtype == dtype
    fractions = (widened(drawn) - low) / ((high or 1) - low)
    assert 0 <= fractions.min() <= fractions.max() < 1
    np.testing.assert_allclose(np.histogram(fractions, 4, (0, 1))[0], MANY / 4, rtol=0.03)


def test_bounds_may_be_tensors_and_further_apart_than_the_dtype_holds():
    with fx.Graph():
        high = fx.placeholder("float32", [2])
        drawn = run(fx.random_uniform([1000, 2], -high, high, seed=1), {high: [1, 3e38]})
    np.testing.assert_allclose([-drawn.min(0), drawn.max(0)], [[1, 3e38]] * 2, rtol=0.02)


@pytest.mark.parametrize("build", [fx.random_uniform, fx.random_normal, fx.truncated_normal])
@pytest.mark.parametrize("parameters", [([0, 0], 1), (0, [1, 1])])
def test_no_two_results_share_a_draw(graph, build, parameters):
    assert len(np.unique(run(build([3, 2], *parameters, seed=1)))) == 6
    with refused("cannot broadcast [2] to [3, 1]"):
        build([3, 1], *parameters)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_uniform_integers_cover_their_range(dtype):
    with fx.Graph():
        drawn = run(fx.random_uniform([MANY], -2, 3, dtype=dtype, seed=1))
    assert drawn.dtype == dtype
    np.testing.assert_allclose(np.bincount(drawn + 2), [MANY / 5] * 5, rtol=0.03)


@pytest.mark.parametrize("dtype", FLOATS)
def test_normal_values_have_their_moments(dtype):
    with fx.Graph():
        builders = fx.random_normal, fx.truncated_normal
        whole, cut = map(widened, run([f([MANY], 1, 2, dtype=dtype, seed=1) for f in builders]))
    density, mass = math.exp(-2) / math.sqrt(2 * math.pi), math.erf(math.sqrt(2))
    wanted = [1, 2, 1, 2 * math.sqrt(1 - 4 * density / mass)]
    np.testing.assert_allclose(
        [whole.mean(), whole.std(), cut.mean(), cut.std()], wanted, atol=0.02
    )
    assert abs(cut - 1).max() <= 4 < abs(whole - 1).max()


@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_a_scalar_or_nothing_can_be_drawn(shape):
    with fx.Graph():
        drawn = [
            *(f(shape, dtype="half") for f in (fx.random_uniform, fx.truncated_normal)),
            fx.random_normal(shape),
            fx.random_uniform(shape, 0, 2, dtype="int64"),
            fx.random_shuffle(np.ones(shape)),
        ]
    assert [x.shape for x in run(drawn)] == [shape] * 5


def test_a_shuffle_keeps_rows_whole():
    rows = [[str(i), i] for i in range(20)]
    with fx.Graph():
        shuffled = run(fx.random_shuffle(np.array(rows, object), seed=1)).tolist()
    assert shuffled != rows == sorted(shuffled, key=lambda row: row[1])


def test_classes_are_drawn_by_the_softmax_of_their_row():
    chances = np.array([[0, 0.25, 0.75, 0], [0.5, 0, 0.1, 0.4]])
    with np.errstate(divide="ignore"), fx.Graph():
        drawn = run(fx.random_categorical(np.log(chances) + 1000, MANY, dtype="int32", seed=1))
    assert drawn.dtype == "int32"
    counts = [np.bincount(row, minlength=4) for row in drawn]
    np.testing.assert_allclose(counts, chances * MANY, rtol=0.03)


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_give_no_distribution_are_refused(row):
    with fx.Graph(), refused("row 1 of logits"):
        run(fx.random_categorical([[0, 0], row], 1))


@pytest.mark.parametrize(
    ("build", "inputs", "saying"),
    [
        (fx.random_uniform, [[2, -1]], "a size in shape cannot be negative"),
        (raw("RandomUniformInt"), [[2], [0], 1], "minval must be a scalar"),
        (fx.random_categorical, [[0.0], 1], "logits must be a matrix"),
        (fx.random_categorical, [np.ones((2, 0)), 1], "at least one class"),
        (fx.random_categorical, [[[0.0]], -1], "num_samples cannot be negative"),
    ],
)
def test_an_impossible_draw_is_refused_as_early_as_it_is_known(build, inputs, saying):
    assert_refused(build, *inputs, saying=saying)


def test_bad_bounds_and_seeds_are_refused(graph):
    with refused("random int32 values need a maxval"):
        fx.random_uniform([1], dtype="int32")
    with refused("minval must be below maxval, but they are 3 and 3"):
        run(fx.random_uniform([1], 3, 3, dtype="int32"))
    with refused("a distribution takes finite numbers, not inf"):
        fx.random_uniform([1], 0, math.inf)
    with refused("the seed must be None or an int"):
        fx.random_shuffle([1], seed=1.5)
