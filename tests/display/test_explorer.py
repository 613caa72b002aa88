"""The explorer's page, driven in Chromium as a user would drive it."""

import contextlib
import http.server
import itertools
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict

import numpy as np
import pytest

import flowexec as fx
from support.browsers import browser, new_tab  # noqa: F401
from support.drawings import items, layers, ranker, tangle

HOSTILE = [
    "</script><script>window.hacked=1</script>",
    '"><img src=x onerror="window.hacked=1">',
    "<!--<script>",
    "</title></iframe></style>&amp;$script",
    "a\u2028b\ud800c",
]


def convnet():
    """Three scopes that differ, so that none is a repeat of another."""
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["batch", 16, 16, 3], name="image")
        with fx.name_scope("stem"):
            kernel = np.linspace(-1, 2, 3 * 3 * 3 * 64, dtype="float32").reshape(3, 3, 3, 64)
            x = fx.conv2d(x, fx.constant(kernel, name="kernel"), 2, "SAME", name="conv")
            x = fx.relu(x, name="act")
        with fx.name_scope("block"):
            with fx.name_scope("branch"):
                kernel = np.ones((3, 3, 64, 64), "float32")
                y = fx.tanh(fx.conv2d(x, kernel, 1, "SAME", name="mix"), name="squash")
            x = fx.add(x, y, name="skip")
        with fx.name_scope("head"):
            x = fx.mean(x, axis=[1, 2], name="pool")
            fx.softmax(fx.matmul(x, np.ones((64, 10), "float32"), name="logits"), name="scores")
    return g


@pytest.fixture
def visit(browser, tmp_path):  # noqa: F811
    """Open a drawing's page, or some HTML. It may have no script error, and ask for nothing."""
    with contextlib.ExitStack() as stack:
        tabs, requests = [], []

        def visit(shown, *, width=1200, height=900, **options):
            path = tmp_path / f"page{len(tabs)}.html"
            if isinstance(shown, str):
                path.write_text(shown, encoding="utf-8")
            else:
                shown.explore().save(path)
            tab = stack.enter_context(new_tab(browser, width=width, height=height, **options))
            tabs.append(tab)
            tab.page.on("request", lambda x: x.url == path.as_uri() or requests.append(x.url))
            tab.page.goto(path.as_uri())
            tab.page.frames[-1].wait_for_selector("#scene[transform]", state="attached")
            return tab.page

        yield visit
        assert [error for tab in tabs for error in tab.errors] == []
        assert requests == []


@pytest.fixture
def page(visit):
    """The page of `convnet`, with all its groups closed."""
    page = visit(convnet().show())
    page.click("#close-all")
    return page


def box(page, name):
    return page.locator(f'.box[aria-label="{name}"]')


def header(page, name):
    return page.locator(f'.frame[aria-label="{name}"] > .header')


def names(page, selector):
    return page.locator(selector).evaluate_all("all => all.map(x => x.getAttribute('aria-label'))")


def middle(locator):
    bounds = locator.bounding_box()
    return bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2


def scale(page):
    return page.locator("#scene").evaluate("scene => scene.getCTM().a")


def section(page, heading):
    return page.locator(f'#details section[aria-label="{heading}"]')


def find(page, query):
    """Search, and return the names of the listed matches."""
    page.fill("#query", query)
    return page.locator("#matches .entry[title]").evaluate_all("all => all.map(x => x.title)")


def wheel(page, distance):
    """Turn the wheel, and wait until the last frame of the page has seen the event."""
    frame = page.frames[-1]
    frame.evaluate(
        "() => { window.turned = new Promise(done => addEventListener('wheel', () => done())) }"
    )
    page.mouse.wheel(0, distance)
    frame.evaluate("() => window.turned")


def test_a_click_opens_a_group_and_a_click_on_its_title_closes_it(page):
    assert names(page, ".frame") == []
    box(page, "stem").click()
    assert names(page, ".frame") == ["stem"]
    page.click("#open-all")
    assert {"stem/conv", "stem/act", "block/branch/mix"} <= set(names(page, ".box"))
    header(page, "stem").click()
    assert "stem/conv" not in names(page, ".box")
    assert box(page, "stem").get_attribute("aria-expanded") == "false"


