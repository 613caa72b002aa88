"""Uses of every built-in op, whose shapes and sizes are expressions in the letters a to f."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from flowexec.kernels.mixing.axis_maps import ELEMENTWISE


class Data(NamedTuple):
    """A fed tensor. It holds `fill`, or else random zeros and ones."""

    shape: str
    dtype: str = "float32"
    fill: float | str | None = None


class Sizes(NamedTuple):
    """A small tensor that the graph works out from shapes, such as `[a-1, 2*b]` or `a < b`."""

    value: str
    dtype: str = "int32"


class Case(NamedTuple):
    """`build` adds the op's node, or is a builder. Other inputs than the above are constants."""

    label: str
    build: Callable
    inputs: list
    op: str | None = None


def _ops(names, *inputs, **attrs):
    def adding(op):
        return lambda *xs: xs[0].graph.create_node(op, xs, attrs, name="y").outputs

    return [Case(op, adding(op), list(inputs), op) for op in names.split()]


def _ids(shape):
    return Data(shape, "int32", 0)


def _flags(shape):
    return Data(shape, "bool")


X, CUBE, IMAGES, VOLUMES = Data("a, b"), Data("a, b, c"), Data("a, b, c, d"), Data("a, b, c, d, 2")
VECTOR, SCALAR, CHANNELS = Data("a"), Data(""), Data("d")
SIGNED, GRID = Sizes("[a, b-2, 3-c]"), Sizes("[[a, b-2, 1], [c, 2*a, -1]]")
TESTS = Sizes("[a < b, c >= 2, a == 1]", "bool")
BOXES, HALF = [Data("a, 4"), VECTOR, Sizes("b")], np.float32(0.5)
CELL = [X, Data("a, c"), Data("a, c"), Data("b+c, 4*c"), *[Data("c")] * 3, Data("4*c")]
REDUCTIONS = "fx.AMax fx.AMin Max Mean Min Prod Sum"
SPLITS = Sizes("[0, a, a+b]", "int64")
# The roots, features, thresholds, children and leaves of trees that have one split each.
TREE = (
    Data("2, c", "int64", 0),
    Data("d", "int64", 0),
    Data("d"),
    Data("d, 4", "int64", -1),
    Data("e, f"),
)
PADDINGS = "SAME", "VALID"


def _elementwise():
    own_cases = {"AddN", "Bucketize", "Cast", "CheckNumerics", "ClipByValue", "SelectV2"}
    for op in sorted(x for x in ELEMENTWISE - own_cases if not x.startswith("fx.")):
        definition = REGISTRY.op(op)
        if op.startswith("FakeQuantWithMinMaxVars"):
            continue
        allowed = getattr(definition.attrs.get("T"), "allowed", ["bool"]) or ["float32"]
        dtype = next(x for x in ("float32", "int32", "complex64", "bool") if x in allowed)
        dtype = "float32" if op.startswith("Fake") else dtype
        yield from _ops(
            op, *[Data("a, 1, b", dtype), Data("c, b", dtype)][: len(definition.inputs)]
        )


