"""Every notebook runs in a real kernel of this interpreter, and is saved fit to read."""

import asyncio
import functools
import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient", reason="needs nbclient, from the notebooks extra")
nbformat = pytest.importorskip("nbformat", reason="needs nbformat, from the notebooks extra")
pytest.importorskip("ipykernel", reason="needs ipykernel, from the notebooks extra")

FOLDER = Path(__file__).parent.parent / "notebooks"
every_notebook = pytest.mark.parametrize("name", sorted(x.name for x in FOLDER.glob("*.ipynb")))


def saved(name):
    return nbformat.read(FOLDER / name, as_version=4)


@functools.cache
def executed(name):
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    # With no folders to search, "python3" can only mean this interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    client = nbclient.NotebookClient(saved(name), manager, timeout=120)
    return asyncio.run(client.async_execute(cwd=FOLDER, cleanup_kc=True))


def outputs(notebook):
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def text_of(cell_outputs):
    return "".join(x.get("text") or x.data["text/plain"] for x in cell_outputs)


@pytest.fixture
def tour():
    return outputs(executed("tour.ipynb"))


@every_notebook
def test_a_notebook_runs_without_warnings_and_shows_output_where_it_was_saved(name):
    fresh, stored = outputs(executed(name)), outputs(saved(name))
    assert [x.text for cell in fresh.values() for x in cell if x.get("name") == "stderr"] == []
    assert [key for key in fresh if fresh[key]] == [key for key in stored if stored[key]]


@every_notebook
def test_a_saved_notebook_holds_no_local_path_or_timestamp(name):
    notebook = saved(name)
    nbformat.validate(notebook)
    assert [cell.id for cell in notebook.cells if "execution" in cell.metadata] == []
    shown = "".join(map(text_of, outputs(notebook).values()))
    assert re.findall(r"(?<![\w/])(?:/[\w.-]+){2,}|\b[A-Z]:\\", shown) == []


def test_the_tours_summary_is_html_with_named_shapes(tour):
    (summary,) = tour["summary"]
    rows = re.findall(r"<tr>(.*?)</tr>", summary.data["text/html"])
    table = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in rows]
    shapes = {row[0]: row[table[0].index("shape")] for row in table}
    assert [shapes[x] for x in ("ids", "rows", "scores")] == ["[batch]", "[batch, 8]", "[batch, 3]"]


def test_the_tours_shape_error_names_the_node_the_shapes_and_the_line(tour):
    message = text_of(tour["shape-error"])
    assert "node 'mistake' (op MatMul)" in message
    assert "float32[batch, 8]" in message
    assert "float32[3, 8]" in message
    assert "fx.matmul(features, weights.T" in message


def test_the_tours_blocking_awaited_and_compiled_runs_agree(tour):
    blocking = text_of(tour["run"])
    assert blocking == text_of(tour["run-async"]) == text_of(tour["compile"])
    assert blocking == text_of(outputs(saved("tour.ipynb"))["run"])
    scores = [float(number) for number in re.findall(r"\d\.\d*", blocking)]
    assert len(scores) == 9
    assert sum(scores) == pytest.approx(3, abs=0.005)


def test_the_tours_elementwise_nodes_are_one_loop(tour):
    pytest.importorskip("llvmlite", reason="native loops need llvmlite")
    assert "fused native loop: Mul AddV2 Tanh" in text_of(tour["explain"])
