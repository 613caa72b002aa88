"""Shape functions that TensorFlow would never check, and `infer_shapes=False`."""

import re
import shutil

import pytest

import flowexec as fx
from flowexec.plugins.cache import built_library
from support.plugins import SOURCES, STRICT
from support.processes import run_python

SOURCE = SOURCES / "helpers.cc"


@pytest.fixture
def unchecked(helpers):
    yield fx.load_op_library(SOURCE, flags=STRICT, infer_shapes=False)
    fx.load_op_library(SOURCE, flags=STRICT)


@pytest.mark.parametrize("shape", [[3], ["n"], [None], None])
def test_an_untrue_shape_is_an_error_that_names_the_cure(helpers, session, scripts, shape):
    x = fx.placeholder("float32", shape)
    f = session.compile(helpers.positives(helpers.positives(x)), [x])
    for _ in range(3):
        assert f([1, 2, 3]).tolist() == [1, 2, 3]
    cure = re.escape(f"fx.load_op_library({str(SOURCE)!r}, infer_shapes=False)")
    with pytest.raises(fx.InternalError, match=rf"\[2\] does not fit \[3\].*{cure}"):
        f([1, -2, 3])


def test_so_is_one_that_holds_only_for_known_sizes(helpers, session):
    x = fx.placeholder("float32", [None])
    with pytest.raises(fx.OpError, match="infer_shapes=False"):
        session.run(helpers.longer(x), {x: [1, 2]})


def test_without_shape_functions_the_ops_run(unchecked, session):
    x = fx.placeholder("float32", [None])
    y = unchecked.longer(unchecked.positives(x))
    assert y.shape.rank is None
    assert session.run(y, {x: [1, -2, 3]}).tolist() == [1, 3, 0, 0]


def test_the_latest_load_decides_for_new_nodes(unchecked, session):
    before = unchecked.positives([1.0, -2.0])
    checked = fx.load_op_library(SOURCE, flags=STRICT)
    assert checked.positives([1.0, -2.0]).shape == (2,)
    assert session.run(before).tolist() == [1]


def test_a_built_library_takes_the_option_too(helpers, tmp_path):
    library = shutil.copy(built_library(SOURCE, STRICT), tmp_path / "op.so")
    program = f"""
        ops = fx.load_op_library({str(library)!r}, infer_shapes=False)
        with fx.Graph() as g:
            print(fx.Session(g).run(ops.positives([1.0, -2.0])))
    """
    assert run_python(program) == "[1.]"


def test_the_option_must_be_a_bool():
    with pytest.raises(fx.InvalidArgumentError, match="True or False, not 'no'"):
        fx.load_op_library(SOURCE, infer_shapes="no")