def test_what_was_clicked_stays_where_it_was(page):
    page.click("#zoom-in")
    x, y = middle(box(page, "block"))
    top = box(page, "block").locator(".outline").bounding_box()["y"]
    page.mouse.click(x, y)
    title = header(page, "block").bounding_box()
    assert title["y"] == pytest.approx(top, abs=2)
    assert title["x"] < x < title["x"] + title["width"]
    x, y = title["x"] + title["width"] - 12, title["y"] + 10
    page.mouse.click(x, y)
    closed = box(page, "block").bounding_box()
    assert closed["x"] < x < closed["x"] + closed["width"]
    assert closed["y"] < y < closed["y"] + closed["height"]


def test_a_drag_pans_and_opens_nothing(page):
    x, y = middle(box(page, "stem"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 90, y + 60, steps=3)
    page.mouse.up()
    assert middle(box(page, "stem")) == pytest.approx((x + 90, y + 60), abs=1)
    assert names(page, ".frame") == []


def test_the_wheel_zooms_about_the_pointer_and_the_buttons_zoom_too(page):
    point = middle(box(page, "head"))
    page.mouse.move(*point)
    wheel(page, -100)
    assert (zoomed := scale(page)) > 1.1
    assert middle(box(page, "head")) == pytest.approx(point, abs=1)
    page.click("#zoom-out")
    assert scale(page) < zoomed
    page.click("#actual-size")
    assert scale(page) == pytest.approx(1)


def test_two_fingers_zoom(page):
    session = page.context.new_cdp_session(page)
    for kind, spread in ("touchStart", 50), ("touchMove", 75), ("touchMove", 100), ("touchEnd", 0):
        points = [{"id": i, "x": 400 + side * spread, "y": 600} for i, side in enumerate((-1, 1))]
        touch = {"type": kind, "touchPoints": points if spread else []}
        session.send("Input.dispatchTouchEvent", touch)
    assert scale(page) == pytest.approx(2)


def test_a_tall_graph_starts_readable_and_fit_shows_all_of_it(visit):
    page = visit(layers(1, 60).show(expand="*"), width=900, height=600)
    canvas = page.locator("#canvas").bounding_box()
    assert scale(page) >= 0.8
    assert canvas["y"] < box(page, "x").bounding_box()["y"] < canvas["y"] + 40
    assert page.locator(".box").count() < 61  # What is far out of view has no elements.
    page.click("#fit")
    whole = page.locator("#scene").bounding_box()
    assert page.locator(".box").count() == 61
    assert (
        canvas["y"] <= whole["y"] < whole["y"] + whole["height"] <= canvas["y"] + canvas["height"]
    )


def test_a_search_finds_by_name_op_and_shape(page):
    assert find(page, "SQUASH") == ["block/branch/squash"]
    assert page.inner_text("#match-count") == "1 match"
    assert names(page, ".match") == ["block"]
    assert find(page, "stem/kernel") == ["stem/conv"]
    assert find(page, "conv2d") == ["stem/conv", "block/branch/mix"]
    for weight in "3,3,64,64", "3, 3 ,64, 64", "[3, 3, 64, 64]", "3 3 64 64", "3x3x64x64":
        assert find(page, weight) == ["block/branch/mix"], weight
    assert find(page, "[batch, 10]") == ["head/logits", "head/scores"]
    assert find(page, "softmax batch, 10") == ["head/scores"]
    assert find(page, "3,3,6") == []
    assert page.inner_text("#match-count") == "0 matches"


def test_choosing_a_match_opens_the_way_to_it_and_centres_it(page):
    find(page, "conv2d")
    page.locator("#matches .entry").nth(1).click()
    assert names(page, ".selected") == ["block/branch/mix"]
    assert {"block", "block/branch"} <= set(names(page, ".frame"))
    assert middle(page.locator(".selected")) == pytest.approx(
        middle(page.locator("#canvas")), abs=3
    )
    page.press("#query", "Enter")
    assert names(page, ".selected") == ["stem/conv"]
    assert page.inner_text("#match-count") == "1 of 2 matches"


def test_every_match_of_a_long_list_can_be_reached(visit):
    page = visit(layers(1, 120).show())
    assert len(find(page, "tanh batch,8")) < 120
    assert page.inner_text("#match-count") == "120 matches"
    page.click("#matches .more")
    assert page.locator("#matches .entry").count() == 120


def test_the_panel_shows_attrs_weights_and_shapes_and_links_to_neighbours(page):
    page.click("#open-all")
    box(page, "stem/conv").click()
    assert "strides\n[1, 2, 2, 1]" in section(page, "Attributes").inner_text()
    weights = section(page, "Weights").inner_text()
    assert "float32[3, 3, 3, 64]" in weights
    assert "from -1 to 2" in weights
    assert "float32[batch, 16, 16, 3]" in section(page, "Inputs").inner_text()
    assert "float32[batch, 8, 8, 64]" in section(page, "Outputs").inner_text()
    assert section(page, "Fed by").locator("b").all_inner_texts() == ["image"]
    section(page, "Feeds").locator("button").click()
    assert names(page, ".selected") == ["stem/act"]
    assert sorted(section(page, "Feeds").locator("b").all_inner_texts()) == ["mix", "skip"]


def test_the_panel_describes_a_group_and_can_close_it(page):
    box(page, "block").click()
    assert "36,864 parameters" in page.inner_text("#details")
    assert section(page, "Feeds").locator("b").all_inner_texts() == ["head"]
    page.locator("#details").get_by_role("button", name="Close").click()
    assert names(page, ".frame") == []


def test_the_keys_select_open_close_zoom_and_search(page):
    page.focus("#canvas")
    for key in "ArrowDown", "ArrowDown", "ArrowRight":
        page.keyboard.press(key)
    assert names(page, ".frame.selected") == ["stem"]
    page.keyboard.press("ArrowLeft")
    assert names(page, ".box.selected") == ["stem"]
    x, y = middle(box(page, "stem"))
    page.keyboard.press("Shift+ArrowLeft")
    assert middle(box(page, "stem")) == pytest.approx((x + 80, y))
    page.keyboard.press("-")
    assert scale(page) == pytest.approx(0.8)
    page.keyboard.type("/logits\n")
    assert names(page, ".selected") == ["head/logits"]
    page.keyboard.press("Escape")
    assert page.input_value("#query") == ""


def test_it_starts_with_what_the_drawing_was_asked_for(visit):
    page = visit(convnet().show(around="block/branch/squash"))
    assert names(page, ".selected") == ["block/branch/squash"]


def test_a_function_shows_its_signature_its_summary_and_its_times(visit):
    @fx.function(inputs=["x: float32[batch, 4]"])
    def project(x):
        return fx.tanh(x @ np.ones((4, 6), "float32"))

    trace = fx.Trace()
    feeds = {project.inputs["x"]: np.ones((2, 4), "float32")}
    project.session.run(project.outputs, feeds, trace=trace)
    page = visit(project.show(trace=trace))
    assert page.title() == "project"
    assert page.inner_text("#signature").startswith("project(x: float32[batch, 4])")
    assert "by op: " in page.inner_text("#notes")
    assert page.locator(".share").count() > 0
    page.click("#show-summary")
    assert "MatMul" in page.inner_text("#summary")
    assert page.locator("#canvas").is_hidden()


def test_boxes_have_counts_and_tags_and_edges_have_types(visit):
    page = visit(ranker().show(expand="*"))
    assert box(page, "rows").locator(".tag").text_content() == "async"
    assert "float32[batch, ?]" in page.locator(".edge.unknown text").all_text_contents()
    assert page.locator(".edge.control text").all_text_contents() == ["control"]
    drawing = layers(30, 8).show()
    titles = visit(drawing).locator(".box .title").all_text_contents()
    assert titles == [item.texts[0] for item in items(drawing, "node")]
    assert any(re.search(r" ×\d+$", title) for title in titles)


def test_a_graph_that_cannot_run_says_why_in_red_in_both_themes(visit, tmp_path):
    (path := tmp_path / "odd.pbtxt").write_text('node { name: "odd" op: "NoSuchOp" }')
    drawing, papers = fx.import_graph_def(path).show(), []
    for theme in "light", "dark":
        page = visit(drawing, system_theme=theme)
        assert "NoSuchOp" in page.inner_text("#alarms")
        red, green, blue = colour(page, "#alarms", "color")
        assert red > 1.5 * max(green, blue)
        papers.append(sum(colour(page, "body", "backgroundColor")))
        assert abs(sum(colour(page, ".box .title", "fill")) - papers[-1]) > 500
    assert papers[0] > 700 > 100 > papers[1]


def colour(page, selector, name):
    text = page.locator(selector).first.evaluate("(x, name) => getComputedStyle(x)[name]", name)
    return [int(x) for x in re.findall(r"\d+", text)]


def test_an_empty_graph_says_so(visit):
    assert visit(fx.Graph().show()).inner_text("#status") == "An empty graph."


# These are all in the drawing's own units. A stroke is its first and its last point.
GEOMETRY = r"""() => {
  const origin = (x) => x.getAttribute("transform").match(/-?[\d.]+/g).map(Number);
  const bounds = (selector) => [...document.querySelectorAll(selector)].map((element) => {
    const group = element.closest("#scene > g"), [left, top] = origin(group);
    const { x, y, width, height } = element.getBBox();
    return [group.ariaLabel, left + x, top + y, left + x + width, top + y + height];
  });
  const strokes = [];
  for (const path of document.querySelectorAll(".stroke")) {
    const [left, top] = origin(path.parentNode);
    let pen;
    for (const [, command, text] of path.getAttribute("d").matchAll(/([MVC])([^MVC]+)/g)) {
      const [y, x] = text.split(" ").map(Number).reverse();
      const end = [command === "V" ? pen[0] : left + x, top + y];
      if (command !== "M") strokes.push([...pen, ...end]);
      pen = end;
    }
  }
  return [bounds(".box > .outline"), bounds(".frame > .outline"), bounds(".edge text"), strokes];
}"""


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def encloses(outer, inner):
    return all(outer[i] < inner[i] and inner[i + 2] < outer[i + 2] for i in (0, 1))


def traced_links(boxes, strokes):
    """Follow the strokes from the bottom of each box, and return the pairs of boxes they join."""
    onward = defaultdict(set)
    for x0, y0, x1, y1 in strokes:
        onward[x0, y0].add((x1, y1))
    links = set()
    for name, left, _, right, bottom in boxes:
        reached = [(x, y) for x, y in onward if left < x < right and y == bottom]
        for point in reached:
            reached += onward.get(point, set()).difference(reached)
        for other, left, top, right, _ in boxes:
            # An arrow's head fills the last 7 units.
            if any(left < x < right and y == top - 7 for x, y in reached):
                links.add((name, other))
    return links


@pytest.mark.parametrize(
    "make",
    [convnet, lambda: tangle(40, ["a/", "a/b/", "c/", ""]), lambda: tangle(60, [""], seed=1)],
    ids=["convnet", "scopes", "flat"],
)
def test_nothing_overlaps_and_each_edge_runs_unbroken_through_the_frames(visit, make):
    graph = make()
    page = visit(graph.show(), width=2600, height=2600)
    page.click("#open-all")
    page.click("#fit")
    boxes, frames, labels, strokes = page.evaluate(GEOMETRY)
    assert frames
    assert len(labels) == len(boxes)
    solid = [x[1:] for x in boxes + labels]
    assert not [pair for pair in itertools.combinations(solid, 2) if overlap(*pair)]
    for frame, other in itertools.product(frames, [*frames, *boxes, *labels]):
        a, b = frame[1:], other[1:]
        assert frame is other or not overlap(a, b) or encloses(a, b) or encloses(b, a)
    spans = [(min(x0, x1), y0, max(x0, x1), y1) for x0, y0, x1, y1 in strokes]
    assert not [pair for pair in itertools.product(spans, solid) if overlap(*pair)]
    real = {(x.node.name, y.name) for y in graph.nodes for x in y.inputs if x.node.op != "Const"}
    assert traced_links(boxes, strokes) == real


def hostile():
    with fx.Graph() as g:
        x = fx.placeholder("float32", [2], name="x")
        for index, name in enumerate(HOSTILE):
            x = [fx.tanh, fx.exp, fx.sin, fx.cos, fx.abs][index](x, name=name)
    return g


@pytest.mark.parametrize("in_notebook", [False, True])
def test_hostile_names_stay_text(visit, in_notebook):
    explorer, title = hostile().show().explore(), "".join(HOSTILE)
    page = visit(explorer._repr_html_() if in_notebook else explorer._page(title))
    frame, spelt_out = page.frames[-1], [*HOSTILE[:-1], r"a\u2028b\ud800c"]
    assert frame.title() == ("Dataflow graph" if in_notebook else "".join(spelt_out))
    for name in spelt_out:
        assert find(frame, name)[0] == name
        frame.press("#query", "Enter")
        assert frame.text_content("#details .name") == name
        assert names(frame, ".selected") == [name]
    assert "<!--<script>" in frame.text_content("#summary")
    assert frame.locator("script").count() == 2
    for each in page.frames:
        assert each.locator("img").count() == 0
        assert each.evaluate("window.hacked") is None


def test_the_page_forbids_itself_the_network(browser, tmp_path):  # noqa: F811
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(204)
            self.end_headers()

    ask = "url => fetch(url, {mode: 'no-cors'}).then(() => 'sent', () => 'refused')"
    convnet().show().explore().save(path := tmp_path / "page.html")
    (plain := tmp_path / "plain.html").write_text("<p>This page has no policy.")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with new_tab(browser) as tab:
                for file, outcome in (plain, "sent"), (path, "refused"):
                    tab.page.goto(file.as_uri())
                    url = f"http://127.0.0.1:{server.server_port}/{file.stem}"
                    assert tab.page.evaluate(ask, url) == outcome
        finally:
            server.shutdown()
    assert asked == ["/plain"]


def test_in_a_notebook_it_runs_in_a_sandbox_and_leaves_the_wheel_to_the_notebook(visit):
    cell = convnet().show().explore()._repr_html_()
    page = visit(f'<!DOCTYPE html>{cell}<div style="height:3000px"></div>', width=900, height=700)
    frame = page.frames[-1]
    assert frame.evaluate("origin") == "null"
    frame.click("#close-all")
    box(frame, "stem").click()
    assert names(frame, ".frame") == ["stem"]
    before = scale(frame)
    page.keyboard.down("Control")
    wheel(page, -100)
    page.keyboard.up("Control")
    assert (zoomed := scale(frame)) > before
    wheel(page, 100)
    page.wait_for_function("scrollY > 0")
    assert scale(frame) == zoomed


def test_a_notebook_that_removes_the_frame_is_left_with_the_drawing():
    drawing = convnet().show()
    inside = re.fullmatch(r"<iframe [^>]*>(.*)</iframe>", drawing.explore()._repr_html_(), re.S)
    assert inside[1] == drawing._repr_html_()


def test_the_page_is_the_same_in_every_run(tmp_path):
    code = "import sys, support.drawings as d; d.ranker().show().explore().save(sys.argv[1])"
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", code, tmp_path / seed], env=env, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_save_refuses_another_kind_of_file_and_the_repr_says_what_to_do(tmp_path):
    explorer = convnet().show().explore()
    with pytest.raises(fx.InvalidArgumentError, match=r"is HTML, so cannot be saved as .*a\.svg"):
        explorer.save(tmp_path / "a.svg")
    explorer.save(tmp_path / "a.HTM")
    assert [x.name for x in tmp_path.iterdir()] == ["a.HTM"]
    assert "9 nodes" in repr(explorer)
    assert ".save(" in repr(explorer)
