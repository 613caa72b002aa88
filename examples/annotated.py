"""A program with type annotations throughout. It passes `mypy --strict`."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import flowexec as fx


@fx.op(inputs=["ids: int64[n]"], outputs=["rows: float32[n, 2]"], retries=1, batch=fx.Batch(8))
async def lookup(ids: np.ndarray) -> np.ndarray:
    return np.stack([ids, -ids], axis=1)


def doubled_length(c: fx.InferenceContext) -> None:
    length: fx.Dim = c.input(0).with_rank(2)[0]
    c.set_output(0, [None if length is None else 2 * length, 2])


twice: fx.OpBuilder = fx.register_op(
    "Twice", inputs=["x: float32"], outputs=["y: float32"], shape_fn=doubled_length
)


@fx.register_kernel("Twice")
class Twice(fx.AsyncOpKernel):
    def compute_async(self, ctx: fx.ComputeContext, done: Callable[[], None]) -> None:
        ctx.set_output(0, np.tile(ctx.input(0), [2, 1]))
        done()


def features(ids: fx.Tensor) -> fx.Tensor:
    return twice(lookup(ids))


def score(rows: fx.TensorLike) -> fx.Tensor:
    narrow = fx.cast(fx.relu(rows) * 2 + 1, "bfloat16")
    return fx.cast(fx.sum(narrow, axis=1), "float32", name="scores")


@fx.function(inputs=["ids: int64[batch]", "bonus: float32[]"])
def rank(ids: fx.Tensor, bonus: fx.TensorLike = 0) -> fx.Tensor:
    return score(features(ids)) + bonus


@fx.function(inputs=["ids: int64[batch]"])
def report(ids: fx.Tensor) -> dict[str, fx.Tensor]:
    return {"plain": rank(ids), "raised": rank(bonus=1, ids=ids)}


def run_function(ids: list[int]) -> np.ndarray:
    with report.with_options(max_steps=4) as served:
        served.warm_up()
        return served(ids, timeout=30)["raised"]


def run_once(session: fx.Session, scores: fx.Tensor) -> np.ndarray:
    return session.run(scores, {"ids": [1, 2]}, timeout=30)


def run_compiled(session: fx.Session, scores: fx.Tensor) -> np.ndarray:
    return session.compile(scores, inputs=["ids"])([1])


async def serve(graph: fx.Graph) -> fx.Stats:
    async with fx.Session(graph) as session:
        f: fx.CompiledFunction = session.compile({"scores": "scores"}, inputs=["ids"])
        trace = fx.Trace()
        assert (await f.run_async([3], trace=trace))["scores"].tolist() == [8, 8]
        assert "Twice" in {span.op for span in trace.spans}
        async with f.map_async([[1], [2], [3]], progress=True) as results:
            assert [result["scores"][0] async for result in results] == [4, 6, 8]
        return session.stats()


def main() -> None:
    assert run_function([1]).tolist() == [5, 5]
    with fx.Graph() as graph:
        ids = fx.placeholder("int64", ["batch"], name="ids")
        scores = score(features(ids))
    assert str(scores.shape) == "[2*batch]"
    with fx.Session(graph) as session:
        assert run_once(session, scores).tolist() == [4, 6, 4, 6]
        assert run_compiled(session, scores).tolist() == [4, 4]
        try:
            session.run(scores, {ids: [0.5]})
        except fx.OpError as error:
            print(error.code.name, "in phase", error.phase)
    with tempfile.TemporaryDirectory() as folder:
        graph.show().save(Path(folder, "graph.svg"))
        graph.save(Path(folder, "graph.pb"))
        loaded = fx.load(Path(folder, "graph.pb"))
    assert "scores" in loaded.to_networkx()
    assert asyncio.run(serve(loaded))["steps"] == 4


if __name__ == "__main__":
    main()
