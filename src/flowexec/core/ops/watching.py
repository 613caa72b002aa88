"""This module defines how generated code reports each node when a step is traced or checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from flowexec.core.types.dtypes import Array


class Watch(Protocol):
    """An observer of one run of one plan."""

    def begin(self, nodes: Sequence[Any], inputs: Sequence[Array], main: Any = None) -> Any:
        """Report that a node or a fused group is about to run, and return a token for `end`.

        `main` is the node that does most of the group's work, if there is one.
        """

    def end(self, begun: Any, outputs: Sequence[Array]) -> None:
        """Report the outputs of the nodes that `begun` stands for. This may raise, to fail them."""

    def inside(self, begun: Any, plan: Any) -> Watch:
        """Return the watch for one run of a subgraph of the node that `begun` stands for."""
