"""Outputs as a real JupyterLab shows them, trusted or not, and as nbconvert exports them.

The system's theme is always the opposite of the page's, so an output must follow the page.
"""

import base64
import contextlib
import itertools
import json
import os
import re
import secrets
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import flowexec as fx
from flowexec.display.picture import Picture
from flowexec.display.table import Table
from support.browsers import browser, new_tab  # noqa: F401
from support.exported import residual_net

pytest.importorskip("jupyterlab", reason="needs jupyterlab, from the test extra")
nbformat = pytest.importorskip("nbformat", reason="needs nbformat, from the notebooks extra")

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = "<b>$é$&"
LONG_NAME = MARKUP + "n" * 200
WIDE_ROW = [MARKUP, *["float32[batch,  8]"] * 16]
LONG_CELL = "an input, " * 30

OPPOSITE = {"light": "dark", "dark": "light"}
VIEWS = list(itertools.product(["untrusted", "trusted", "exported"], OPPOSITE))
PICTURES = ["drawing", "function", "timeline", "wide picture"]
OUTPUTS = [*PICTURES, "wide table", "summary", "tensor"]

SERVER_FLAGS = [
    *["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"],
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--LabApp.notebook_starts_kernel=False",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--ServerApp.terminals_enabled=False",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise the cells that are out of view are not laid out.
    "notebook-extension/tracker": {"windowingMode": "none"},
}

RUN_COMMAND = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
HAS_THEME = """name => document.body.dataset.jpThemeName === name
  && !document.getElementById("jupyterlab-splash")"""
MEASURE = """async output => {
  const all = selector => [...output.querySelectorAll(selector)];
  const box = x => x.getBoundingClientRect();
  await Promise.all(all("img").map(x => x.decode()));

  const texts = [], walker = document.createTreeWalker(output, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, range = new Range();
    range.selectNode(node);
    const isShown = node.data.trim() && box(range).width;
    if (isShown && !node.parentElement.closest("svg")) texts.push(range);
  }
  const pictures = all("svg, img").filter(x => box(x).width);

  // Scroll as a reader can, which leaves out what `overflow: hidden` has cut off.
  const scrollers = [output, ...all("*")].filter(x => getComputedStyle(x).overflowX === "auto");
  for (const x of scrollers) x.scrollLeft = x.scrollWidth;
  const edge = Math.min(box(output).right, document.documentElement.clientWidth);
  const cutOff = Math.max(...[...pictures, ...texts].map(x => box(x).right)) - edge;
  const scrolls = scrollers.some(x => x.scrollLeft > 0);
  for (const x of scrollers) x.scrollLeft = 0;

  return {
    cut_off: cutOff,
    scrolls,
    texts: texts.map(x => x.toString()),
    lines: texts.map(x => new Set([...x.getClientRects()].map(line => line.top)).size),
    pictures: pictures.map(x => ({tag: x.localName, width: box(x).width, height: box(x).height})),
    folds: all("details").map(x => x.open),
    hovers: all("svg title").map(x => x.textContent),
  };
}"""
# A scroll bar may have the system's colours, and would be counted as ink.
CLEAR_SCROLL_BARS = "* { scrollbar-color: transparent transparent !important }"
# The number of pixels at each of 256 levels of brightness.
HISTOGRAM = """async png => {
  const image = new Image();
  image.src = "data:image/png;base64," + png;
  await image.decode();
  const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
  canvas.drawImage(image, 0, 0);
  const {data} = canvas.getImageData(0, 0, image.width, image.height), counts = Array(256).fill(0);
  for (let i = 0; i < data.length; i += 4) {
    counts[Math.round((data[i] + data[i + 1] + data[i + 2]) / 3)]++;
  }
  return counts;
}"""


@pytest.fixture(scope="module")
def sources():
    """The HTML of each output."""
    trace = fx.Trace()
    with fx.Graph() as g, fx.Session(g) as session:
        x = fx.placeholder("float32", ["batch", 3], name="x")
        session.run(fx.sum(fx.tanh(x), name=MARKUP), {x: [[1, 2, 3]]}, trace=trace)
    with fx.Graph():
        tensor = fx.placeholder("float32", ["batch", 3], name=LONG_NAME)
    function = fx.function(lambda x: -x, inputs=["x: float32[n]"])
    labels = "".join(
        f'<text x="{100 * i}" y="20">label {i}<title>hover {i}</title></text>' for i in range(30)
    )
    body = labels + '<rect x="70" y="5" width="25" height="20" fill="#808080"/>'
    return {
        "drawing": g._repr_html_(),
        "function": function._repr_html_(),
        "timeline": trace._repr_html_(),
        "wide picture": Picture(body, 3000, 30, MARKUP + '"', "monospace", 12).inline(),
        "wide table": Table(["title"] * 18, [[*WIDE_ROW, LONG_CELL]], ["a note"])._repr_html_(),
        "summary": fx.load_model(residual_net()).summary(image_0=2)._repr_html_(),
        "tensor": tensor._repr_html_(),
    }


