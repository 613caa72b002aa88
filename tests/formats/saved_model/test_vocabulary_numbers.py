"""The numbers in a vocabulary file are parsed as TensorFlow parses them."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.formats.saved_model.vocabularies import Vocabulary


def numbers(content, dtype):
    return Vocabulary.of("v.txt", content, -1, b"\t", 0).column(0, np.dtype(dtype)).tolist()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_integer_may_have_either_sign(dtype):
    assert numbers(b"+5\n-6\n", dtype) == [5, -6]


def test_a_float_may_be_hexadecimal():
    assert numbers(b"0x10\n10\n", "float32") == [16, 10]


def test_a_float_may_not_have_an_underscore():
    with pytest.raises(fx.InvalidArgumentError, match=r"line 1 .* has no float32"):
        numbers(b"1_0\n", "float32")