def _windows():
    for padding in PADDINGS:
        for layout, steps in [("NHWC", [1, 2, 3, 1]), ("NCHW", [1, 1, 1, 2])]:
            how = {"strides": steps, "padding": padding, "data_format": layout}
            x = Data("a, b, c, 2" if layout == "NHWC" else "a, 2, b, c")
            yield from _ops("Conv2D DepthwiseConv2dNative", x, Data("d, 2, 2, e"), **how)
            window = [1, 3, 1, 1] if layout == "NHWC" else [1, 1, 2, 2]
            yield from _ops("AvgPool MaxPool", IMAGES, ksize=window, **how)
        how = {"strides": [1, 2, 1, 1], "padding": padding}
        yield from _ops(
            "Conv2D", Data("a, b, c, d"), Data("2, 2, d, e"), dilations=[1, 2, 1, 1], **how
        )
        yield from _ops("MaxPoolWithArgmax", IMAGES, ksize=[1, 2, 3, 1], **how)
        yield from _ops(
            "ExtractImagePatches", IMAGES, ksizes=[1, 2, 2, 1], rates=[1, 1, 2, 1], **how
        )
        yield from _ops("MaxPoolV2", IMAGES, [1, 2, 2, 1], [1, 2, 1, 1], padding=padding)
        yield from _ops(
            "MaxPoolV2", IMAGES, Sizes("[1, b, e, 1]"), Sizes("[1, 1, f, 1]"), padding=padding
        )
        x = Data("a, (b+1)//2, c, d" if padding == "SAME" else "a, (b-1)//2+1, c-1, d")
        for sizes in "[a, b, c, e]", "[b, c]":
            yield from _ops("Conv2DBackpropInput", Sizes(sizes), Data("1, 2, e, d"), x, **how)
        how = {"strides": [1, 2, 1, 3, 1], "padding": padding}
        yield from _ops("Conv3D", VOLUMES, Data("2, 1, e, 2, f"), **how)
        yield from _ops("AvgPool3D MaxPool3D", VOLUMES, ksize=[1, 2, 2, 1, 1], **how)
        spread = Sizes("[a, 2*b, c, 3*d, e]"), Data("1, 1, 1, e, 2"), VOLUMES
        yield from _ops("Conv3DBackpropInputV2", *spread, **how)
    margins = [0, 0, 1, 2, 0, 1, 0, 0]
    how = {"strides": [1, 2, 1, 1], "padding": "EXPLICIT", "explicit_paddings": margins}
    yield from _ops("Conv2D", IMAGES, Data("3, e, d, 2"), **how)
    yield from _ops("MaxPool", IMAGES, ksize=[1, 3, 2, 1], **how)


def _slices():
    for begin, end, stride in [
        ("1", "-1", "1"),
        ("-3", "4", "2"),
        ("-2", "0", "-2"),
        ("b", "c", "1"),
        ("-b", "a", "3"),
        ("b-2", "c", "1"),
        ("b", "3-c", "1"),
        ("a-1", "-a-1", "-1"),
        ("b", "c", "-2"),
        ("0", "a", "b"),
        ("a", "0", "-b"),
    ]:
        bounds = [Sizes(f"[{x}]") for x in (begin, end, stride)]
        for masks in {}, {"begin_mask": 1}, {"end_mask": 1}:
            yield from _ops("StridedSlice", Data("a, 2"), *bounds, **masks)
    masks = {"ellipsis_mask": 1, "new_axis_mask": 2, "shrink_axis_mask": 4}
    yield from _ops("StridedSlice", CUBE, Sizes("[0, 0, c-1]"), [0, 0, 0], [1, 1, 1], **masks)
    yield from _ops("StridedSlice", GRID, [0, 2], [1, 0], [1, -1])
    for begin, size in [("1, c", "-1, d"), ("0, c", "a-1, -1"), ("c, 0", "d-1, b//2")]:
        yield from _ops("Slice", X, Sizes(f"[{begin}]"), Sizes(f"[{size}]"))
    yield from _ops("Slice", GRID, [0, 1], [1, -1])
    yield from _ops("Split", 1, X, num_split=2)
    yield from _ops("Split", 1, GRID, num_split=3)
    for sizes in "[1, -1, c]", "[b//2, 0, b-b//2]", "[c-1, -1, 1]", "[c, b-c-1, 1]":
        yield from _ops("SplitV", X, Sizes(sizes), 1, num_split=3)
    yield from _ops("SplitV", SIGNED, [1, -1], 0, num_split=2)
    yield from _ops("Unpack", Data("a, 2, b"), num=2, axis=1)
    yield from _ops("Unpack", GRID, num=2)


def _seeded():
    shape, seed = Sizes("[a, b]"), Data("2", "int32")
    keyed = Data("1", "uint64"), Data("2", "uint64"), 1
    for op in "RandomNormal", "RandomUniform", "RandomUniformFullInt", "TruncatedNormal":
        yield from _ops(f"fx.Stateless{op}", shape, seed)
        yield from _ops(f"fx.Stateless{op}V2", shape, *keyed)
    yield from _ops("fx.StatelessRandomUniformInt", shape, seed, 0, 5)
    yield from _ops("fx.StatelessRandomUniformIntV2", shape, *keyed, 0, 5)
    yield from _ops("fx.StatelessRandomGetKeyCounter fx.StatelessRandomGetKeyCounterAlg", seed)


