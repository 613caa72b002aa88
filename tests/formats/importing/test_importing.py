import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.dtypes import as_dtype
from support.graph_defs import (
    FLOAT,
    INT,
    binary,
    const,
    dims,
    node,
    placeholder,
    tensor,
    text_graph,
)

SCALE = text_graph(
    node("y", "Mul", "x:0", "factor", "^check", T=FLOAT, _class='list { s: "loc:@x" }'),
    node("check", "CheckNumerics", "x", message='s: "caf\\303\\251"'),
    placeholder("x", FLOAT, -1, 2),
    const("factor", 3.0),
)


def run(source, fetches, feeds=None):
    with fx.Session(fx.import_graph_def(source)) as session:
        return session.run(fetches, feeds)


@pytest.mark.parametrize(
    "content",
    [
        SCALE,
        binary(SCALE),
        bytearray(binary(SCALE)),
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n" + SCALE.replace(b"\n", b"\r\n"),
        b"\n\n" + SCALE,
        SCALE.replace(b"\n", b" # a remark\r"),
    ],
    ids=["text", "binary", "bytearray", "BOM and CRLF", "blank lines", "CR"],
)
def test_the_format_is_told_from_the_content(content, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    for source in (content, path, str(path)):
        assert run(source, "y", {"x": [[1, 2]]}).tolist() == [[3, 6]]


def test_nodes_keep_their_names_shapes_attrs_and_control_inputs():
    graph = fx.import_graph_def(SCALE)
    assert sorted(x.name for x in graph.nodes) == ["check", "factor", "x", "y"]
    assert str(graph.tensor("y:0").shape) == "[?, 2]"
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'check' .* café"):
        fx.Session(graph).run("y", {"x": [[1, np.nan]]})
    with pytest.raises(fx.NotFoundError, match="did you mean 'factor'"):
        graph.tensor("facter:0")


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("FLOAT", "float_val: [1.5, 2]", [1.5, 2, 2]),
        ("DOUBLE", "", [0, 0, 0]),
        ("HALF", "half_val: [15360, 49152]", [1, -2, -2]),
        ("BFLOAT16", "half_val: 16256", [1, 1, 1]),
        ("INT8", "int_val: [-1, 2, 3]", [-1, 2, 3]),
        ("UINT16", r'tensor_content: "\001\000\000\001\377\377"', [1, 256, 65535]),
        ("INT64", f"int64_val: {-(2**62)}", [-(2**62)] * 3),
        ("UINT32", f"uint32_val: {2**32 - 1}", [2**32 - 1] * 3),
        ("UINT64", f"uint64_val: {2**64 - 1}", [2**64 - 1] * 3),
        ("BOOL", "bool_val: [false, true]", [False, True, True]),
        ("COMPLEX64", "scomplex_val: [1, 2, 3, 4]", [1 + 2j, 3 + 4j, 3 + 4j]),
        ("STRING", r'string_val: ["a", "\377"]', [b"a", b"\xff", b"\xff"]),
    ],
)
def test_constants_of_every_dtype(dtype, values, expected):
    source = text_graph(tensor("c", dtype, values, 3), tensor("none", dtype, "", 0, 2))
    full, empty = run(source, ["c", "none"])
    assert (full.dtype, full.tolist()) == (as_dtype(f"DT_{dtype}"), expected)
    assert (empty.shape, full.flags.writeable) == ((0, 2), False)


@pytest.mark.parametrize(
    ("producer", "attrs", "shape"),
    [
        (1000, {}, "[...]"),
        (1000, {"shape": "shape {}"}, "[]"),
        (21, {"shape": "shape {}"}, "[...]"),
        (0, {"shape": f"shape {{ {dims(-1, 0)} }}"}, "[?, 0]"),
        (1000, {"shape": 'shape { dim { size: -1 name: "n" } }'}, "[?]"),
    ],
)
def test_the_shape_of_a_placeholder(producer, attrs, shape):
    source = text_graph(node("x", "Placeholder", dtype=FLOAT, **attrs), producer=producer)
    assert str(fx.import_graph_def(source).tensor("x").shape) == shape


