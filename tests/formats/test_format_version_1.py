"""What released versions have written must open for ever.

`format_version_1.pb` was written once, by `everything().save(...)`. Never write it again: a new
feature of the format gets a file of its own.
"""

from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.attrs import REQUIRED
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import as_dtype
from flowexec.graph.subgraph import all_nodes
from support.saved_graphs import NUMERIC_DTYPES, OWN_OPS, PLAIN_VALUES, TYPED_ATTRS

HERE = Path(__file__).parent
FLAG = "the flag: ^é%41:0"


@pytest.fixture(scope="module")
def loaded():
    return fx.load(HERE / "format_version_1.pb")


@pytest.fixture
def run(loaded):
    with fx.Session(loaded, optimize=False) as session:
        yield lambda *arguments: [x.tolist() for x in session.run(*arguments)]


def test_control_flow_and_named_dimensions(loaded, run):
    assert str(loaded.tensor("grown").shape) == "[rows, 2*k]"
    assert [x.name for x in loaded.node("choice").control_inputs] == ["^check"]
    results = run(["grown", "positive", "runner_up"], {"x": [[10, -20]], FLAG: False})
    assert results == [[[10, -20], [-1, 2], [10, -20]], [10], 2]
    with pytest.raises(fx.InvalidArgumentError, match="an effect"):
        run([loaded.node("guard")], {FLAG: True})


def test_the_ops_that_tensorflow_lacks(loaded, run):
    nodes = {x.op: x for x in all_nodes(loaded)}
    assert nodes.keys() >= OWN_OPS
    batch = nodes["Batched"].attrs
    settings = batch["max_size"], batch["max_wait"], batch["pad_names"], batch["pad_values"]
    assert (settings, loaded.node("rows").attrs["limit"]) == ((7, 0.001, ["width"], [-1]), 3)
    assert run(["total", "doubled"], {"x": [[1, 1]], "words": [[1, 2]]}) == [8, [[-2, -4]]]


def test_constants(loaded, run):
    assert run(["mixed", "text", "bytes"]) == [["é", b"\xff", ""], [["é"]], b"e"]
    for dtype in NUMERIC_DTYPES:
        value = loaded.node(dtype).attrs["value"]
        assert (value.dtype, value.tolist()) == (as_dtype(dtype), [[0], [1]])


def test_attrs(loaded):
    assert repr(loaded.node("plain").attrs["options"]) == repr(PLAIN_VALUES)
    attrs = {name: repr(value) for name, value in loaded.node("typed").attrs.items()}
    assert attrs == {name: repr(value) for name, (_, value) in TYPED_ATTRS.items()}


def test_devices(loaded):
    assert (loaded.node("far").device, loaded.node("near").device) == ("GPU:1", "CPU")


def test_what_was_imported(run):
    assert run(["sums/y"], {"sums/x": np.ones((2, 2)), "sums/flip": False}) == [[[1, 1], [2, 2]]]
    assert run(["past_odd"], {"odd:1": 2.0}) == [-2]
    with pytest.raises(fx.UnimplementedError, match=r"Strange \('odd'\): the op is not supported"):
        run(["past_odd"])


def test_an_onnx_model_keeps_the_names_of_its_op_and_its_outputs(tmp_path):
    """The model is `g (float x) => (float "0:y") { "0:y" = Add(x, w) }`, with `w` in a file."""
    (tmp_path / "w").write_bytes(np.float32(2).tobytes())
    (tmp_path / "model.onnx").write_bytes(
        bytes.fromhex(
            "08093a4b0a120a01780a01771203303a7922034164643a001201672a1610014201776a0d0a086c6f6361"
            "74696f6e12017770015a0b0a017812060a0408011200620d0a03303a7912060a040801120042040a0010"
            "12"
        )
    )
    with fx.Graph():
        node = fx.onnx_op(tmp_path / "model.onnx")(1).node
    assert (node.op, node._def.outputs[0].name) == (
        "OnnxModel_b2b29f7c5db01bd55cef06aeffdaa66f",
        "_0_y",
    )


def test_built_in_ops_keep_all_that_a_file_says_of_them():
    """A line has an op, its number of input arguments, its outputs and its attrs.

    Add a line for a new op. An op may gain an attr that has a default, and nothing else.
    """
    listed = set()
    for line in (HERE / "ops_in_files.txt").read_text("utf-8").splitlines():
        (name, count), outputs, attrs = (part.split() for part in line.split("|"))
        op = REGISTRY.op(name)
        listed.add(name)
        assert (len(op.inputs), [x.name for x in op.outputs]) == (int(count), outputs), name
        required = {x.name for x in op.attrs.values() if x.default is REQUIRED}
        assert required <= set(attrs) <= op.attrs.keys(), name
    assert listed == {name for name, op in REGISTRY.ops.items() if op.module is None}, (
        "give each new op a line in tests/formats/ops_in_files.txt, as in `fx.Name 2 | y | T axis`"
        " for an op with two inputs, the output y, and the attrs T and axis"
    )


def test_a_graph_that_was_built_with_fewer_sizes_known_still_loads():
    """Of `x: float32[n]`, a loop grows `x[:0]` and a batch captures `x[:1]`. `clash` fails."""
    graph = fx.load(HERE / "format_version_1_lost_sizes.pb")
    assert str(graph.tensor("tail").shape) == "[max(n-1, 0)]"
    results = fx.Session(graph).run(["tail", "grown", "shifted"], {"x": [1, 2]})
    assert [x.tolist() for x in results] == [[2], [1, 1, 1], [2, 3]]
    with pytest.raises(fx.InvalidArgumentError, match="node 'clash'"):
        fx.Session(graph).run("never", {"x": [1, 2]})
