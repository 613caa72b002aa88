"""The digits example, against its real server, client, log file and compiled loops."""

import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import flowexec as fx

pytest.importorskip("aiohttp", reason="the example needs aiohttp, from the examples extra")
pytest.importorskip("sklearn", reason="the example needs scikit-learn, from the examples extra")

from sklearn.datasets import load_digits

import digits_service
from digits_service import UNKNOWN_ID, fit_model, in_batches, open_service, run_at_once
from step_log import read_log

IMAGES, LABELS = load_digits(return_X_y=True)
BATCHES = in_batches(range(len(IMAGES)))


@pytest.fixture(scope="module")
def model():
    return fit_model(IMAGES, LABELS)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "steps.jsonl"


@pytest.fixture
async def session(model, log):
    async with open_service(IMAGES, model, log) as session:
        yield session


def log_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("step-log")]


async def test_the_batch_dimension_survives_from_bytes_to_digits(session):
    tensors = map(session.graph.tensor, ["fetch:0", "pixels:0", "probabilities:0", "digits:0"])
    assert [f"{tensor.dtype}{tensor.shape}" for tensor in tensors] == [
        "uint8[batch, 64, 4]",
        "float32[batch, 64]",
        "float64[batch, 10]",
        "int64[batch]",
    ]


async def test_every_prediction_equals_scikit_learns(session, model):
    answers = await run_at_once(session.compile("digits", ["ids"]), BATCHES)
    digits = np.concatenate(answers)
    np.testing.assert_array_equal(digits, model.predict(IMAGES))
    assert np.mean(digits == LABELS) > 0.95  # Agreeing with a model that learnt nothing is easy.


async def test_no_prediction_is_near_enough_to_a_tie_for_rounding_to_decide_it(session, model):
    expected = model.predict_proba(IMAGES)
    answers = await run_at_once(session.compile("probabilities", ["ids"]), BATCHES)
    np.testing.assert_allclose(np.concatenate(answers), expected, rtol=0, atol=1e-12)
    runner_up, winner = np.sort(expected)[:, -2:].T
    assert np.min(winner - runner_up) > 1e-6


async def test_an_unknown_id_fails_its_own_step_and_names_the_node(session, model):
    recognise = session.compile("digits", ["ids"])
    before, error, after = await run_at_once(recognise, [[3, 1, 3], [2, UNKNOWN_ID], [1796]])
    assert isinstance(error, fx.NotFoundError)
    assert (error.node_name, error.phase) == ("fetch", "compute")
    assert "node 'fetch'" in str(error)
    assert f"no image has the id {UNKNOWN_ID}" in str(error)
    np.testing.assert_array_equal(before, model.predict(IMAGES[[3, 1, 3]]))
    np.testing.assert_array_equal(after, model.predict(IMAGES[[1796]]))


async def test_every_steps_id_is_logged_once(session, log):
    @fx.op(outputs=["id: int64[]"])
    def step_id():
        return fx.current_context().step_id

    with session.graph:
        recognise = session.compile([step_id(), "digits"], ["ids"])
    error, *answers = await run_at_once(recognise, [[UNKNOWN_ID], *BATCHES])

    expected = {int(step): list(ids) for (step, _), ids in zip(answers, BATCHES, strict=True)}
    expected[error.step_id] = [UNKNOWN_ID]
    assert len(expected) == len(BATCHES) + 1
    assert sorted(read_log(log)) == sorted(expected.items())


async def test_closing_the_session_ends_the_log_thread(session):
    await session.run_async("digits", {"ids": [0]})
    assert len(log_threads()) == 1
    await session.aclose()
    assert log_threads() == []


async def test_the_network_of_every_step_runs_as_compiled_code(session):
    recognise, trace = session.compile("digits", ["ids"]), fx.Trace()
    for batch in BATCHES:
        await recognise.run_async(batch, trace=trace)
    compiled = ["Cast Sub RealDiv", "MatMul AddV2 Relu", "MatMul", "AddV2 Softmax"]
    assert [[x.op for x in step.spans[-5:-1]] for step in trace.steps] == [compiled] * len(BATCHES)


async def test_the_demo_fails_if_a_prediction_differs(monkeypatch, log):
    serve_images = digits_service.serve_images
    corrupted = IMAGES.copy()
    corrupted[0] = IMAGES[1]
    monkeypatch.setattr(digits_service, "serve_images", lambda _: serve_images(corrupted))
    with pytest.raises(SystemExit, match="error: 1 of the predictions differ"):
        await digits_service.main(log)


def test_the_script_runs_cleanly_whatever_proxy_is_set(tmp_path):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It never listens, so any request through it would fail.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= dict.fromkeys(["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"], url)
        script = subprocess.run(
            [sys.executable, digits_service.__file__],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
    assert (script.returncode, script.stderr) == (0, "")
    assert "[batch, 10]" in script.stdout
    assert "1797 of 1797 predictions equal scikit-learn's" in script.stdout
    assert "images a second" in script.stdout
    assert "NotFoundError: node 'fetch'" in script.stdout
    assert f"the ids of {len(BATCHES) + 1} steps" in script.stdout
