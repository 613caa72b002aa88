"""The ops on strings. The expected values are TensorFlow's."""

import sys

import numpy as np
import pytest

import flowexec as fx
from flowexec.kernels.text import patterns
from support import graph_defs
from support.ops import refused
from support.text import node, results

E, WORDS = "é".encode(), [b"", "cat", "São Paulo", b"\xff\0" * 40]
ELIDED, SECOND = b"[[1 ... 0]\n ...\n [0 ... 1]]", {"select_cols": [1]}
UTF8 = {"input_encoding": "UTF-8"}
NGRAMS = {"separator": " ", "left_pad": "<", "right_pad": ">", "preserve_short_sequences": False}


def texts(*strings):
    return np.array(strings, object)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "want"),
    [
        ("StringLower", ["AÉ"], {}, "aÉ".encode()),
        ("StringLower", [texts("AÉ", b"\xff")], {"encoding": "utf-8"}, [b"a" + E, b"\xef\xbf\xbd"]),
        ("StringUpper", ["aß"], {"encoding": "utf-8"}, b"ASS"),
        ("StringStrip", [[" a b\t\n", ""]], {}, [b"a b", b""]),
        ("StringLength", [["é!", ""]], {}, [3, 0]),
        ("StringLength", [["é!", ""]], {"unit": "UTF8_CHAR"}, [2, 0]),
        ("Substr", ["aéb", [1, -1], [2, 5]], {}, [E, b"b"]),
        ("Substr", ["aéb", [1, -2], [2, 1]], {"unit": "UTF8_CHAR"}, [E + b"b", E]),
        ("StringJoin", [["a", "b"], "c"], {"separator": "-"}, [b"a-c", b"b-c"]),
        ("ReduceJoin", [[["a", "b"], ["c", "d"]], np.int32([0, 1])], {}, b"acbd"),
        ("ReduceJoin", [np.empty((2, 0), object), np.int32(1)], {"keep_dims": True}, [[b""]] * 2),
        ("UnsortedSegmentJoin", [[*"abc"], [2, 0, 2], 3], {"separator": "-"}, [b"b", b"", b"a-c"]),
        ("EncodeBase64", [b"\xfb\xff"], {}, b"-_8"),
        ("DecodeBase64", [["-_8", "-_8="]], {}, [b"\xfb\xff"] * 2),
        ("DecodeRaw", [[b"\1\2"]], {"out_type": "int16", "little_endian": False}, [[258]]),
        (
            "AsString",
            [[0.5, np.inf]],
            {"width": 5, "fill": "0", "precision": 1},
            [b"000.5", b"  inf"],
        ),
        ("AsString", [[-7, 12]], {}, [b"-7", b"12"]),
        ("AsString", [True], {}, b"true"),
        ("StringFormat", [['a"\n'], 0.5], {"template": "%s: %s!"}, rb'["a\"\n"]: 0.5!'),
        ("StringFormat", [np.eye(3, dtype=bool)], {"summarize": 1}, ELIDED),
        ("DecodeCSV", [['1,"a,""b"', ","], 7, ["?"]], {}, [[1, 7], [b'a,"b', b"?"]]),
        ("DecodeCSV", ["x;NA;y", 0.5], {**SECOND, "field_delim": ";", "na_value": "NA"}, 0.5),
        ("StringToNumber", [[" 1.5e1 ", "0x10", "-inf"]], {}, [15, 16, -np.inf]),
        ("StringToNumber", [["-007", "+1"]], {"out_type": "int32"}, [-7, 1]),
        ("Add", [[b"a", b"b"], b"!"], {}, [b"a!", b"b!"]),
        ("ZerosLike", [[b"a"]], {}, [b""]),
        ("ZerosLike", [["a"]], {}, [""]),
        ("StaticRegexReplace", ["baac"], {"pattern": "a*", "rewrite": "-"}, b"-b-c-"),
        ("StaticRegexReplace", ["é"], {"pattern": "", "rewrite": "|"}, b"|" + E + b"|"),
        ("RegexReplace", ["a,b!", "([[:punct:]])|(x)", r"<\1\2\\>"], {}, rb"a<,\>b<!\>"),
        ("RegexReplace", ["aa", "a", "b"], {"replace_global": False}, b"ba"),
        ("RegexFullMatch", [["é", "é1"], r"\pL+"], {}, [True, False]),
        # A backtracking matcher would never finish this.
        ("StaticRegexFullMatch", ["a" * 5000], {"pattern": "(a*)*b"}, False),
        (
            "StringSplitV2",
            [[" a  b", "", "c "], ""],
            {},
            [[[0, 0], [0, 1], [2, 0]], [b"a", b"b", b"c"], [3, 2]],
        ),
        ("StringSplitV2", [["a "], ""], {"maxsplit": 1}, [[[0, 0], [0, 1]], [b"a", b""], [1, 2]]),
        ("StringSplitV2", [texts(), ","], {}, [[], [], [0, 0]]),
        ("StringSplit", [["a]^b"], "^]"], {}, [[[0, 0], [0, 1]], [b"a", b"b"], [1, 2]]),
        (
            "StringNGrams",
            [[*"abc"], [0, 2, 3]],
            {**NGRAMS, "ngram_widths": [2], "pad_width": -1},
            [[b"< a", b"a b", b"b >", b"< c", b"c >"], [0, 3, 5]],
        ),
        (
            "UnicodeDecodeWithOffsets",
            [texts(b"\xe2\x82" + E + b"a", "")],
            {**UTF8, "replacement_char": 63},
            [[0, 3, 3], [63, 233, 97], [0, 2, 4]],
        ),
        ("UnicodeDecode", [[b"\xffa"]], {**UTF8, "errors": "ignore"}, [[0, 1], [97]]),
        ("UnicodeTranscode", ["é"], {**UTF8, "output_encoding": "UTF-16-BE"}, b"\0\xe9"),
        (
            "UnicodeEncode",
            [np.int32([233, 0xD800]), [0, 0, 2]],
            {"output_encoding": "UTF-8", "replacement_char": 63},
            [b"", E + b"?"],
        ),
    ],
)
def test_an_op_gives_what_tensorflow_gives(op, inputs, attrs, want):
    assert results(op, *inputs, **attrs) == want


