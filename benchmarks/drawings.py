"""The time to draw a model of 5,000 nodes, for a notebook and as the page of `flowexec inspect`."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from rows import Row
from timing import seconds_to

import flowexec as fx

_BLOCKS, _ROUNDS, _BOUND = 500, 5, 2.0


def _model() -> fx.Graph:
    """Each block has ten nodes besides its weights, and a width of its own, so none repeats."""
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", 4], name="x")
        for index in range(_BLOCKS):
            with fx.name_scope(f"stage{index // 25}/block{index % 25}"):
                with fx.name_scope("up"):
                    y = fx.relu(x @ np.ones((4, 8 + index)) + np.ones(8 + index))
                with fx.name_scope("down"):
                    y = x + (y @ np.ones((8 + index, 4)) + np.ones(4))
                with fx.name_scope("norm"):
                    x = y * fx.rsqrt(fx.mean(y * y, axis=1, keepdims=True))
    return graph


def drawings() -> Iterator[Row]:
    graph = _model()

    def row(work: str, times: Iterator[float]) -> Row:
        return Row(f"5,000 nodes: {work}", statistics.median(times), "the bound", _BOUND, 1)

    yield row("a notebook's drawing", (seconds_to(graph._repr_html_) for _ in range(_ROUNDS)))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        path = Path(folder, "model.html")

        def write() -> None:
            graph.show().explore().save(path)

        def seconds_to_open() -> float:
            """Return the time from asking a new tab for the page until it has been painted."""
            with browser.new_page() as page:
                start = time.perf_counter()
                page.goto(path.as_uri())
                page.wait_for_selector("#scene[transform]")
                page.screenshot()
                return time.perf_counter() - start

        yield row("writing the page", (seconds_to(write) for _ in range(_ROUNDS)))
        yield row("opening it in Chromium", (seconds_to_open() for _ in range(_ROUNDS)))
        browser.close()
