"""Pages from a flaky server, streamed through worker processes with retries."""

import os

import pytest

import flowexec as fx
from support.clusters import local_cluster

PAGES = range(12)
GONE = 5
RETRIES = 2
# Each odd page needs one retry, and the page that is gone uses up all of its own.
RETRIED = sum(RETRIES if page == GONE else page % 2 for page in PAGES)


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def crawler(client, tmp_path):
    """A session, and a function from a page to its size and the process that fetched it."""

    @fx.op(
        inputs=["page: int32[]"],
        outputs=["size: int32[]", "process: int64[]"],
        retries=RETRIES,
        retry_on=ConnectionError,
    )
    async def fetch(page):
        visited = fx.current_context().resources["visits"] / str(page)
        is_first_visit = not visited.exists()
        visited.touch()
        if page == GONE or (page % 2 and is_first_visit):
            raise ConnectionResetError(f"page {page} hung up")
        return 100 * page, os.getpid()

    with fx.Graph() as graph:
        page = fx.placeholder("int32", [])
        size, process = fetch(page, name="fetch")
    with fx.Session(graph, cluster=client, resources={"visits": tmp_path}) as session:
        yield session, session.compile({"size": size + 1, "process": process}, inputs=[page])


def check(results, stats):
    error = results.pop(GONE)
    assert (error.item_index, error.node_name, error.code) == (GONE, "fetch", fx.Code.UNKNOWN)
    assert repr(error.__cause__) == "ConnectionResetError('page 5 hung up')"
    assert [x["size"] for x in results] == [100 * page + 1 for page in PAGES if page != GONE]
    assert os.getpid() not in [x["process"] for x in results]
    assert (stats["steps"], stats["running"], stats["retries"]) == (len(PAGES), 0, RETRIED)
    assert stats["failures_by_code"] == {"UNKNOWN": 1}


def test_a_blocking_stream_goes_on_past_the_page_that_is_gone(crawler):
    session, crawl = crawler
    check(list(crawl.map(PAGES, return_exceptions=True)), session.stats())


async def test_an_awaited_stream_does_so_too(crawler):
    session, crawl = crawler

    async def pages():
        for page in PAGES:
            yield page

    check([x async for x in crawl.map_async(pages(), return_exceptions=True)], session.stats())


def test_otherwise_a_stream_ends_at_that_page(crawler):
    _, crawl = crawler
    results = crawl.map(PAGES)
    assert [next(results)["size"] for _ in range(GONE)] == [1, 101, 201, 301, 401]
    with pytest.raises(fx.UnknownError, match="page 5 hung up") as caught:
        next(results)
    assert caught.value.item_index == GONE