@pytest.mark.parametrize(
    ("op", "attrs", "want"),
    [
        ("StringToHashBucketFast", {}, [34397263, 979963096, 558164704, 899994534]),
        ("StringToHashBucketStrong", {"key": [1, 2]}, [107117435, 91404378, 894489438, 48648842]),
        ("StringToHashBucket", {}, [29283899, 66285335, 771321443, 563954152]),
    ],
)
def test_strings_fall_in_tensorflows_buckets(op, attrs, want):
    assert results(op, texts(*WORDS), num_buckets=10**9, **attrs) == want


def test_crosses_fall_in_tensorflows_buckets():
    letters, sparse = [["a", "b"]], ([[0, 0]], [7], [1, 1])
    how = {"N": 0, "sparse_types": [], "dense_types": ["object", "int64"], "internal_type": "int64"}
    how |= {"num_buckets": 10**9, "hash_key": 0xDECAFCAFFE}
    hashed = results("SparseCross", letters, [[7]], hashed_output=True, out_type="int64", **how)
    assert hashed == [[[0, 0], [0, 1]], [349122856, 722139976], [1, 2]]
    joined = results("SparseCross", letters, [[7]], hashed_output=False, out_type="string", **how)
    assert joined[1] == [b"a_X_7", b"b_X_7"]
    how = {"N": 1, "sparse_types": ["int64"], "dense_types": ["object"]}
    for is_strong, want in (False, [137678900, 943002352]), (True, [936221195, 66137378]):
        _, got, _ = results("SparseCrossHashed", *sparse, letters, 10**9, is_strong, [1, 2], **how)
        assert got == want
    assert results("SparseCrossV2", *sparse, letters, "|", **how)[1] == [b"7|a", b"7|b"]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "saying"),
    [
        ("StringLower", [texts(1)], {}, "expected str or bytes, but got int"),
        ("Substr", ["ab", 3, 1], {}, "pos 3 is out of range for 'ab'"),
        ("StringJoin", [["a"], ["b", "c"]], {}, "shapes [1] and [2] do not match"),
        ("UnsortedSegmentJoin", [["a"], [-1], 2], {}, "segment id -1 is out of range"),
        ("DecodeBase64", ["a+b="], {}, "'a+b=' is not web-safe base64"),
        ("DecodeRaw", [["a", "bc"]], {"out_type": "uint8"}, "differ in length: 1 and 2"),
        ("StringFormat", [1, 2], {}, "the template needs '%s' 2 times"),
        ("DecodeCSV", ["1,2", 0], {}, "'1,2' has 2 fields, not 1"),
        ("DecodeCSV", ['a"b', ""], {}, "has a stray quote"),
        ("DecodeCSV", [["1,2", "1,"], np.zeros(0)], SECOND, "record 1 lacks field 0"),
        ("StringToNumber", ["1_0"], {}, "'1_0' is not a number"),
        ("StringToNumber", ["2147483648"], {"out_type": "int32"}, "integer that fits int32"),
        ("RegexFullMatch", ["a", "a(?=b)"], {}, "the pattern 'a(?=b)' is invalid"),
        ("RegexReplace", ["a", "a", r"\1"], {}, "of which the pattern has 0"),
        ("UnicodeDecode", [b"a\xff"], {**UTF8, "errors": "strict"}, "not valid utf-8 at byte 1"),
        ("StringSplitV2", ["a", ""], {}, "input must be a vector"),
        (
            "StringNGrams",
            [["a"], [0, 2]],
            {**NGRAMS, "ngram_widths": [1], "pad_width": 0},
            "data_splits ends at 2, but there are 1 values",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(op, inputs, attrs, saying):
    with refused(saying):
        results(op, *inputs, **attrs)


@pytest.mark.parametrize(
    ("package", "op", "attrs"),
    [
        ("re2", "StaticRegexFullMatch", {"pattern": "a"}),
        ("farmhash", "StringToHashBucketFast", {"num_buckets": 2}),
        ("siphash24", "StringToHashBucketStrong", {"num_buckets": 2, "key": [1, 2]}),
    ],
)
def test_a_missing_package_is_named_as_the_node_is_built(graph, monkeypatch, package, op, attrs):
    patterns.compiled_pattern.cache_clear()
    monkeypatch.setitem(sys.modules, package, None)
    with refused("pip install 'flowexec[text]'", fx.FailedPreconditionError):
        node(op, fx.placeholder("string", ["n"]), **attrs)


@pytest.mark.parametrize("fed", ["é", E])
def test_an_imported_graph_compares_and_joins_text_and_bytes_alike(fed):
    graph = fx.import_graph_def(
        graph_defs.text_graph(
            graph_defs.placeholder("x", "type: DT_STRING"),
            graph_defs.tensor("e", "STRING", 'string_val: "é"'),
            *(graph_defs.node(op, op, "x", "e") for op in ("Equal", "NotEqual", "Add")),
        )
    )
    with fx.Session(graph) as session:
        got = session.run(["Equal", "NotEqual", "Add"], {"x": fed})
    assert [x.item() for x in got] == [True, False, E + E]