def _ranges():
    for start, limit, delta in [
        ("0", "a", "1"),
        ("1", "a", "2"),
        ("a", "b", "-3"),
        ("b-2", "a", "c"),
        ("a", "0", "-b"),
        ("0", "3*a", "a"),
        ("a", "b", "c-2"),
        ("a", "a+5", "2"),
    ]:
        bounds = [Sizes(x) for x in (start, limit, delta)]
        yield from _ops("Range", *bounds)
        yield Case("arange", fx.arange, bounds)
    yield Case("arange of floats", lambda n: fx.arange(1, n, 2, "float32"), [Sizes("a")])


def _arithmetic_on_sizes():
    yield from _ops("Abs Invert Neg OnesLike Relu Relu6 Round Sign Square ZerosLike", SIGNED)
    yield from _ops("Add AddV2 Maximum Minimum Mul SquaredDifference Sub", SIGNED, Sizes("d-1"))
    yield from _ops("Equal Greater GreaterEqual Less LessEqual NotEqual", SIGNED, Sizes("d-1"))
    divisions = "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod"
    for divisor in 3, -2:
        yield from _ops(divisions, SIGNED, divisor)
    yield from _ops(divisions, Sizes("[a, a*b+1]"), Sizes("b"))
    yield from _ops("LeftShift Pow RightShift", SIGNED, [2, 3, 0])
    yield from _ops("LogicalAnd LogicalOr", TESTS, Sizes("d > 1", "bool"))
    yield from _ops("LogicalNot", TESTS)
    yield from _ops("All Any", TESTS, 0)
    yield from _ops("Select SelectV2", TESTS, SIGNED, Sizes("[b, 2, a]"))
    yield from _ops("AddN Pack", SIGNED, SIGNED)
    yield from _ops("ClipByValue", SIGNED, 1, Sizes("d"))
    for dtype in "int64", "bool":
        yield from _ops("Cast", SIGNED, DstT=dtype)
    yield from _ops("Cast", TESTS, DstT="int32")
    for axes in 0, [1], []:
        yield from _ops("Max Min Prod Sum", GRID, np.int32(axes))
    yield from _ops("Max Min Prod Sum", Sizes("[[a, 1], [b, 2]]"), [0, 1], keep_dims=True)
    yield from _ops("Cumprod Cumsum", GRID, 1)
    yield from _ops("Cumprod Cumsum", GRID, 0, exclusive=True, reverse=True)
    yield from _ops("BroadcastTo Reshape Tile", Sizes("[[a], [b-2]]"), [2, 1])
    yield from _ops("Gather GatherNd ReverseV2 Transpose", GRID, [1, 0])
    yield from _ops("Reverse", GRID, [False, True])
    yield from _ops("Roll", GRID, 1, 1)
    yield from _ops("Fill", [2], Sizes("a-2"))
    yield from _ops("OneHot", [1, 5], 3, Sizes("a"), Sizes("-b"))
    yield from _ops("Pad", SIGNED, [[1, 2]])
    yield from _ops("MirrorPad", SIGNED, [[1, 2]], mode="REFLECT")
    yield from _ops("ConcatV2", SIGNED, [1], 0)
    yield from _ops("TensorScatterUpdate", SIGNED, [[1]], Sizes("[d]"))
    yield from _ops("DynamicStitch", [0, 4, 2], [2], SIGNED, Sizes("[d]"))


