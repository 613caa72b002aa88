"""`fx.batched` accepts a body that treats each row by itself, and names the node in any other."""

import asyncio
import random
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from flowexec.kernels.mixing import control, ragged
from flowexec.kernels.mixing.axis_maps import RULES
from flowexec.kernels.mixing.interpreter import IDENTITIES
from support.ops import raw, refused, sample
from support.policies import LONG

ROWS = sample("float32", (6, 4, 2))
REQUESTS = [ROWS[:1], ROWS[1:4], ROWS[4:]]
W = sample("float32", (2, 2), seed=1)
ONES = np.ones(2, "float32")
SHAPES = {"fixed": ["n", 4, 2], "named": ["n", "seq", 2], "open": [None, None, 2]}

doubled = fx.op(inputs=["x: float32"], outputs=["y: float32"], name="MixingDoubled")(
    lambda x: 2 * x
)
declared = fx.op(inputs=["x: T[a, b, c]"], outputs=["y: T[b, a, c]"], name="MixingSwapped")(
    lambda x: x.swapaxes(0, 1)
)


def n(x):
    return fx.shape(x)[0]


def seq(x):
    return fx.shape(x)[1]


def swapped(x):
    return fx.transpose(x, [1, 0, 2])


def node(op, *inputs, **attrs):
    graph = next(x.graph for x in inputs if isinstance(x, fx.Tensor))
    return graph.create_node(op, inputs, attrs).outputs


def checked(condition, x):
    with x.graph.control_dependencies([x.graph.create_node("Assert", [condition, 0])]):
        return fx.identity(x)


def recurrent(x, mix=lambda h: h):
    """A loop over time with TensorLists, as TensorFlow's recurrent layers export it."""
    (inputs,) = node("TensorListFromTensor", swapped(x), -1)
    (outputs,) = node("TensorListReserve", -1, seq(x), element_dtype="float32")

    def step(t, h, outputs):
        (item,) = node("TensorListGetItem", inputs, t, [-1, 2], element_dtype="float32")
        h = mix(fx.tanh(h @ W + item))
        return t + 1, h, node("TensorListSetItem", outputs, t, h)[0]

    start = 0, fx.zeros([n(x), 2]), outputs
    *_, outputs = fx.while_loop(lambda t, *_: t < seq(x), step, start, ([], [None, 2], []))
    return swapped(node("TensorListStack", outputs, [-1, 2], element_dtype="float32")[0])


def keras_layer_norm(x):
    count = n(x) * seq(x)
    ones, folded = fx.ones([count]), fx.reshape(x, [1, count, 2, 1])
    y, *_ = node("FusedBatchNormV3", folded, ones, 0 * ones, [], [], data_format="NCHW")
    return fx.reshape(y, fx.shape(x))


def dilated(x):
    (cells,) = node("SpaceToBatchND", x, [2], [[0, 0]])
    return node("BatchToSpaceND", fx.cumsum(cells, axis=1), [2], [[0, 0]])[0]


def twin_towers(x):
    first, second = fx.split(fx.concat([x, -x], 0) @ W, 2, axis=0)
    return first * second


def block_lstm(x):
    state, weights, none = x[:, 0], sample("float32", (4, 8)), 0 * ONES
    inputs = swapped(x), state, state, weights, none, none, none, weights[0]
    return swapped(node("BlockLSTM", np.int64(4), *inputs)[-1])


def expanded(x, sizes):
    """`Tensor.expand`, as PyTorch exports it, where -1 keeps a size."""
    sizes = fx.stack(sizes)
    shape = node("BroadcastArgs", fx.shape(x), fx.where(fx.equal(sizes, -1), 1, sizes))[0]
    return fx.broadcast_to(x, shape)


def among_channels(x, back=lambda cells: node("DepthToSpace", cells, block_size=2)[0]):
    """The rows are the channels of an image, whose blocks are summed and then put back."""
    (cells,) = node("SpaceToDepth", fx.transpose(x, [1, 2, 0])[None], block_size=2)
    return fx.transpose(back(fx.cumsum(cells, axis=1))[0], [2, 0, 1])


def resized(x, axis, size):
    how = {"axis": axis, "mode": "linear", "coordinates": "asymmetric"}
    return node("fx.ResizeAxis", x, fx.cast(size, "int64"), np.float32(0.5), ONES, **how)[0]


