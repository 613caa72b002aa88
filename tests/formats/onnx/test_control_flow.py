"""Branches, loops, functions and sequences in ONNX models."""

import numpy as np
import pytest

import flowexec as fx
from support.onnx_models import agrees, floats, loaded, parsed

X = floats(4, 3)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "yes": True}


def model(text, opset=18, **weights):
    return parsed(text, opset, **{k: v for k, v in NUMBERS.items() if k in text}, **weights)


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_reads_the_tensors_and_weights_around_it(flag):
    text = """g (float[n, 3] x, bool[1] flag) => (float[] y) {
        y = If (flag) <
            then_branch = a () => (float[] p) { p = MatMul(x, w) },
            else_branch = b () => (float[] q) { r = MatMul(x, w) q = Neg(r) }>
    }"""
    function = agrees(model(text, w=floats(3, 40)), {"x": X, "flag": np.array([flag])})
    assert [node.name for node in function.graph.nodes if node.op == "Const"].count("w") == 1


SQUEEZE_IF_ONE = """g (float[n, {}] x) => (float[] y) {{
    s = Shape(x) width = Gather(s, one) flag = Equal(width, one)
    y = If (flag) <
        then_branch = a () => (float[] p) {{ p = Squeeze(x, second) }},
        else_branch = b () => (float[] q) {{ q = Identity(x) }}>
}}"""


@pytest.mark.parametrize("width", [1, 3])
def test_a_branch_that_shapes_decide_is_the_only_one_built(width):
    x = floats(4, width)
    function = agrees(model(SQUEEZE_IF_ONE.format(width)), {"x": x}, expected=[x.squeeze()])
    assert "If" not in {node.op for node in function.graph.nodes}
    agrees(model(SQUEEZE_IF_ONE.format("m")), {"x": floats(4, width)}, exact_shapes=False)


def test_a_branch_for_other_shapes_fails_only_the_steps_that_take_it():
    text = """g (float[n, 3] x, bool flag) => (float[] y) {
        y = If (flag) <
            then_branch = a () => (float[] p) { p = MatMul(x, w) },
            else_branch = b () => (float[] q) { q = Neg(x) }>
    }"""
    function = loaded(model(text, w=floats(5, 2)))
    assert str(function.outputs["y"].shape) == "[n, 3]"
    np.testing.assert_array_equal(function(X, False)["y"], -X)
    with pytest.raises(fx.InvalidArgumentError, match="3 columns but b has 5 rows"):
        function(X, True)


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_counted_loop_collects_an_exact_shape(rows):
    text = """g (float[n, 3] x, float[m] start) => (float[] last, float[] all) {
        s = Shape(x) count = Gather(s, zero)
        last, all = Loop (count, yes, start) <body = b (int64 i, bool c, float[m] v)
            => (bool d, float[m] u, float[m] item) {
            d = Identity(c) row = Gather(x, i) t = ReduceSum(row) u = Add(v, t) item = Neg(u)
        }>
    }"""
    x, start = floats(rows, 3), floats(2)
    sums = start + np.cumsum(x.sum(1))[:, None]
    expected = [sums[-1] if rows else start, -sums]
    function = agrees(model(text), {"x": x, "start": start}, expected=expected)
    assert str(function.outputs["all"].shape) == "[n, m]"


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("start", [0, 1, 7])
def test_a_loop_that_compares_a_counter_has_a_known_length(rows, start):
    text = """g (float[n, 3] x) => (int64 end, float[] all) {
        s = Shape(x) count = Gather(s, zero) go = Less(start, count)
        end, all = Loop (most, go, start) <body = b (int64 i, bool c, int64 k)
            => (bool d, int64 j, float[3] row) {
            row = Gather(x, k) j = Add(k, one)
            a = Cast<to = 1>(j) e = Cast<to = 1>(count) d = Less(a, e)
        }>
    }"""
    x = floats(rows, 3)
    expected = [np.array(max(start, min(rows, start + 3))), x[start : start + 3]]
    agrees(model(text, start=start, most=3), {"x": x}, expected=expected)


def test_a_loop_that_stops_on_its_data_may_grow_a_variable():
    text = """g (float[n] x) => (float[] grown, float[] sums) {
        grown, sums = Loop (, yes, x) <body = b (int64 i, bool c, float[] v)
            => (bool d, float[] u, float t) {
            u = Concat<axis = 0>(v, v) t = ReduceSum<keepdims = 0>(u) d = Less(t, limit)
        }>
    }"""
    feeds = {"x": np.float32([1, 2])}
    expected = [np.float32([1, 2] * 8), np.float32([6, 12, 24])]
    agrees(model(text, limit=np.float32(20)), feeds, exact_shapes=False, expected=expected)


def test_an_endless_loop_ends_with_its_timeout():
    text = """g (float x) => (float y) {
        y = Loop (, yes, x) <body = b (int64 i, bool c, float v) => (bool d, float u) {
            d = Identity(c) u = Neg(v)
        }>
    }"""
    with loaded(model(text)) as function, pytest.raises(fx.DeadlineExceededError):
        function(1, timeout=0.05)


def test_a_scan_along_other_axes_and_backwards():
    text = """g (float[n, m] x, float[n] start) => (float[] last, float[] all) {
        last, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n] v, float[n] row) => (float[n] u, float[n] item) {
                u = Add(v, row) item = Relu(u)
        }>
    }"""
    agrees(model(text), {"x": X, "start": floats(4)})


