"""A graph as one HTML page that needs no other file."""

from __future__ import annotations

import html
from collections.abc import Iterable

from flowexec.display.drawing import Drawing
from flowexec.display.summary import summary
from flowexec.display.wording import printable
from flowexec.graph.graph import Graph

_STYLE = """
:root { color-scheme: light dark }
body { font: 14px system-ui, sans-serif; margin: 1.5em }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1.1em; margin-top: 1.5em }
table { border-collapse: collapse; font: 12px ui-monospace, monospace }
th, td { padding: .25em .8em; border-bottom: 1px solid #8884; vertical-align: top }
td { max-width: 26vw; overflow-wrap: break-word }
"""


def page(graph: Graph, title: str, expand: Iterable[str] = ()) -> str:
    """The drawing, and below it the table with every row. Write it as UTF-8."""
    heading = html.escape(printable(title))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{heading}</title><style>{_STYLE}</style></head>\n<body><h1>{heading}</h1>\n"
        f"{Drawing(graph, expand=expand)._repr_html_()}\n<h2>Nodes</h2>\n"
        f"{summary(graph, {}, most_nodes=None)._repr_html_()}\n</body></html>\n"
    )