def _builders():
    yield Case("split", lambda x, at: fx.split(x, [2, at, -1], 1), [X, Sizes("c")])
    yield Case("top_k", fx.top_k, [X, Sizes("c")])
    yield Case("tile", lambda x, n: fx.tile(x, [n, 2, 1]), [X, Sizes("c")])
    yield Case("pad", lambda x, n: fx.pad(x, (n, 1), "symmetric"), [X, Sizes("c")])
    yield Case("one_hot", fx.one_hot, [_ids("a"), Sizes("b", "int64")])
    yield Case("take", fx.take, [X, _ids("c, d")])
    yield Case("take from a shape", fx.take, [SIGNED, [-1, 1]])
    yield Case("index by arrays", lambda x, i: x[1:, i, i[:, None]], [CUBE, _ids("d")])
    yield Case("cumsum", fx.cumsum, [X])
    yield Case("softmax", lambda x: fx.softmax(x, 0), [CUBE])
    yield Case("argmax", lambda x: fx.argmax(x, keepdims=True), [X])
    yield Case("matmul", fx.matmul, [CUBE, Data("c")])
    yield Case("einsum", lambda *xs: fx.einsum("ij,jk,kl", *xs), [X, Data("b, c"), Data("c, d")])
    yield Case("decode_raw", lambda x: fx.decode_raw(x, ">c8"), [Data("a, 8*b", "uint8")])
    yield Case("resize_images", fx.resize_images, [IMAGES, Sizes("[2*b, (c+1)//2]", "int64")])
    yield Case("random_uniform", lambda n: fx.random_uniform(n, 1, 2), [Sizes("[a, b]")])
    for padding in PADDINGS:
        yield Case(
            "conv2d_transpose",
            lambda x, w, padding=padding: fx.conv2d_transpose(x, w, [2, 1], padding),
            [IMAGES, Data("3, e, 2, d")],
        )


# The ops, their inputs, and perhaps their attrs.
def _text():
    words, digits = Data("a, b", "object", "é b"), Data("a, b", "object", "12")
    line, word = Data("a", "object", "é b"), Data("", "object", "b")
    yield from _ops("fx.StringLength fx.StringLower fx.StringStrip fx.StringUpper", words)
    yield from _ops("fx.DecodeBase64 fx.EncodeBase64 fx.StringToNumber", digits)
    yield from _ops("fx.StringFormat", words)
    yield from _ops("fx.DecodeCSV", digits, SCALAR)
    yield from _ops("fx.DecodeRaw", digits, out_type="uint8")
    yield from _ops("fx.AsString fx.BesselI0e", X)
    yield from _ops("fx.Substr", Data("a, 1", "object", "é"), _ids("b"), _ids("b"))
    yield from _ops("fx.StringJoin", word, words, words)
    for keeps in True, False:
        yield from _ops("fx.ReduceJoin", words, [-1], keep_dims=keeps)
    yield from _ops("fx.UnsortedSegmentJoin", words, _ids("a"), Sizes("c"))
    yield from _ops("fx.StringSplit fx.StringSplitV2", line, word)
    yield from _ops("fx.SplitText", words)
    yield from _ops("fx.Tokenize", words, patterns=[" "], are_separators=True)
    yield from _ops("fx.RegexFullMatch", words, word)
    yield from _ops("fx.RegexReplace", words, word, word)
    yield from _ops("fx.StaticRegexFullMatch", words, pattern="b")
    yield from _ops("fx.StaticRegexReplace", words, pattern="b", rewrite="")
    yield from _ops("fx.StringToHashBucket fx.StringToHashBucketFast", words, num_buckets=3)
    yield from _ops("fx.StringToHashBucketStrong", words, num_buckets=3, key=[1, 2])
    source, target = {"input_encoding": "UTF-8"}, {"output_encoding": "UTF-8"}
    yield from _ops("fx.UnicodeDecode fx.UnicodeDecodeWithOffsets", words, **source)
    yield from _ops("fx.UnicodeTranscode", words, **source, **target)
    yield from _ops("fx.UnicodeEncode", _ids("a+b"), SPLITS, **target)
    how = {"separator": " ", "left_pad": "", "right_pad": "", "preserve_short_sequences": False}
    tokens = Data("a+b", "object", "b")
    yield from _ops("fx.StringNGrams", tokens, SPLITS, ngram_widths=[2], pad_width=0, **how)

    blank, keys = Data("a", "object", ""), Data("1", "object", "k")
    how = {"sparse_types": ["int64"], "dense_shapes": [[2]], "Tdense": ["float32"]}
    yield from _ops("fx.ParseExample", blank, keys, word, word, Data("2"), Nsparse=1, **how)
    how |= {"num_sparse": 1}
    ragged = {"ragged_value_types": ["string"], "ragged_split_types": ["int32"]}
    for examples in blank, blank._replace(shape=""):
        yield from _ops("fx.ParseExampleV2", examples, *[keys] * 4, Data("2"), **how, **ragged)
    how |= {"sparse_keys": ["s"], "dense_keys": ["d"], "dense_shapes": [[None, 2]]}
    yield from _ops("fx.ParseSingleExample", blank._replace(shape=""), SCALAR, **how)

    pair, strings = [words, Data("a, c", "int64")], ["object", "int64"]
    how = {"N": 0, "sparse_types": [], "dense_types": strings}
    yield from _ops("fx.SparseCrossV2", *pair, word, **how)
    salt = Sizes("[1, 2]", "int64")
    yield from _ops("fx.SparseCrossHashed", *pair, Sizes("5", "int64"), True, salt, **how)
    hashing = {"hashed_output": True, "num_buckets": 5, "hash_key": 1}
    how = {"N": 1, "sparse_types": ["int64"], "dense_types": strings, "internal_type": "int64"}
    sparse = Data("d, 2", "int64", 0), Data("d", "int64"), Sizes("[a, e]", "int64")
    yield from _ops("fx.SparseCross", *sparse, *pair, out_type="int64", **how, **hashing)
    how = {"ragged_values_types": ["object"], "ragged_splits_types": ["int64"], "Nsparse": 0}
    how |= {"sparse_values_types": [], "dense_types": ["int64"], "input_order": "DR"}
    how |= {"out_values_type": "int64", "out_row_splits_type": "int32"}
    yield from _ops("fx.RaggedCross", tokens, SPLITS, Data("2, c", "int64"), **how, **hashing)


