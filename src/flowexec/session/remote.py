"""Connect a session to a cluster, and declare what it needs from one.

The `cluster` package lies in a layer above this one, since its workers open sessions. So it is
imported only when a session is given a cluster.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

from flowexec.core.errors import missing_extra
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.executable import Executable
from flowexec.session.feeds import FeedChecker
from flowexec.session.setup import Fusion


class Remote(Protocol):
    """The counterpart of an `Executable` whose plan and kernels are on a cluster's workers."""

    feeds: FeedChecker

    async def run(
        self,
        values: Collection[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> list[Array]: ...

    def copied(self, values: Iterable[Any]) -> list[Array]: ...

    def explain(self) -> str: ...


Runnable: TypeAlias = Executable | Remote


class Cluster(Protocol):
    """A session's connection to a cluster, which `cluster.link.Link` implements."""

    def plan(
        self, fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor], fusion: Fusion
    ) -> Remote: ...

    def check_may_block(self, instead: str) -> None: ...

    def refuse_variables(self) -> NoReturn: ...

    async def close(self, is_awaited: bool) -> None: ...


def connect(session: Any, client: object, may_rerun: bool, for_workers: dict[str, Any]) -> Cluster:
    """Return the connection that runs a session's steps on a cluster.

    `for_workers` has the keywords for the sessions that the workers open.
    """
    try:
        from flowexec.cluster.link import Link
    except ImportError as error:
        raise missing_extra("cluster", "Dask", error) from None
    return Link(session, client, may_rerun, for_workers)
