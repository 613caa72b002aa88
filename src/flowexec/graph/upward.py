"""The one place where a lower layer reaches a higher one. Each import waits until it is used."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowexec.display.summary import Summary
    from flowexec.graph.graph import Graph


def summary(graph: Graph) -> Summary:
    from flowexec.display.summary import Summary

    return Summary(graph)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    from flowexec.formats import saving

    saving.save(graph, path)
