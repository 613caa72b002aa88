"""Every notebook runs in a real kernel of this interpreter, and is saved fit to read."""

import functools
import re
import runpy
import tempfile
from pathlib import Path

import onnx
import pytest

from support import tiny_encoder

pytest.importorskip("nbclient", reason="needs nbclient, from the notebooks extra")
nbformat = pytest.importorskip("nbformat", reason="needs nbformat, from the notebooks extra")
pytest.importorskip("ipykernel", reason="needs ipykernel, from the notebooks extra")

FOLDER = Path(__file__).parent.parent / "notebooks"
every_notebook = pytest.mark.parametrize("name", sorted(x.name for x in FOLDER.glob("*.ipynb")))


def saved(name):
    return nbformat.read(FOLDER / name, as_version=4)


def fill_hub_cache(folder):
    """Put a small model where the hub's client would keep MiniLM, so that nothing is downloaded."""
    entry, revision = Path(folder, "models--Xenova--all-MiniLM-L6-v2"), "0" * 40
    tiny_encoder.write_model(snapshot := entry / "snapshots" / revision)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(revision)
    model = tiny_encoder.encoder()
    for index, node in enumerate(model.graph.node[5:], 5):
        node.name = f"/encoder/layer.0/{node.op_type}_{index}"
    onnx.save(model, snapshot / "onnx" / "model.onnx")


@functools.cache
def executed(name):
    execute = runpy.run_path(FOLDER.parent / "scripts" / "refresh_notebooks.py")["execute"]
    with tempfile.TemporaryDirectory() as hub, pytest.MonkeyPatch.context() as patch:
        fill_hub_cache(hub)
        patch.setenv("HF_HUB_CACHE", hub)
        patch.setenv("HF_HUB_OFFLINE", "1")
        return execute(FOLDER / name)


def outputs(notebook):
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def text_of(cell_outputs):
    return "".join(
        x.get("text") or "\n".join(x.get("traceback", [])) or x.data["text/plain"]
        for x in cell_outputs
    )


def kinds_of(notebook_outputs):
    return {key: [x.output_type for x in cell] for key, cell in notebook_outputs.items()}


@pytest.fixture
def tour():
    return outputs(executed("tour.ipynb"))


@every_notebook
def test_a_notebook_runs_without_warnings_and_shows_output_where_it_was_saved(name):
    fresh, stored = outputs(executed(name)), outputs(saved(name))
    assert [x.text for cell in fresh.values() for x in cell if x.get("name") == "stderr"] == []
    assert kinds_of(fresh) == kinds_of(stored)


@every_notebook
def test_a_saved_notebook_holds_no_local_path_or_timestamp(name):
    notebook = saved(name)
    nbformat.validate(notebook)
    assert [cell.id for cell in notebook.cells if "execution" in cell.metadata] == []
    shown = "".join(map(text_of, outputs(notebook).values()))
    pages = [x.get("data", {}).get("text/html", "") for y in outputs(notebook).values() for x in y]
    shown += re.sub(r"<[^>]*>", " ", "".join(pages))
    paths = re.findall(r"(?<![\w/])(?:/[\w.-]+){2,}|\b[A-Z]:\\", shown)
    # The names of MiniLM's nodes look like paths.
    assert [x for x in paths if not x.startswith(("/embeddings/", "/encoder/"))] == []


def test_the_tours_summary_is_html_with_named_shapes(tour):
    (summary,) = tour["summary"]
    rows = re.findall(r"<tr>(.*?)</tr>", summary.data["text/html"])
    table = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in rows]
    shapes = {row[0]: row[table[0].index("output")] for row in table}
    expected = ["int64[batch]", "float32[batch, 8]", "float32[batch, 3]"]
    assert [shapes[x] for x in ("ids", "rows", "scores")] == expected


def test_the_models_notebook_finds_the_slowest_layer_and_runs_behind_an_async_op():
    cells = outputs(executed("model.ipynb"))
    assert "slowest: " in cells["slowest"][0].data["text/html"]
    assert ">async</text>" in cells["serve"][0].data["text/html"]
    products = [float(x) for x in re.findall(r"-?\d\.\d*", text_of(cells["run"]))]
    assert products[::4] == [1, 1, 1]


def test_a_graph_draws_itself_with_the_same_bytes_as_when_it_was_saved(tour):
    (drawing,) = tour["drawing"]
    assert "<svg" in drawing.data["text/html"]
    assert drawing.data == outputs(saved("tour.ipynb"))["drawing"][0].data, "run `make notebooks`"


def test_a_shape_error_is_the_line_and_both_shapes_with_no_frames(tour):
    assert text_of(tour["shape-error"]).splitlines() == [
        "InvalidArgumentError: node 'mistake' (op MatMul): a has 8 columns but b has 3 rows",
        "  a: float32[batch, 8] from 'features'",
        "  b: float32[3, 8]     from a plain value",
        '  created at In[4]:1: fx.matmul(features, weights.T, name="mistake")',
    ]


def test_a_kernels_failure_shows_the_users_frames_alone():
    lines = text_of(outputs(executed("async.ipynb"))["failure"]).splitlines()
    assert [line.partition(":")[0] for line in lines[:4]] == [
        "at In[1]",
        "KeyError",
        "at In[7]",
        "UnknownError",
    ]
    assert [line for line in lines if ".py" in line] == []


def test_an_op_can_be_defined_again_and_in_c():
    cells = outputs(executed("writing-ops.ipynb"))
    assert re.findall(r"\[.*?\]", text_of(cells["redefine"] + cells["c"])) == [
        "[1., 3., 5., 7.]",
        "[2., 3., 5., 7.]",
        "[2.  , 3.  , 4.5 , 6.25]",
    ]


def test_the_tours_blocking_awaited_and_compiled_runs_agree(tour):
    blocking = text_of(tour["run"])
    assert blocking == text_of(tour["run-async"]) == text_of(tour["compile"])
    assert blocking == text_of(outputs(saved("tour.ipynb"))["run"])
    scores = [float(number) for number in re.findall(r"\d\.\d*", blocking)]
    assert len(scores) == 9
    assert sum(scores) == pytest.approx(3, abs=0.005)


def test_the_tours_elementwise_nodes_are_one_loop(tour):
    pytest.importorskip("llvmlite", reason="fused loops need llvmlite")
    assert "fused loop: Mul AddV2 Tanh" in text_of(tour["explain"])
