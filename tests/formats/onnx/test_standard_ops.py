"""Standard ops with stored weights and open sizes, as exporters write them."""

import itertools
import random

import numpy as np
import pytest

import flowexec as fx
from support.onnx_models import Fed, agrees, floats, integers, loaded, one_node, parsed

EVERY_AXIS = range(6)
PLANE = 0, 2, 3, 4


def draws(count, draw):
    rng = random.Random(0)
    return pytest.mark.parametrize("case", [draw(rng) for _ in range(count)], ids=str)


def window(rng, dilated=True, ranks=(1, 2, 2, 3)):
    rank = rng.choice(ranks)
    kernel = [rng.randint(1, 3) for _ in range(rank)]
    attrs = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in range(rank)]}
    if rng.random() < 0.3:
        attrs["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        attrs["strides"] = list(map(min, attrs["strides"], kernel))
    else:
        attrs["pads"] = [rng.randrange(side) for side in kernel * 2]
        if dilated and rng.random() < 0.4:
            attrs["dilations"] = [rng.randint(1, 2) for _ in range(rank)]
    return attrs


def images(channels, attrs):
    return Fed(floats(2, channels, *[7, 6, 5][: len(attrs["kernel_shape"])]), PLANE)


@draws(40, lambda rng: {**window(rng), "group": rng.choice([1, 2, 4])})
@pytest.mark.parametrize("count", [4, 8])
def test_conv(case, count):
    filters = floats(count, 4 // case["group"], *case["kernel_shape"])
    agrees(*one_node("Conv", images(4, case), filters, floats(count), **case))


def transposed(rng):
    attrs = {**window(rng), "group": rng.choice([1, 1, 2, 4])}
    if "auto_pad" not in attrs:
        attrs["output_padding"] = [rng.randrange(stride) for stride in attrs["strides"]]
    return attrs


@draws(40, transposed)
def test_conv_transpose(case):
    filters, bias = floats(4, 3, *case["kernel_shape"]), floats(3 * case["group"])
    agrees(*one_node("ConvTranspose", images(4, case), filters, bias, **case))


def pooling(rng, dilated=True):
    attrs = window(rng, dilated)
    return {**attrs, "ceil_mode": rng.randrange(2) * ("auto_pad" not in attrs)}


@draws(30, lambda rng: {**pooling(rng), "storage_order": rng.randrange(2)})
@pytest.mark.parametrize("outputs", [1, 2])
def test_max_pool(case, outputs):
    agrees(*one_node("MaxPool", images(2, case), outputs=outputs, **case))


@draws(30, lambda rng: {**pooling(rng, False), "count_include_pad": rng.randrange(2)})
def test_average_pool(case):
    agrees(*one_node("AveragePool", images(2, case), opset=19, **case))


def resizing(rng):
    mode = rng.choice(["nearest", "linear", "cubic"])
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    target = rng.choice([[2.0, 2.0], [0.5, 1.5], [3.0, 0.25], [5, 13], [1, 8], [18, 4]])
    attrs = {"coordinate_transformation_mode": rng.choice(coordinates)}
    return target, {**attrs, "mode": mode, "nearest_mode": rng.choice(roundings)}


@draws(60, resizing)
def test_resize(case):
    target, attrs = case
    x = Fed(floats(2, 3, 9, 8), (2, 3))
    if isinstance(target[0], float):
        agrees(*one_node("Resize", x, None, np.float32([1, 1, *target]), **attrs))
    else:
        agrees(*one_node("Resize", x, None, None, [2, 3, *target], **attrs))


def recurrence(rng):
    op = rng.choice(["RNN", "GRU", "LSTM"])
    attrs = {"direction": rng.choice(["forward", "reverse", "bidirectional"])}
    attrs |= rng.choice([{}, {}, {"clip": 0.7}])
    attrs |= {"GRU": {"linear_before_reset": rng.randrange(2)}}.get(op, {})
    return op, attrs, [rng.random() < 0.6 for _ in range(5)]


@draws(40, recurrence)
def test_recurrent_layers(case):
    op, attrs, are_given = case
    ways, gates = (
        1 + (attrs["direction"] == "bidirectional"),
        3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op],
    )
    state = Fed(floats(ways, 4, 3), (1,))
    optional = [floats(ways, 2 * gates), Fed(np.int32([5, 2, 0, 4]), names="c"), state]
    optional += [state, floats(ways, 9)] * (op == "LSTM")
    inputs = [x if is_given else None for x, is_given in zip(optional, are_given, strict=False)]
    x, weights = Fed(floats(5, 4, 2), (0, 1)), [floats(ways, gates, 2), floats(ways, gates, 3)]
    agrees(*one_node(op, x, *weights, *inputs, outputs=2 + (op == "LSTM"), hidden_size=3, **attrs))


def test_a_recurrent_layer_with_other_activations():
    attrs = {"activations": ["HardSigmoid", "LeakyRelu", "Softsign"], "input_forget": 1}
    attrs |= {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4], "hidden_size": 3}
    inputs = Fed(floats(5, 4, 2), (0, 1)), floats(1, 12, 2), floats(1, 12, 3)
    agrees(*one_node("LSTM", *inputs, outputs=3, **attrs))


