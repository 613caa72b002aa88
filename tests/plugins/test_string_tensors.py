"""Tensors of strings in C++ ops."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from support.processes import run_python

WORDS = [b"tea", "café", b"", b"a\0b\xff", b"long " * 20, np.str_("x")]
SHOUTED = [b"TEA!", "CAFé!".encode(), b"!", b"A\0B\xff!", b"LONG " * 20 + b"!", b"X!"]


def objects(items):
    return np.array(items, object)


@pytest.mark.parametrize("op", ["Shout", "ShoutLater"])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.reshape(2, 3).T,
        lambda x: x[::-2],
        lambda x: x[:0].reshape(3, 0),
        lambda x: x[1:2].reshape(()),
        lambda x: np.broadcast_to(x, (2, 6)),
    ],
)
def test_bytes_and_text_go_in_and_bytes_come_out(helpers, session, op, arrange):
    x = fx.placeholder("string")
    y = session.run(getattr(helpers, op)(x), {x: arrange(objects(WORDS))})
    expected = arrange(objects(SHOUTED))
    assert (np.shape(y), objects(y).tolist()) == (expected.shape, expected.tolist())


def test_a_chain_passes_strings_on(helpers, session, scripts):
    x = fx.placeholder("string", [2, 2])
    middle = helpers.shout(x)
    f = session.compile([helpers.shout(middle), middle, helpers.shout("k")], [x])
    for _ in range(4):
        twice, once, constant = f(objects([["a", "b"], ["c", b"d" * 30]]).T)
        assert twice.tolist() == [[b"A!!", b"C!!"], [b"B!!", b"D" * 30 + b"!!"]]
        assert (once[0, 1], constant) == (b"C!", b"K!")
    assert scripts


@pytest.mark.parametrize("op", ["Shout", "ShoutLater"])
@pytest.mark.parametrize(
    ("item", "why"),
    [(None, "str or bytes, but got .*NoneType"), (7, "got .*int"), ("\ud800", "not valid Unicode")],
)
def test_other_objects_are_refused(helpers, session, op, item, why):
    x = fx.placeholder("string")
    with pytest.raises(fx.InvalidArgumentError, match=why):
        session.run(getattr(helpers, op)(x), {x: objects([b"long " * 20, item])})


def test_a_slice_of_strings_can_be_reshaped_and_output(helpers, session):
    y = helpers.pack_tail(objects(SHOUTED).reshape(3, 2))
    assert session.run(y).tolist() == SHOUTED[2:]


def test_each_of_many_steps_gets_the_kept_string_as_it_left_it(helpers, session):
    line = fx.placeholder("string", [])
    f = session.compile(helpers.diary(line), [line])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, ["0123456789"] * 200))
    assert sorted(objects(x).item() for x in results) == [b"0123456789" * n for n in range(1, 201)]


def test_a_kernel_for_any_type_leaves_objects_to_the_built_in_one(tmp_path):
    (source := tmp_path / "op.cc").write_text("""
        #include "tensorflow/core/framework/op_kernel.h"
        using namespace tensorflow;
        struct Same : OpKernel {
          using OpKernel::OpKernel;
          void Compute(OpKernelContext* ctx) override { ctx->set_output(0, ctx->input(0)); }
        };
        #define REGISTER(T) REGISTER_KERNEL_BUILDER( \\
            Name("Identity").Device(DEVICE_CPU).TypeConstraint<T>("T"), Same)
        TF_CALL_ALL_TYPES(REGISTER)
    """)
    program = f"""
        fx.load_op_library({str(source)!r}, flags="-O0")
        with fx.Graph() as g:
            x = fx.placeholder("object", [2])
            print(fx.Session(g).run(fx.identity(x), {{x: np.array(["a", None])}}))
    """
    assert run_python(program) == "['a' None]"
