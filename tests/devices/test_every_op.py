"""Each GPU kernel against the CPU's, for every dtype that it serves."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from flowexec.kernels.on_gpu import DTYPES, OPS
from support.twins import assert_close


def ints(*values):
    return np.array(values, np.int32)


def f32(*values):
    return np.array(values, np.float32)


# A tuple is the shape of random data, of the dtype under test. An array is passed as it is.
X, IMAGE, VOLUME = (3, 4), (2, 6, 4, 4), (1, 4, 5, 3, 2)
ZERO, ONE, TWO = np.int32(0), np.int32(1), np.int32(2)
FLAGS = np.arange(12).reshape(X) % 3 == 0
PADS, CHANNELS = ints([1, 1], [2, 0]), f32(0.5, 1, 2, 3)
PLANE = {"strides": [1, 2, 1, 1], "padding": "SAME"}
SPACE = {"strides": [1, 2, 1, 1, 1], "padding": "SAME"}
CASES = [
    ("All Any", [FLAGS, ONE], {}),
    ("ArgMax ArgMin Cumsum Cumprod ExpandDims", [X, ONE], {}),
    ("Cumsum Cumprod", [X, ONE], {"exclusive": True, "reverse": True}),
    ("fx.AMax fx.AMin Max Min Sum Prod Mean", [(2, 3, 2), ints(0, 2)], {"keep_dims": True}),
    ("Max Min Sum Prod", [(2, 0), ONE], {}),
    ("Max Min Sum", [X, ints()], {}),
    ("AddN Pack IdentityN ShapeN fx.Emit", [X, X], {}),
    ("Assert", [np.array(True), X], {}),
    ("AvgPool MaxPool", [IMAGE], {"ksize": [1, 3, 2, 1], **PLANE}),
    ("AvgPool3D MaxPool3D", [VOLUME], {"ksize": [1, 3, 2, 2, 1], **SPACE}),
    ("MaxPoolV2", [IMAGE, ints(1, 2, 2, 1), ints(1, 2, 2, 1)], {"padding": "VALID"}),
    (
        "BatchNormWithGlobalNormalization",
        [IMAGE, *[(4,)] * 4],
        {"variance_epsilon": 9.0, "scale_after_normalization": True},
    ),
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", [IMAGE, *[CHANNELS] * 4], {}),
    ("FusedBatchNormV3", [IMAGE, *[CHANNELS] * 4], {"is_training": False}),
    ("BatchToSpace SpaceToBatch", [(4, 2, 2, 3), PADS], {"block_size": 2}),
    ("BatchToSpaceND SpaceToBatchND", [(4, 2, 2, 3), ints(2, 2), PADS], {}),
    ("DepthToSpace SpaceToDepth", [IMAGE], {"block_size": 2}),
    ("BiasAdd BiasAddV1", [X, (4,)], {}),
    ("Bitcast", [X], {"type": "uint8"}),
    ("Bitcast", [np.arange(8, dtype=np.uint8).reshape(2, 4)], {"type": "int32"}),
    ("BroadcastArgs", [ints(3, 1), ints(4)], {}),
    ("BroadcastTo", [(4,), ints(3, 4)], {}),
    ("Cast", [X], {"DstT": "float32"}),
    ("Cast", [X], {"DstT": "bool"}),
    ("Cast", [X], {"DstT": "float16", "Truncate": True}),
    ("CheckNumerics", [X], {"message": "here"}),
    ("ClipByValue", [X, (), X], {}),
    ("Concat", [ONE, X, X], {}),
    ("ConcatV2", [X, X, ONE], {}),
    ("EnsureShape PlaceholderWithDefault", [X], {"shape": [None, 4]}),
    ("FakeQuantWithMinMaxVars", [X, np.float32(-1), np.float32(2)], {}),
    ("FakeQuantWithMinMaxVarsPerChannel", [X, -CHANNELS, CHANNELS], {}),
    ("Fill", [ints(2, 3), ()], {}),
    ("Gather GatherNd", [X, ints([2, 0], [1, 1])], {}),
    ("GatherNd", [X, ints([2, 0], [7, 1])], {"bad_indices_policy": "IGNORE"}),
    ("GatherV2", [X, ints([3], [0], [1]), ONE], {"batch_dims": 1}),
    ("Identity L2Loss LogSoftmax PreventGradient Rank Shape Size Snapshot", [X], {}),
    ("Softmax StopGradient Where", [X], {}),
    ("Softmax", [(2, 0)], {}),
    ("LogicalAnd LogicalOr", [FLAGS, FLAGS[0]], {}),
    ("LogicalNot", [FLAGS], {}),
    ("LRN", [IMAGE], {"depth_radius": 1}),
    ("MatrixBandPart", [X, ZERO, ONE], {}),
    ("MirrorPad", [X, PADS], {"mode": "REFLECT"}),
    ("OneHot", [ints(0, -1, 2, 9), np.int32(3), (), ()], {}),
    ("Pad", [X, PADS], {}),
    ("PadV2", [X, PADS, ()], {}),
    ("Range", [ONE, np.int32(200), TWO], {}),
    ("Range", [np.float32(0), np.float32(1), np.float32(0.3)], {}),
    ("Reshape Tile", [X, ints(2, 6)], {}),
    ("ResizeBicubic ResizeBilinear ResizeNearestNeighbor", [IMAGE, ints(2, 7)], {}),
    ("Reverse", [X, np.array([True, False])], {}),
    ("ReverseSequence", [X, ints(4, 0, 2)], {"seq_dim": 1}),
    ("ReverseV2 Transpose", [X, ints(1, 0)], {}),
    ("Select SelectV2", [FLAGS, X, X], {}),
    ("Slice", [X, ints(1, 1), ints(2, -1)], {}),
    ("Split", [ONE, X], {"num_split": 2}),
    ("SplitV", [X, ints(1, 3), ONE], {"num_split": 2}),
    ("Squeeze", [(3, 1)], {}),
    ("StridedSlice", [X, ints(1, 3), ints(2, 0), ints(1, -2)], {"shrink_axis_mask": 1}),
    ("TopK", [X], {"k": 2}),
    ("TopKV2", [(3, 400), np.int32(5)], {}),
    ("Unpack", [X], {"num": 3}),
    ("MatMul", [X, X], {"transpose_b": True}),
    ("MatMul BatchMatMulV2", [(1, 4), (4, 1)], {}),
    ("Conv2D", [IMAGE, (3, 2, 1, 4)], PLANE),
    ("BatchMatMul BatchMatMulV2", [(2, 3, 4), (2, 4, 2)], {}),
    ("BatchMatMulV3", [(2, 3, 4), (4, 2)], {"Tout": "float64"}),
    ("Einsum", [(2, 3, 4), (2, 4, 2)], {"equation": "bij,bjk->bki"}),
    ("Einsum", [(3, 3)], {"equation": "ii->ii"}),
    ("Conv2D DepthwiseConv2dNative", [IMAGE, (3, 2, 4, 2)], PLANE),
    ("Conv2D", [IMAGE, (3, 2, 2, 6)], PLANE),
    ("Conv3D", [VOLUME, (2, 2, 2, 2, 3)], SPACE),
    ("Conv2DBackpropInput", [ints(2, 12, 4, 3), (3, 2, 3, 4), IMAGE], PLANE),
    ("Conv3DBackpropInputV2", [ints(1, 8, 5, 3, 3), (2, 2, 2, 3, 2), VOLUME], SPACE),
]
LISTED = [(op, inputs, attrs) for ops, inputs, attrs in CASES for op in ops.split()]
# Any other op must be elementwise, or its test fails.
ELEMENTWISE = sorted(OPS.keys() - {op for op, _, _ in LISTED})
ALL_CASES = LISTED + [(op, [X, (4,)][: len(REGISTRY.op(op).inputs)], {}) for op in ELEMENTWISE]
TOLERANCES = {"bfloat16": 6e-2, "float16": 1e-2, "float32": 2e-5, "float64": 1e-11}


def data(rng, shape, dtype):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if "float" in dtype:
        return np.asarray(rng.normal(0, 1.5, shape), dtype)
    signs = 1 if dtype.startswith("u") else rng.choice([-1, 1], shape)
    return np.asarray(rng.integers(1, 9, shape) * signs, dtype)


def outputs_on(device, op, arrays, attrs, optimize):
    with fx.Graph() as graph:
        inputs = [fx.placeholder(x.dtype, x.shape) for x in arrays]
        with fx.device(device):
            node = graph.create_node(op, inputs, attrs)
    with fx.Session(graph, optimize=optimize) as session:
        return session.run([node, *node.outputs], dict(zip(inputs, arrays, strict=True)))[1:]


def assert_same_on_both(op, arrays, attrs, optimize):
    expected = outputs_on("CPU", op, arrays, attrs, optimize=False)
    for got, want in zip(outputs_on("GPU", op, arrays, attrs, optimize), expected, strict=True):
        assert (type(got), got.dtype, got.shape) == (np.ndarray, want.dtype, want.shape)
        if tolerance := TOLERANCES.get(want.dtype.name):
            assert_close(got, want, tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def served_dtypes(op, inputs):
    """Those of the first input that is random data."""
    definition = REGISTRY.op(op)
    position = next((i for i, x in enumerate(inputs) if type(x) is tuple), None)
    if position is None:
        return ["float32"]
    attr = definition.attrs.get(definition.inputs[position].type_attr)
    if attr is None:
        return ["float32"]
    on_cpu = REGISTRY.builtin_kernel(op).constraints.get(attr.name, DTYPES)
    return sorted(OPS[op] & on_cpu & (attr.allowed or DTYPES))


@pytest.mark.parametrize(("op", "inputs", "attrs"), ALL_CASES, ids=[x[0] for x in ALL_CASES])
def test_a_plain_kernel_agrees_with_the_cpus(cupy, op, inputs, attrs):
    rng, dtypes = np.random.default_rng(0), served_dtypes(op, inputs)
    assert dtypes
    for dtype in dtypes:
        arrays = [data(rng, x, dtype) if type(x) is tuple else np.asarray(x) for x in inputs]
        assert_same_on_both(op, arrays, attrs, optimize=False)


def is_compiled(op):
    kernel = REGISTRY.builtin_kernel(op).implementation
    return kernel.fusion or kernel.row_fusion or kernel.lowering


COMPILED = [case for case in ALL_CASES if is_compiled(case[0])]


@pytest.mark.parametrize(("op", "inputs", "attrs"), COMPILED, ids=[x[0] for x in COMPILED])
def test_a_compiled_kernel_agrees_with_the_cpus(cupy, op, inputs, attrs):
    rng = np.random.default_rng(1)
    for dtype in sorted({"float32", "float64", "int64"}.intersection(served_dtypes(op, inputs))):
        arrays = [data(rng, x, dtype) if type(x) is tuple else np.asarray(x) for x in inputs]
        if inputs[0] is X:
            first = arrays[0]
            if first.dtype.kind == "f":
                first[0] = [np.nan, np.inf, -np.inf, -0.0]
            else:
                first[0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert_same_on_both(op, arrays, attrs, optimize=True)


OF_FLOATS = [
    x for x in ALL_CASES if tuple in map(type, x[1]) and "float32" in served_dtypes(*x[:2])
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), OF_FLOATS, ids=[x[0] for x in OF_FLOATS])
def test_subnormals_are_kept_though_cupy_would_flush_them(cupy, op, inputs, attrs):
    rng = np.random.default_rng(2)
    arrays = [data(rng, x, "float32") if type(x) is tuple else np.asarray(x) for x in inputs]
    arrays[list(map(type, inputs)).index(tuple)] *= np.float32(1e-39)
    expected = outputs_on("CPU", op, arrays, attrs, optimize=False)
    for optimize in False, True:
        for got, want in zip(outputs_on("GPU", op, arrays, attrs, optimize), expected, strict=True):
            # Each term of a sum may be rounded to a multiple of 1.4e-45.
            error = 1e-43 + 2e-5 * float(abs(want[np.isfinite(want)].astype(float)).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=error, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("optimize", [True, False])
def test_what_depends_on_the_dtype_is_not_worked_out_in_a_wider_one(cupy, dtype, optimize):
    def both(op, *arrays, **attrs):
        arrays = [np.array(x).astype(dtype) for x in arrays]
        [got], [want] = (
            outputs_on(x, op, arrays, attrs, optimize and x == "GPU") for x in ("GPU", "CPU")
        )
        assert got.tobytes() == want.tobytes(), op

    for op in "FloorDiv", "TruncateDiv":
        both(op, [1, 1, 6, 0.3], [0.1, 0.2, 0.6, 0.1])
    both("AddN", [3e38, 1], [3e38, 1e-10], [-3e38, -1])
    both("MaxPool", np.full(IMAGE, -np.inf), ksize=[1, 2, 2, 1], **PLANE)
    both("MaxPool3D", np.full(VOLUME, -np.inf), ksize=[1, 2, 2, 2, 1], **SPACE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_scalar_zero_keeps_its_sign_though_cupy_would_drop_it(cupy, on_gpu, dtype):
    x, zero = fx.placeholder(dtype, []), np.array(-0.0, dtype)
    assert on_gpu.run(1 / x, {x: zero}) == -np.inf
    assert not np.signbit(cupy.asnumpy(cupy.asarray(zero)))


def test_bytes_at_an_odd_address_can_be_bitcast(on_gpu):
    x, raw = fx.placeholder("uint8", [9]), np.arange(9, dtype=np.uint8)
    words = fx.bitcast(fx.reshape(x[1:], [2, 4]), "int32") + 1
    np.testing.assert_array_equal(on_gpu.run(words, {x: raw}), raw[1:].view(np.int32) + 1)
