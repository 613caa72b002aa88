"""Shapes written into spec strings."""

import pytest

import flowexec as fx
from support.ops import define, inferred, refused


def output_shape(signature, *shapes):
    inputs, output = signature.split(" -> ")
    specs = [f"x{i}: float{pattern}" for i, pattern in enumerate(inputs.split("; "))]
    builder = define(specs, [f"y: float{output}"])
    return inferred(lambda *xs: builder(*xs, name="node"), *shapes)


@pytest.mark.parametrize(
    ("signature", "shapes", "want"),
    [
        ("[n] -> [n, 64]", [["batch"]], "[batch, 64]"),
        ("[n] -> [n, 64]", [None], "[?, 64]"),
        ("[] -> []", [None], "[]"),
        ("[n]; [n] -> [n]", [["batch"], [3]], "[3]"),
        ("[n]; [m] -> [n, m]", [["m"], ["n"]], "[m, n]"),
        ("[n, m] -> [n*m, 2*n+1]", [["a", 3]], "[3*a, 2*a+1]"),
        ("[2*n+1] -> [n]", [[7]], "[3]"),
        ("[2*n] -> [n]", [["4*a"]], "[2*a]"),
        ("[2*n] -> [n]", [["a"]], "[a//2]"),
        ("[?, n] -> [n, ?]", [[2, 3]], "[3, ?]"),
        ("[..., n, 64] -> [..., n]", [["a", 2, 3, None]], "[a, 2, 3]"),
        ("[..., n, 64] -> [..., n]", [[3, 64]], "[3]"),
        ("[..., n] -> [..., n]", [None], "[...]"),
        ("[n, ...]; [...] -> [..., n]", [[5, None, 3], [2, None]], "[2, 3, 5]"),
        ("[n] -> [hits, n]", [[3]], "[node.hits, 3]"),
    ],
)
def test_output_shapes_follow_from_the_inputs(signature, shapes, want):
    assert output_shape(signature, *shapes) == want


@pytest.mark.parametrize(
    ("signature", "shapes", "saying"),
    [
        ("[n] -> []", [[2, 3]], "input 'x0' has shape [2, 3] but must be [n]"),
        ("[..., n, 64] -> []", [[64]], "must be [..., n, 64]"),
        ("[n, 64] -> []", [["a", 32]], "must be [n, 64]"),
        ("[n]; [n] -> []", [[2], [3]], "input 'x1' has shape [3] but must be [n], where n is 2"),
        ("[2*n] -> []", [[5]], "must be [2*n]"),
        ("[n+2] -> []", [[1]], "must be [n+2]"),
        ("[...]; [...] -> []", [[2], [2, 1]], "where ... is [2]"),
    ],
)
def test_an_input_against_the_signature_is_refused(signature, shapes, saying):
    with refused(saying):
        output_shape(signature, *shapes)


def test_a_new_dimension_is_shared_by_one_nodes_outputs_and_by_no_other_node():
    search = define(outputs=["ids: int64[k]", "rows: float[k, 4]"])
    with fx.Graph():
        (ids, rows), (other_ids, _) = search(), search()
    assert ids.shape[0] == rows.shape[0] != other_ids.shape[0]


def test_a_signature_holds_for_each_tensor_of_a_list():
    join = define(["xs: N * float[?, n]"], ["y: float[n]"], ["N: int"])
    assert inferred(lambda *xs: join(xs), [1, None], [2, 5]) == "[5]"
    with refused("where n is 4"):
        inferred(lambda *xs: join(xs), [1, 4], [2, 5])


def test_a_signature_and_a_shape_function_add_up():
    both = define(
        ["x: float[n]"], ["y: float[n, ?]"], shape_fn=lambda c: c.set_output(0, [None, 2])
    )
    assert inferred(both, ["a"]) == "[a, 2]"
