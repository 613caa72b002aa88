"""String, hashing, ragged, sparse and signal ops against TensorFlow's, on seeded random inputs."""

import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import flowexec as fx
from flowexec.core.ops.attrs import REQUIRED
from flowexec.core.ops.registry import REGISTRY
from flowexec.formats.graph_def.attr_values import read_attr

ROUNDS = 150
PIECES = [*(x.encode() for x in "aabZ09  \t\n,.-]^\\éİßΣ日😀\ufffd\x1f"), b"ab", b""]
INVALID = [b"\xff", b"\x80", b"\xe2\x82", b"\xed\xa0\x80", b"\xf0\x9f", b"\0"]


class Draw(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def flag(self):
        return self.random() < 0.5

    def shape(self, rank=None):
        return [self.pick(0, 1, 2, 3, 3, 4) for _ in range(rank or self.randrange(3))]

    def array(self, make, shape, dtype):
        return np.array([make() for _ in np.ndindex(*shape)], dtype).reshape(shape)

    def strings(self, shape=None, pieces=PIECES + INVALID, lengths=(0, 1, 2, 5, 9)):
        def make():
            return b"".join(self.choices(pieces, k=self.choice(lengths)))

        return self.array(make, self.shape() if shape is None else shape, object)

    def ints(self, low, high, shape=(), dtype="int64"):
        return self.array(lambda: self.randint(low, high), shape, dtype)

    def values(self, shape, dtype):
        if dtype == "object":
            return self.strings(shape)
        return self.ints(-9, 9, shape).astype(dtype)

    def splits(self, rows=None, dtype="int64"):
        lengths = self.ints(0, 4, self.shape(1) if rows is None else [rows])
        return np.cumsum([0, *lengths]).astype(dtype)

    def sparse(self, shape, dtype="float32", shuffled=False):
        indices = np.argwhere(self.ints(0, 1, shape))
        if shuffled:
            indices = indices[self.sample(range(len(indices)), len(indices))]
        return indices, self.values([len(indices)], dtype), np.array(shape, "int64")


def text(string):
    return np.array(string, object)


def arguments(**given):
    return given


def regex(r):
    pattern = r.pick(
        *("a*", "", "\\b", "^", "$", "(a)|(b)", ".", "[[:punct:]]", "\\pL+", "(?i)z", "\\s+", "é?"),
        *("(\\w)(\\w)?", "^a", ".*", "(?s).*", "\\C", "(", "a(?=b)", "(a*)*b"),
    )
    return pattern, r.pick("", "-", "<\\0>", "\\\\", *["[\\1]"] * pattern.startswith("(a"))


def string_format(r):
    def tensor():
        shape = [r.pick(1, 2, 5) for _ in range(r.randrange(4))] if r.random() < 0.9 else [0]
        x = r.values(shape, r.pick("object", "bool", "int8", "float16", "float32", "float64"))
        return np.asarray(x / r.pick(1, 3, 1e4), x.dtype) if x.dtype.kind == "f" else x

    inputs = [tensor() for _ in range(r.randrange(3))]
    template = "é" + "{}," * r.pick(*[len(inputs)] * 9, 1)
    return arguments(inputs=inputs, template=template, placeholder="{}", summarize=r.pick(-1, 0, 2))


def decode_csv(r):
    def record():
        fields = [b"1", b" 2 ", b"", b'"3"', b"NA"] * 9 + [b"0.5", b'"a,""b"', b'a"', b"\n", b'"']
        return b",".join(r.choices(fields, k=r.pick(*[2] * 9, 1, 3)))

    kinds = "object", "int32", "int64", "float32", "float64"
    return arguments(
        records=r.array(record, r.pick([], [0], [2], [1, 2]), object),
        record_defaults=[r.values(r.pick([], [1], [1], [0]), r.pick(*kinds)) for _ in range(2)],
        use_quote_delim=r.flag(),
        na_value=r.pick("", "NA", "NA"),
        select_cols=r.pick([], [], [0, 1], [0, 2]),
    )


def static_replace(r):
    pattern, rewrite = regex(r)
    return arguments(input=r.strings(), pattern=pattern, rewrite=rewrite, replace_global=r.flag())


def replace(r):
    given = static_replace(r)
    return given | {key: text(given[key].encode()) for key in ("pattern", "rewrite")}


def substr(r):
    unit = r.pick("BYTE", "UTF8_CHAR")
    x = r.strings(pieces=PIECES + INVALID * (unit == "BYTE"), lengths=(2, 3, 6))
    shape = r.pick((), x.shape, x.shape[-1:])
    return arguments(input=x, pos=r.ints(-2, 2, shape), len=r.ints(-1, 4, shape), unit=unit)


def reduce_join(r):
    x = r.strings(r.shape(r.randint(1, 3)))
    axes = np.array(r.sample(range(-x.ndim, 0), r.randint(0, x.ndim)), "int32")
    return arguments(
        inputs=x, reduction_indices=axes, keep_dims=r.flag(), separator=r.pick("", "é")
    )


def segment_join(r):
    x = r.strings(r.shape(r.randint(1, 2)))
    ids = r.ints(0, 2, x.shape[: r.randint(1, 2)])
    return arguments(inputs=x, segment_ids=ids, num_segments=r.ints(3, 4), separator="-")


def as_string(r):
    dtype = r.pick("float32", "float64", "float16", "int8", "int64", "uint8", "bool", "complex64")
    how = {"width": r.pick(-1, 0, 9), "fill": r.pick("", "", *" +-0#")}
    if dtype == "bool":
        return arguments(input=r.ints(0, 1, r.shape(), dtype))
    if "int" in dtype:
        return arguments(input=r.ints(0 if dtype == "uint8" else -99, 99, r.shape(), dtype), **how)
    numbers = 0.0, -0.0, 0.5, 2.5, 1e-7, -12345.678, 1 / 3, np.inf, -np.inf, np.nan
    style = r.pick({}, {"scientific": True}, {"shortest": True})
    x = r.array(lambda: r.choice(numbers), r.shape(), dtype)
    return arguments(input=x, precision=r.pick(-1, 0, 3), **how, **style)


def to_number(r):
    pieces = "1 1 1 23 0 0 007 2147483648 9223372036854775808 . - + e E-4 _ 0x1F inf nan p2 x"
    x = r.strings([], [b" ", b"\n", *pieces.encode().split()], (0, 1, 1, 2, 2, 3))
    dtype = r.pick("float32", "float64", "int32", "int64", "uint32", "uint64")
    return arguments(string_tensor=x, out_type=dtype)


def errors(r):
    how = r.pick("replace", "replace", "ignore", "strict")
    return arguments(errors=how, replacement_char=r.pick(0xFFFD, 63))


def decode(r):
    encoding = r.pick("UTF-8", "UTF-8", "utf8", "UTF-16-BE", "ISO-8859-1")
    x = r.strings()
    how = {"input_encoding": encoding, "replace_control_characters": r.flag(), **errors(r)}
    return arguments(input=x, **how)


def output_encoding(r):
    return arguments(output_encoding=r.pick("UTF-8", "UTF-16-BE", "UTF-32-BE"))


def encode(r):
    splits = r.splits()
    points = *[0, 97, 233, 0x65E5, 0x1F600] * 3, 0xD800, 0xFFFE, 0xFDD0, 0x110000, -1
    values = r.array(lambda: r.choice(points), [splits[-1]], "int32")
    return arguments(input_values=values, input_splits=splits, **errors(r), **output_encoding(r))


def ngrams(r):
    splits, pad = r.splits(dtype=r.pick("int32", "int64")), r.pick(-1, 0, 0, 1, 2)
    return arguments(
        data=r.strings([splits[-1]]),
        data_splits=splits,
        separator=r.pick(" ", ""),
        ngram_widths=r.sample([1, 2, 3, 7], r.randint(1, 2)),
        left_pad="<",
        right_pad=">",
        pad_width=pad,
        preserve_short_sequences=pad >= 0 and r.flag(),
    )


def hashed(r):
    return r.strings(lengths=(0, 1, 3, 7, 12, 25, 50, 200))


def buckets(r):
    return r.pick(1, 7, 1000, 2**62 + 1)


def crossed(r, rows=None):
    rows = r.randint(0, 3) if rows is None else rows
    sparse = [r.sparse([rows, 3], r.pick("object", "int64")) for _ in range(r.randint(0, 2))]
    count = r.randint(not sparse, 2)
    dense = [r.values([rows, r.randint(1, 2)], r.pick("object", "int64")) for _ in range(count)]
    indices, values, shapes = ([x[part] for x in sparse] for part in range(3))
    return arguments(indices=indices, values=values, shapes=shapes, dense_inputs=dense)


def hashing(r):
    key = r.pick(0xDECAFCAFFE, -5, 0)
    return arguments(hashed_output=r.flag(), num_buckets=r.pick(0, 1000), hash_key=key)


def sparse_cross(r):
    given, how = crossed(r), hashing(r)
    dtype = "int64" if how["hashed_output"] else "string"
    has_integers = any(x.dtype != object for x in given["values"] + given["dense_inputs"])
    return arguments(
        **given, **how, out_type=dtype, internal_type="int64" if has_integers else dtype
    )


def cross_hashed(r):
    given = crossed(r)
    # TensorFlow crashes on the strong hash of dense integers.
    is_strong = r.flag() and all(x.dtype == object for x in given["dense_inputs"])
    how = {"num_buckets": np.array(r.pick(0, 1000)), "strong_hash": np.array(is_strong)}
    return arguments(**given, **how, salt=r.ints(-9, 2**40, [2]))


def ragged_cross(r):
    rows, how = r.randint(1, 3), hashing(r)
    given, dtype = crossed(r, rows), r.pick("int32", "int64")
    splits = [r.splits(rows, dtype) for _ in range(r.randint(0, 2))]
    order = "R" * len(splits) + "S" * len(given["values"]) + "D" * len(given["dense_inputs"])
    return arguments(
        ragged_values=[r.values([x[-1]], r.pick("object", "int64")) for x in splits],
        ragged_row_splits=splits,
        sparse_indices=given["indices"],
        sparse_values=given["values"],
        sparse_shape=given["shapes"],
        dense_inputs=given["dense_inputs"],
        input_order="".join(r.sample(order, len(order))),
        out_values_type="int64" if how["hashed_output"] else "string",
        out_row_splits_type=dtype,
        **how,
    )


def nested(r):
    splits = [r.splits()]
    if r.flag():
        splits.append(r.splits(splits[0][-1]))
    return splits, r.values([splits[-1][-1], *r.pick([], [2])], r.pick("object", "float32"))


def ragged_to_dense(r):
    parts, values = nested(r)
    sizes = r.pick(-1, [r.pick(-1, -1, 0, 1, 3, 6) for _ in range(len(parts) + values.ndim)])
    kinds = ["ROW_SPLITS"] * len(parts)
    if r.flag():
        ids = [np.repeat(np.arange(len(x) - 1), np.diff(x)) for x in parts]
        kinds = ["FIRST_DIM_SIZE"] + ["VALUE_ROWIDS"] * len(parts)
        parts = [np.array(len(parts[0]) - 1), *ids]
    return arguments(
        shape=np.array(sizes),
        values=values,
        default_value=r.values(values.shape[1:] if sizes == -1 else [], values.dtype.name),
        row_partition_tensors=parts,
        row_partition_types=kinds,
    )


def ragged_gather(r):
    splits, values = nested(r)
    indices = r.ints(0, max(len(splits[0]) - 2, 0), r.shape())
    rank = indices.ndim + len(splits) - 1
    given = {"params_nested_splits": splits, "params_dense_values": values, "indices": indices}
    return arguments(**given, OUTPUT_RAGGED_RANK=rank)


def ragged_range(r):
    dtype, shape = r.pick("int32", "int64", "float32"), r.shape(1)
    starts, limits = (r.values(r.pick([], shape), dtype) for _ in range(2))
    deltas = r.array(lambda: r.pick(1, 1, 2.5, -1, -3, 4, 0), r.pick([], shape), dtype)
    return arguments(starts=starts, limits=limits, deltas=deltas)


def counting(r, count):
    is_binary, dtype = r.flag(), r.pick("float32", "int64")
    weights = r.values([0 if is_binary or r.flag() else count], dtype)
    ids = r.ints(0, 5, [count])
    return arguments(values=ids, size=r.ints(1, 6), weights=weights, binary_output=is_binary)


def sparse_bincount(r):
    indices, _, shape = r.sparse([size + 1 for size in r.shape(r.randint(1, 2))])
    return arguments(indices=indices, dense_shape=shape, **counting(r, len(indices)))


def named(names, parts):
    return dict(zip(names.split(), parts, strict=True))


def any_sparse(r, names, dtype=None, shuffled=False):
    shape = r.shape(r.randint(1, 3))
    return named(names, r.sparse(shape, dtype or r.pick("object", "int32"), shuffled))


def sparse_reshape(r):
    indices, _, shape = r.sparse([size + 1 for size in r.shape(r.randint(1, 3))])
    sizes = r.pick([-1], [2, -1], [-1, 1, shape[0]], shape[::-1], [-1, -1], [5])
    return arguments(input_indices=indices, input_shape=shape, new_shape=np.array(sizes))


def fill_empty_rows(r):
    given = any_sparse(r, "indices values dense_shape", shuffled=r.flag())
    return arguments(**given, default_value=r.values([], given["values"].dtype.name))


def sparse_slice(r):
    given = any_sparse(r, "indices values shape")
    rank = given["shape"].shape
    return arguments(**given, start=r.ints(0, 2, rank), size=r.ints(0, 4, rank))


def sparse_concat(r):
    shape, axis = r.shape(3), r.randint(-3, 2)
    sizes = [[r.randrange(4) if i == axis % 3 else n for i, n in enumerate(shape)] for _ in "abc"]
    parts = zip(*(r.sparse(x, "object") for x in sizes), strict=True)
    return arguments(**named("indices values shapes", map(list, parts)), concat_dim=axis)


def sparse_reduce(r):
    given = any_sparse(r, "input_indices input_values input_shape", "float32")
    rank = len(given["input_shape"])
    axes = np.array(r.sample(range(-rank, 0), r.randint(1, rank)), "int32")
    return arguments(**given, reduction_axes=axes, keep_dims=r.flag())


def segments(r):
    data, count = r.values([4, *r.pick([], [3], [2, 2])], "float32"), r.shape(1)
    ids = np.sort(r.ints(0, 3, count, "int32"))
    return arguments(data=data, indices=r.ints(0, r.pick(3, 3, 4), count), segment_ids=ids)


def sparse_product(r):
    (m, k, n), a, b = (size + 1 for size in r.shape(3)), r.flag(), r.flag()
    dtype = r.pick("float32", "complex64")
    indices, values, shape = r.sparse([k, m] if a else [m, k], dtype)
    dense, unit = r.values([n, k] if b else [k, n], dtype), 1 + 2j if "complex" in dtype else 1
    given = named("a_indices a_values a_shape b", [indices, values * unit, shape, dense * unit])
    return arguments(**given, adjoint_a=a, adjoint_b=b)


KINDS = {"float32": "float_list", "int64": "int64_list", "object": "bytes_list"}


def examples(r, shape):
    def make():
        example = tf.train.Example()
        for dtype, field in KINDS.items():
            if r.random() < 0.8:
                feature = example.features.feature[dtype]
                if r.random() < 0.9:
                    count = r.pick(2, 2, 2, 2, 2, 2, 0, 4, 3)
                    getattr(feature, field).SetInParent()
                    getattr(feature, field).value.extend(r.values([count], dtype).tolist())
        return example.SerializeToString()

    return r.array(make, shape, object)


def features(r, shape, kinds):
    """Each of the three features is read in one of the ways in `kinds`."""
    keys = {kind: [] for kind in ("sparse", "dense", "ragged")}
    for key in KINDS:
        keys[r.choice(kinds)].append(key)
    shapes = [r.pick([2], [1, 2], [None], [None, 2]) for _ in keys["dense"]]
    defaults = [
        r.values([] if None in sizes else r.pick(sizes, sizes, [0]), key)
        for key, sizes in zip(keys["dense"], shapes, strict=True)
    ]
    return keys, arguments(
        serialized=examples(r, shape),
        dense_defaults=defaults,
        dense_shapes=shapes,
        sparse_types=types_of(keys["sparse"]),
    )


def types_of(keys):
    return [tf.as_dtype(np.dtype(key)) for key in keys]


def parse_v2(r):
    keys, given = features(r, r.pick([], r.shape(1)), ["sparse", "dense", "ragged"])
    return arguments(
        **given,
        **{f"{kind}_keys": text([x.encode() for x in keys[kind]]) for kind in keys},
        names=text([]),
        num_sparse=len(keys["sparse"]),
        ragged_value_types=types_of(keys["ragged"]),
        ragged_split_types=[r.pick(tf.int32, tf.int64) for _ in keys["ragged"]],
    )


def parse(r):
    keys, given = features(r, r.shape(1), ["sparse", "dense"])
    sparse, dense = ([text(x.encode()) for x in keys[kind]] for kind in ("sparse", "dense"))
    return arguments(**given, names=text([]), sparse_keys=sparse, dense_keys=dense)


def parse_single(r):
    keys, given = features(r, [], ["sparse", "dense"])
    sparse = keys["sparse"]
    return arguments(**given, num_sparse=len(sparse), sparse_keys=sparse, dense_keys=keys["dense"])


def signal(r, dtype):
    shape = [*r.pick([], [2]), *(r.randint(3, 6) for _ in range(3))]
    x = r.values(shape, dtype)
    return x + 1j * r.values(shape, dtype) if dtype == "complex64" else x


def real_fft(r, count, inverse):
    x = signal(r, "float32")
    lengths = np.array([size - r.randint(0, 2) for size in x.shape[-count:]], "int32")
    if inverse:
        x = np.fft.rfftn(x, lengths, range(-count, 0))
    return arguments(input=x, fft_length=lengths)


def change_case(r):
    # With an encoding, TensorFlow drops all that follows a NUL.
    return arguments(input=r.strings(pieces=PIECES + INVALID[:-1]), encoding=r.pick("", "utf-8"))


DRAWS = {
    "StringLower": change_case,
    "StringUpper": change_case,
    "StringStrip": lambda r: arguments(input=r.strings()),
    "StringLength": lambda r: arguments(input=r.strings(), unit=r.pick("BYTE", "UTF8_CHAR")),
    "EncodeBase64": lambda r: arguments(input=r.strings(), pad=r.flag()),
    "DecodeBase64": lambda r: arguments(input=r.strings([], b"A Q g w - _ = + QUJD ==".split())),
    "DecodeRaw": lambda r: arguments(
        bytes=r.strings(None, [b"ab", b"\0\xff", b"cd"], r.pick([0], [1], [4], [4], [2, 4])),
        out_type=r.pick("uint8", "int16", "float32", "int64"),
        little_endian=r.flag(),
    ),
    "Substr": substr,
    "StringJoin": lambda r: arguments(
        inputs=[r.strings(r.pick([], [], [2, 3], [2, 3], [3])) for _ in range(r.randint(1, 3))],
        separator=r.pick("", ", "),
    ),
    "ReduceJoin": reduce_join,
    "UnsortedSegmentJoin": segment_join,
    "StringSplit": lambda r: arguments(
        input=r.strings(r.shape(1)),
        delimiter=text(r.pick(b"", b" ", b"a,", b"]^\\-", "é".encode())),
        skip_empty=r.flag(),
    ),
    "StringSplitV2": lambda r: arguments(
        input=r.strings(r.shape(1)),
        sep=text(r.pick(b"", b"", b" ", b"ab", "é".encode())),
        maxsplit=r.pick(-1, -1, 0, 1, 2),
    ),
    "StringNGrams": ngrams,
    "AsString": as_string,
    "StringFormat": string_format,
    "DecodeCSV": decode_csv,
    "StringToNumber": to_number,
    "UnicodeDecode": decode,
    "UnicodeDecodeWithOffsets": decode,
    "UnicodeTranscode": lambda r: decode(r) | output_encoding(r),
    "UnicodeEncode": encode,
    "StaticRegexReplace": static_replace,
    "RegexReplace": replace,
    "StaticRegexFullMatch": lambda r: arguments(input=r.strings(), pattern=regex(r)[0]),
    "RegexFullMatch": lambda r: arguments(input=r.strings(), pattern=text(regex(r)[0].encode())),
    "StringToHashBucket": lambda r: arguments(string_tensor=hashed(r), num_buckets=buckets(r)),
    "StringToHashBucketFast": lambda r: arguments(input=hashed(r), num_buckets=buckets(r)),
    "StringToHashBucketStrong": lambda r: arguments(
        input=hashed(r), num_buckets=buckets(r), key=[r.getrandbits(63), r.pick(-3, 0, 7)]
    ),
    "SparseCross": sparse_cross,
    "SparseCrossV2": lambda r: arguments(**crossed(r), sep=text(r.pick(b"", b"|"))),
    "SparseCrossHashed": cross_hashed,
    "RaggedCross": ragged_cross,
    "RaggedTensorToTensor": ragged_to_dense,
    "RaggedTensorToSparse": lambda r: named("rt_nested_splits rt_dense_values", nested(r)),
    "RaggedGather": ragged_gather,
    "RaggedRange": ragged_range,
    "RaggedBincount": lambda r: arguments(splits=(x := r.splits()), **counting(r, x[-1])),
    "SparseBincount": sparse_bincount,
    "SparseReorder": lambda r: any_sparse(r, "input_indices input_values input_shape", None, True),
    "SparseReshape": sparse_reshape,
    "SparseFillEmptyRows": fill_empty_rows,
    "SparseSlice": sparse_slice,
    "SparseConcat": sparse_concat,
    "SparseReduceSum": sparse_reduce,
    "SparseTensorDenseMatMul": sparse_product,
    "ParseExample": parse,
    "ParseExampleV2": parse_v2,
    "ParseSingleExample": parse_single,
    "BesselI0e": lambda r: arguments(x=r.values(r.shape(), "float64") * r.pick(0.1, 1, 90, 1e6)),
    "Add": lambda r: arguments(x=r.strings([2, 1]), y=r.strings(r.pick([], [3]))),
    "ZerosLike": lambda r: arguments(x=r.strings()),
    "Unique": lambda r: arguments(x=r.strings([9], lengths=(0, 1))),
    "Equal": lambda r: arguments(x=r.strings([9], lengths=(0, 1)), y=text(b"")),
    "SelectV2": lambda r: arguments(
        condition=r.ints(0, 1, [3], "bool"), t=r.strings([]), e=r.strings([2, 3])
    ),
    "SparseToDense": lambda r: arguments(
        **any_sparse(r, "sparse_indices sparse_values output_shape", "object"),
        default_value=r.strings([]),
    ),
}
for kind in ("Sum", "Mean", "SqrtN"):
    DRAWS[f"SparseSegment{kind}"] = segments
    DRAWS[f"SparseSegment{kind}WithNumSegments"] = lambda r: arguments(
        **segments(r), num_segments=r.ints(4, 6)
    )
for count in (2, 3):
    for prefix in ("", "I"):
        DRAWS[f"{prefix}FFT{count}D"] = lambda r: arguments(input=signal(r, "complex64"))
        DRAWS[f"{prefix}RFFT{count}D"] = lambda r, n=count, i=prefix: real_fft(r, n, bool(i))


def tensorflows_answer(op, given):
    """Return a graph of one node that is fed all its inputs, its feeds, and its results or None."""
    feeds = {}

    def fed(value):
        if isinstance(value, list):
            return list(map(fed, value))
        if not isinstance(value, np.ndarray | np.generic):
            return value
        shape = [None] * value.ndim
        feeds[x := tf.compat.v1.placeholder(tf.as_dtype(value.dtype), shape)] = value
        return x

    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        try:
            getattr(tf.raw_ops, op)(**{key: fed(value) for key, value in given.items()}, name="y")
            results = session.run(graph.get_operation_by_name("y").outputs, feeds)
        except (ValueError, tf.errors.InvalidArgumentError):
            results = None
    return graph.as_graph_def(), {x.name: value for x, value in feeds.items()}, results


def assert_agrees(got, want, message):
    want = np.asarray(want, object if isinstance(want, bytes) else None)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), message
    if want.dtype.kind in "fc":
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        tolerance = 16 * np.finfo(want.dtype).eps * scale
        np.testing.assert_allclose(got, want, 0, tolerance, err_msg=message)
    else:
        assert got.tolist() == want.tolist(), message


