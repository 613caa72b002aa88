"""One plan serves every shape, and its machine code is shared, kept on disk, and freed."""

import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends import buffers
from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.backend import CpuBackend
from flowexec.backends.statements import If, Launch, While
from flowexec.compiler.ir import Instruction
from flowexec.compiler.passes.pruning import prune
from flowexec.compiler.region import Region
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import variable
from support.ops import raw, refused
from support.processes import run_python
from support.twins import LAYOUTS, whole_numbers


def attention(x):
    weights = whole_numbers(np.random.default_rng(0), (8, 8))
    heads = fx.transpose(fx.reshape(x @ weights, [fx.shape(x)[0], -1, 2, 4]), [0, 2, 1, 3])
    mixed = fx.softmax(fx.matmul(heads, heads, transpose_b=True) / 99) @ heads
    return fx.reshape(fx.transpose(mixed, [0, 2, 1, 3]), fx.shape(x)) + x


def test_a_new_shape_compiles_nothing_and_keeps_nothing(session, fallbacks, monkeypatch):
    x = fx.placeholder("float32", [None, None, 8])
    function = session.compile(attention(x), [x])
    function(np.ones((9, 200, 8), "float32"))
    for owner, name in (CpuBackend, "compile"), (kernels, "load"):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it compiled"))

    def bytes_held_after(lengths):
        for shape in itertools.product(range(1, 9), lengths, [8]):
            assert function(np.ones(shape, "float32")).shape == shape
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    # The first shapes fill the feed check's memo, which has a fixed size.
    before, after = bytes_held_after(range(1, 129)), bytes_held_after(range(129, 193))
    tracemalloc.stop()
    assert after - before < 16 * 8 * 64
    assert not fallbacks


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: fx.relu(x - y[:1]) * fx.flip(x),
        lambda x, y: fx.matmul(x, y, transpose_b=True) + 1,
        lambda x, y: fx.sum(x * y, 1) - fx.sum(y, [0, 1]),
        lambda x, y: fx.concat([x, -y], 1)[:, 1::2, ::-1] * 2,
        lambda x, y: fx.pad(fx.tile(x, [1, 2, 1]), [[0, 0], [1, 2], [0, 1]]) + fx.sum(y),
        lambda x, y: fx.reshape(fx.transpose(x + y, [2, 0, 1]), [-1]) + 1,
    ],
    ids=["loop", "product", "sums", "slices", "padding", "reshape"],
)
def test_open_shapes_with_0_and_1_in_every_layout(graph, session, fallbacks, build):
    x, y = (fx.placeholder("float32", [None] * 3) for _ in "xy")
    function, rng = session.compile(z := build(x, y), [x, y]), np.random.default_rng(0)
    plain = fx.Session(graph, optimize=False)
    for shape in [*np.ndindex(3, 3, 3), *rng.choice([1, 2, 5, 33], (10, 3)).tolist()]:
        fallbacks.clear()
        a, b = whole_numbers(rng, shape), whole_numbers(rng, shape)
        want = plain.run(z, {x: a, y: b})
        for layout in LAYOUTS:
            got = function(layout(a), layout(b))
            np.testing.assert_array_equal(got, want, strict=True)
        assert 0 in shape or not fallbacks


@pytest.mark.parametrize("sizes", [(3, 0, 4), (0, 2, 4), (3, 2, 0)])
@pytest.mark.parametrize("batch", [(), (0,), (2,)])
def test_a_product_that_is_known_to_be_empty(session, batch, sizes):
    a, b = np.ones((*batch, *sizes[:2]), "float32"), np.ones((*batch, *sizes[1:]), "float32")
    x, y = fx.placeholder("float32", a.shape), fx.placeholder("float32", b.shape)
    np.testing.assert_array_equal(session.compile(x @ y + 1, [x, y])(a, b), a @ b + 1, strict=True)


def test_a_fed_bound_may_be_the_largest_integer(session, fallbacks):
    x, end = fx.placeholder("float32", [None]), fx.placeholder("int64", [])
    assert session.compile(x[1:end] * 2, [x, end])([1, 2, 3], 2**63 - 1).tolist() == [4, 6]
    assert not fallbacks


