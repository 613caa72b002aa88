"""Users' ops are folded or merged only when declared pure."""

import pytest

import flowexec as fx


def counted(calls, **options):
    @fx.op(inputs=["x: float32[...]"], outputs=["y: float32[...]"], **options)
    def scale(x, *, factor=2.0):
        calls.append(factor)
        return x * factor

    return scale


@pytest.mark.parametrize(("pure", "expected"), [(False, 6), (True, 1)])
def test_on_constants(session, one, pure, expected):
    scale = counted(calls := [], pure=pure)
    y = scale(one) + scale(one)
    assert [session.run(y) for _ in range(3)] == [4, 4, 4]
    assert len(calls) == expected


@pytest.mark.parametrize(("pure", "expected"), [(False, 4), (True, 3)])
def test_on_feeds_only_equal_attrs_merge(session, pure, expected):
    scale, x = counted(calls := [], pure=pure), fx.placeholder("float32")
    session.run([scale(x, factor=f) for f in (0.0, 0.0, -0.0, 3.0)], {x: 1})
    assert len(calls) == expected


def test_nothing_is_folded_or_merged_without_optimize(graph, one):
    scale = counted(calls := [], pure=True)
    fx.Session(graph, optimize=False).run([scale(one), scale(one)])
    assert len(calls) == 2


def test_an_effect_runs_even_if_only_its_static_shape_is_used(session, one):
    scale = counted(calls := [])
    assert session.run(fx.rank(scale(one))) == 0
    assert len(calls) == 1


def test_a_pure_op_that_fails_does_so_in_the_step(session, one):
    broken = fx.op(inputs=["x: float32"], outputs=["y: float32"], pure=True)(lambda x: 1 // 0)
    function = session.compile(broken(one))
    with pytest.raises(fx.UnknownError, match="ZeroDivisionError") as caught:
        function()
    assert caught.value.phase == "compute"