PARTLY_SUPPORTED = text_graph(
    node("wav", "Placeholder", dtype="type: DT_STRING"),
    node("decoded", "DecodeWav", "wav"),
    node("features", "Mfcc", "decoded", "decoded:1"),
    node("weights", "VariableV2", dtype="type: DT_DOUBLE_REF"),
    node("weights/read", "Identity", "weights", T="type: DT_DOUBLE"),
    node("y", "Mul", "features", "weights/read", T="type: DT_DOUBLE"),
    node("rate", "Neg", "decoded:1", T=INT),
    node("odd", "Neg", "rate", T=INT, flavour="i: 1"),
    node("clash", "MatMul", "three", "three"),
    tensor("quantized", "QINT8", "int_val: 1"),
    const("three", 3),
)


def test_what_cannot_run_blocks_only_the_fetches_that_need_it():
    with fx.Session(fx.import_graph_def(PARTLY_SUPPORTED)) as session:
        assert session.run("three") == 3
        y, rate = session.run(["y", "rate"], {"features": [2], "weights/read": [4], "decoded:1": 5})
        assert (y.dtype, y.tolist(), rate) == (np.float64, [8], -5)
        with pytest.raises(fx.UnimplementedError) as caught:
            session.run(["y", "odd", "clash", "quantized"])
    for expected in [
        "DecodeWav ('decoded'), Mfcc ('features'): the op is not supported",
        "VariableV2 ('weights'): the model's variables are not frozen",
        "Neg ('odd'): its attr 'flavour' is not supported",
        "MatMul ('clash'): ",
        "Const ('quantized'): dtype qint8 is not supported",
    ]:
        assert expected in str(caught.value)


def test_an_unknown_output_takes_the_dtype_that_its_reader_has_by_default():
    source = text_graph(
        node("axes", "Strange", T=FLOAT), const("x", [1, 2]), node("y", "Sum", "x", "axes")
    )
    assert run(source, "y", {"axes": [0]}) == 3


def test_a_users_op_runs_in_an_imported_graph():
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"], name="ImportedTimes")
    def times(x, *, factor: int):
        return x * factor

    source = text_graph(const("x", 3), node("y", "ImportedTimes", "x", factor="i: 5"))
    assert run(source, "y") == 15


def test_a_model_is_wired_between_the_users_own_nodes(graph, session):
    rows = fx.placeholder("float32", ["batch", 2], name="x")
    with fx.name_scope("outer"):
        assert fx.import_graph_def(SCALE, input_map={"x:0": rows + 1}, prefix="a") is graph
    first = graph.tensor("outer/a/y:0")
    fx.import_graph_def(
        SCALE, input_map={"x": fx.async_identity(first), "factor": 2.0}, prefix="b/"
    )
    assert str(graph.tensor("b/y").shape) == "[batch, 2]"
    assert session.run("b/y", {rows: [[0, 1]]}).tolist() == [[6, 12]]


def test_a_model_can_be_the_body_of_a_map(session):
    def model(row):
        return fx.import_graph_def(SCALE, input_map={"x": row[None]}).tensor("MapRows/body/y")

    assert session.run(fx.map_fn(model, [[1.0, 2.0]])).tolist() == [[[3, 6]]]


def test_a_name_that_is_taken_moves_no_other_node(graph, session):
    fx.constant(0, name="c")
    fx.import_graph_def(text_graph(const("c", 1), const("c_1", 2), node("y", "Sub", "c", "c_1")))
    assert session.run(["c_1", "c_2", "y"]) == [2, 1, -1]
    with pytest.warns(RuntimeWarning, match="several nodes were named 'c'"):
        graph.node("c")


@pytest.mark.parametrize(
    ("key", "dtype", "shape", "why"),
    [
        ("facter:0", "float32", [], "no node 'facter'; did you mean 'factor'"),
        ("x:1", "float32", [1, 2], "'x' has no output 1"),
        ("x", "int32", [1, 2], r"x:0 is float32\[\?, 2\], but was given .*int32"),
        ("x", "float32", [1, 3], r"x:0 is float32\[\?, 2\], but was given .*\[1, 3\]"),
        ("factor", "int32", [], r"factor:0 is float32\[\], but was given"),
    ],
)
def test_a_bad_input_map_is_refused_and_adds_nothing(graph, key, dtype, shape, why):
    with pytest.raises(fx.OpError, match=f"input_map: .*{why}"):
        fx.import_graph_def(SCALE, input_map={key: fx.placeholder(dtype, shape)})
    assert len(graph.nodes) == 1


def test_a_long_chain_in_reverse_order():
    chain = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(3001)]
    assert run(text_graph(*chain[::-1], const("n0", 1)), "n3001") == -1