X = Fed(floats(3, 4, 5), EVERY_AXIS)
CHANNELS = Fed(floats(2, 4, 3, 5), PLANE)
BYTES = Fed(integers(256, 3, 600, dtype="uint8"))
LAST = np.iinfo(np.int64).max


def case(op, *inputs, **attrs):
    return pytest.param(op, inputs, attrs, id=op)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        case("Slice", X, [1, -3], [LAST, -1], [0, -1]),
        case("Slice", X, [-1], [-LAST], [1], [-2]),
        case("Slice", X, np.int32([1]), np.int32([2**31 - 1]), np.int32([2])),
        case("Slice", X, starts=[1], ends=[1_000_000_000], axes=[1], opset=9),
        case("Reshape", X, [0, -1]),
        case("Reshape", X, [0, 0, 1, -1]),
        case("Flatten", X, axis=-1),
        case("Unsqueeze", X, axes=[4, 0], opset=9),
        case("Unsqueeze", X, [-1, 1]),
        case("Squeeze", Fed(floats(3, 1, 2)), axes=[-2], opset=11),
        case("Split", X, axis=2, num_outputs=3, outputs=3),
        case("Split", Fed(floats(3, 5)), axis=1, split=[1, 4], outputs=2, opset=11),
        case("Expand", Fed(floats(3, 1)), [2, 1, 4]),
        case("Pad", X, pads=[0, 1, 0, 0, 2, -1], value=2.0, opset=9),
        *[case("Pad", X, [0, 2, 1, 0, -1, 3], mode=mode) for mode in ("edge", "reflect")],
        case("Gather", X, [[-1, 0]], axis=1),
        case("Gather", floats(7, 2), Fed(integers(7, 3, 4, low=-7))),
        case("GatherElements", X, integers(4, 2, 6, 5, low=-4), axis=1),
        case("GatherND", X, Fed(integers(4, 3, 2, 1, low=-4)), batch_dims=1),
        case("ScatterElements", X, [[[0, -1, 2]]], floats(1, 1, 3), axis=1, reduction="mul"),
        case("OneHot", Fed(integers(5, 3, 2, low=-5)), 4, np.float32([1, 3]), axis=-2),
        case("Trilu", X, -1, upper=0),
        case("Clip", X, min=-0.5, opset=9),
        case("Clip", X, np.float32(0), np.float32(6)),
        case("Pow", X, np.float32(3)),
        case("Mod", Fed(integers(9, 6, low=-9)), 4),
        case("Div", Fed(integers(9, 6, low=-9)), 4),
        case("Softmax", X, opset=11),
        case("LogSoftmax", X, axis=1),
        case("Hardmax", X, axis=1, opset=11),
        case("ReduceMean", X, axes=[0, -1], keepdims=0, opset=11),
        case("ReduceLogSumExp", X, [1], keepdims=0),
        case("TopK", X, k=2, axis=1, outputs=2, opset=9),
        case("TopK", Fed(integers(4, 3, 9)), [3], largest=0, outputs=2),
        case("ArgMax", Fed(integers(3, 3, 9, dtype="int32")), axis=1, select_last_index=1),
        case("Gemm", Fed(floats(3, 4)), floats(2, 4), floats(2), transB=1, alpha=0.5, beta=2.0),
        case("BatchNormalization", X, *[np.abs(floats(4, seed=i)) for i in range(4)], opset=9),
        case("BatchNormalization", CHANNELS, *[np.abs(floats(4, seed=i)) for i in range(4)]),
        case("GroupNormalization", CHANNELS, floats(4), floats(4), num_groups=2, opset=21),
        case("LRN", CHANNELS, size=3, alpha=0.5),
        case("DepthToSpace", CHANNELS, blocksize=2, mode="CRD"),
        case("Upsample", CHANNELS, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
        case("Upsample", CHANNELS, np.float32([1, 1, 2, 1.5]), mode="linear", opset=9),
        case("Resize", Fed(floats(1, 1, 8, 9), PLANE), np.float32([1, 1, 0.75, 0.5]), opset=10),
        case("MatMulInteger", BYTES, integers(256, 600, 2, dtype="uint8"), np.uint8(3)),
        case("DynamicQuantizeLinear", X, outputs=3),
        case("DynamicQuantizeLinear", Fed(np.zeros(3, "float32")), outputs=3),
        case("STFT", Fed(floats(2, 50, 1), (0, 1)), 4, floats(16)),
        case("Cast", Fed(integers(900, 4, low=-900)), to=8),
        case("Cast", Fed(np.array(["1e3", "-2.5", "INF"], object)), to=1),
    ],
)
def test_one_node(op, inputs, attrs):
    agrees(*one_node(op, *inputs, **attrs))


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    list(
        itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])
    ),
)
def test_grid_sample(mode, padding, aligned):
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": aligned, "opset": 20}
    agrees(*one_node("GridSample", CHANNELS, Fed(floats(2, 4, 6, 2)), **attrs))


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(count, samples):
    boxes = Fed(3 * floats(count, 4) + np.float32([0, 0, 4, 4]), names="n")
    attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": samples, "opset": 11}
    agrees(*one_node("RoiAlign", CHANNELS, boxes, Fed(integers(2, count), names="n"), **attrs))


