"""The one place where a lower layer reaches a higher one. Each import waits until it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowexec.display.summary import Summary
    from flowexec.graph.graph import Graph


def summary(graph: Graph) -> Summary:
    from flowexec.display.summary import Summary

    return Summary(graph)