def test_a_fed_stride_is_checked_on_a_shape_too(session):
    x, stride = fx.placeholder("float32", [None, None]), fx.placeholder("int32", [1])
    one = fx.constant([1])
    size = raw("StridedSlice", shrink_axis_mask=1)(fx.shape(x), one, one, stride)
    function = session.compile(fx.full([size], 2.0) + 1, [x, stride])
    assert function(np.ones((1, 2)), [1]).tolist() == [3, 3]
    with refused("strides[0] is negative"):
        function(np.ones((1, 2)), [-1])


def test_planning_reads_no_constant_at_an_index_that_only_the_call_can_check(session):
    x, n = fx.placeholder("float32", [1, 8]), fx.placeholder("int32", [])
    weights = fx.constant(np.ones((2, 8, 8), "float32"))
    some = raw("Slice")(weights, fx.constant([0, 0, 0]), fx.stack([n, 8, 8]))
    with refused("index 268435456 is out of range"):
        session.compile(x @ some[2**28], [x, n])(np.ones((1, 8)), 2)


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (lambda n: fx.sum(fx.full(n, 1.0)), [2**58, 1]),
        (lambda n: fx.sum(fx.tile(fx.ones([1, 1]), n)), [2**58, 1]),
        (lambda n: fx.tile(fx.ones([4, 3]), n) + 1, [2, 2**62]),
        (lambda n: fx.full(n, 1) + 1, [2**62, 0]),
    ],
    ids=["fill", "tile", "tile that overflows", "empty fill"],
)
def test_a_fed_size_that_no_memory_holds_is_refused(session, build, sizes):
    n = fx.placeholder("int64", [2])
    with pytest.raises(fx.OpError) as caught:
        session.compile(build(n), [n])(sizes)
    assert caught.value.node_name.lower() in ("fill", "tile")


def test_a_list_whose_item_shape_is_a_matrix_fails_in_the_step(session):
    x = fx.placeholder("float32", [None])
    items = raw("TensorListReserve", element_dtype="float32")(fx.constant([[1]]), fx.constant(2))
    function = session.compile(raw("TensorListLength")(items) + fx.size(x * 2), [x])
    with pytest.raises(fx.OpError, match="TensorListReserve"):
        function([1])


def random_block(rng, made, depth):
    """Statements that each make a buffer, and read some that were made earlier and are in scope."""
    block, made = [], made.copy()
    for _ in range(rng.integers(1, 7)):
        if depth and rng.random() < 0.3:
            first, second = (random_block(rng, made, depth - 1) for _ in range(2))
            block.append(While(first, 1, second) if rng.random() < 0.6 else If(1, first, second))
        else:
            read = [made[i] for i in rng.integers(len(made), size=2)] if made else []
            address = variable(0, is_fixed=bool(rng.random() < 0.7))
            made.append(Buffer(address, int(rng.choice([0, 1, 64, 65, 1000]))))
            block.append(Launch(0, [], 1, 0, 0, [made[-1], *read]))
    return block


def launches(rng, block):
    """The launches of one way through a block, in which each loop has two turns."""
    for x in block:
        if isinstance(x, While):
            yield from launches(rng, [*x.test, *x.body] * 2 + x.test)
        elif isinstance(x, If):
            yield from launches(rng, x.then if rng.random() < 0.5 else x.otherwise)
        else:
            yield x


@pytest.mark.parametrize("seed", range(40))
def test_buffers_in_use_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    layout = buffers.lay_out(body := random_block(rng, [], 3), ())
    places = {x: {f"block {i}"} for i, block in enumerate(layout.blocks) for x in block}
    for buffer, offset in layout.offsets.items():
        assert offset % buffers.ALIGNMENT == 0
        assert offset + buffer.nbytes <= layout.arena_bytes
        places[buffer] = range(offset, offset + buffer.nbytes)
    writers = {}
    for launch in launches(rng, body):
        written, *read = launch.buffers
        writers |= dict.fromkeys(places[written], written)
        assert all(writers[place] is x for x in read for place in places[x])