@pytest.mark.parametrize("count", [0, 12])
def test_non_max_suppression(count):
    boxes, scores = Fed(floats(2, count, 4), (0, 1)), Fed(floats(2, 3, count), (0, 2), "bdc")
    settings = [LAST], np.float32([0.1]), np.float32([-0.5])
    agrees(*one_node("NonMaxSuppression", boxes, scores, *settings), exact_shapes=False)


def test_random_ops_follow_their_distributions_and_their_seeds():
    def drawn(op, *inputs, **attrs):
        model, feeds = one_node(op, *inputs, seed=1.5, **attrs)
        first, second = (loaded(model)(**feeds)["y0"] for _ in range(2))
        np.testing.assert_array_equal(first, second)
        return first

    like = Fed(np.full(4000, 0.25, "float32"))
    normal = drawn("RandomNormalLike", like, mean=3.0, scale=2.0)
    assert [normal.mean(), normal.std()] == pytest.approx([3, 2], abs=0.15)
    uniform = drawn("RandomUniform", shape=[4000], low=-1.0, high=3.0)
    assert [uniform.min(), uniform.max()] == pytest.approx([-1, 3], abs=0.05)
    assert drawn("Bernoulli", like).mean() == pytest.approx(0.25, abs=0.03)
    classes = drawn("Multinomial", Fed(np.log(np.float32([[1, 3]]))), sample_size=4000)
    assert classes.mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("fed", [(), (0, 1), (2, 3)])
@pytest.mark.parametrize(
    ("start", "end"), [(-9, -LAST), (-2, -LAST), (-1, LAST), (2, 2**31 - 1), (9, 0)]
)
def test_a_slice_that_goes_backward(start, end, fed):
    operands = [Fed([n], ()) if i in fed else [n] for i, n in enumerate([start, end, 1, -2])]
    agrees(*one_node("Slice", X, *operands), exact_shapes=False)


