import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, define, refused, run, unique_op_name


def register_from(module, name, **specs):
    """As if a module of that name had called `register_op`."""
    scope = {"__name__": module, "fx": fx, "name": name, "specs": specs}
    return eval("fx.register_op(name, **specs)", scope)


def test_an_op_with_a_kernel_runs_with_its_default_and_given_attrs():
    name = unique_op_name()
    scale = fx.register_op(
        name,
        inputs=["x: T"],
        outputs=["y: T"],
        attrs=["T: {half, float, double}", "factor: float = 2.0"],
        shape_fn=fx.unchanged_shape,
    )

    @fx.register_kernel(name, type_constraints={"T": ["float32"]})
    class Scale(fx.OpKernel):
        def __init__(self, ctx):
            self.factor = ctx.get_attr("factor")

        def compute(self, ctx):
            ctx.set_output(0, ctx.input(0) * self.factor)

    with fx.Graph():
        y = scale(scale([1, 2]), factor=5, name="y")
    assert (y.name, y.shape) == ("y:0", [2])
    assert dict(y.node.attrs) == {"T": np.dtype("float32"), "factor": 5.0}
    assert_same(run(y), np.float32([10, 20]))


def test_a_builder_returns_what_the_outputs_describe():
    with fx.Graph():
        assert isinstance(define()(), fx.Node)
        assert isinstance(define(outputs=["y: float"])(), fx.Tensor)
        assert define(outputs=["ys: N * float"], attrs=["N: int"])(N=0) == []
        count, parts = define(outputs=["n: int32", "ys: N * half"], attrs=["N: int"])(N=2)
    assert [(x.index, x.dtype) for x in (count, *parts)] == [(0, "i4"), (1, "f2"), (2, "f2")]


def test_inputs_go_by_position_or_by_name():
    pair = define(["a: float", "b: int32"])
    with fx.Graph():
        a, b = fx.constant(1.0), fx.constant(1)
        for node in (pair(a, b), pair(a, b=b), pair(b=b, a=a)):
            assert [x.name for x in node.inputs] == [a.name, b.name]


def test_a_list_input_gives_its_length_and_dtype():
    total = define(["xs: N * T"], ["y: T"], ["N: int >= 2", "T: type"])
    with fx.Graph():
        y = total([1, fx.constant(2, "int8"), 3])
        assert dict(y.node.attrs) == {"T": np.dtype("int8"), "N": 3}
        with refused("must be at least 2, not 1"):
            total([y])
        with refused("input 'xs' is a list of tensors"):
            total(y)


def test_a_list_of_types_keeps_each_dtype():
    bundle = define(["xs: Types"], ["ys: Types"], ["Types: list(type)"])
    with fx.Graph():
        assert [y.dtype for y in bundle([fx.constant(1), 2.5, "a"])] == ["i4", "f4", "O"]
        assert [y.dtype for y in bundle([1, 2], Types=["int8", "double"])] == ["i1", "f8"]


def test_lists_that_share_a_count_must_agree():
    pairs = define(["keys: N * int32", "values: N * float"], attrs=["N: int"])
    with fx.Graph(), refused("input 'values' makes N 1, but it is 2 already"):
        pairs([1, 2], [1.0])


def test_flat_inputs_are_split_between_lists_by_their_counts():
    name = unique_op_name()
    fx.register_op(name, inputs=["a: N * int32", "b: M * float"], attrs=["N: int", "M: int"])
    g = fx.Graph()
    node = g.create_node(name, [1, 2, 3], {"N": 1})
    assert (node.attrs["M"], [x.dtype for x in node.inputs]) == (2, ["i4", "f4", "f4"])
    with refused("cannot tell the lists apart"):
        g.create_node(name, [1, 2, 3])


@pytest.mark.parametrize(
    ("call", "saying"),
    [
        (lambda op, x: op(x), "attr 'size' is required"),
        (lambda op, x: op(x, sise=1), "no attr 'sise'; did you mean 'size'?"),
        (lambda op, x: op(x, 1), "takes inputs (x), but got 2; attrs go by keyword"),
        (lambda op, x: op(size=1), "takes inputs (x), but got 0"),
        (lambda op, x: op(x > 0, size=1), "input 'x' must be float32, not bool"),
        (lambda op, x: op(x, size=-1), "attr 'size' is a length, so cannot be -1"),
    ],
)
def test_a_wrong_call_is_refused_with_the_users_line(call, saying):
    op = define(["x: float"], ["ys: size * float"], ["size: int"])
    with fx.Graph(), refused(saying) as caught:
        call(op, fx.constant(1.0))
    assert "created at test_register_op.py" in str(caught.value)


def test_registering_again_from_one_module_changes_later_nodes_only():
    name = unique_op_name()
    builder = fx.register_op(name, inputs=["x: float"], outputs=["y: float[1]"])
    with fx.Graph():
        before = builder(1.0)
        fx.register_op(name, inputs=["z: float"], outputs=["y: int32[2]"])
        after = builder(z=1.0)
    assert [(y.dtype, y.shape) for y in (before, after)] == [("f4", [1]), ("i4", [2])]


def test_another_module_may_repeat_a_definition_but_not_change_it():
    name = unique_op_name()
    register_from("one", name, inputs=["x: T"], attrs=["T: {float, half}", "k: int = 1"])
    register_from("two", name, inputs=["x:T"], attrs=["T: {half, float}", "k: int = 1"], doc="d")
    for attrs in (["T: {float}", "k: int = 1"], ["T: {float, half}", "k: int = 2"]):
        with refused("already defined in module one", fx.AlreadyExistsError):
            register_from("three", name, inputs=["x: T"], attrs=attrs)


def test_a_built_in_op_cannot_be_redefined():
    with refused("already defined as a built-in", fx.AlreadyExistsError):
        fx.register_op("Tanh", inputs=["x: float"])


class Empty(fx.OpKernel):
    pass


class EmptyAsync(fx.AsyncOpKernel):
    pass


class Muddled(fx.AsyncOpKernel):
    async def compute_async(self, ctx, done):
        done()


@pytest.mark.parametrize(
    ("kernel", "saying"),
    [
        (len, "for a function, use @fx.op"),
        (Empty, "must define compute(self, ctx)"),
        (EmptyAsync, "must define compute_async(self, ctx, done)"),
        (Muddled, "must be a plain def"),
    ],
)
def test_a_kernel_of_the_wrong_form_is_refused_when_registered(kernel, saying):
    with refused(saying):
        fx.register_kernel(unique_op_name())(kernel)
