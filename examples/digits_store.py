"""The service that the digits example waits for: images in SQLite, behind HTTP on loopback."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator

import numpy as np
from aiohttp import web
from numpy.typing import NDArray


@contextlib.asynccontextmanager
async def serve_images(images: NDArray[np.float64]) -> AsyncIterator[str]:
    """Serve each row of `images` under its index, and yield the server's URL.

    `GET /images?id=3&id=1` answers with those images' float32 pixels as raw bytes, or with 404.
    """
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE images (id INTEGER PRIMARY KEY, pixels BLOB NOT NULL)")
        blobs = (image.tobytes() for image in images.astype(np.float32))
        database.executemany("INSERT INTO images VALUES (?, ?)", enumerate(blobs))

        def read(image_id: str) -> bytes:
            row = database.execute("SELECT pixels FROM images WHERE id = ?", [image_id]).fetchone()
            if row is None:
                raise web.HTTPNotFound(text=f"no image has the id {image_id}")
            return bytes(row[0])

        async def get_images(request: web.Request) -> web.Response:
            return web.Response(body=b"".join(map(read, request.query.getall("id", []))))

        app = web.Application()
        app.router.add_get("/images", get_images)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port=0).start()
            host, port = runner.addresses[0]
            yield f"http://{host}:{port}"
        finally:
            await runner.cleanup()