def integer_product(a, b, a_zero=0):
    a, b, a_zero = (fx.cast(fx.abs(y) * 9, "uint8") for y in (a, b, a_zero))
    return node("fx.MatMulInteger", a, b, a_zero, np.uint8(1))[0]


def stump(x):
    first, children = np.int64([0]), np.int64([[-1, -1, -2, -2]])
    return node("fx.TreeEnsemble", x, [first], first, 0 * ONES[:1], children, W, combine="add")[0]


def first_replaced(x):
    return node("TensorScatterUpdate", x, [[0]], -x[-1:])[0]


def through_a_variable(x):
    variable = fx.Variable(0.0)
    with x.graph.control_dependencies([variable.assign(fx.sum(x), name="culprit")]):
        return x + variable.read()


SOUND = {
    "a product": lambda x: fx.relu(x @ W + ONES),
    "a softmax of each row": lambda x: fx.softmax(x),
    "a mean over another axis": lambda x: x - fx.mean(x, axis=1, keepdims=True),
    "another size as a number": lambda x: x / fx.cast(fx.shape(x), "float32")[1],
    "transposes": lambda x: swapped(fx.cumsum(swapped(x), axis=0)),
    "attention": lambda x: fx.softmax(fx.matmul(x, x, transpose_b=True)) @ x,
    "an einsum": lambda x: fx.einsum("bsd,btd->bst", x, x),
    "a fold with -1": lambda x: fx.reshape(fx.reshape(x, [-1, 2]) @ W, [-1, seq(x), 2]),
    "a fold by sizes": lambda x: fx.reshape(fx.reshape(x, [n(x) * seq(x), 2]) @ W, fx.shape(x)),
    "a fold behind time": lambda x: swapped(
        fx.reshape(fx.reshape(swapped(x), [-1, 2]) @ W, [seq(x), -1, 2])
    ),
    "a flat vector and back": lambda x: fx.reshape(fx.exp(fx.reshape(x, [-1])), fx.shape(x)),
    "sizes that are divided out": lambda x: fx.reshape(x, [n(x), fx.size(x) // n(x)]),
    "a flattening to a fixed size": lambda x: fx.softmax(fx.reshape(x, [-1, 8])),
    "zeros for each row": lambda x: x[:, 0] + fx.zeros([n(x), 2]),
    "a token for each row": lambda x: fx.concat([fx.tile(W[None], [n(x), 1, 1]), x], 1),
    "a broadcast": lambda x: fx.broadcast_to(W, [n(x), 2, 2]) @ fx.transpose(x, [0, 2, 1]),
    "positions in a row": lambda x: x * fx.cast(fx.arange(seq(x)), "float32")[:, None],
    "slices": lambda x: x[: n(x), None, ::-1, 1] + x[..., None, :, 0],
    "a lookup": lambda x: fx.gather(W, fx.argmax(x, axis=2)),
    "a gather in each row": lambda x: fx.gather(x, fx.argmax(x[..., 0], axis=1), batch_dims=1),
    "the best of each row": lambda x: fx.top_k(x, 1)[0],
    "padding": lambda x: fx.pad(x, [[0, 0], [1, 2], [0, 0]]),
    "a stack": lambda x: fx.sum(fx.stack([x, x * x]), axis=0),
    "a convolution": lambda x: fx.conv2d(x[:, None], sample("float32", (1, 2, 2, 3))),
    "a stored batch norm": lambda x: fx.batch_norm(x[:, None], ONES, ONES, ONES, ONES),
    "noise that is off": lambda x: x * fx.floor(1 + fx.random_uniform(fx.shape(x)) / 2),
    "a branch on a size": lambda x: fx.cond(seq(x) > 2, lambda: x * 2, lambda: -x),
    "a branch that is never taken": lambda x: fx.cond(False, lambda: x[::-1], lambda: x),
    "a map over the rows": lambda x: fx.map_fn(lambda row: row - fx.max(row), x),
    "a map over time": lambda x: swapped(fx.map_fn(fx.softmax, swapped(x))),
    "a map that reads a size": lambda x: fx.map_fn(lambda row: row / fx.cast(seq(x), "float32"), x),
    "a check of the least element": lambda x: checked(fx.min(x) > -99, x),
    "a check that none is NaN": lambda x: checked(~fx.any(fx.isnan(x)), x),
    "a check of every element": lambda x: checked(fx.all(x < 99), x),
    "a node that no result needs": lambda x: (fx.sum(x), x)[1],
    "a user's op of unknown rank": lambda x: doubled(fx.relu(doubled(x)) + 1) @ W + ONES,
    "a user's op that moves the rows": lambda x: swapped(declared(x)),
    "a variable that is read": lambda x: x * fx.Variable(2.0).read(),
    "a recurrent layer": recurrent,
    "Keras's layer norm": keras_layer_norm,
    "a dilated window": dilated,
    "two inputs through one model": twin_towers,
    "a fused LSTM": block_lstm,
    "an expansion": lambda x: x[:, :2] + expanded(fx.constant(W[None]), [n(x), -1, -1]),
    "an expansion to a size in doubt": lambda x: expanded(x[:, :2], [n(x), seq(x[:, 1:3]), 2]),
    "a slice to the largest integer": lambda x: x[: 2**31 - 1, 1:],
    "rows among the channels": among_channels,
    "a resize of another axis": lambda x: resized(x, 1, 2),
    "a product of integers": lambda x: integer_product(x, W, x[..., :1]),
    "a determinant": lambda x: node("fx.MatrixDeterminant", x[:, :2])[0],
    "a tree": lambda x: stump(x[:, 0]),
    "a scatter along time": lambda x: swapped(first_replaced(swapped(x))),
}

MIXING = {
    "a softmax": lambda x: fx.softmax(x[:, 0, 0], name="culprit"),
    "a mean": lambda x: x - fx.mean(x, axis=0, name="culprit"),
    "a maximum of everything": lambda x: x / fx.max(x, name="culprit"),
    "a running sum": lambda x: fx.cumsum(x, axis=0, name="culprit"),
    "a reversal": lambda x: node("ReverseV2", x, [0])[0],
    "a reversing slice": lambda x: x[::-1],
    "a roll": lambda x: node("Roll", x, 1, 0)[0],
    "the first row": lambda x: x - x[:1],
    "a shift": lambda x: fx.pad(x, [[1, 0], [0, 0], [0, 0]], name="culprit")[:-1],
    "a sort": lambda x: fx.top_k(x[:, 0, 0], n(x), name="culprit")[0],
    "a gather of rows": lambda x: fx.gather(x, fx.zeros([n(x)], dtype="int32"), name="culprit"),
    "the number of rows": lambda x: fx.divide(x, fx.cast(n(x), "float32"), name="culprit"),
    "the number of elements": lambda x: x * fx.cast(fx.size(x) // 3, "float32"),
    "the number of rows as a filler": lambda x: fx.full([n(x)], n(x), name="culprit"),
    "each row's position": lambda x: fx.arange(n(x), name="culprit"),
    "a table by position": lambda x: x[:, 0, 0] + fx.constant(ROWS[:, 0, 0])[: n(x)],
    "products of rows": lambda x: fx.matmul(x[:, 0], x[:, 0], transpose_b=True) @ x[:, 0],
    "a sum over rows in a product": lambda x: x[:, 0] @ (x[:, 0].T @ x[:, 0]),
    "an einsum": lambda x: fx.einsum("asd,bsd->as", x, x, name="culprit"),
    "a softmax after a transpose": lambda x: fx.softmax(x[:, 0].T, name="culprit").T,
    "a reshape for a transpose": lambda x: fx.reshape(swapped(x), fx.shape(x), name="culprit"),
    "a transpose for a reshape": lambda x: swapped(fx.reshape(x, [seq(x), -1, 2], name="culprit")),
    "a softmax while folded": lambda x: fx.reshape(
        fx.softmax(fx.reshape(x, [-1]), name="culprit"), fx.shape(x)
    ),
    "an unfold in the wrong order": lambda x: fx.sum(
        fx.reshape(fx.concat([x, -x], 0), [n(x), 2, -1], name="culprit"), axis=1
    ),
    "rows as pixels": lambda x: fx.max_pool(x[None], 2, 1, "SAME", name="culprit")[0],
    "a training batch norm": lambda x: node("FusedBatchNormV3", x[:, None], ONES, ONES, [], [])[0],
    "a branch on all rows": lambda x: fx.cond(
        fx.any(x > 1.5, name="culprit"), lambda: x, lambda: -x
    ),
    "a branch on their number": lambda x: fx.cond(n(x) > 3, lambda: x, lambda: -x, name="culprit"),
    "mixing in one branch": lambda x: fx.cond(seq(x) > 2, lambda: x[::-1], lambda: x),
    "a loop until all are small": lambda x: fx.while_loop(
        lambda x: fx.max(x, name="culprit") > 0.7, lambda x: x / 2, x
    ),
    "mixing in a later iteration": lambda x: fx.while_loop(
        lambda i, x: i < 2,
        lambda i, x: (i + 1, fx.cond(i > 0, lambda: fx.cumsum(x, 0, name="culprit"), lambda: x)),
        (0, x),
    )[1],
    "a recurrent state": lambda x: recurrent(x, lambda h: h - fx.mean(h, 0, name="culprit")),
    "a map that sees all rows": lambda x: fx.map_fn(lambda row: row - x[0], x),
    "a user's op on a mixed tensor": lambda x: doubled(x - fx.mean(x, name="culprit")),
    "a variable": through_a_variable,
    "an expansion of the first row": lambda x: expanded(x[:1], [n(x), -1, -1]),
    "a slice to a large integer": lambda x: fx.concat([x[:2], -x[2:]]),
    "channels that are unfolded wrongly": lambda x: among_channels(
        x,
        lambda cells: fx.reshape(
            fx.transpose(fx.reshape(cells, [-1, n(x), 4]), [0, 2, 1]), [1, 4, 2, -1]
        ),
    ),
    "a resize of the batch axis": lambda x: resized(x, 0, n(x)),
    "a product of integers over the rows": lambda x: (
        x[:, 0] @ fx.cast(integer_product(x[:, 0].T, x[:, 0]), "float32")
    ),
    "a determinant of rows": lambda x: node("fx.MatrixDeterminant", x[:, 0] @ x[:, 1].T)[0] * x,
    "a tree with rows for features": lambda x: x[:, 0] @ stump(x[:, 0].T),
    "a scatter of rows": first_replaced,
}


def alone_and_joined(body, shape):
    with fx.Graph() as graph, fx.Session(graph) as session:
        x = fx.placeholder("float32", shape)
        y = body(x)
        alone = [session.run(y, {x: request}) for request in REQUESTS]
        return alone, np.split(session.run(y, {x: ROWS}), [1, 4])


def agree(alone, joined):
    pairs = zip(alone, joined, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, atol=1e-4) for a, b in pairs)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SOUND)
async def test_a_sound_body_gives_each_request_what_it_would_get_alone(session, name, shape):
    x = fx.placeholder("float32", SHAPES[shape])
    y = fx.batched(SOUND[name], [x], len(ROWS), LONG)
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in REQUESTS))
    assert session.stats()["batch_sizes"] == {len(ROWS): 1}
    assert agree(alone_and_joined(SOUND[name], SHAPES[shape])[0], joined)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", MIXING)
