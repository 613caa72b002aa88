"""ONNX files that are cut, damaged or made to do harm."""

import os

import numpy as np
import onnx
import pytest

import flowexec as fx
from support.damaged_onnx import samples, try_damaged
from support.onnx_models import Fed, floats, loaded, one_node, parsed

FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def test_a_file_that_is_cut_anywhere_is_refused():
    content = parsed("g (float[n, 40] x) => (float[] y) { y = MatMul(x, w) }", w=floats(40, 40))
    del content.opset_import[1:]
    content = content.SerializeToString()
    for length in [
        *range(2, 90),
        *range(90, len(content), 97),
        *range(len(content) - 70, len(content)),
    ]:
        with pytest.raises(fx.DataLossError, match="damaged or cut short"):
            fx.load_model(content[:length])


@pytest.fixture
def with_data(tmp_path):
    """Gives the path of a model whose weight has these settings for its external data."""

    def write(**settings):
        model = parsed("g () => (float[] y) { y = Neg(w) }")
        weight = model.graph.initializer.add(name="w", data_type=1, dims=[3], data_location=1)
        for key, value in {"location": "w.data", **settings}.items():
            weight.external_data.add(key=key, value=str(value))
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    (folder := tmp_path / "model").mkdir()
    for place in folder / "w.data", tmp_path / "secret":
        place.write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(folder / "pipe")
    return write


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        ({"location": "gone.data"}, "'gone.data' cannot be read"),
        ({"location": "../secret"}, "outside its folder"),
        ({"location": "link"}, "link that leads outside"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "pipe"}, "not a plain file"),
        ({"offset": 8}, "cut short"),
        ({"offset": -4}, "cut short"),
        ({"length": 16}, "damaged: tensor 'w'"),
        ({"length": "many"}, "damaged: tensor 'w'"),
    ],
)
def test_bad_external_data(with_data, settings, saying):
    assert fx.load_model(with_data(offset=4))()["y"].tolist() == [-2, -3, -4]
    with pytest.raises(fx.OpError, match=saying):
        fx.load_model(with_data(**settings))


def test_external_data_is_only_read_from_beside_a_path(with_data, tmp_path, monkeypatch):
    with pytest.raises(fx.PermissionDeniedError, match="outside its folder"):
        fx.load_model(with_data(location=tmp_path / "secret"))
    monkeypatch.chdir(with_data().parent)
    with pytest.raises(fx.InvalidArgumentError, match=r"give the path"):
        fx.load_model(with_data().read_bytes())


@pytest.mark.parametrize(
    ("steps", "error", "saying"),
    [
        ("y = Neg(nothing)", fx.DataLossError, "needs 'nothing', which nothing gives"),
        ("y = Neg(x) y = Abs(x)", fx.DataLossError, "two tensors are named 'y'"),
        ("h = Neg(y) y = Abs(h)", fx.DataLossError, "depends on itself"),
        ("[bad] y = MatMul(x, x)", fx.InvalidArgumentError, "'bad/MatMul'.*3 columns but b has 2"),
        ("[bad] y = Concat(x, x)", fx.InvalidArgumentError, "'bad'.*'axis' is required"),
        ("[bad] y = Softmax<axis = 1.5>(x)", fx.InvalidArgumentError, "'axis' must be of the kind"),
        ("[bad] y = Gather(x)", fx.InvalidArgumentError, "'bad'.*missing.*'indices'"),
    ],
)
def test_a_malformed_graph_is_refused_with_the_cause(steps, error, saying):
    with pytest.raises(error, match=saying):
        loaded(parsed(f"g (float[2, 3] x) => (float[] y) {{ {steps} }}"))


def test_a_function_that_calls_itself_is_refused():
    text = f"""g (float x) => (float y) {{ y = local.F(x) }}
    {FUNCTION} F (a) => (b) {{ b = local.F(a) }}"""
    with pytest.raises(fx.ResourceExhaustedError, match="nested over 48 deep"):
        loaded(parsed(text))


@pytest.mark.parametrize("innermost", ["Neg", "local.Unknown"])
def test_functions_that_would_double_forty_times_are_refused(innermost, monkeypatch):
    monkeypatch.setattr("flowexec.formats.graph_def.limits.GROWTH", 1000)
    functions = [
        f"{FUNCTION} F{n} (a) => (b) {{ c = local.F{n + 1}(a) b = local.F{n + 1}(c) }}"
        for n in range(40)
    ]
    last = f"{FUNCTION} F40 (a) => (b) {{ b = {innermost}(a) }}"
    with pytest.raises(fx.ResourceExhaustedError, match="would grow to over"):
        loaded(parsed(" ".join(["g (float x) => (float y) { y = local.F0(x) }", *functions, last])))


def test_a_sparse_weight_may_not_ask_for_all_memory():
    model = parsed("g () => (float[] y) { y = Neg(w) }")
    parts = (onnx.numpy_helper.from_array(x, "w") for x in (np.float32([1]), np.array([0])))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2**40]))
    with pytest.raises(fx.ResourceExhaustedError, match="its weights come to over"):
        loaded(model)


def test_a_convolution_refuses_channels_that_would_make_other_groups():
    model, _ = one_node("Conv", Fed(floats(1, 2, 3, 3), (1,)), floats(4, 2, 1, 1))
    with pytest.raises(fx.InvalidArgumentError, match=r"\[\?, 2, \?, \?\] and \[1, 4, 3, 3\]"):
        loaded(model)(floats(1, 4, 3, 3))


@pytest.mark.parametrize("index", range(len(samples())))
def test_random_damage_gives_a_model_or_an_op_error(index):
    outcomes = {try_damaged(samples()[index], seed) for seed in range(150)}
    assert outcomes == {"loaded", "refused"}
