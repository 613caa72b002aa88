import numpy as np

import flowexec as fx
from support.ops import refused, run


def test_no_tensor_on_the_way_to_an_inferred_shape_can_be_fed():
    with fx.Graph():
        x = fx.placeholder("float32", ["n", 6])
        sizes, factor = fx.shape(x), fx.constant(2)
        rows = sizes[0] * factor
        y = fx.reshape(x, [rows, 3], name="y")
    for tensor, value in [(sizes, [1, 6]), (factor, 2), (rows, 2)]:
        with refused("the shape of node 'y' was inferred from its value"):
            run(y, {x: np.zeros((1, 6)), tensor: value})


def test_a_known_value_that_no_shape_relies_on_can_be_fed():
    with fx.Graph():
        factor = fx.constant(2)
        y = fx.reshape(factor * 3, [1])
    assert run(y, {factor: 5}).tolist() == [15]
