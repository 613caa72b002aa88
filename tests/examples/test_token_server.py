"""The example that streams tokens, with a tiny model, under uvicorn, over loopback."""

import asyncio
import contextlib
import dataclasses
import json
import socket

import aiohttp
import pytest
import uvicorn

import flowexec as fx
from support.gates import Gate, until
from support.tiny_decoder import (
    CONFIG,
    END,
    logits_in_numpy,
    random_weights,
    reciting_weights,
    write_model,
)
from token_model import ModelError, open_model
from token_server import create_app


@contextlib.asynccontextmanager
async def serving(model, **limits):
    app = create_app(model, **limits)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession(url) as client:
                (await client.get("/stats")).close()
                yield client, app.state.generate.session
        finally:
            server.should_exit = True
            await task


async def next_event(response):
    kind, data = (await response.content.readuntil(b"\n\n")).decode().strip().splitlines()
    return kind.removeprefix("event: "), json.loads(data.removeprefix("data: "))


async def ask(client, prompt, **more):
    """Return the pieces of text, and the last event."""
    async with client.get("/generate", params={"prompt": prompt, **more}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        pieces = []
        while (event := await next_event(response))[0] == "message":
            pieces.append(event[1]["text"])
        assert not await response.read()
        return pieces, event


def continuation(prompt, count):
    ids, weights = list(prompt.encode()), random_weights()
    for _ in range(count):
        ids.append(int(logits_in_numpy(weights, CONFIG, ids)[-1].argmax()))
    return ids[-count:]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(write_model(tmp_path_factory.mktemp("model"), random_weights()))


def stalling(model, gate):
    """Return the model with a first token, and then a wait for the test."""

    @fx.function(inputs=["prompt: int64[n]", "max_tokens: int32[]"])
    def generate(prompt, max_tokens):
        return model.generate(gate(fx.emit(prompt[0]))[None], max_tokens)

    return dataclasses.replace(model, generate=generate)


@pytest.mark.parametrize("prompt", ["a", "tea for two"])
def test_the_cached_decoder_agrees_with_numpy_up_to_the_context_limit(model, prompt):
    expected = continuation(prompt, CONFIG["n_positions"] - len(prompt))
    assert len(set(expected)) > 3
    tokens = model.generate.stream(list(prompt.encode()), 1000)
    assert list(tokens) == expected
    assert tokens.result == {"tokens": len(expected), "has_ended": False}


async def test_concurrent_requests_get_their_own_text(model):
    prompts = [f"tea for {count}" for count in range(10)]
    async with serving(model) as (client, _):
        answers = await asyncio.gather(*(ask(client, x, max_tokens=12) for x in prompts))
    for prompt, (pieces, last) in zip(prompts, answers, strict=True):
        assert "".join(pieces) == bytes(continuation(prompt, 12)).decode(errors="replace")
        assert last == ("done", {"tokens": 12, "reason": "length"})


async def test_characters_stay_whole_and_line_breaks_stay_in_their_event(tmp_path):
    text = "é東\n\ndata: 😀\r\n\u2028!"
    model = open_model(write_model(tmp_path, reciting_weights([*text.encode(), END])))
    async with serving(model) as (client, _):
        last = "done", {"tokens": len(text.encode()), "reason": "end of text"}
        assert await ask(client, "a") == (list(text), last)
        assert (await ask(client, "a", max_tokens=4))[0] == ["é", "\ufffd"]


async def test_a_client_that_leaves_stops_its_step_whether_it_runs_or_waits(model):
    gate = Gate("coroutine")
    async with serving(stalling(model, gate), max_steps=1, max_queued=1) as (client, session):
        running = await client.get("/generate", params={"prompt": "a"})
        assert await next_event(running) == ("message", {"text": "a"})
        waiting = await client.get("/generate", params={"prompt": "b"})
        await until(lambda: session.stats()["queued"])
        assert await ask(client, "c") == ([], ("failure", {"code": "RESOURCE_EXHAUSTED"}))
        waiting.close()
        await until(lambda: not session.stats()["queued"])
        running.close()
        await gate.told
        await until(lambda: not session.stats()["running"])
    assert session.stats()["failures_by_code"] == {"CANCELLED": 2, "RESOURCE_EXHAUSTED": 1}


async def test_a_failure_is_the_last_event(model):
    gate = Gate("coroutine").fail(fx.UnavailableError("a secret"))
    async with serving(stalling(model, gate)) as (client, _):
        assert await ask(client, "a") == (["a"], ("failure", {"code": "UNAVAILABLE"}))


async def test_a_prompt_that_is_empty_or_too_long_is_refused(model):
    async with serving(model) as (client, _):
        async with client.get("/generate", params={"prompt": ""}) as response:
            assert response.status == 422
        async with client.get("/generate", params={"prompt": "a" * 48}) as response:
            assert response.status == 400
            assert "48 tokens, but must have 1 to 47" in await response.text()
        assert (await ask(client, "a" * 47, max_tokens=2**70))[1][1]["tokens"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation_function": "relu"}, "only 'gelu_new' is supported"),
        ({"n_head": None}, "must give n_head"),
        ({"n_layer": 3}, "lacks the weight 'h.2"),
        ({"n_embd": 12}, "do not fit its config.json"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        open_model(write_model(tmp_path, random_weights(), CONFIG | change))


def test_a_missing_file_is_named(tmp_path):
    (write_model(tmp_path, random_weights()) / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"cannot read .*tokenizer\.json"):
        open_model(tmp_path)