@pytest.mark.parametrize("op", DRAWS)
def test_an_op_gives_what_tensorflow_gives_and_refuses_what_it_refuses(op):
    r, compared = Draw(op), 0
    for _ in range(ROUNDS):
        graph_def, feeds, wanted = tensorflows_answer(op, given := DRAWS[op](r))
        if not any(node.name == "y" for node in graph_def.node):
            continue
        try:
            graph = fx.import_graph_def(graph_def.SerializeToString())
            outputs = list(graph.tensor("y").node.outputs)
            with fx.Session(graph) as session:
                results = session.run(outputs, feeds)
        except fx.OpError as error:
            assert wanted is None, f"{error}\n{given}"  # noqa: PT017
            continue
        assert wanted is not None, str(given)
        for tensor, got, want in zip(outputs, results, wanted, strict=True):
            assert_agrees(got, want, str(given))
            tensor.shape.merge(got.shape)
        compared += 1
    assert compared >= ROUNDS // 10


@pytest.mark.parametrize(
    "name", [x[3:] for x in REGISTRY.ops if x.startswith("fx.") and op_def_registry.get(x[3:])]
)
def test_a_built_in_op_keeps_the_names_and_defaults_of_its_namesake(name):
    ours, theirs = REGISTRY.op(f"fx.{name}"), op_def_registry.get(name)
    assert [x.name for x in ours.inputs] == [x.name for x in theirs.input_arg]
    assert [x.name for x in ours.outputs] == [x.name for x in theirs.output_arg]
    assert set(ours.attrs) == {x.name for x in theirs.attr}
    for attr in theirs.attr:
        if attr.HasField("default_value"):
            assert ours.attrs[attr.name].default is not REQUIRED, attr.name
            assert ours.attrs[attr.name].default == read_attr(
                ours.attrs[attr.name], attr.default_value
            )