def _ragged_and_sparse():
    values, none = Data("a+b, c"), Data("0")
    for kinds, parts in [
        (["ROW_SPLITS"], [SPLITS]),
        (["FIRST_DIM_SIZE", "VALUE_ROWIDS"], [Sizes("e", "int64"), Data("a+b", "int64", 0)]),
    ]:
        inputs = Sizes("[-1, d, -1]"), values, SCALAR, *parts
        yield from _ops("fx.RaggedTensorToTensor", *inputs, row_partition_types=kinds)
    yield from _ops("fx.RaggedTensorToSparse", SPLITS, values)
    yield from _ops("fx.RaggedRange", VECTOR, SCALAR, np.float32(1))
    for indices, rank in ("", 0), ("d", 1), ("d, e, 2", 3):
        yield from _ops("fx.RaggedGather", SPLITS, values, _ids(indices), OUTPUT_RAGGED_RANK=rank)
    yield from _ops("fx.RaggedBincount", SPLITS, _ids("a+b"), Sizes("c"), none)

    indices, shape = Data("a, 2", "int64", 0), Sizes("[b, c]", "int64")
    sparse = indices, VECTOR, shape
    yield from _ops("fx.SparseReorder", *sparse)
    yield from _ops("fx.SparseReshape", indices, shape, Sizes("[c, -1, 1]", "int64"))
    yield from _ops("fx.SparseSlice", *sparse, *[Sizes(x, "int64") for x in ("[d, 0]", "[2, e]")])
    others = Data("d, 2", "int64", 0), CHANNELS, Sizes("[b, e]", "int64")
    parts = [x for pair in zip(sparse, others, strict=True) for x in pair]
    yield from _ops("fx.SparseConcat", *parts, concat_dim=-1)
    yield from _ops("fx.SparseFillEmptyRows", *sparse, SCALAR)
    yield from _ops("fx.SparseReduceSum", *sparse, [1])
    yield from _ops("fx.SparseTensorDenseMatMul", *sparse, Data("c, d"))
    yield from _ops("fx.SparseTensorDenseMatMul", *sparse, Data("b, d"), adjoint_a=True)
    yield from _ops("fx.SparseBincount", indices, _ids("a"), shape, Sizes("d"), none)
    for kind in "Mean", "SqrtN", "Sum":
        yield from _ops(f"fx.SparseSegment{kind}", X, _ids("c"), _ids("c"))
        yield from _ops(f"fx.SparseSegment{kind}WithNumSegments", X, *[_ids("c")] * 2, Sizes("d"))


