"""`fx.load_model` on ONNX files: inputs and outputs, names, shapes, weights and memory."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import flowexec as fx
from flowexec.formats.graph_def import wire
from flowexec.graph.names import NameTable
from support.onnx_models import Fed, agrees, floats, loaded, one_node, parsed

LAYERS = """g (float[batch, 3] x, float[batch] other) => (float[7, 7] y, float[] z) {
    ["/dense/MatMul"] h = MatMul(x, w)
    ["/dense/Gelu"] y = HardSwish(h)
    z = Neg(other)
}"""
W = floats(3, 2)


def test_a_model_is_a_function_with_the_files_names_and_inferred_shapes(tmp_path):
    onnx.save(parsed(LAYERS, w=W), tmp_path / "layers.bin")
    with fx.load_model(tmp_path / "layers.bin") as model:
        assert repr(model) == (
            "<CompiledFunction layers(x: float32[batch, 3], other: float32[batch])"
            " -> {'y': float32[batch, 2], 'z': float32[batch]}>"
        )
        assert model.outputs["y"].node.name == "/dense/Gelu"
        assert [x.node.name for x in model.graph.node("/dense/MatMul").inputs] == ["x", "w"]
        assert model([[0, 0, 0]], other=[2])["z"].tolist() == [-2]
        with pytest.raises(fx.InvalidArgumentError, match="batch is 1 elsewhere"):
            model([[0, 0, 0]], [2, 3])


def test_outputs_picks_tensors_and_leaves_out_what_they_do_not_need():
    model = loaded(parsed(LAYERS.replace("Neg", "local.Unknown"), w=W), outputs=["h", "w"])
    results = model(x=np.eye(3))
    assert list(results) == ["h", "w"]
    assert [node.name for node in model.graph.nodes] == ["x", "w", "/dense/MatMul"]
    np.testing.assert_array_equal(results["h"], W)
    with pytest.raises(fx.NotFoundError, match="no tensor 'others'; did you mean 'other'"):
        loaded(parsed(LAYERS, w=W), outputs=["others"])
    with pytest.raises(fx.NotFoundError, match="no signatures"):
        loaded(parsed(LAYERS, w=W), signature="serving_default")


@pytest.mark.parametrize(
    ("a", "b", "shapes", "expected"),
    [
        (["batch size", 3], ["batch size", "n"], None, "[batch_size, 3] [batch_size, n]"),
        (["?", None], ["None", -1], None, "[a_0, a_1] [b_0, b_1]"),
        (["any", "any"], ["any"], None, "[a_0, a_1] [b_0]"),
        (["n + 1"], ["n_1", "2d", "min"], None, "[n_1_2] [n_1, _2d, min_]"),
        (None, ["n", 3], {"a": ["n", "2*n"]}, "[n, 2*n] [n, 3]"),
        ([1, 3], [None], {"a": ["b_0", 5]}, "[b_0, 5] [b_0_2]"),
    ],
)
def test_open_sizes_get_names(a, b, shapes, expected):
    model = parsed("g (float a, float b) => (float y, float z) { y = Neg(a) z = Neg(b) }")
    for end, shape in zip(model.graph.input, (a, b), strict=True):
        end.CopyFrom(onnx.helper.make_tensor_value_info(end.name, 1, shape))
    assert " ".join(str(x.shape) for x in loaded(model, shapes=shapes).inputs.values()) == expected


def test_nodes_may_be_out_of_order_and_weights_may_be_listed_as_inputs():
    text = "g (float[n, 3] x, float[3, 2] w) => (float[] y) { y = Neg(h) h = MatMul(x, w) }"
    assert list(agrees(parsed(text, w=W), {"x": floats(4, 3)}).inputs) == ["x"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("g = Mul(f, twice) r = Floor(g)", "2*n"),
        ("g = Div(f, three) r = Ceil(g)", "(n+2)//3"),
        ("g = Mul(f, half) r = Add(g, half)", "(n+1)//2"),
        ("g = Div(f, three) r = Mul(g, three)", "?"),
        ("r = Mul(f, tenth)", "?"),
    ],
)
def test_arithmetic_on_sizes_is_followed_through_floats_while_those_are_exact(steps, expected):
    text = f"""g (float[n] x) => (float[] y) {{
        s = Shape(x) f = Cast<to = 1>(s) {steps} i = Cast<to = 7>(r) y = ConstantOfShape(i)
    }}"""
    numbers = {"twice": 2, "three": 3, "half": 0.5, "tenth": 0.1}
    model = parsed(text, **{name: np.float32(x) for name, x in numbers.items() if name in steps})
    for length in (0, 1, 7, 30):
        function = agrees(model, {"x": floats(length)}, exact_shapes=False)
    assert str(function.outputs["y"].shape) == f"[{expected}]"


@pytest.mark.parametrize("rows", [0, 2])
def test_a_flattened_batch_is_restored_exactly(rows):
    text = """g (float[b, s, 6] x) => (float[] y) {
        flat = Reshape(x, rows) b = Shape<end = 1>(x) target = Concat<axis = 0>(b, rest)
        y = Reshape(flat, target)
    }"""
    x = floats(rows, 5, 6)
    model = parsed(text, rows=[-1, 6], rest=[-1, 3, 2])
    function = agrees(model, {"x": x}, expected=[x.reshape(rows, 5, 3, 2)])
    assert str(function.outputs["y"].shape) == "[b, s, 3, 2]"


def test_one_error_lists_all_that_is_missing_and_names_onnx_op():
    text = """g (float[3] x, bool flag, seq(float) rows) => (float[] y, float[] z) {
        [first] a = local.Fancy(x)
        b = Relu(a)
        y = If (flag) <
            then_branch = t () => (float[] p) { [second] p = local.Fancier(b) },
            else_branch = e () => (float[] q) { q = Neg(b) }>
        [third] c = Relu<speed = 2>(x)
        [fourth] d = Cast<to = 17>(x)
        e = SequenceLength(rows)
        z = Sum(c, d, e)
        unneeded = local.Unneeded(x)
    }"""
    with pytest.raises(fx.UnimplementedError) as caught:
        loaded(parsed(text, 19))
    assert str(caught.value).splitlines()[1:] == [
        "    input ('rows'): only tensors can be a model's inputs and outputs",
        "    local.Fancy ('first'), local.Fancier ('y/second'): the op is not supported",
        "    Relu ('third'): its attribute 'speed' is not supported",
        "    Cast ('fourth'): the dtype float8_e4m3fn is not supported",
        "fx.onnx_op(path) runs the whole model on ONNX Runtime instead",
    ]


def test_an_input_that_the_outputs_do_not_need_is_no_obstacle():
    text = "g (float[3] x, seq(float) rows) => (float[] y) { y = Neg(x) }"
    assert list(loaded(parsed(text)).inputs) == ["x"]


@pytest.mark.parametrize(
    ("opset", "op", "saying"), [(6, "Add", "oldest is 7"), (99, "Add", "upgrade")]
)
def test_an_opset_whose_ops_may_mean_something_else_is_refused(opset, op, saying):
    with pytest.raises(fx.UnimplementedError, match=saying):
        loaded(one_node(op, Fed([1.0]), [1.0], opset=opset)[0])


def test_a_users_op_may_have_the_name_of_one_that_the_rules_use():
    @fx.op(name="ResizeAxis", inputs=["x: float32[]"], outputs=["y: float32[]"])
    def own(x):
        return x + 1

    agrees(*one_node("Resize", Fed(floats(1, 1, 3, 3)), None, np.float32([1, 1, 2, 2])))
    with fx.Graph() as graph:
        assert fx.Session(graph).run(graph.create_node("ResizeAxis", [1]).outputs[0]) == 2


@pytest.mark.parametrize("place", ["raw", "typed", "external", "constant", "sparse"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int8", "bool"])
def test_a_weight_is_the_same_wherever_the_file_keeps_it(place, dtype, tmp_path):
    array = (3 * floats(70, 80)).round().astype(dtype)
    model = parsed("g () => (float[] y) { y = Identity(w) }")
    tensor = onnx.numpy_helper.from_array(array, "w")
    if place == "typed":
        tensor = onnx.helper.make_tensor("w", tensor.data_type, array.shape, array.ravel())
    tensor.data_location = onnx.TensorProto.DEFAULT
    if place == "constant":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    elif place == "sparse":
        parts = (
            onnx.numpy_helper.from_array(x, "w") for x in (array[array != 0], np.argwhere(array))
        )
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, array.shape))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=place == "external")
    function = fx.load_model(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():  # It has read all that it needs.
        path.write_bytes(b"")
    np.testing.assert_array_equal(function()["y"], array, strict=True)


def test_weights_of_four_bits_can_be_dequantised():
    levels = np.arange(9000).reshape(100, 90) % 16 - 8
    model, _ = one_node("DequantizeLinear", levels.astype("int4"), np.float32(0.5), opset=21)
    np.testing.assert_array_equal(loaded(model)()["y0"], levels / 2)


@pytest.mark.parametrize("is_external", [False, True])
def test_loading_holds_one_copy_of_the_weights_and_dropping_frees_it(is_external, tmp_path):
    weights = {f"w{index}": floats(128, 128, 3, 3, seed=index) for index in range(16)}
    layers = " ".join(f"x{index + 1} = Conv(x{index}, w{index})" for index in range(16))
    model = parsed(f"g (float[n, 128, h, w] x0) => (float[] x16) {{ {layers} }}", **weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    fx.load_model(tmp_path / "m.onnx")
    size = sum(array.nbytes for array in weights.values())
    tracemalloc.start()
    try:
        function = fx.load_model(tmp_path / "m.onnx")
        held, peak = tracemalloc.get_traced_memory()
        del function
        gc.collect()
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < held <= peak < 1.2 * size
    assert left < 0.05 * size


@pytest.mark.parametrize(
    ("lacking", "printed"), [("onnxruntime", "[-1.]"), ("onnx", "flowexec[onnx]")]
)
def test_it_needs_the_onnx_package_and_not_onnx_runtime(lacking, printed, tmp_path):
    onnx.save(parsed("g (float[1] x) => (float[] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    script = f"""
import sys
sys.modules[{lacking!r}] = None
import flowexec as fx
try:
    print(fx.load_model(sys.argv[1])([1])["y"])
except fx.FailedPreconditionError as error:
    print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
    assert printed in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_long_list_of_numbers_is_not_scanned_item_by_item(monkeypatch):
    scanned, varint = [], wire.read_varint
    monkeypatch.setattr(wire, "read_varint", lambda *given: scanned.append(1) or varint(*given))
    attrs = {"keys_int64s": range(5000), "values_int64s": range(1, 5001)}
    agrees(*one_node("ai.onnx.ml.LabelEncoder", Fed([7, 4999]), **attrs))
    assert 0 < len(scanned) < 200


def test_many_nodes_of_one_name_are_named_in_linear_time():
    class Counting(set):
        tries = 0

        def __contains__(self, name):
            self.tries += 1
            return super().__contains__(name)

    names = NameTable(taken := Counting())
    for _ in range(200):
        names.release(names.free("same"))
        taken.add(names.free("same"))
    assert "same_199" in taken
    assert taken.tries < 2000
