"""The protocol through which generated code reports each node, when a step is traced or checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from flowexec.core.types.dtypes import Array


class Watch(Protocol):
    """Of one run of one plan."""

    def begin(self, nodes: Sequence[Any], inputs: Sequence[Array], main: Any = None) -> Any:
        """A node, or those of a fused piece, are about to run. Gives what `end` must be given.

        `main` is the one among them that does the work, if there is one.
        """

    def end(self, begun: Any, outputs: Sequence[Array]) -> None:
        """May raise, to fail the node."""

    def inside(self, begun: Any, plan: Any) -> Watch:
        """The watch of one run of a subgraph, whose node has begun."""
