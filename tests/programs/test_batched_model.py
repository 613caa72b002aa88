"""A TensorFlow 1 model behind an async lookup, serving many callers in batches."""

import asyncio

import numpy as np
import pytest

import flowexec as fx

# scores = relu(features @ w), doubled if asked. `labels` is left over from training.
MODEL = b"""
node { name: "features" op: "Placeholder"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { dim { size: -1 } dim { size: 2 } } } } }
node { name: "doubled" op: "Placeholder" attr { key: "dtype" value { type: DT_BOOL } } }
node { name: "labels" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "w" op: "Const"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "value" value { tensor {
    dtype: DT_FLOAT tensor_shape { dim { size: 2 } dim { size: 2 } }
    float_val: [1, 2, 3, -1] } } } }
node { name: "dense" op: "MatMul" input: "features" input: "w" }
node { name: "cond/Switch" op: "Switch" input: "dense" input: "doubled" }
node { name: "cond/twice" op: "Add" input: "cond/Switch:1" input: "cond/Switch:1" }
node { name: "cond/Merge" op: "Merge" input: "cond/Switch" input: "cond/twice" }
node { name: "scores" op: "Relu" input: "cond/Merge" }
node { name: "loss" op: "SquaredDifference" input: "scores" input: "labels" }
"""
BATCH = 4
UNKNOWN, ON_A_DEAD_SHARD, ON_A_STUCK_SHARD = 404, 503, 504


@fx.op(
    inputs=["users: int64[n]"],
    outputs=["features: float32[n, 2]"],
    pure=True,
    limit=2,
    fallback=lambda users: np.ones((len(users), 2)),
    fallback_on=ConnectionError,
)
async def features_of(users):
    await asyncio.sleep(0)
    if UNKNOWN in users:
        raise fx.NotFoundError("no such user")
    if ON_A_DEAD_SHARD in users:
        raise ConnectionError("the shard is down")
    if ON_A_STUCK_SHARD in users:
        await asyncio.Event().wait()
    return np.stack([users, np.full_like(users, 5)], axis=1)


def scores_of(*users):
    return [[2 * (user + 15), 2 * max(2 * user - 5, 0)] for user in users]


def build():
    def score(users):
        inputs = {"features": features_of(users, name="lookup"), "doubled": True}
        return fx.import_graph_def(MODEL, input_map=inputs, prefix="model").tensor("model/scores")

    with fx.Graph() as graph:
        users = fx.placeholder("int64", ["batch"], name="users")
        # With so long a wait, a batch runs only once it is full.
        fx.batched(score, users, max_size=BATCH, max_wait=600, name="scores")
    return graph


@pytest.fixture(params=["built", "saved and loaded"])
async def service(request, tmp_path):
    graph = build()
    if request.param == "saved and loaded":
        graph.save(tmp_path / "service.pb")
        graph = fx.load(tmp_path / "service.pb")
    assert str(graph.tensor("scores").shape) == "[batch, 2]"
    async with fx.Session(graph) as session:
        yield session


async def ask(service, *requests, timeout=60):
    # Calls that wait for a plan may be overtaken, which would change who shares a batch.
    score = service.compile("scores", ["users"])
    steps = [score.run_async(users, timeout=timeout) for users in requests]
    answers = await asyncio.gather(*steps, return_exceptions=True)
    return [x if isinstance(x, Exception) else x.tolist() for x in answers]


async def test_each_caller_gets_its_own_rows(service):
    requests = [[user, user + 100] for user in range(40)]
    assert await ask(service, *requests) == [scores_of(*users) for users in requests]
    stats = service.stats()
    assert (stats["steps"], stats["failures"], stats["batch_sizes"]) == (40, 0, {BATCH: 20})


async def test_a_bad_request_fails_alone(service):
    first, unknown, malformed, *others = await ask(service, [1], [UNKNOWN], [0.5], [2], [3])
    assert [first, *others] == [scores_of(1), scores_of(2), scores_of(3)]
    assert (unknown.code, unknown.node_name) == (fx.Code.NOT_FOUND, "scores/body/lookup")
    assert (malformed.phase, malformed.node_name) == ("feed", "users")
    assert service.stats()["failures_by_code"] == {"NOT_FOUND": 1, "INVALID_ARGUMENT": 1}


async def test_an_outage_gives_its_whole_batch_the_fallback(service):
    answers = await ask(service, [1, 2, 3], [ON_A_DEAD_SHARD], [4, 5, 6, 7])
    assert answers == [[[8, 2]] * 3, [[8, 2]], scores_of(4, 5, 6, 7)]
    assert service.stats()["fallbacks"] == 1


async def test_requests_that_miss_their_deadline_give_back_their_slots(service):
    stuck = [ON_A_STUCK_SHARD] * BATCH
    late = await ask(service, stuck, stuck, timeout=0.2)
    assert [type(error) for error in late] == [fx.DeadlineExceededError] * 2
    assert await ask(service, [1, 2, 3, 4]) == [scores_of(1, 2, 3, 4)]
    assert service.stats()["failures_by_code"] == {"DEADLINE_EXCEEDED": 2}
