import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw, sample

MATRIX = np.arange(1, 13, dtype=np.int32).reshape(3, 4)
ZERO, LEAST = np.int32(0), np.int32(-1)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex64"])
def test_the_main_diagonal(dtype):
    x, new = sample(dtype, (2, 3, 4)), sample(dtype, (2, 3), 1)
    assert_same(compute(raw("MatrixDiagPart"), x), np.stack([np.diag(each) for each in x]))
    assert_same(compute(raw("MatrixDiag"), new), np.stack([np.diag(each) for each in new]))
    want = x.copy()
    for matrix, diagonal in zip(want, new, strict=True):
        np.fill_diagonal(matrix, diagonal)
    assert_same(compute(raw("MatrixSetDiag"), x, new), want)


@pytest.mark.parametrize("k", range(-2, 4))
def test_one_diagonal(k):
    diagonal, k = np.diag(MATRIX, k), np.int32(k)
    assert_same(compute(raw("MatrixDiagPartV3"), MATRIX, k, ZERO), diagonal)
    assert_same(compute(raw("MatrixDiagV3"), diagonal, k, LEAST, LEAST, ZERO), np.diag(diagonal, k))


@pytest.mark.parametrize(
    ("align", "above", "below"),
    [
        ("RIGHT_LEFT", [-1, 3, 8], [5, 10, -1]),
        ("LEFT_RIGHT", [3, 8, -1], [-1, 5, 10]),
        ("LEFT_LEFT", [3, 8, -1], [5, 10, -1]),
        ("RIGHT_RIGHT", [-1, 3, 8], [-1, 5, 10]),
    ],
)
def test_a_band_is_packed_from_the_top_down(align, above, below):
    packed, k = np.int32([above, [2, 7, 12], [1, 6, 11], below]), np.int32([-1, 2])
    band, fill = np.triu(np.tril(MATRIX, 2), -1), np.int32(-1)
    assert_same(compute(raw("MatrixDiagPartV3", align=align), MATRIX, k, fill), packed)
    built = compute(raw("MatrixDiagV3", align=align), packed, k, LEAST, np.int32(4), fill)
    assert_same(built, np.where(band, band, fill))
    replaced = compute(raw("MatrixSetDiagV3", align=align), -MATRIX, packed, k)
    assert_same(replaced, np.where(band, band, -MATRIX))


@pytest.mark.parametrize(
    ("op", "inputs", "saying"),
    [
        ("MatrixDiag", [1], "diagonal must have at least one axis"),
        ("MatrixDiagPart", [[1, 2]], "input must hold matrices"),
        ("MatrixDiagPartV3", [MATRIX, -3, 0], "diagonals -3 to -3 are not all in [3, 4]"),
        ("MatrixDiagPartV3", [MATRIX, [1, 0], 0], "a lowest and a highest, not [1, 0]"),
        ("MatrixSetDiag", [MATRIX, [1]], "diagonal must have shape [3], not [1]"),
        ("MatrixDiagV3", [MATRIX, [0, 1], -1, -1, 0], "k names 2 diagonals"),
        ("MatrixDiagV3", [[1, 2], 0, 3, 3, 0], "does not suit matrices of shape [3, 3]"),
        ("MatrixDiagV3", [[1, 2], 0, 1, 2, 0], "does not suit matrices of shape [1, 2]"),
    ],
)
def test_refusals(op, inputs, saying):
    assert_refused(raw(op), *map(np.int32, inputs), saying=saying)


def test_names_are_kept_where_they_hold():
    def above_the_main(x, rows=None):
        one, least, zero = (fx.constant(np.int32(n)) for n in (1, -1, 0))
        return raw("MatrixDiagV3")(x, one, least if rows is None else rows, least, zero)

    assert inferred(above_the_main, ["b", "n"], dtype="int32") == "[b, n+1, n+1]"
    assert inferred(above_the_main, ["b", "n"], [], dtype="int32") == "[b, ?, ?]"
    assert inferred(raw("MatrixDiagPart"), ["b", "n", "n"]) == "[b, n]"
    assert inferred(raw("MatrixDiagPart"), ["b", "n", 3]) == "[b, min(n, 3)]"
