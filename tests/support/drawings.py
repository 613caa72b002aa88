"""Graphs to draw, and a reader of the SVG that they give."""

import itertools
import random
import re
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

import flowexec as fx

SVG = "{http://www.w3.org/2000/svg}"
_NOTE = re.compile(r"[a-z ,]+: |for bytes and|a \+ marks")


@fx.op(inputs=["ids: int64[n]"], outputs=["rows: float32[n, 64]"])
async def lookup(ids):
    return np.ones((len(ids), 64))


def ranker():
    """A small graph with one of each thing that a drawing tells apart."""
    with fx.Graph() as g:
        ids = fx.placeholder("int64", ["batch"], name="ids")
        context = fx.placeholder("float32", ["batch", None], name="context")
        rows, mean = lookup(ids, name="rows"), fx.mean(context, axis=1, keepdims=True, name="mean")
        with fx.name_scope("model"), fx.device("GPU"):
            hidden = fx.tanh(rows @ np.ones((64, 32)) + mean, name="hidden")
        with g.control_dependencies([fx.no_op(name="gate")]):
            fx.softmax(hidden, name="scores")
        fx.concat([hidden, context], axis=1, name="features")
    return g


def layers(count, nodes_each):
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["batch", 8], name="x")
        for index in range(count):
            with fx.name_scope(f"layer{index}"):
                for _ in range(nodes_each):
                    x = fx.tanh(x)
    return g


def tangle(size, scopes, seed=0):
    """Each node adds two earlier ones, in any of the scopes, so that scopes form cycles."""
    rng = random.Random(seed)
    with fx.Graph() as g:
        tensors = [fx.placeholder("float32", ["batch", 8], name="x")]
        for index in range(size):
            tensors.append(fx.add(*rng.choices(tensors, k=2), name=f"{rng.choice(scopes)}n{index}"))
    return g


class Item(NamedTuple):
    texts: list[str]
    hover: list[str]
    element: ElementTree.Element


def items(drawing, kind):
    """Each "node", "edge" or "scope"."""
    page = ElementTree.fromstring(f"<div>{drawing._repr_html_()}</div>")
    return [
        Item([x.text for x in group.iter(f"{SVG}text")], group[0].text.split("\n"), group)
        for group in page.iter(f"{SVG}g")
        if group.get("class") == f"flowexec-{kind}"
    ]


def boxes(drawing):
    return {item.texts[0]: item for item in items(drawing, "node")}


def column(summary, title):
    """One column of a summary's text, by the names of the rows, which keep their indents."""
    header, *lines = str(summary).splitlines()
    lines = list(itertools.takewhile(lambda line: not _NOTE.match(line), lines))
    width = max(map(len, [header, *lines]))
    padded = [line.ljust(width) for line in [header, *lines]]
    # A column ends where every line has two spaces, but a row's indent is part of its name.
    used = "".join("x" if any(line[i] != " " for line in padded) else " " for i in range(width))
    spans = [match.span() for match in re.finditer(r"x( ?x)*", used)]
    titles, *rows = [[line[a:b].rstrip() for a, b in spans] for line in padded]
    place = [x.strip() for x in titles].index(title)
    return {row[0].removesuffix(" +"): row[place].strip() for row in rows}
