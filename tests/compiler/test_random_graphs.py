"""Random whole graphs, compiled, against `optimize=False`.

Inputs and arenas lie against pages that cannot be touched, and arenas start full of NaNs.
"""

import contextlib
import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import (
    arenas,
    assembler,
    call,
    copies,
    kernels,
    loops,
    machine,
    pools,
    products,
    threads,
)
from flowexec.session import executable
from support.random_control import RandomControl
from support.random_graphs import SIZES, RandomGraph

# For a longer search: FLOWEXEC_TEST_SEEDS=1000:3000
SEEDS = range(*map(int, os.environ.get("FLOWEXEC_TEST_SEEDS", "0:40").split(":")))

VIEWS = {
    *("Identity", "EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2"),
    *("Slice", "StridedSlice", "Split", "SplitV", "Unpack"),
}
# These make small arrays go the ways of large ones.
LOWERED_LIMITS = [
    (call, {"_MOST_WORDS_ON_THE_STACK": 0}),
    (machine, {"WORTH_RELEASING_THE_GIL": 0}),
    (assembler, {"_TIME_SLICE": 100}),
    (threads, {"THREADS": 3}),
    (threads, {"_WORTH_A_HELPER": 10, "_SHORTEST_TASK": 3}),
    (copies, {"_BLOCK": 7, "_TRANSPOSED_RUN": 3}),
    (loops, {"_FEW_ROWS": 32, "_PART": 3}),
    (products, {"SMALL": 50, "_FEWEST_ROWS_PER_TASK": 4, "_CACHED_BYTES": 64}),
    (products, {"_NEAR_ROWS": 0}),
    (pools, {"SMALL": 50, "_LARGEST_POOL": 3}),
]


def fenced(array, at_end):
    """A copy that ends, or else starts, at a page that faults."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    room = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        fence = ctypes.c_void_p(room.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    inside = room[page + at_end * (size - array.nbytes) :][: array.nbytes]
    copy = inside.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(autouse=True)
def fenced_arenas(monkeypatch):
    assert kernels.is_available()  # The runtime is generated with the real limits.
    monkeypatch.setattr(
        arenas.Arenas, "take", lambda _, nbytes: fenced(np.full(nbytes, 255, np.uint8), True)
    )


def outcome(run, *arguments):
    arenas.shared_arena().fill(255)
    try:
        return run(*arguments)
    except fx.OpError as error:
        return error


def assert_is_to_blame(error, graph, reference, feeds):
    """Several nodes may be at fault, and then any of them may be the first to fail."""
    if error.phase == "compute":
        assert not isinstance(error.__cause__, KeyError | AssertionError | TypeError), error
        with contextlib.suppress(fx.NotFoundError):  # It is in a body.
            node = graph.tensor(error.node_name).node
            assert isinstance(outcome(reference.run, node, feeds), fx.OpError), error


def both_failed(got, want, reference, feeds):
    """Return whether both outcomes are errors. The test fails if only one is."""
    if isinstance(want, fx.OpError):
        assert isinstance(got, fx.OpError), want
        assert_is_to_blame(got, reference.graph, reference, feeds)
        return True
    if isinstance(got, fx.OpError):
        raise got
    return False


def lower_some_limits(monkeypatch, made, chance):
    for module, limits in LOWERED_LIMITS:
        for name, value in limits.items() if made.chance(chance) else ():
            monkeypatch.setattr(module, name, value)


def assert_only_views_share_memory(fetches, results):
    def viewed(x):
        return viewed(x.node.inputs[x.node.op == "Split"]) if x.node.op in VIEWS else x

    for (x, a), (y, b) in itertools.combinations(zip(fetches, results, strict=True), 2):
        if a.flags.writeable and np.shares_memory(a, b):
            x, y = viewed(x), viewed(y)
            assert x is y or {x.node.op, y.node.op} & {"If", "While"}  # Those pass inputs on.


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    made = RandomGraph(rng, length=rng.integers(4, 40))
    tensors, reference = list(made.samples), fx.Session(made.graph, optimize=False)
    fetches = [x for x in tensors + made.rounded if made.chance(0.2)] + tensors[-3:]
    inner = {}
    if made.chance(0.2) and (x := made.pick(tensors)).dtype.kind == "f":
        inner[x] = made.samples[x]
    lower_some_limits(monkeypatch, made, 0.5)
    session, inputs = fx.Session(made.graph), list(made.feeds(made.sizes) | inner)
    if made.chance(0.75):
        function = session.compile(fetches, inputs)
    else:
        monkeypatch.setattr(executable, "WORTH_COMPILING", 30)

        def function(*arrays):
            return session.run(fetches, dict(zip(inputs, arrays, strict=True)))

    changes = [{}, {rng.integers(4): made.pick([0, 1])}, {rng.integers(4): made.pick(SIZES[:-3])}]
    for change in [*changes, {}]:
        feeds = made.feeds([change.get(i, size) for i, size in enumerate(made.sizes)]) | inner
        want = outcome(reference.run, fetches, feeds)
        got = outcome(function, *[fenced(x, at_end=True) for x in feeds.values()])
        if both_failed(got, want, reference, feeds):
            continue
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
        assert_only_views_share_memory(fetches, got)
        bits = [x.tobytes() for x in got]
        for layout in (lambda x: fenced(x, at_end=False), lambda x: np.array(x, order="F")):
            again = function(*map(layout, feeds.values()))
            assert [x.tobytes() for x in again] == bits
        for x in again:
            if x.flags.writeable:
                x[...] = 1
        assert [x.tobytes() for x in got] == bits


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_nest_of_loops_and_branches(seed, monkeypatch):
    made = RandomControl(np.random.default_rng(seed))
    lower_some_limits(monkeypatch, made, 0.3)
    monkeypatch.setattr(call, "aligned_bytes", lambda n: fenced(np.full(n, 255, np.uint8), True))
    function = fx.Session(made.graph).compile(made.fetches, made.inputs)
    reference = fx.Session(made.graph, optimize=False)
    for turn in range(12):
        arrays = made.feeds()
        feeds = dict(zip(made.inputs, arrays, strict=True))
        want = outcome(reference.run, made.fetches, feeds)
        got = outcome(function, *(given := [fenced(x, at_end=turn % 2) for x in arrays]))
        assert [x.tobytes() for x in given] == [x.tobytes() for x in arrays]
        if both_failed(got, want, reference, feeds):
            continue
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