@pytest.mark.parametrize("length", [4, 5])
def test_a_crop_as_tf2onnx_writes_it_has_an_exact_shape(length):
    text = """g (float[n] x) => (float[] y) {
        s = Shape(x) amount = Mod(s, two) none = Equal(amount, zero) some = Not(none)
        a = Cast<to = 7>(some) b = Neg(a) c = Mul(amount, b)
        d = Cast<to = 7>(none) e = Mul(largest, d) end = Add(c, e) y = Slice(x, zero, end)
    }"""
    model = parsed(text, two=[2], zero=[0], largest=[2**31 - 1])
    assert str(agrees(model, {"x": floats(length)}).outputs["y"].shape) == "[2*(n//2)]"


@pytest.mark.parametrize("length", [3, 8])
def test_a_model_that_works_out_a_convolutions_size_again_keeps_exact_shapes(length):
    text = """g (float[1, 1, n] x) => (float[] y) {
        s = Shape<start = 2>(x) a = Sub(s, three) b = Div(a, two) count = Add(b, one)
        c = Conv<strides = [2]>(x, w) shape = Concat<axis = 0>(one, count, rest)
        y = Reshape<allowzero = 1>(c, shape)
    }"""
    model = parsed(text, one=[1], two=[2], three=[3], rest=[-1], w=floats(4, 1, 3))
    assert str(agrees(model, {"x": floats(1, 1, length)}).outputs["y"].shape) == "[1, (n-1)//2, 4]"


def test_a_negative_size_is_divided_toward_zero():
    text = "g (float[n] x) => (int64[] y) { s = Shape(x) a = Sub(s, four) y = Div(a, two) }"
    agrees(parsed(text, two=[2], four=[4]), {"x": floats(1)})


def test_a_size_times_a_rate_is_rounded_as_float32_does():
    text = """g (uint8[n] x) => (int64[] y) {
        s = Shape(x) f = Cast<to = 1>(s) scaled = Mul(f, rate) y = Cast<to = 7>(scaled)
    }"""
    agrees(parsed(text, rate=np.float32(441)), {"x": np.zeros(100_001, "uint8")})


def test_dropout_for_training_is_refused_at_its_default_ratio():
    model, _ = one_node("Dropout", X, None, True)
    with pytest.raises(fx.UnimplementedError, match="training mode"):
        loaded(model)


def test_a_point_outside_an_image_is_zero_whatever_the_image_holds():
    image, grid = np.float32([[[[np.inf, 1], [2, 3]]]]), np.float32([[[[5, 5], [1, 1]]]])
    agrees(*one_node("GridSample", Fed(image), Fed(grid)))


def test_bytes_that_are_resized_with_antialiasing_are_rounded():
    image = Fed(np.uint8([[[[10, 20], [10, 20]]]]))
    attrs = {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": "align_corners"}
    agrees(*one_node("Resize", image, None, None, [1, 1, 2, 4], **attrs))


@pytest.mark.parametrize("seed", range(30))
def test_random_quantised_convolutions(seed):
    rng, axes, group = np.random.default_rng(seed), 1 + seed % 2, 1 + (seed % 5 == 0)
    window, strides, dilations = (rng.integers(1, 4, axes).tolist() for _ in range(3))
    attrs = {"group": group, "strides": strides}
    if seed % 3:
        attrs |= {"pads": rng.integers(0, 3, 2 * axes).tolist(), "dilations": dilations}
    else:
        attrs |= {"auto_pad": "SAME_LOWER", "strides": np.minimum(strides, window).tolist()}
    depth = int(rng.choice([1, 3, 40]))
    x = Fed(integers(256, 2, depth * group, *[9] * axes, dtype="uint8"), (0, 2))
    filters, zeros = integers(256, 6, depth, *window, dtype="uint8"), np.uint8([7, 200])
    agrees(*one_node("ConvInteger", x, filters, *zeros, **attrs), tolerance=0)
    # Powers of two scale exactly, so no rounding can fall another way.
    scales, bias = np.float32(2.0 ** -rng.integers(8, 12, 6)), integers(999, 6, dtype="int32")
    inputs = np.float32(1), zeros[0], filters, scales, zeros[1], np.float32(4), np.uint8(128), bias
    agrees(*one_node("QLinearConv", x, *inputs, **attrs), tolerance=0)