class Jupyter:
    """Jupyter's commands, with their notebooks, settings and signatures all in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self._environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("JUPYTER")},
            "JUPYTER_CONFIG_DIR": str(folder / "config"),
            "JUPYTER_DATA_DIR": str(folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
            "JUPYTER_TOKEN": secrets.token_hex(),
            "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
            "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
            "IPYTHONDIR": str(folder / "ipython"),
        }
        for plugin, settings in SETTINGS.items():
            path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))

    def run(self, *arguments):
        command = [sys.executable, "-m", "jupyter", *arguments]
        subprocess.run(command, cwd=self.folder, env=self._environment, check=True)

    @contextlib.contextmanager
    def lab(self):
        """Start JupyterLab, and give its address once it listens."""
        command = [sys.executable, "-m", "jupyterlab", *SERVER_FLAGS]
        with subprocess.Popen(command, cwd=self.folder, env=self._environment) as server:
            try:
                # It announces its port before it listens there, so only a connection tells.
                while (address := self._address()) is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        pytest.fail(f"JupyterLab exited with status {server.wait(0.05)}")
                yield address
            finally:
                server.kill()

    def _address(self):
        for path in self.folder.glob("runtime/jpserver-*.json"):
            with contextlib.suppress(json.JSONDecodeError, ConnectionRefusedError):
                server = json.loads(path.read_text())
                socket.create_connection(("127.0.0.1", server["port"])).close()
                return f"{server['url']}lab?token={server['token']}"
        return None


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory, sources):
    jupyter, v4 = Jupyter(tmp_path_factory.mktemp("jupyter")), nbformat.v4
    # Trust goes by a notebook's contents, so the two differ in their cells' source.
    for name in "trusted", "untrusted":
        outputs = [v4.new_output("display_data", {"text/html": sources[x]}) for x in OUTPUTS]
        cells = [v4.new_code_cell(name, outputs=[output]) for output in outputs]
        nbformat.write(v4.new_notebook(cells=cells), jupyter.folder / f"{name}.ipynb")
    jupyter.run("trust", "trusted.ipynb")
    return jupyter


def measure(page, notebook):
    measured = {}
    for index, name in enumerate(OUTPUTS):
        output = notebook.locator(".jp-Cell").nth(index).locator(".jp-OutputArea-output:has(div)")
        png = base64.b64encode(output.screenshot(style=CLEAR_SCROLL_BARS)).decode()
        measured[name] = output.evaluate(MEASURE) | {"histogram": page.evaluate(HISTOGRAM, png)}
    return measured


@pytest.fixture(scope="module")
def in_lab(browser, jupyter):  # noqa: F811
    views = {}
    with jupyter.lab() as address, new_tab(browser, width=1100, height=1400) as tab:
        page = tab.page
        page.goto(address)
        page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        for theme in OPPOSITE:
            name = f"JupyterLab {theme.title()}"
            page.emulate_media(color_scheme=OPPOSITE[theme])
            page.evaluate(RUN_COMMAND, ["apputils:change-theme", {"theme": name}])
            page.wait_for_function(HAS_THEME, arg=name)
            for place in "untrusted", "trusted":
                page.evaluate(RUN_COMMAND, ["docmanager:open", {"path": f"{place}.ipynb"}])
                editor = page.get_by_text(place, exact=True)
                views[place, theme] = measure(page, page.locator(".jp-Notebook", has=editor))
    return views, tab.refused


@pytest.fixture(scope="module")
def exported(browser, jupyter):  # noqa: F811
    views = {}
    for theme in OPPOSITE:
        jupyter.run("nbconvert", "--to=html", f"--theme={theme}", "untrusted.ipynb")
        with new_tab(browser, width=800, system_theme=OPPOSITE[theme]) as tab:
            tab.page.goto((jupyter.folder / "untrusted.html").as_uri())
            views["exported", theme] = measure(tab.page, tab.page)
    return views


@pytest.fixture(params=VIEWS, ids="-".join)
def view(request):
    return request.param


@pytest.fixture
def shown(view, in_lab, exported):
    """What a reader sees of each output."""
    return (in_lab[0] | exported)[view]


def parsed(source):
    return ElementTree.fromstring(f"<div>{source}</div>")


def test_a_picture_is_shown_once_and_as_an_image_only_if_untrusted(view, shown):
    tag = "img" if view[0] == "untrusted" else "svg"
    tags = {name: [x["tag"] for x in shown[name]["pictures"]] for name in PICTURES}
    assert tags == {name: [tag] for name in PICTURES}


def test_a_pictures_labels_do_not_spill_out_as_text(shown):
    assert shown["timeline"]["texts"] == shown["wide picture"]["texts"] == []


def test_a_picture_keeps_its_proportions_and_most_of_its_size(shown, sources):
    for name in PICTURES:
        (svg,), (picture,) = parsed(sources[name]).iter(f"{SVG}svg"), shown[name]["pictures"]
        scale = picture["width"] / int(svg.get("width"))
        assert 0.79 < scale <= 1, name
        assert picture["height"] == pytest.approx(scale * int(svg.get("height")), abs=1), name


def test_what_is_wide_scrolls_and_nothing_is_cut_off(shown):
    assert shown["wide picture"]["scrolls"]
    assert shown["wide table"]["scrolls"]
    assert [name for name in OUTPUTS if shown[name]["cut_off"] > 1] == []


def test_each_output_stands_out_from_a_background_of_the_pages_theme(view, shown):
    for name in OUTPUTS:
        counts = shown[name]["histogram"][:: 1 if view[1] == "dark" else -1]
        background, ink = sum(counts[:64]), sum(counts[160:])
        assert background > 0.6 * sum(counts), name
        assert ink > 100, name


def test_a_shape_keeps_its_own_fill_in_either_theme(shown):
    # The grey rectangle is 20 by 16 pixels at the smallest scale, less its blurred edges.
    assert shown["wide picture"]["histogram"][0x80] >= 19 * 15


def test_a_table_keeps_short_cells_on_one_line_and_wraps_long_ones(shown):
    table = shown["wide table"]
    assert table["texts"] == [*["title"] * 18, *WIDE_ROW, LONG_CELL, "a note"]
    *short, long, _ = table["lines"]
    assert set(short) == {1}
    assert 1 < long < 10


def test_a_summary_keeps_its_rows_in_line_and_its_groups_folded(shown, sources):
    summary = shown["summary"]
    header, *rows = [text for text in summary["texts"] if re.search("float32\\[2,|^layer", text)]
    assert {row.index("float32") for row in rows} == {header.index("output")}
    assert {n for x, n in zip(summary["texts"], summary["lines"], strict=True) if x in rows} == {1}
    assert summary["folds"] == [
        x.get("open") == "" for x in parsed(sources["summary"]).iter("details")
    ]
    assert set(summary["folds"]) == {True, False}


def test_a_tensor_and_a_signature_are_text_that_fits_the_cell(shown):
    words = [text.strip() for text in shown["tensor"]["texts"]]
    assert words == ["Tensor", f"{LONG_NAME}:0", "float32[batch, 3]", "op Placeholder"]
    assert not shown["tensor"]["scrolls"]
    assert "(x: float32[n]) -> float32[n]" in "".join(shown["function"]["texts"])


@pytest.mark.parametrize("view", [x for x in VIEWS if x[0] != "untrusted"], ids="-".join)
def test_inline_svg_keeps_its_hover_texts(shown):
    assert shown["wide picture"]["hovers"] == [f"hover {i}" for i in range(30)]
    assert any(MARKUP in hover for hover in shown["timeline"]["hovers"])


def test_jupyterlab_fetches_nothing_from_another_machine(in_lab):
    _, refused = in_lab
    assert refused == []


@pytest.mark.parametrize("name", PICTURES)
def test_the_image_has_every_label_and_no_hover_texts(sources, name):
    (svg,) = parsed(sources[name]).iter(f"{SVG}svg")
    (image,) = svg.iter(f"{SVG}img")
    copy = ElementTree.fromstring(base64.b64decode(image.get("src").partition(",")[2]))
    labels = [x.text for x in svg.iter(f"{SVG}text")]
    assert labels
    assert [x.text for x in copy.iter(f"{SVG}text")] == labels
    assert list(copy.iter(f"{SVG}title")) == []
