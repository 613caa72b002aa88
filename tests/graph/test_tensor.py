import operator

import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, compute, refused, run, sample

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.fixture
def x():
    with fx.Graph():
        return fx.placeholder("int32", ["n", 3], name="x")


def test_a_tensor_describes_itself(x):
    assert (x.dtype, x.name, x.index) == (np.dtype("int32"), "x:0", 0)
    assert repr(x) == "<Tensor 'x:0' int32[n, 3] op=Placeholder>"


@pytest.mark.parametrize("dtype", ["int16", "float64"])
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, *COMPARISONS])
def test_operators_are_numpys_with_a_plain_operand_on_either_side(op, dtype):
    a, b = np.array([[1], [2]], dtype), np.array([3, 2, 1], dtype)
    assert_same(compute(op, a, b), op(a, b))
    assert_same(compute(lambda t: op(t, 2), b), op(b, 2))
    assert_same(compute(lambda t: op(2, t), b), op(2, b))
    assert_same(compute(lambda t: op(a, t), b), op(a, b))
    assert_same(compute(lambda t: op(b[0], t), b), op(b[0], b))


def test_unary_and_matrix_operators_are_numpys():
    a, b = sample("int32", (2, 3)), sample("int32", (3, 4))
    assert_same(compute(lambda t: -t, a), -a)
    assert_same(compute(lambda t: +t, a), a)
    assert_same(compute(lambda t: t @ b, a), a @ b)
    assert_same(compute(lambda t: a @ t, b), a @ b)


@pytest.mark.parametrize(
    ("names", "a", "b"),
    [
        ("floordiv mod pow and_ or_ xor lshift rshift", np.int16([[-7], [5]]), np.int16([3, 2, 1])),
        ("floordiv mod pow", np.float32([[-7], [5.5]]), np.float32([2, 1, -1])),
        ("and_ or_ xor", np.array([[False], [True]]), np.array([True, False, True])),
    ],
)
def test_other_binary_operators_are_numpys_from_either_side(names, a, b):
    for op in (getattr(operator, name) for name in names.split()):
        assert_same(compute(op, a, b), op(a, b))
        assert_same(compute(lambda t, op=op: op(t, b[0].item()), a), op(a, b[0]))
        assert_same(compute(lambda t, op=op: op(a.tolist(), t), b), op(a, b))
        assert_same(compute(lambda t, op=op: op(a, t), b), op(a, b))


def test_divmod_gives_the_quotient_and_the_remainder(graph):
    assert run(divmod(fx.constant(-7), 2)) == (-4, 1)
    assert run(divmod(7, fx.constant(-2))) == (-4, -1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
def test_inverting_is_logical_on_bools_and_bitwise_on_integers(dtype):
    a = sample(dtype, (2, 3))
    assert_same(compute(operator.invert, a), ~a)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "complex64", "complex128"])
def test_abs_is_numpys(dtype):
    a = sample(dtype, (2, 3))
    assert_same(compute(abs, a), abs(a))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)])
def test_t_reverses_the_axes(shape):
    a = sample("int32", shape)
    assert_same(compute(lambda t: t.T, a), a.T)


def test_t_needs_a_rank_and_bit_operators_need_bits(graph):
    x = fx.placeholder("float32")
    with refused("pin it with fx.ensure_shape"):
        _ = x.T
    with refused("float32 is not one of"):
        x & x
    with refused("bool is not one of"):
        (x > 0) | fx.constant(1)


def test_integers_divide_as_float64_and_floats_keep_their_dtype():
    assert_same(compute(lambda t: t / 2, np.int8([1, -3])), [0.5, -1.5])
    assert_same(compute(lambda t: 0.5 / t, np.uint8([1, 0])), [0.5, np.inf])
    assert_same(compute(lambda t: t / 2, np.float16([1])), np.float16([0.5]))


def test_a_plain_operand_takes_the_tensors_dtype_or_is_refused(x):
    assert (x + np.int64([1, 2, 3])).dtype == "int32"
    with refused("float64 values cannot become int32"):
        x * 0.5
    with refused(f"{2**31} does not fit int32"):
        x + 2**31


def test_tensors_are_never_promoted(x):
    with refused("nothing is promoted, so use fx.cast"):
        x + fx.cast(x, "int64")


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (1, 2, "int32"),
        (1, 2.5, "float32"),
        ([1, 2], [0.5, 1.5], "float32"),
        (1, 2**40, "int64"),
        (0.5, 1j, "complex128"),
        (0.5, np.float16(1), "float16"),
        (np.float32(1), np.float64(0.1), "float64"),
        (np.int8(1), np.float32(0.5), "float32"),
    ],
)
def test_plain_operands_alone_agree_on_a_dtype_in_either_order(a, b, dtype):
    with fx.Graph():
        for total in run([fx.add(a, b), fx.add(b, a)]):
            assert_same(total, np.add(a, b).astype(dtype))


def test_a_python_int_suits_an_op_of_floats_but_an_int_array_or_a_bool_does_not():
    with fx.Graph():
        assert_same(run(fx.exp(0)), np.float32(1))
        with refused("int32 is not one of"):
            fx.exp(np.int32([0]))
        with refused("bool is not one of"):
            fx.exp(True)


def test_a_tensor_hashes_by_identity_and_is_not_none(x):
    other = x + 0
    assert {x: 1, other: 2}[other] == 2
    assert (operator.eq(x, None), operator.ne(x, None)) == (False, True)


@pytest.mark.parametrize("use", [bool, np.asarray, lambda t: t in [t + 1]])
def test_asking_for_a_value_before_a_run_raises_with_advice(x, use):
    with pytest.raises(TypeError, match=r"Fetch it with Session\.run"):
        use(x)


def test_a_tensor_unpacks_only_if_its_length_is_known(x):
    rows, columns = fx.shape(x)
    assert run([rows, columns], {x: np.zeros((2, 3), "int32")}) == [2, 3]
    with pytest.raises(TypeError, match="its length is not known"):
        list(x)


def test_a_list_with_tensors_in_it_is_an_operand_of_every_operator(session):
    two = fx.constant(2)
    results = session.run(
        [
            fx.abs([-two, 3]),
            fx.divide([two, 3], 2),
            fx.matmul([[two, 1]], [two, 3]),
            fx.bitwise_and([two > 0, True], [True, False]),
            two | [two, 1],
        ]
    )
    assert [x.tolist() for x in results] == [[2, 3], [1, 1.5], [7], [True, False], [2, 3]]
