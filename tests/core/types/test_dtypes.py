import numpy as np
import pytest

from flowexec.core.types.dtypes import as_dtype
from support.ops import DTYPES, refused


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((name, name) for name in DTYPES),
        ("half", "float16"),
        ("float", "float32"),
        ("double", "float64"),
        ("string", "object"),
        ("DT_FLOAT", "float32"),
        ("DT_BFLOAT16", "bfloat16"),
        (np.uint8, "uint8"),
        (float, "float64"),
        (str, "object"),
        (np.dtype(">i4"), "int32"),
        (np.dtype("S3"), "object"),
    ],
)
def test_each_spelling_gives_the_one_native_dtype(spelling, name):
    assert as_dtype(spelling) is np.dtype(name)


@pytest.mark.parametrize(
    ("spelling", "saying"),
    [
        ("flaot32", "did you mean 'float32'"),
        (None, "None is not a dtype"),
        (["float32"], "is not a dtype"),
        ("datetime64[s]", "is not supported"),
        (np.dtype([("a", "i4")]), "is not supported"),
    ],
)
def test_anything_else_is_refused(spelling, saying):
    with refused(saying):
        as_dtype(spelling)