def test_functions_call_each_other_and_pass_attributes_on():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    text = f"""g (float[n, 3] x) => (float[] y, float[] z) {{
        [block] y = local.Outer<slope = 0.5>(x, w)
        z = local.Outer(x)
    }}
    {header} Outer <slope: float = 0.25> (a, floor) => (b) {{
        c = Clip(a, floor) [inner] b = local.Inner<rate = @slope>(c)
    }}
    {header} Inner <rate> (a) => (b) {{ [leak] b = LeakyRelu<alpha: float = @rate>(a) }}"""
    low = np.maximum(X, -1)
    expected = [np.where(low < 0, low / 2, low), np.where(X < 0, X / 4, X)]
    function = agrees(model(text, w=np.float32(-1)), {"x": X}, expected=expected)
    assert function.outputs["y"].node.name == "block"


@pytest.mark.parametrize("sizes", ["4, 3", "n, 3", "n, m"])
@pytest.mark.parametrize(
    "steps",
    [
        "s = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = 0>(s)",
        "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = 1, new_axis = 1>(s)",
        "s = SplitToSequence<axis = 1>(x, two) y = ConcatFromSequence<axis = -1>(s)",
        "s = SplitToSequence<axis = 1>(x, parts) y = SequenceAt(s, at)",
        "s = SplitToSequence(x) t = SequenceErase(s, at) y = ConcatFromSequence<axis = 0>(t)",
        "s = SplitToSequence(x) t = SequenceErase(s) y = SequenceLength(t)",
        "s = SplitToSequence(x) t = SequenceInsert(s, x, at) y = ConcatFromSequence<axis = 0>(t)",
        """n = Neg(x) s = SequenceConstruct(x, n)
        t = SequenceInsert(s, x, one) y = SequenceAt(t, at)""",
        """s = SplitToSequence(x)
        t = SequenceMap<body = b (float[] r, float[] all) => (float[] o) { o = Mul(r, all) }>(s, x)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(t)""",
        """e = SequenceEmpty()
        s = Loop (two, yes, e) <body = b (int64 i, bool c, seq(float) v) => (bool d, seq(float) u) {
            d = Identity(c) row = Gather(x, i) u = SequenceInsert(v, row)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(s)""",
    ],
)
def test_sequences(steps, sizes):
    kind = "int64" if "Length" in steps else "float[]"
    text = f"g (float[{sizes}] x, int64 at) => ({kind} y) {{ {steps} }}"
    agrees(model(text, parts=[1, 2]), {"x": X, "at": np.array(-1)}, exact_shapes=False)


def test_a_position_outside_a_sequence_fails_the_step():
    text = """g (float[4, 3] x, int64 at) => (int64 y) {
        s = SplitToSequence(x) t = SequenceErase(s, at) u = SequenceAt(t, zero) y = Size(u)
    }"""
    with pytest.raises(fx.InvalidArgumentError, match="no position 4"):
        loaded(model(text))(X, 4)


@pytest.mark.parametrize("count", ["most", ""])
def test_the_body_can_end_a_loop_that_was_given_no_condition(count):
    text = f"""g (float[n, 3] x) => (float[] y, int64[] steps) {{
        y, steps = Loop ("{count}", "", x) <body = b (int64 i, bool c, float[n, 3] v)
            => (bool d, float[n, 3] u, int64 j) {{
            d = Less(i, two) u = Add(v, v) j = Identity(i)
        }}>
    }}"""
    agrees(model(text, most=5), {"x": X})


def test_a_body_may_declare_its_counter_as_a_vector():
    text = """g (float[n, 3] x) => (float[] rows) {
        rows = Loop (two, go) <body = b (int64[1] i, bool[1] c) => (bool[1] d, float[1, 3] row) {
            d = Identity(c) row = Gather(x, i)
        }>
    }"""
    agrees(model(text, go=[True]), {"x": X})


@pytest.mark.parametrize("width", [1, 3])
def test_ops_after_a_branch_that_leaves_the_rank_open(width):
    text = """g (float[n, m, 4] x) => (float[] y, float[] z) {
        s = Shape(x) width = Gather(s, one) flag = Equal(width, one)
        q = If (flag) <
            then_branch = a () => (float[] p) { p = Squeeze<axes = [1]>(x) },
            else_branch = b () => (float[] r) { r = Identity(x) }>
        z = Softmax<axis = 1>(q) i = ArgMax<axis = -1>(q)
        g = GatherElements<axis = -1>(q, i) y = Flatten(g)
    }"""
    agrees(model(text, 12), {"x": floats(2, width, 4)}, exact_shapes=False)


@pytest.mark.parametrize(("limit", "is_counted"), [(3, True), (2.5, False)])
def test_a_counter_may_be_compared_with_a_stored_float(limit, is_counted):
    text = """g (float[n, 3] x) => (float[] rows) {
        rows = Loop (, yes) <body = b (int64 i, bool c) => (bool d, float[3] row) {
            j = Add(i, one) f = Cast<to = 1>(j) d = Less(f, limit) row = Gather(x, i)
        }>
    }"""
    agrees(model(text, limit=np.float32(limit)), {"x": X}, exact_shapes=is_counted)


def test_a_loop_may_slice_by_bounds_that_it_cuts_from_a_table():
    text = """g (float[n, 3] x) => (float[] rows) {
        rows = Loop (two, yes) <body = b (int64[1] i, bool c) => (bool d, float[1, 3] row) {
            d = Identity(c) j = Add(i, one) start = Slice(picks, i, j) end = Add(start, one)
            row = Slice(x, start, end, first)
        }>
    }"""
    agrees(model(text, picks=[3, 1]), {"x": X}, exact_shapes=False)
