import math

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.attrs import fingerprint
from support.ops import assert_same, define, refused


def attr_value(spec, **given):
    with fx.Graph():
        return define(attrs=[spec])(**given).attrs["a"]


@pytest.mark.parametrize(
    ("spec", "default"),
    [
        ("a: int = -3", -3),
        ("a:int>=1=2", 2),
        ("a: float = 2", 2.0),
        ("a: float = -inf", -math.inf),
        ("a: bool = true", True),
        ("a: bool = False", False),
        ("a: string = 'x = {y}'", "x = {y}"),
        ("a: {'SAME', \"VALID\"} = 'SAME'", "SAME"),
        ("a: type = DT_HALF", np.dtype("float16")),
        ("a: {float, double} = float", np.dtype("float32")),
        ("a: {numbertype, bool} = DT_BOOL", np.dtype("bool")),
        ("a: list(int) = []", []),
        ("a: list(float) >= 2 = [1, 2.5]", [1.0, 2.5]),
        ("a: list({int32, string}) = [DT_STRING]", [np.dtype(object)]),
        ("a: shape = [2, None, 'n']", fx.Shape([2, None, "n"])),
        ("a: shape = { dim { size: 2 } dim { size: -1 } }", fx.Shape([2, None])),
        ("a: shape = { unknown_rank: true }", fx.Shape(None)),
        ("a: shape = { unknown_rank: false }", fx.Shape([])),
    ],
)
def test_a_default_is_read_as_its_attrs_type(spec, default):
    assert repr(attr_value(spec)) == repr(default)


@pytest.mark.parametrize(
    ("spec", "given", "stored"),
    [
        ("a: int", np.int8(3), 3),
        ("a: int", np.array(3), 3),
        ("a: float", np.float32(0.5), 0.5),
        ("a: bool", np.True_, True),
        ("a: string", b"\xff", b"\xff"),
        ("a: type", np.uint8, np.dtype("uint8")),
        ("a: list(int)", np.array([1, 2]), [1, 2]),
        ("a: list(int)", range(2), [0, 1]),
        ("a: list(shape)", ([1], None), [fx.Shape([1]), fx.Shape(None)]),
    ],
)
def test_a_given_value_is_stored_in_one_form(spec, given, stored):
    assert repr(attr_value(spec, a=given)) == repr(stored)


def test_a_tensor_attr_is_copied_in():
    given = np.int16([1, 2])
    stored = attr_value("a: tensor", a=given)
    given[0] = 9
    assert_same(stored, np.int16([1, 2]))


def test_a_list_attr_cannot_be_changed_from_outside():
    given = [1]
    with fx.Graph():
        node = define(attrs=["a: list(int)"])(a=given)
    given.append(2)
    node.attrs["a"].append(3)
    assert node.attrs["a"] == [1]


@pytest.mark.parametrize(
    ("spec", "given", "saying"),
    [
        ("a: int", 1.0, "expected int, got 1.0"),
        ("a: int", True, "expected int, got True"),
        ("a: float", "1", "expected float"),
        ("a: bool", 1, "expected bool"),
        ("a: string", 1, "expected string"),
        ("a: int >= 1", 0, "must be at least 1, not 0"),
        ("a: list(int) >= 2", [1], "expected at least 2 items, got 1"),
        ("a: list(int)", 1, "expected a list(int)"),
        ("a: list(string)", "ab", "expected a list(string)"),
        ("a: list(int)", [1, "2"], "expected int"),
        ("a: {'x', 'y'}", "z", "z is not one of {x, y}"),
        ("a: {half, double}", "float", "float32 is not one of {float16, float64}"),
        ("a: realnumbertype", "complex64", "complex64 is not one of"),
    ],
)
def test_a_value_outside_the_spec_is_refused_by_attr_name(spec, given, saying):
    with refused(f"attr 'a': {saying}"):
        attr_value(spec, a=given)


@pytest.mark.parametrize(
    ("spec", "saying"),
    [
        ("a", "expected something like"),
        ("1a: int", "expected something like"),
        ("a: list(int", "expected something like"),
        ("a: integer", "an attr's type is a set or one of"),
        ("a: {flaot32}", "did you mean 'float32'"),
        ("a: {'x', 1}", "either dtypes or quoted strings"),
        ("a: float >= 1", "only an int or a list can have a minimum"),
        ("a: int >= 2 = 1", "must be at least 2"),
        ("a: {float} = DT_INT32", "int32 is not one of"),
        ("a: int = len('ab')", "cannot read"),
    ],
)
def test_a_bad_attr_spec_is_refused_and_quoted(spec, saying):
    with refused(saying) as caught:
        define(attrs=[spec])
    assert f"bad spec {spec!r}" in str(caught.value)


@pytest.mark.parametrize(
    ("spec", "saying"),
    [
        ("float32", "expected something like"),
        ("x: float32[n", "expected something like"),
        (None, "expected something like"),
        ("x: flaot32", "did you mean 'float32'"),
        ("x: N", "'N' is neither a dtype nor a type attr"),
        ("x: M * T", "the count 'M' must be an int attr"),
        ("x: T * float", "the count 'T' must be an int attr"),
        ("x: N * Types", "takes no count"),
        ("x: T[-1]", "is not a dimension"),
        ("x: T[..., n, ...]", "is not a dimension"),
        ("N: T", "the name 'N' is used twice"),
    ],
)
def test_a_bad_argument_spec_is_refused(spec, saying):
    with refused(saying):
        define([spec], attrs=["N: int", "T: type", "Types: list(type)"])


def test_one_string_in_place_of_a_list_is_refused():
    with refused("expected a list of spec strings"):
        define("x: float")


@pytest.mark.parametrize(
    ("a", "b"),
    [(0.0, -0.0), (1, True), (1, 1.0), ([1], (1,)), (np.int32([0]), np.float32([0])), ({}, {})],
)
def test_values_that_a_kernel_could_tell_apart_have_different_fingerprints(a, b):
    assert fingerprint(a) != fingerprint(b)


def test_equal_values_share_a_fingerprint():
    def fresh():
        return [math.nan, "x", np.arange(2), fx.Shape(["n"])]

    first, second = fresh(), fresh()
    assert fingerprint(first) == fingerprint(second)
