"""The ops on ragged and sparse tensors. The expected values are TensorFlow's."""

import numpy as np
import pytest

import flowexec as fx
from support.graph_defs import INT, const, placeholder, tensor, text_graph
from support.graph_defs import node as node_def
from support.ops import refused
from support.text import node, results

VALUES, SPLITS, NONE = [1, 2, 3, 4], [0, 3, 3, 4], np.zeros(0, "int64")
BY_SPLITS = {"row_partition_types": ["ROW_SPLITS"]}
BY_IDS = {"row_partition_types": ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]}
# [[0, 1, 2], [0, 0, 0], [3, 0, 0]]
SPARSE = [[0, 1], [0, 2], [2, 0]], [1, 2, 3], [3, 3]
TABLE = [[1.0], [2.0], [6.0]]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "want"),
    [
        (
            "RaggedTensorToTensor",
            [-1, VALUES, 9, SPLITS],
            BY_SPLITS,
            [[1, 2, 3], [9] * 3, [4, 9, 9]],
        ),
        ("RaggedTensorToTensor", [[-1, 2], VALUES, 0, 2, [0, 0, 0, 1]], BY_IDS, [[1, 2], [4, 0]]),
        ("RaggedTensorToTensor", [[-1, 1], NONE, 7, 2, NONE], BY_IDS, [[7], [7]]),
        (
            "RaggedTensorToSparse",
            [[0, 1, 3], SPLITS, VALUES],
            {},
            [[[0, 0, 0], [0, 0, 1], [0, 0, 2], [1, 1, 0]], VALUES, [2, 2, 3]],
        ),
        ("RaggedRange", [[0, 5, 9], [3, 5, 4], [2, 1, -3]], {}, [[0, 2, 2, 4], [0, 2, 9, 6]]),
        (
            "RaggedGather",
            [SPLITS, VALUES, [2, 0]],
            {"OUTPUT_RAGGED_RANK": 1},
            [[0, 1, 4], [4, 1, 2, 3]],
        ),
        ("RaggedBincount", [SPLITS, [1, 1, 5, 0], 2, NONE], {}, [[0, 2], [0, 0], [1, 0]]),
        ("SparseBincount", [*SPARSE, 3, [5, 6, 7]], {}, [[0, 5, 6], [0] * 3, [0] * 3]),
        (
            "SparseReorder",
            [[[1, 0], [0, 1]], [b"a", b"b"], [2, 2]],
            {},
            [[[0, 1], [1, 0]], [b"b", b"a"]],
        ),
        ("SparseReshape", [SPARSE[0], [3, 3], [-1]], {}, [[[1], [2], [6]], [9]]),
        ("SparseSlice", [*SPARSE, [0, 2], [2, 5]], {}, [[[0, 0]], [2], [2, 1]]),
        (
            "SparseConcat",
            [[[1, 0]], [[0, 0]], [5], [6], [2, 1], [2, 2]],
            {"concat_dim": -1},
            [[[0, 1], [1, 0]], [6, 5], [2, 3]],
        ),
        (
            "SparseFillEmptyRows",
            [*SPARSE, 9],
            {},
            [[[0, 1], [0, 2], [1, 0], [2, 0]], [1, 2, 9, 3], [False, True, False], [0, 1, 3]],
        ),
        ("SparseReduceSum", [*SPARSE, np.int32([0])], {}, [3, 1, 2]),
        ("SparseTensorDenseMatMul", [*SPARSE, [[1], [10], [100]]], {}, [[210], [0], [3]]),
        ("SparseSegmentSum", [TABLE, [0, 2, 1], [0, 0, 2]], {}, [[7], [0], [2]]),
        ("SparseSegmentMeanWithNumSegments", [TABLE, [1, 2], [0, 0], 2], {}, [[4], [0]]),
        ("SparseSegmentSqrtN", [TABLE, [1] * 4, [0] * 4], {}, [[4]]),
        ("SparseToDense", [[[1]], [2], [b"a"], b""], {}, [b"", b"a"]),
    ],
)
def test_an_op_gives_what_tensorflow_gives(op, inputs, attrs, want):
    assert results(op, *inputs, **attrs) == want


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "saying"),
    [
        ("RaggedTensorToTensor", [-1, VALUES, 0, [1, 4]], BY_SPLITS, "must start with 0"),
        ("RaggedTensorToTensor", [-1, VALUES, 0, [0, 5, 4]], BY_SPLITS, "must be sorted"),
        (
            "RaggedTensorToTensor",
            [-1, VALUES, 0, [0, 3]],
            BY_SPLITS,
            "hold 3 values, but there are 4",
        ),
        ("RaggedTensorToTensor", [-1, [1], 0, 1, [1]], BY_IDS, "row id 1 is out of range for 1"),
        ("RaggedTensorToSparse", [[0, 2], SPLITS, VALUES], {}, "has 3 rows, but needs 2"),
        ("RaggedGather", [SPLITS, VALUES, [-1]], {"OUTPUT_RAGGED_RANK": 1}, "index -1 is out of"),
        ("RaggedRange", [0, 1, 0], {}, "deltas must not hold 0"),
        ("RaggedRange", [-(2**63), 2**63 - 1, 1], {}, "the ranges would hold"),
        ("RaggedRange", [0.0, np.nan, 1.0], {}, "the ranges would hold nan"),
        ("RaggedBincount", [[0, 1], [-1], 2, NONE], {}, "cannot be negative"),
        ("SparseReorder", [[[0, 3]], [1], [2, 2]], {}, "index [0, 3] is out of range"),
        ("SparseReorder", [[[0, 0]], [1, 2], [2, 2]], {}, "there are 1 indices, but 2 values"),
        ("SparseReshape", [SPARSE[0], [3, 3], [2, -1]], {}, "cannot reshape"),
        ("SparseFillEmptyRows", [[[5, 0]], [1], [2, 2], 0], {}, "is out of range"),
        ("SparseSegmentSum", [TABLE, [-1], [0]], {}, "index -1 is out of range for 3 rows"),
        ("SparseSegmentSum", [TABLE, [0, 0], [1, 0]], {}, "segment ids must be sorted"),
        ("SparseTensorDenseMatMul", [*SPARSE, [[1]]], {}, "a has 3 columns, but b has 1 rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(op, inputs, attrs, saying):
    with refused(saying):
        results(op, *inputs, **attrs)


def test_a_dense_result_gets_its_batch_size_back(graph):
    indices, words, shape = node("StringSplitV2", fx.placeholder("string", ["batch"]), "")
    for width, want in (16, "[batch, 16]"), (-1, "[batch, fx.RaggedTensorToTensor_1.width]"):
        parts = shape[0], indices[:, 0]
        (dense,) = node("RaggedTensorToTensor", [-1, width], words, "", *parts, **BY_IDS)
        assert str(dense.shape) == want.replace("fx.RaggedTensorToTensor_1", dense.node.name)
    indices, shape = node("SparseReshape", indices, shape, fx.stack([shape[0], 1, shape[1]]))
    assert node("SparseToDense", indices, shape, words, "")[0].shape[:2] == ["batch", 1]


@pytest.mark.parametrize(("least", "width", "counts"), [(3, "3", [0, 1, 0]), (1, "?", [0, 1])])
def test_an_imported_bincount_between_equal_bounds_has_that_width(least, width, counts):
    graph = fx.import_graph_def(
        text_graph(
            placeholder("x", INT, -1, 1),
            *(const("least", least), const("most", 3), const("axes", [0, 1]), const("one", 1)),
            node_def("largest", "Max", "x", "axes"),
            node_def("needed", "AddV2", "largest", "one"),
            node_def("raised", "Maximum", "least", "needed"),
            node_def("size", "Minimum", "most", "raised"),
            tensor("weights", "INT32", "", 0),
            node_def("y", "DenseBincount", "x", "size", "weights"),
        )
    )
    assert str(graph.tensor("y").shape) == f"[?, {width}]"
    with fx.Session(graph) as session:
        assert session.run("y", {"x": [[1]]}).tolist() == [counts]


def test_an_imported_node_may_have_several_lists_of_mixed_inputs():
    types = {"sparse_types": "list { }", "dense_types": "list { type: [DT_STRING, DT_INT64] }"}
    graph = fx.import_graph_def(
        text_graph(
            tensor("a", "STRING", 'string_val: "a"', 1, 1),
            tensor("b", "INT64", "int64_val: 7", 1, 1),
            tensor("sep", "STRING", 'string_val: "|"'),
            node_def("y", "SparseCrossV2", "a", "b", "sep", N="i: 0", **types),
        )
    )
    with fx.Session(graph) as session:
        assert session.run("y:1").tolist() == [b"a|7"]