def test_a_body_that_mixes_is_refused_by_name_and_adds_nothing(graph, name, shape):
    assert not agree(*alone_and_joined(MIXING[name], SHAPES[shape]))
    x = fx.placeholder("float32", SHAPES[shape])
    with refused("allow_mixing=True") as caught:
        fx.batched(MIXING[name], [x], name="model")
    error = caught.value
    assert (error.phase, len(graph.nodes)) == ("build", 1)
    assert error.node_name.startswith("model/body/")
    assert f"created at {Path(__file__).name}" in str(error)
    names = [
        x.name for x in fx.batched(MIXING[name], [x], allow_mixing=True).node.attrs["body"].nodes
    ]
    if any(name.endswith("culprit") for name in names):
        assert error.node_name.endswith("culprit")


@pytest.mark.parametrize(
    ("shape", "body", "saying"),
    [
        (["n"], lambda x: x * [1, 2], "lines up with the rows"),
        (["n", 1], lambda x: fx.squeeze(x), "name the axes to remove"),
        (["n", 3], lambda x: fx.reshape(x, [-1, 6]), "from one row to another"),
        (
            ["n", "d"],
            lambda x: fx.reshape(fx.softmax(fx.reshape(x, [-1, 4])), fx.shape(x)),
            "multiple",
        ),
        (["n", 2], lambda x: checked(fx.any(x > 0), x), "works along the batch axis"),
        (["n", 2], lambda x: x[x[:, 0] > 0], "works along the batch axis"),
        (["n", 2], lambda x: checked(fx.max(x) > 0, x), "works along the batch axis"),
        (["n", 2], lambda x: doubled(x.T).T, "only along the first axis"),
        (["n"], lambda x: (x, doubled(fx.softmax(x)).node), "works along the batch axis"),
        (None, fx.softmax, "has rank 1; give it a shape"),
        (["n", 2], lambda x: fx.softmax(doubled(x)), "has rank 1; give it a shape"),
    ],
)
def test_what_cannot_be_shown_to_be_sound_is_refused(graph, shape, body, saying):
    with refused(saying):
        fx.batched(body, [fx.placeholder("float32", shape)])