# A row has the names of some ops, their inputs, and optionally their attrs.
_TABLE = [
    ("Identity PreventGradient Snapshot StopGradient TestAsyncIdentity RandomShuffle", [X]),
    ("L2Loss LogSoftmax MatrixDiag MatrixDiagPart Rank Shape Size Softmax Where", [X]),
    ("IdentityN ShapeN fx.Emit", [X, CUBE]),
    ("AddN Pack", [X, X]),
    ("Pack", [X, X], {"axis": -1}),
    ("Concat", [1, X, Data("a, c")]),
    ("ConcatV2", [X, Data("c, b"), X, -2]),
    ("Bucketize", [X], {"boundaries": [0.5]}),
    ("Cast", [X], {"DstT": "int8"}),
    ("Bitcast", [X], {"type": "uint8"}),
    ("Bitcast", [Data("a, 2")], {"type": "float64"}),
    ("CheckNumerics", [X], {"message": "here"}),
    ("ClipByValue", [X, SCALAR, X]),
    ("EnsureShape", [X], {"shape": [None, None]}),
    ("Equal NotEqual", [X, Data("b")], {"incompatible_shape_error": False}),
    ("FakeQuantWithMinMaxVars", [X, SCALAR, SCALAR]),
    ("FakeQuantWithMinMaxVarsPerChannel", [IMAGES, CHANNELS, CHANNELS]),
    ("Select", [_flags("a"), X, X]),
    ("SelectV2", [_flags("a, 1"), Data("b"), SCALAR]),
    ("BiasAdd BiasAddV1", [IMAGES, CHANNELS]),
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", [IMAGES, *[CHANNELS] * 4]),
    (
        "BatchNormWithGlobalNormalization",
        [IMAGES, *[CHANNELS] * 4],
        {"variance_epsilon": 1.0, "scale_after_normalization": True},
    ),
    ("LRN", [IMAGES]),
    ("fx.ArgSort fx.Sort", [CUBE], {"axis": 1}),
    ("fx.Ufunc", [Data("a, 1, b"), Data("c, b")], {"ufunc": "hypot", "Tout": "float32"}),
    ("fx.ToBytes fx.ToText", [Data("a, b", "object", "é")], {}),
    ("fx.UfuncAccumulate", [CUBE], {"ufunc": "maximum", "axis": 1}),
    ("HSVToRGB RGBToHSV", [Data("a, b, 3")]),
    (f"ArgMax ArgMin Cumprod Cumsum ExpandDims {REDUCTIONS}", [CUBE, -2]),
    (REDUCTIONS, [CUBE, [0, 2]], {"keep_dims": True}),
    ("All Any", [_flags("a, b"), 0]),
    ("Squeeze", [Data("a, 1, b")], {"squeeze_dims": [1]}),
    ("Squeeze", [Data("a+2, 1, 2*b")]),
    ("ReverseV2 Transpose", [CUBE, [2, 0, 1]]),
    ("Reverse", [X, [True, False]]),
    ("ReverseSequence", [X, _ids("a")], {"seq_dim": 1}),
    ("Roll", [X, Sizes("c"), 1]),
    ("InvertPermutation", [Data("min(a, 1)", "int32", 0)]),
    ("Reshape", [CUBE, Sizes("[a*b, c]")]),
    ("Reshape", [CUBE, Sizes("[a, -1]")]),
    ("Reshape", [CUBE, [-1, 2]]),
    ("BroadcastTo", [Data("a, 1"), Sizes("[c, a, b]")]),
    ("BroadcastArgs", [Sizes("[a, 1, c]"), Sizes("[b, c]")]),
    ("Tile", [X, Sizes("[c, b-1]")]),
    ("Fill", [Sizes("[a-1, b//2]"), SCALAR]),
    ("LinSpace", [SCALAR, SCALAR, Sizes("a")]),
    (
        "RandomStandardNormal RandomUniform TruncatedNormal",
        [Sizes("[a, b%3]")],
        {"dtype": "float32"},
    ),
    ("RandomUniformInt", [Sizes("[a, b]"), 0, 5]),
    ("Multinomial", [X, Sizes("c")]),
    ("OneHot", [_ids("a, b"), Sizes("c"), SCALAR, SCALAR], {"axis": 1}),
    ("Pad", [X, Sizes("[[1, c], [0, -b%4]]")]),
    ("PadV2", [X, Sizes("[[1, max(c-a, 0)], [d-1, 0]]"), SCALAR]),
    ("MirrorPad", [X, Sizes("[[0, c], [b//2, 0]]")], {"mode": "REFLECT"}),
    ("MirrorPad", [X, Sizes("[[1, a], [c, 0]]")], {"mode": "SYMMETRIC"}),
    ("SpaceToBatch", [IMAGES, Sizes("[[1, 0], [0, c%2]]")], {"block_size": 2}),
    ("BatchToSpace", [Data("4*a, b, c, d"), Sizes("[[1, 0], [0, e]]")], {"block_size": 2}),
    ("SpaceToBatchND", [CUBE, Sizes("[d]"), Sizes("[[0, e]]")]),
    ("BatchToSpaceND", [CUBE, Sizes("[d]"), Sizes("[[e, 0]]")]),
    ("SpaceToDepth", [IMAGES], {"block_size": 2}),
    ("DepthToSpace", [IMAGES], {"block_size": 2, "data_format": "NCHW"}),
    ("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor", [IMAGES, Sizes("[2*b, e]")]),
    ("ScaleAndTranslate", [IMAGES, Sizes("[b//2, e]"), *[Data("2", fill=1)] * 2]),
    ("CropAndResize", [IMAGES, Data("e, 4"), _ids("e"), Sizes("[f, 2]")]),
    ("Gather", [X, _ids("c, d")]),
    ("GatherV2", [CUBE, _ids("a, d"), 2], {"batch_dims": 1}),
    ("GatherNd", [CUBE, _ids("d, 2")]),
    ("ScatterNd", [_ids("c, 1"), Data("c, b"), Sizes("[a, b]")]),
    (
        "TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate",
        [X, _ids("c, 1"), Data("c, b")],
    ),
    ("SparseToDense", [_ids("c, 2"), Sizes("[a, b]"), SCALAR, SCALAR], {"validate_indices": False}),
    ("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum", [X, _ids("a")]),
    (
        "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
        [X, _ids("a"), Sizes("c")],
    ),
    ("DynamicPartition", [X, Data("a", "int32")], {"num_partitions": 2}),
    ("DynamicStitch ParallelDynamicStitch", [Data("a", "int32"), X]),
    ("Unique UniqueWithCounts", [VECTOR]),
    ("ListDiff", [VECTOR, Data("b")]),
    ("ListDiff", [[3, 0, 1], [1, 7]]),
    ("LowerBound UpperBound", [Data("a, b", fill=0), Data("a, c")]),
    ("Bincount", [_ids("a"), Sizes("b"), VECTOR]),
    ("DenseBincount", [_ids("a, b"), Sizes("c"), Data("0")]),
    ("TopK", [X], {"k": 2}),
    ("TopKV2", [X, Sizes("b//2")]),
    ("MatrixBandPart", [CUBE, 0, -1]),
    ("MatrixSetDiag", [CUBE, Data("a, min(b, c)")]),
    ("MatrixSetDiagV3", [CUBE, Data("a, 2, min(b, c-1)"), [1, 2]]),
    ("MatrixDiagPartV3", [CUBE, [-2, -1], SCALAR]),
    ("MatrixDiagPartV3", [CUBE, 1, SCALAR]),
    ("MatrixDiagV3", [X, 1, -1, -1, SCALAR]),
    ("MatrixDiagV3", [Data("a, 2, b"), [-1, 0], -1, Sizes("c"), SCALAR]),
    ("MatMul", [X, Data("c, b")], {"transpose_b": True}),
    ("BatchMatMul", [CUBE, Data("a, c, d")]),
    ("BatchMatMulV2", [Data("a, 1, b, c"), Data("d, b, e")], {"adj_x": True}),
    ("BatchMatMulV3", [CUBE, Data("c, d")], {"Tout": "float64"}),
    ("Einsum", [CUBE, Data("c, d")], {"equation": "...j,jk->k..."}),
    ("Einsum", [Data("a, a")], {"equation": "ii->i"}),
    ("FFT IFFT", [Data("a, b", "complex64")]),
    ("fx.FFT2D fx.FFT3D fx.IFFT2D fx.IFFT3D", [Data("a, b, c", "complex64")]),
    ("fx.RFFT2D", [CUBE, Sizes("[d, e]")]),
    ("fx.RFFT3D", [CUBE, Sizes("[a, d, e]")]),
    ("fx.IRFFT2D", [Data("a, b, c", "complex64"), Sizes("[d, 2*e]")]),
    ("fx.IRFFT3D", [Data("a, b, c", "complex64"), Sizes("[a, d, 2*e]")]),
    ("RFFT", [X, Sizes("[c]")]),
    ("IRFFT", [Data("a, b", "complex64"), Sizes("[2*c]")]),
    ("LSTMBlockCell", CELL),
    ("BlockLSTM", [Sizes("d", "int64"), Data("d, a, b"), *CELL[1:]]),
    ("fx.Erfinv fx.Lgamma fx.Ndtri", [X]),
    ("fx.MatMulInteger", [Data(x, "uint8") for x in ("a, 1, b, c", "d, c, e", "b, 1", "e")]),
    ("fx.TreeEnsemble", [X, *TREE], {"combine": "add"}),
    ("fx.UniqueRows", [X]),
    *(
        (
            "fx.ResizeAxis",
            [CUBE, Sizes("2*d", "int64"), Data("", fill=0), Data("2")],
            {"axis": -2, "mode": mode, "coordinates": "half_pixel"},
        )
        for mode in ("nearest", "linear")
    ),
    ("fx.Cholesky fx.MatrixDeterminant fx.MatrixInverse", [Data("a, b, b")]),
    ("fx.MatrixSolve fx.MatrixTriangularSolve", [Data("a, b, b"), CUBE]),
    ("fx.SoftmaxCrossEntropyWithLogits", [X, X]),
    ("fx.SparseSoftmaxCrossEntropyWithLogits", [X, _ids("a")]),
    ("fx.CTCGreedyDecoder", [CUBE, Data("b", "int32")]),
    ("fx.AdjustContrastv2", [IMAGES, HALF]),
    ("fx.TensorStridedSliceUpdate", [X, [0], Sizes("[c]"), [1], Data("b")]),
    *(
        (op, [IMAGES, Data("a, 8"), Sizes("[e, f]"), *fill], {"interpolation": "BILINEAR"})
        for op, fill in [
            ("fx.ImageProjectiveTransformV2", []),
            ("fx.ImageProjectiveTransformV3", [HALF]),
        ]
    ),
    ("fx.Lookup", [X, Data("c"), Data("c, d"), Data("d")]),
    ("GRUBlockCell", [*CELL[:2], Data("b+c, 2*c"), Data("b+c, c"), Data("2*c"), Data("c")]),
    ("NonMaxSuppression", BOXES),
    ("NonMaxSuppressionV2", [*BOXES, HALF]),
    ("NonMaxSuppressionV3 NonMaxSuppressionV4", [*BOXES, HALF, HALF]),
    ("NonMaxSuppressionV5", [*BOXES, HALF, HALF, HALF], {"pad_to_max_output_size": True}),
    *(
        (
            "CombinedNonMaxSuppression",
            [Data("a, b, 1, 4"), CUBE, Sizes("d"), Sizes("e"), HALF, HALF],
            {"pad_per_class": pads},
        )
        for pads in (False, True)
    ),
]

CASES = [
    *(case for ops, inputs, *attrs in _TABLE for case in _ops(ops, *inputs, **dict(*attrs))),
    *_elementwise(),
    *_windows(),
    *_text(),
    *_ragged_and_sparse(),
    *_slices(),
    *_seeded(),
    *_ranges(),
    *_builders(),
]
# Inference must know the values of these results too.
VALUE_CASES = list(_arithmetic_on_sizes())
