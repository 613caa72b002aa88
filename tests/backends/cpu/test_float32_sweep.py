"""The commonest compiled functions, at evenly spaced bit patterns over all of float32."""

import numpy as np
import pytest
from scipy import special

import flowexec as fx


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        (fx.exp, np.exp, 1.5),
        (fx.log, np.log, 1),
        (fx.tanh, np.tanh, 3),
        (fx.sigmoid, special.expit, 3),
        (fx.erf, special.erf, 5),
    ],
)
def test_the_error_over_the_whole_range(session, fallbacks, op, exact, ulps):
    x = fx.placeholder("float32", [None])
    values = np.arange(0, 2**32, 509, np.uint32).view(np.float32)
    got = session.compile(op(x), [x])(values)
    with np.errstate(all="ignore"):
        want = exact(values.astype(np.float64))
        finite = np.isfinite(rounded := want.astype(np.float32))
        ulp = np.spacing(np.minimum(abs(rounded[finite]), np.float32(2**127)))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(abs(got[finite] - want[finite]) / ulp) <= ulps
    assert not fallbacks