def test_what_a_step_may_feed_is_not_relied_on(graph):
    x, weights = fx.placeholder("float32", ["n", 2]), fx.placeholder("float32", [None, 2])
    axis, is_training = fx.placeholder("int32", []), fx.constant(False)
    with refused("lines up with the rows"):
        fx.batched(lambda x: x * weights, [x])
    with refused("is not fixed"):
        fx.batched(lambda x: raw("Cumsum")(x, axis), [x])
    with refused("works along the batch axis"):
        fx.batched(lambda x: fx.cond(is_training, lambda: x - fx.mean(x, 0), lambda: x), [x])


@pytest.mark.parametrize(
    "body",
    [
        lambda x: fx.mean(x, axis=1),
        lambda x: fx.mean(x[:, 1:], axis=1),
        lambda x: fx.mean(fx.concat([x, x], 1), axis=1),
        lambda x: fx.map_fn(fx.mean, x),
        lambda x: x / fx.sqrt(fx.cast(seq(x), "float32")),
        lambda x: x[:, -1],
        lambda x: x[:, [-1]],
        lambda x: x[:, seq(x) - 1],
        lambda x: x[:, ::-1],
        lambda x: fx.flip(x, 1),
        lambda x: resized(x, 1, 2),
    ],
)
def test_a_body_that_reads_how_far_it_was_padded_is_refused(graph, body):
    x = fx.placeholder("float32", ["n", "seq"])
    fx.batched(body, [x])
    with refused("whose length other requests set"):
        fx.batched(body, [x], pad={"seq": 0})