def test_a_parameter_makes_no_new_code_and_code_goes_with_its_last_plan(compilations):
    def compiled(alpha):
        with fx.Graph() as graph:
            x = fx.placeholder("float32", [None])
            return fx.Session(graph).compile(fx.leaky_relu(x, alpha=alpha) + 1, [x])

    functions = [compiled(alpha) for alpha in (0.25, 0.5, 2)]
    assert [f([-4])[0] for f in functions] == [0, -1, -7]
    assert len(compilations) == len(kernels._loaded) == 1
    del functions[1:]
    gc.collect()
    assert functions[0]([-8]) == [-1]
    functions.clear()
    gc.collect()
    assert not kernels._loaded


@pytest.mark.parametrize(
    "build",
    [
        lambda n: fx.sum(fx.sin(fx.cast(fx.arange(n), "float64"))),
        lambda n: fx.cumsum(fx.full([n + 1], 1.0) * 2)[-1],
    ],
    ids=["one call", "with a plain node"],
)
async def test_work_whose_size_is_fed_leaves_the_event_loop_once_it_is_large(
    session, monkeypatch, build
):
    n = fx.placeholder("int32", [])
    function, seen, run = session.compile(build(n), [n]), [], Region.run
    monkeypatch.setattr(Region, "run", lambda *a: seen.append(threading.get_ident()) or run(*a))
    for size, is_on_the_loop in [(3, True), (3_000_000, False), (3, True)]:
        seen.clear()
        await function.run_async(size)
        assert (set(seen) <= {threading.get_ident()}) == is_on_the_loop


@pytest.mark.parametrize("form", ["several calls", "a loop"])
async def test_an_awaited_step_infers_no_shapes_of_a_large_model(session, monkeypatch, form):
    x = y = fx.placeholder("float32", [None, 2])
    for _ in range(20 if form == "several calls" else 2):
        y = fx.abs(y @ np.eye(2))
    if form == "a loop":
        y = fx.while_loop(lambda a: fx.sum(a) < 0, lambda a: a + 1, y)
    function = session.compile(fx.cumsum(y), [x])
    inferred, infer = [], Instruction.infer
    monkeypatch.setattr(Instruction, "infer", lambda *a: inferred.append(a) or infer(*a))
    for rows in (1, 3):
        assert (await function.run_async(np.ones((rows, 2))))[-1] == 2 * rows
    assert not inferred


@pytest.mark.parametrize("rank", [6, 35, 64])
def test_any_rank_that_numpy_takes(session, rank):
    x, ones = fx.placeholder("float32", [None] * rank), np.ones((1,) * (rank - 2) + (2, 2))
    got = session.compile(fx.relu(x @ x) + x, [x])(ones)
    np.testing.assert_array_equal(got, (ones * 3).astype("float32"), strict=True)


@pytest.fixture
def program(session):
    x = fx.placeholder("float32", ["n", 2], name="x")
    y = fx.relu(fx.negative(x, name="minus"), name="y")
    return prune([y], [], [x], session._setup.placer.kernel_for)


def test_the_ir_prints_itself(program):
    assert str(program).splitlines() == [
        "program(%0: float32[n, 2]):",
        "    %1: float32[n, 2] = Neg(%0)  # 'minus'",
        "    %2: float32[n, 2] = Relu(%1)  # 'y'",
        "    return %2",
    ]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (list.reverse, "'y' runs too early"),
        (list.pop, "nothing computes a fetch"),
        (lambda instructions: instructions.append(instructions[0]), "does not own its outputs"),
    ],
)
def test_the_ir_checks_itself(program, damage, complaint):
    program.check()
    damage(program.instructions)
    with pytest.raises(AssertionError, match=complaint):
        program.check()


def test_a_second_process_reads_its_code_from_disk_unless_that_is_damaged(cache_folder):
    def generates():
        result, has_generated = run_python("""
            import sys
            with fx.Graph() as g:
                x = fx.placeholder("float32", [None, None])
                print(fx.Session(g).compile(fx.relu(x @ x - 1), [x])([[3]]).item())
            print("flowexec.backends.cpu.llvm.generating" in sys.modules)
        """).split()
        assert result == "8.0"
        return has_generated == "True"

    assert generates()
    assert not generates()
    damages = itertools.cycle([lambda data: data[:-9], lambda data: data[:-99] + b"?" * 99])
    for path, damage in zip(sorted((cache_folder / "entries").iterdir()), damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert generates()
    assert not generates()
