"""Drawings as Chromium sets them, with real fonts."""

import html
import itertools
import json
import re
import shutil
import subprocess

import pytest

import flowexec as fx
from support.drawings import layers, lookup, ranker

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")

FLAGS = [
    *["--headless", "--disable-gpu", "--no-sandbox", "--no-first-run", "--window-size=1400,1000"],
    *["--disable-background-networking", "--disable-component-update", "--disable-sync"],
    *["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"],
]
MEASURE = """<script>
const corners = x => (r => [r.left, r.top, r.right, r.bottom])(x.getBoundingClientRect());
const along = path => Array.from({length: path.getTotalLength() / 2}, (_, i) => {
  const point = path.getPointAtLength(2 * i).matrixTransform(path.getScreenCTM());
  return [point.x, point.y, point.x, point.y];
});
document.body.textContent = JSON.stringify([...document.querySelectorAll("svg")].map(svg => ({
  labels: [...svg.querySelectorAll("text")].map(x => ({
    text: x.firstChild.data,
    corners: corners(x),
    room: corners(x.closest(".flowexec-node")?.querySelector("rect") ?? svg),
    colour: getComputedStyle(x).fill,
  })),
  wires: [...svg.querySelectorAll(".flowexec-edge path[stroke]")].flatMap(along),
})));
</script>"""
DARK_THEME = "background:#111;color:rgb(220, 221, 222)"


def long_names():
    with fx.Graph() as g, fx.name_scope("W" * 60):
        x = fx.placeholder("float32", ["a_long_name_for_a_size"] * 4, name="M" * 60)
        fx.cond(fx.sum(x) > 0, lambda: x * 2, lambda: -x, name="choice")
    return g.show(expand=[g.nodes[-1]])


def timeline():
    g, trace = fx.Graph(), fx.Trace()
    with g, fx.Session(g) as session:
        session.run(fx.sum(lookup([1, 2], name="a_long_name_" * 6)), trace=trace)
    return trace


DRAWINGS = {
    "small": ranker,
    "long names": long_names,
    "collapsed": lambda: layers(3, 20).show(expand=["layer1"]),
    "timeline": timeline,
}


@pytest.fixture(scope="module")
def measurements(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    body = "".join(draw()._repr_html_() for draw in DRAWINGS.values())
    page = folder / "page.html"
    start = f'<!DOCTYPE html><meta charset="utf-8"><body style="{DARK_THEME}">'
    page.write_text(start + body + MEASURE, "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder}", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    found = json.loads(html.unescape(re.search(r"<body.*?>(\[.*\])", done.stdout)[1]))
    return dict(zip(DRAWINGS, found, strict=True))


@pytest.fixture(params=DRAWINGS)
def measured(request, measurements):
    drawing = measurements[request.param]
    assert len(drawing["labels"]) > 10
    assert all(x["corners"][2] > x["corners"][0] for x in drawing["labels"]), "there is no font"
    return drawing


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def holds(a, b):
    return a[0] - 1 <= b[0] and a[1] - 1 <= b[1] and a[2] + 1 >= b[2] and a[3] + 1 >= b[3]


def test_no_labels_overlap(measured):
    pairs = itertools.combinations(measured["labels"], 2)
    assert [(a["text"], b["text"]) for a, b in pairs if overlap(a["corners"], b["corners"])] == []


def test_each_label_is_inside_its_box_and_the_drawing(measured):
    assert [x["text"] for x in measured["labels"] if not holds(x["room"], x["corners"])] == []


@pytest.mark.parametrize("name", ["small", "long names", "collapsed"])
def test_no_edge_runs_through_a_label(measurements, name):
    labels, wires = measurements[name]["labels"], measurements[name]["wires"]
    assert wires
    assert [x["text"] for x in labels if any(overlap(x["corners"], at) for at in wires)] == []


def test_text_takes_the_themes_colour_except_on_a_solid_tag(measured):
    colours = {x["colour"] for x in measured["labels"] if x["text"] not in ("async", "GPU")}
    assert colours == {"rgb(220, 221, 222)"}
