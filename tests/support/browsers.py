"""The system's Chromium, driven by Playwright and kept on this machine.

A test module takes the fixture with `from support.browsers import browser`, and opens pages with
`new_tab`. Playwright's blocking API keeps an event loop running on the main thread for as long as
the browser lives. So the fixture ends with its module, and that module can hold no async test.
"""

import contextlib
import re
import shutil
from dataclasses import dataclass, field
from typing import Any

import pytest

_FLAGS = [
    *["--disable-gpu", "--disable-quic", "--no-proxy-server"],
    # This also stops what no route sees: WebSockets, and the browser's own requests.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NOT_LOOPBACK = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
_TIMEOUT_MS = 90_000


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the test extra")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        # Headless Chromium hides scroll bars by default, though they take room in a real window.
        launched = playwright.chromium.launch(
            executable_path=chromium, args=_FLAGS, ignore_default_args=["--hide-scrollbars"]
        )
        with contextlib.closing(launched):
            yield launched


@dataclass
class Tab:
    """A Playwright page, with the URLs that it was refused and its uncaught script errors."""

    page: Any
    refused: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@contextlib.contextmanager
def new_tab(browser, *, width=1200, height=900, system_theme="light"):
    """Open a blank page that shares no state with others, and can reach only 127.0.0.1."""
    context = browser.new_context(
        viewport={"width": width, "height": height}, color_scheme=system_theme
    )
    with contextlib.closing(context):
        context.set_default_timeout(_TIMEOUT_MS)
        tab = Tab(context.new_page())

        def refuse(route):
            tab.refused.append(route.request.url)
            route.abort()

        context.route(_NOT_LOOPBACK, refuse)
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        yield tab
