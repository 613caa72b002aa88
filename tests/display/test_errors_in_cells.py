"""What `OpError` gives IPython to show. tests/test_notebooks.py sees it in a real kernel."""

import pytest

import flowexec as fx


def test_the_calls_that_led_to_the_users_line_are_listed(graph):
    def layer(x):
        return x @ x

    with pytest.raises(fx.OpError) as caught:
        layer(fx.placeholder("float32", [2, 3]))
    call, message = caught.value._render_traceback_()
    assert call.endswith(': layer(fx.placeholder("float32", [2, 3]))')
    assert message == f"InvalidArgumentError: {caught.value}"


def test_a_tensor_from_outside_a_branch_is_named_as_an_origin(graph):
    x = fx.placeholder("float32", [2, 3], name="x")
    with pytest.raises(fx.OpError, match=r"a: float32\[2, 3\] from 'If/then/x'"):
        fx.cond(x[0, 0] > 0, lambda: x @ x, lambda: x)
