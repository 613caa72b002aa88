"""`fx.gather` widens its indices, but an imported GatherV2 node may keep them as int16."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.graph.building import add_node


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_a_compiled_gather_reads_a_scalar_index_of_each_width(session, fallbacks, dtype):
    table, index = fx.placeholder("float32", [400, 2]), fx.placeholder(dtype, [])
    picked = add_node("GatherV2", table * 2, index, 0)
    function = session.compile(picked + 1, [table, index])
    assert "a kernel: GatherV2" in function.explain()
    data = np.arange(800, dtype=np.float32).reshape(400, 2)
    for row in 0, 3, 399:
        np.testing.assert_array_equal(function(data, np.array(row, dtype)), data[row] * 2 + 1)
    assert not fallbacks
    for row in -1, 400:
        with pytest.raises(fx.InvalidArgumentError, match=str(row)):
            function(data, np.array(row, dtype))