@pytest.mark.parametrize(
    "body",
    [
        lambda x: fx.sum(x, axis=1) / fx.sum(fx.cast(x != 0, "float32"), axis=1),
        lambda x: fx.mean(x, axis=2) + fx.cast(fx.arange(seq(x)), "float32"),
        lambda x: x[:, 0] / fx.cast(fx.shape(x), "float32")[2],
        lambda x: x[..., -1],
        lambda x: fx.ensure_shape(recurrent(x), x.shape),
    ],
)
async def test_a_body_that_ignores_its_padding_is_accepted(session, body):
    x, requests = fx.placeholder("float32", ["n", "seq", 2]), [ROWS[:1, :2], ROWS[1:2]]
    y = fx.batched(body, [x], 2, LONG, pad={"seq": 0})
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in requests))
    assert agree([session.run(body(x), {x: request}) for request in requests], joined)


def test_each_built_in_op_has_a_rule_or_is_known_to_work_across_rows():
    """A new op must be put in one group or the other. One with no rule is refused on rows."""
    across = """Bincount BroadcastArgs DynamicPartition DynamicStitch InvertPermutation L2Loss
    LinSpace ListDiff NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5 ParallelDynamicStitch ScatterNd Unique UniqueWithCounts
    Where Const NoOp Placeholder VariableCell fx.ParseSingleExample fx.RaggedCross fx.RaggedGather
    fx.RaggedRange fx.RaggedTensorToSparse fx.SparseBincount fx.SparseConcat fx.SparseFillEmptyRows
    fx.SparseReduceSum fx.SparseReorder fx.SparseReshape fx.SparseSegmentMean
    fx.SparseSegmentMeanWithNumSegments fx.SparseSegmentSqrtN fx.SparseSegmentSqrtNWithNumSegments
    fx.SparseSegmentSum fx.SparseSegmentSumWithNumSegments fx.SparseSlice
    fx.SparseTensorDenseMatMul fx.UnsortedSegmentJoin"""
    built_in = {name for name, op in REGISTRY.ops.items() if op.module is None}
    across += " fx.CTCGreedyDecoder fx.TensorStridedSliceUpdate fx.UniqueRows"
    across += " fx.DecodeCSV fx.StringFormat"
    across += " fx.Emit"  # It is refused in a batched body.
    # The numbers that a row gets from one of these depend on its place in the batch.
    built_in -= {name for name in built_in if name.startswith("fx.Stateless")}
    with_rules = {*RULES, *control.RULES, *ragged.PART_RULES, *IDENTITIES}
    assert built_in - with_rules == set(across.split()), (
        "give each new op a rule in kernels/mixing/axis_maps.py, or list it in `across` here"
    )
    assert with_rules <= built_in


