import itertools

import pytest

from flowexec import Shape
from flowexec.core.types.dims import as_dim
from flowexec.core.types.sizes import Sizes
from support.ops import refused


def seen(*pairs):
    sizes = Sizes()
    for dim, size in pairs:
        sizes.check((size,), Shape([dim]))
    return sizes


def test_a_name_keeps_the_first_size_it_was_seen_with():
    sizes = seen(("n", 0), ("n", 0), (None, 5), ("m", 2))
    assert [sizes.resolve(as_dim(name)) for name in "nmk"] == [0, 2, None]
    with refused("shape [3] does not fit [n]: n is 0 elsewhere in this step"):
        sizes.check((3,), Shape(["n"]))


@pytest.mark.parametrize(
    ("real", "declared"), [((2,), [3]), ((2,), [None, None]), ((2, 3), ["n", "n"])]
)
def test_a_shape_that_does_not_fit_is_refused(real, declared):
    with refused(f"shape {list(real)} does not fit {Shape(declared)}"):
        Sizes().check(real, Shape(declared))


@pytest.mark.parametrize(
    "pairs", list(itertools.permutations([("n*m", 12), ("2*n+1", 7), ("m+k", 9)]))
)
def test_sums_and_products_settle_their_names_in_any_order(pairs):
    sizes = seen(*pairs)
    assert [sizes.resolve(as_dim(name)) for name in "nmk"] == [3, 4, 5]


@pytest.mark.parametrize(
    "pairs",
    [
        [("2*n", 3)],
        [("n+2", 1)],
        [("n*m", 6), ("n*m", 8)],
        [("n*m", 6), ("n", 4)],
        [("n*m", 6), ("n", 0)],
        [("n*n", 9), ("n", 2)],
    ],
)
def test_sizes_that_no_names_could_give_are_refused_in_either_order(pairs):
    for order in (pairs, pairs[::-1]):
        with refused("does not fit"):
            seen(*order)


def test_a_copy_learns_on_its_own():
    original = seen(("n*m", 6))
    copy = original.copy()
    copy.check((2,), Shape(["n"]))
    original.check((6,), Shape(["n"]))
    assert (copy.resolve(as_dim("m")), original.resolve(as_dim("m"))) == (3, 1)
