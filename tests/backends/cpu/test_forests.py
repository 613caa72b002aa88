"""Compiled tree ensembles, against `optimize=False`."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads
from support.ops import raw
from support.twins import assert_agree, whole_numbers

ensemble = raw("fx.TreeEnsemble", combine="add")


def random_tables(rng, groups, trees, splits, width, dtype):
    """Each child is a later split or a leaf, so walks end, and at many depths."""
    later = np.arange(splits)[:, None] + rng.integers(1, 9, (splits, 4))
    children = np.where(later < splits, later, ~rng.integers(0, 7, later.shape))
    roots, features = rng.integers(-7, splits, (groups, trees)), rng.integers(0, 5, splits)
    thresholds, leaves = (whole_numbers(rng, x, dtype) for x in (splits, (7, width)))
    thresholds[rng.random(splits) < 0.1] = np.nan
    return [roots, features, thresholds, children, leaves]


@pytest.mark.parametrize("seed", range(40))
def test_random_forests(fallbacks, monkeypatch, seed):
    rng, dtype = np.random.default_rng(seed), ["float32", "float64"][seed % 2]
    monkeypatch.setattr(threads, "THREADS", 1 + seed % 3)
    sizes = [rng.choice(x) for x in ([1, 3], [0, 1, 8, 9, 30], [0, 1, 40, 40], [1, 3])]
    tables = random_tables(rng, *sizes, dtype)
    rows = whole_numbers(rng, (rng.choice([0, 1, 7, 600]), 5), dtype)
    rows[rng.random(rows.shape) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
    assert_agree(lambda x: ensemble(x, *tables), rows, known=seed // 2 % 2)
    assert not fallbacks


@pytest.mark.parametrize(
    ("table", "value", "saying"),
    [
        (0, 40, "index 40 is out of range"),
        (0, -8, "index 7 is out of range"),
        (1, 5, "index 5 is out of range"),
        (1, -1, "index -1 is out of range"),
        (3, 40, "index 40 is out of range"),
        (3, 0, "leads back to one of its own splits"),
    ],
)
def test_a_bad_table_is_refused(session, table, value, saying):
    tables = random_tables(np.random.default_rng(0), 1, 9, 40, 1, "float32")
    tables[table][...] = value
    x = fx.placeholder("float32", [None, None])
    with pytest.raises(fx.InvalidArgumentError, match=saying):
        session.compile(ensemble(x, *tables), [x])(np.ones((2, 5)))
