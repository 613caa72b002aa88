"""The ops of com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest
from ml_dtypes import int4, uint4

import flowexec as fx
from support.onnx_models import Fed, agrees, floats, integers, loaded, one_node

X = Fed(floats(2, 5, 8), (0, 1))
OTHER = Fed(floats(2, 5, 8, seed=1), (0, 1))
GAIN, SHIFT, BIAS = (floats(8, seed=seed) for seed in range(3))
KEPT = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
MASKS = [None, Fed(KEPT, (0, 1)), Fed(np.int32([3, 5])), Fed(np.int32([3, 5, 0, 1]), names="m")]
PAST = Fed(floats(2, 2, 2, 3, 4), (1, 3), "-b-p")
LEVELS, WEIGHTS = (
    Fed(integers(256, 2, 5, 8, dtype="uint8"), (0, 1)),
    integers(64, 8, 24, dtype="int8"),
)
SCALE, ZERO = np.float32(0.02), np.uint8(120)
QUANTISED = LEVELS, SCALE, ZERO
PIXELS = Fed(integers(256, 2, 3, 4, 4, dtype="uint8")), SCALE, ZERO
ANGLES = floats(16, 8)
TURNS = np.cos(ANGLES), np.sin(ANGLES)
IDS = Fed(integers(9, 2, 5, dtype="int32"), (0, 1))
TEXT = Fed(np.array(["a très  long, b", "", "cc d"], object))


def case(op, *inputs, **attrs):
    return pytest.param(op, inputs, attrs, id=op)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        case("Gelu", X),
        case("BiasGelu", X, BIAS),
        case("FastGelu", X, BIAS),
        case("QuickGelu", X),
        case("SkipLayerNormalization", X, OTHER, GAIN, SHIFT, BIAS, outputs=["y", "", "", "sum"]),
        case("SkipSimplifiedLayerNormalization", X, OTHER, GAIN, outputs=["y", "", "", "sum"]),
        case(
            "EmbedLayerNormalization",
            IDS,
            IDS,
            *[floats(9, 8, seed=i) for i in range(3)],
            GAIN,
            SHIFT,
            MASKS[1],
            outputs=3,
        ),
        *[case("Attention", X, floats(8, 24), floats(24), mask, num_heads=2) for mask in MASKS],
        case(
            "Attention",
            X,
            floats(8, 24),
            floats(24),
            None,
            PAST,
            num_heads=2,
            unidirectional=1,
            outputs=2,
        ),
        case(
            "Attention",
            X,
            floats(8, 20),
            floats(20),
            None,
            None,
            floats(1, 2, 5, 5),
            num_heads=2,
            qkv_hidden_sizes=[8, 8, 4],
            scale=0.3,
        ),
        case(
            "QAttention",
            LEVELS,
            WEIGHTS,
            floats(24),
            SCALE,
            SCALE,
            MASKS[1],
            ZERO,
            np.int8(30),
            num_heads=2,
        ),
        case("MultiHeadAttention", X, OTHER, X, floats(24), MASKS[1], num_heads=2),
        case(
            "MultiHeadAttention",
            X,
            OTHER,
            X,
            None,
            None,
            None,
            *PAST.array,
            num_heads=2,
            unidirectional=1,
            outputs=3,
        ),
        case("RotaryEmbedding", Fed(floats(2, 5, 32), (0, 1)), [3], *TURNS),
        case(
            "RotaryEmbedding", Fed(floats(2, 2, 5, 16)), integers(16, 2, 5), *TURNS, interleaved=1
        ),
        case(
            "QEmbedLayerNormalization",
            IDS,
            IDS,
            *[integers(250 + i, 9, 8, dtype="uint8") for i in range(3)],
            *integers(256, 2, 8, dtype="uint8"),
            MASKS[1],
            *[SCALE] * 5,
            *[ZERO] * 5,
            outputs=2,
        ),
        case("FusedMatMul", X, OTHER, alpha=0.5, transB=1),
        case("FusedMatMul", X, OTHER, transA=1, transBatchA=1, transBatchB=1),
        case(
            "FusedGemm",
            Fed(floats(3, 8)),
            floats(8, 8),
            BIAS,
            activation="LeakyRelu",
            activation_alpha=0.3,
        ),
        case(
            "FusedConv",
            X,
            floats(3, 5, 2),
            floats(3),
            activation="Clip",
            activation_params=[0.0, 1.0],
        ),
        case(
            "FusedConv",
            X,
            floats(3, 5, 2),
            activation="HardSigmoid",
            activation_params=[0.1, 0.3],
            pads=[1, 1],
        ),
        case("DynamicQuantizeMatMul", X, WEIGHTS, np.abs(floats(24)) / 50, None, floats(24)),
        case("MatMulIntegerToFloat", LEVELS, WEIGHTS, SCALE, SCALE, ZERO, np.int8(3)),
        case(
            "QGemm",
            Fed(LEVELS.array[0]),
            SCALE,
            ZERO,
            WEIGHTS,
            SCALE,
            np.int8(0),
            integers(99, 24, dtype="int32"),
        ),
        case("QLinearAdd", *QUANTISED, LEVELS, np.float32(0.0137), ZERO, np.float32(0.0311), ZERO),
        case("QLinearMul", *QUANTISED, *QUANTISED, np.float32(0.0311), ZERO),
        case("QLinearWhere", floats(8) > 0, *QUANTISED, LEVELS, SCALE, ZERO // 2, SCALE, ZERO),
        case(
            "QLinearAveragePool",
            *PIXELS,
            np.float32(0.0137),
            ZERO,
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
            ceil_mode=1,
            count_include_pad=1,
        ),
        case("QLinearSigmoid", *QUANTISED, np.float32(0.004), np.uint8(0)),
        case("QLinearLeakyRelu", *QUANTISED, SCALE, ZERO, alpha=0.13),
        case("QLinearSoftmax", *QUANTISED, np.float32(1 / 256), np.uint8(0), opset=13),
        case("QLinearConcat", np.float32(0.0311), ZERO, *QUANTISED, *QUANTISED, axis=1),
        case("QLinearGlobalAveragePool", *PIXELS, np.float32(0.0137), ZERO, channels_last=1),
        case("QLinearAveragePool", *PIXELS, np.float32(0.0137), ZERO, kernel_shape=[2, 2]),
        *[
            case(
                "MatMulNBits",
                Fed(floats(3, 40)),
                integers(256, 4, 3, 8, dtype="uint8"),
                floats(12),
                zeros,
                K=40,
                N=4,
                block_size=16,
                bits=4,
            )
            for zeros in (None, integers(256, 8, dtype="uint8"), floats(12))
        ],
    ],
)
def test_one_node(op, inputs, attrs):
    model, feeds = one_node(f"com.microsoft.{op}", *inputs, **attrs)
    if op == "QLinearSoftmax":  # It has an attribute of the name that `one_node` takes itself.
        model.graph.node[0].attribute.add(name="opset", i=13, type="INT")
        model.opset_import[0].version = 18
    agrees(model, feeds, tolerance=1e-3)


@pytest.mark.parametrize(
    ("length", "cached", "ends"), [(5, 0, [5, 3]), (1, 6, [7, 4]), (1, 9, [7, 4]), (3, 4, [7])]
)
@pytest.mark.parametrize("attrs", [{}, {"do_rotary": 1, "softcap": 3.0, "local_window_size": 3}])
def test_grouped_query_attention(length, cached, ends, attrs):
    q, k, v = (
        Fed(floats(len(ends), length, n * 16, seed=i), (0, 1)) for i, n in enumerate([4, 2, 2])
    )
    past = floats(2, len(ends), 2, cached, 16)
    past *= (np.arange(cached) < np.array(ends)[:, None] - length)[:, None, :, None]
    caches = [Fed(x, (0, 2), "b-p") for x in past]
    lengths = Fed(np.int32(ends) - 1), Fed(np.int32(max(ends)))
    inputs = q, k, v, *caches, *lengths, *(TURNS if attrs else ())
    model = one_node(
        "com.microsoft.GroupQueryAttention",
        *inputs,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **attrs,
    )
    agrees(*model, exact_shapes=False)


@pytest.mark.parametrize(
    "attrs",
    [
        {"tokenexp": r"[a-z]|[a-zè]+", "mincharnum": 2, "mark": 0},
        {"separators": [" ", ","], "mincharnum": 1, "mark": 1},
        {"separators": [""], "mincharnum": 1, "mark": 0},
    ],
)
def test_tokenizer(attrs):
    agrees(*one_node("com.microsoft.Tokenizer", TEXT, pad_value="#", **attrs), exact_shapes=False)


@pytest.mark.parametrize("columns", [(), (12,)])
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
def test_an_lstm_with_quantised_weights(direction, count, columns):
    w, r = (integers(60, count, rows, 12, low=-60, dtype="int8") for rows in (8, 3))
    scale = 0.005 + 0.005 * abs(floats(count, *columns))
    settings = scale, np.zeros(scale.shape, "int8")
    inputs = X, w, r, floats(count, 24), None, None, None, None, *settings, *settings
    attrs = {"direction": direction, "hidden_size": 3, "outputs": 3}
    agrees(*one_node("com.microsoft.DynamicQuantizeLSTM", *inputs, **attrs))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "high", "bits"), [(int4, 8, 4), (uint4, 16, 4), ("uint8", 256, 4), ("uint8", 256, 8)]
)
def test_a_quantised_embedding_table(dtype, high, bits, has_zeros):
    in_a_byte = 8 // bits if dtype == "uint8" else 1
    table = integers(high, 9, 48 // in_a_byte, dtype=dtype)
    zeros = integers(high, 9, -(-3 // in_a_byte), dtype=dtype) if has_zeros else None
    inputs = table, Fed(IDS.array - 2), floats(9, 3), zeros
    attrs = {"bits": bits, "block_size": 16, "opset": 21}
    agrees(*one_node("com.microsoft.GatherBlockQuantized", *inputs, **attrs))


def test_a_mask_of_lengths_in_another_form_fails_the_step():
    mask = Fed(np.int32([5, 3, 0, 5, 10, 0, 5, 10]), names="m")
    model, feeds = one_node("com.microsoft.MultiHeadAttention", X, X, X, None, mask, num_heads=2)
    with pytest.raises(fx.InvalidArgumentError, match="one or two elements for each row"):
        loaded(model)(**feeds)
