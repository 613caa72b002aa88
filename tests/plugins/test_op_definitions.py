"""Names and defaults that TensorFlow's ops have, and Python's would not."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import define


def test_a_reserved_name_takes_an_underscore(graph):
    op = define(["in: int32"], [], ["lambda: float", "name: string"])
    node = op(in_=1, lambda_=2, name_="attr", name="node")
    assert (node.name, dict(node.attrs)) == ("node", {"lambda": 2.0, "name": "attr"})
    assert len(define(["name: int32"])(name_=1).inputs) == 1


def test_an_underscore_never_hides_another_value(graph):
    assert dict(define([], [], ["k: int = 0", "k_: int"])(k_=1).attrs) == {"k": 0, "k_": 1}
    with pytest.raises(fx.InvalidArgumentError, match="no attr 'k_'"):
        define([], [], ["k: int"])(k=1, k_=2)


def default_of(spec):
    return define([], [], [f"x: {spec}"])().attrs["x"]


def test_defaults_are_text_protos(graph):
    assert default_of("bool = 1") is True
    assert default_of("list(bool) = [0, true]") == [False, True]
    shapes = default_of("list(shape) = [{dim {size: 1}, dim {size: -1}}, {}, {unknown_rank: true}]")
    assert [shape.dims for shape in shapes] == [(1, None), (), None]
    for text, expected in [
        ("dtype: DT_INT32 int_val: 5", np.int32(5)),
        ("dtype: DT_DOUBLE tensor_shape { dim { size: 2 } } double_val: -0.1", np.full(2, -0.1)),
    ]:
        np.testing.assert_array_equal(default_of(f"tensor = {{ {text} }}"), expected, strict=True)
    with pytest.raises(fx.InvalidArgumentError, match="exactly one number"):
        default_of("tensor = { dtype: DT_INT32 int_val: 5 int_val: 6 }")
