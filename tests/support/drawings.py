"""Graphs to draw, and a reader of the SVG that they give."""

import random
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

import flowexec as fx

SVG = "{http://www.w3.org/2000/svg}"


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
    return [
        Item([x.text for x in group.iter(f"{SVG}text")], group[0].text.split("\n"), group)
        for group in ElementTree.fromstring(drawing._repr_html_()).iter(f"{SVG}g")
        if group.get("class") == f"flowexec-{kind}"
    ]


def boxes(drawing):
    return {item.texts[0]: item for item in items(drawing, "node")}