def random_move(rng, x, rank):
    """One op, with random axes, on a tensor whose rows may be anywhere."""
    axis, other = rng.randrange(rank), rng.randrange(rank)
    sizes = fx.unstack(fx.shape(x))
    merged = [*sizes[:axis], -1, *sizes[axis + 2 :]]
    moves = [
        lambda: fx.transpose(x, rng.sample(range(rank), rank)),
        lambda: fx.reshape(x, merged),
        lambda: fx.reshape(x, rng.sample(sizes, rank)),
        lambda: fx.reshape(x, [*sizes[:axis], *rng.sample([2, -1], 2), *sizes[axis + 1 :]]),
        lambda: fx.cumsum(x, axis),
        lambda: x - fx.max(x, axis, keepdims=True),
        lambda: fx.sum(fx.stack([x, x * x], axis), other),
        lambda: fx.subtract(*fx.split(fx.concat([x, x * x], axis), 2, other)),
        lambda: fx.tile(x, [1 + (i == axis) for i in range(rank)]),
        lambda: x + fx.cast(sizes[axis], "float32"),
        lambda: x[(*[slice(None)] * axis, rng.choice([slice(None, None, -1), None]))],
    ]
    return rng.choice(moves)()


def test_no_random_body_that_is_accepted_mixes_rows():
    accepted = 0
    for seed in range(600):

        def body(x, seed=seed):
            rng, rows = random.Random(seed), n(x)
            for _ in range(rng.randint(1, 4)):
                x = random_move(rng, x, x.shape.rank or 1)
            return rng.choice([fx.reshape(x, [rows, -1]), fx.reshape(x, [-1, rows]).T])

        shape = list(SHAPES.values())[seed % 3]
        try:
            with fx.Graph():
                fx.batched(body, [fx.placeholder("float32", shape)])
            results = alone_and_joined(body, shape)
        except fx.InvalidArgumentError:
            continue
        accepted += 1
        assert agree(*results), seed
    assert accepted > 100


async def softmaxes(graph, *requests):
    async with fx.Session(graph) as session:
        steps = [session.run_async("scores", {"x": request}) for request in requests]
        return [
            x.astype(float).round(3).tolist() for x in await asyncio.gather(*steps)
        ], session.stats()


async def test_mixing_can_be_allowed_and_that_is_saved(graph, tmp_path):
    x = fx.placeholder("float32", ["n"], name="x")
    fx.batched(fx.softmax, [x], 4, LONG, allow_mixing=True, name="scores")
    graph.save(tmp_path / "graph.pb")
    for each in graph, fx.load(tmp_path / "graph.pb"):
        assert (await softmaxes(each, [0, 0], [0, 0]))[0] == [[0.25, 0.25]] * 2


async def test_a_saved_body_that_mixes_runs_for_one_whole_call_at_a_time(tmp_path):
    """The file is `fx.batched(fx.softmax, [x], 4, 600, name="scores")`, saved by release 0.1.0."""
    loaded = fx.load(Path(__file__).with_name("mixing_body.pb"))
    loaded.save(tmp_path / "again.pb")
    for each in loaded, fx.load(tmp_path / "again.pb"):
        results, stats = await softmaxes(each, [0, 0], [5, 5], [1] * 10)
        assert results == [[0.5, 0.5], [0.5, 0.5], [0.1] * 10]
        assert stats["batch_sizes"] == {2: 2, 10: 1}
