"""The conventions that all builders share, which docs/ops.md states."""

import inspect

import pytest

import flowexec as fx

BUILDERS = {
    name: inspect.signature(value).parameters
    for name in fx.__all__
    if (value := getattr(fx, name)).__module__.startswith("flowexec.kernels")
}


def taking_by_position(parameter):
    having = {name: given[parameter] for name, given in BUILDERS.items() if parameter in given}
    assert having
    return {name for name, taken in having.items() if taken.kind is not taken.KEYWORD_ONLY}


@pytest.mark.parametrize("setting", ["keepdims", "seed", "data_format", "dilations"])
def test_a_setting_goes_by_keyword_and_has_one_default(setting):
    assert not taking_by_position(setting)
    assert len({given[setting].default for given in BUILDERS.values() if setting in given}) == 1


def test_an_optional_dtype_goes_by_position_only_where_numpys_does():
    optional = {
        name
        for name in taking_by_position("dtype")
        if BUILDERS[name]["dtype"].default is not inspect.Parameter.empty
    }
    like_np_array = {"constant", "Variable"}
    assert optional - like_np_array == {
        "arange",
        "full",
        "ones",
        "ones_like",
        "zeros",
        "zeros_like",
    }


def test_a_variable_shows_only_what_is_documented(graph):
    public = {name for name in dir(fx.Variable(0)) if not name.startswith("_")}
    assert public == {"name", "dtype", "shape", "read", "assign", "assign_add"}
