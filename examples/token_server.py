"""Stream a language model's text as server-sent events.

    python examples/token_server.py [a model's name on the hub, or its folder]
    curl -N localhost:8000/generate -G --data-urlencode 'prompt=The meaning of life is'

Each `message` event has the next piece of text, as {"text": ...}. The last event is `done`, or
`failure` if the step failed. The model waits for a slow client, and stops when its client leaves.
"""

import argparse
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send
from tokenizers import CompiledTokenizer

import flowexec as fx
from token_model import DEFAULT_MODEL, Model, ModelError, open_model


class EventStream(StreamingResponse):
    """Starlette stops iterating when the client leaves, but does not close the generator."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-store"})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await super().__call__(scope, receive, send)


def event(kind: str, **fields: object) -> str:
    """JSON escapes every line break, so no text can end the event early."""
    return f"event: {kind}\ndata: {json.dumps(fields)}\n\n"


async def events_of(
    tokens: fx.AsyncStream, tokenizer: CompiledTokenizer
) -> AsyncGenerator[str, None]:
    # A character may span tokens, so the decoder holds text back until that is complete.
    decoder, held = tokenizer.decode_stream(), []
    try:
        async with tokens:
            async for token in tokens:
                held.append(int(token))
                if (text := decoder.step(held[-1])) is not None:
                    held.clear()
                    yield event("message", text=text)
    except fx.OpError as error:
        # The error's text quotes the source, so it goes to the log and not to the client.
        logging.getLogger("tokens").warning(error)
        yield event("failure", code=error.code.name)
        return
    if held:  # The last character is incomplete, and becomes U+FFFD.
        yield event("message", text=tokenizer.decode(held, skip_special_tokens=False))
    reason = "end of text" if tokens.result["has_ended"] else "length"
    yield event("done", tokens=int(tokens.result["tokens"]), reason=reason)


def create_app(model: Model, max_steps: int = 4, max_queued: int = 32) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with model.generate.with_options(
            max_steps=max_steps, max_queued=max_queued
        ) as served:
            served.warm_up()
            app.state.generate = served
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/generate")
    async def generate(
        prompt: Annotated[str, Query(min_length=1)],
        max_tokens: Annotated[int, Query(ge=1)] = 100,
        timeout: Annotated[float, Query(gt=0, le=600)] = 60,
    ) -> EventStream:
        ids = model.tokenizer.encode(prompt).ids
        if not 0 < len(ids) < model.context:
            reason = f"the prompt has {len(ids)} tokens, but must have 1 to {model.context - 1}"
            raise HTTPException(HTTPStatus.BAD_REQUEST, reason)
        limit = min(max_tokens, model.context)
        tokens = app.state.generate.stream_async(ids, limit, timeout=timeout)
        return EventStream(events_of(tokens, model.tokenizer))

    @app.get("/stats")
    async def stats() -> dict[str, Any]:
        return dict(app.state.generate.session.stats())

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Stream a GPT-2 model's text.")
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a folder, or a hub name")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    try:
        uvicorn.run(create_app(open_model(arguments.model)), port=arguments.port)
    except ModelError as error:
        parser.exit(1, f"{error}\n")
