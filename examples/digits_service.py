"""Recognise handwritten digits that lie behind an HTTP server, many batches at once.

    ids -> log the step -> fetch over HTTP -> decode -> normalise -> network -> digits
           (a thread)      (a coroutine)      (a view)  (compiled loops and matmuls)

Run it with `make demo`. It exits with an error unless every prediction equals scikit-learn's.
"""

import asyncio
import contextlib
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import flowexec as fx
from digits_store import serve_images
from step_log import log_step, read_log

BATCH_SIZE = 32
UNKNOWN_ID = 9999

Images = NDArray[np.float64]
Integers = NDArray[np.int64]


@fx.op(inputs=["ids: int64[n]"], outputs=["raw: uint8[n, 64, 4]"])
async def fetch_images(ids: Integers, *, client: aiohttp.ClientSession) -> NDArray[np.uint8]:
    """Each image is 64 pixels of 4 bytes. Other steps run while this one waits."""
    async with client.get("/images", params={"id": ids.tolist()}) as response:
        if response.status == HTTPStatus.NOT_FOUND:
            raise fx.NotFoundError(await response.text())
        response.raise_for_status()
        return np.frombuffer(await response.read(), np.uint8).reshape(len(ids), 64, 4)


def fit_model(images: Images, labels: Integers) -> Pipeline:
    network = MLPClassifier([32], learning_rate_init=0.01, max_iter=500, random_state=0)
    return make_pipeline(StandardScaler(), network).fit(images, labels)


def dense(x: fx.Tensor, network: MLPClassifier, layer: int) -> fx.Tensor:
    with fx.name_scope(f"layer{layer}"):
        weights = fx.constant(network.coefs_[layer], name="weights")
        bias = fx.constant(network.intercepts_[layer], name="bias")
        return x @ weights + bias


def build_graph(model: Pipeline, client: aiohttp.ClientSession, log: Path) -> fx.Graph:
    scaler, network = model
    with fx.Graph() as graph:
        ids = fx.placeholder("int64", ["batch"], name="ids")
        logged = log_step(ids, path=str(log), name="log")
        raw = fetch_images(logged, client=client, name="fetch")
        pixels = fx.bitcast(raw, "float32", name="pixels")
        with fx.name_scope("normalise"):
            # In float64, as scikit-learn computes, so rounding is too small to change a digit.
            features = (fx.cast(pixels, "float64") - scaler.mean_) / scaler.scale_
        hidden = fx.relu(dense(features, network, layer=0), name="hidden")
        probabilities = fx.softmax(dense(hidden, network, layer=1), name="probabilities")
        fx.argmax(probabilities, axis=1, name="digits")
    return graph


@contextlib.asynccontextmanager
async def open_service(images: Images, model: Pipeline, log: Path) -> AsyncIterator[fx.Session]:
    """Start the image server, a client of it, and a session of the graph that uses the client."""
    async with (
        serve_images(images) as url,
        aiohttp.ClientSession(url, trust_env=False) as client,  # No proxy for loopback.
        fx.Session(build_graph(model, client, log)) as session,
    ):
        yield session


def in_batches(ids: range) -> list[range]:
    return [ids[start : start + BATCH_SIZE] for start in range(0, len(ids), BATCH_SIZE)]


async def run_at_once(function: fx.CompiledFunction, batches: Sequence[Sequence[int]]) -> list[Any]:
    """A step for each batch, all in flight together. Each gives its result, or else its error."""
    steps = [function.run_async(batch) for batch in batches]
    return await asyncio.gather(*steps, return_exceptions=True)


async def main(log: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    print(f"Training a small network on {len(images):,} images with scikit-learn ...\n", flush=True)
    model = fit_model(images, labels)
    batches = in_batches(range(len(images)))

    async with open_service(images, model, log) as session:
        print(f"Shapes, inferred before anything runs:\n\n{session.graph.summary()}\n")
        recognise = session.compile("digits", inputs=["ids"], timeout=30)
        started = time.perf_counter()
        refusal, *answers = await run_at_once(recognise, [[UNKNOWN_ID], *batches])
        seconds = time.perf_counter() - started

    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    agreed = np.count_nonzero(np.concatenate(answers) == model.predict(images))

    print(f"{agreed} of {len(images)} predictions equal scikit-learn's.")
    print(f"{len(batches)} steps at once: {len(images) / seconds:,.0f} images a second.\n")
    print(f"One more step asked for the id {UNKNOWN_ID}, and failed alone:\n")
    print(f"{type(refusal).__name__}: {refusal}\n")
    print(f"The log holds the ids of {len(read_log(log))} steps.")

    if agreed != len(images):
        sys.exit(f"error: {len(images) - agreed} of the predictions differ from scikit-learn's")
    if not isinstance(refusal, fx.NotFoundError):
        sys.exit(f"error: the id {UNKNOWN_ID} should have given a NotFoundError")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory, "steps.jsonl")))
