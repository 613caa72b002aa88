"""Each example runs in a process of its own, as they share op names and replace a built-in."""

import pytest

from support.plugins import EXAMPLES
from support.processes import run_python


def with_example(name, program):
    return run_python(f"\n        ops = fx.load_op_library({str(EXAMPLES / name)!r}){program}")


@pytest.mark.parametrize("source", ["my_add.c", "my_add.cc"])
def test_my_add(source):
    program = """
        with fx.Graph() as g:
            x, y = fx.placeholder("int32", ["n", 2]), fx.placeholder("int32")
            z = ops.my_add(x, y)
        f = fx.Session(g).compile(z, [x, y])
        print(z.shape, f([[1, 2**31 - 1]], [[2, 1]]).tolist())
        try:
            f([[1, 2]], [[1, 2], [3, 4]])
        except fx.InvalidArgumentError as error:
            print(error)
    """
    said = with_example(source, program).splitlines()
    assert said[:2] == [
        "[n, 2] [[3, -2147483648]]",
        "node 'MyAdd' (op MyAdd): x and y must have one shape",
    ]


def test_bitcast_agrees_with_the_built_in_kernel_and_replaces_it():
    program = f"""
        from flowexec.core.types.dtypes import NUMBERS, as_dtype
        dtypes = [as_dtype(name) for name in sorted(NUMBERS)]
        raw = np.random.default_rng(0).integers(0, 256, 1024, np.uint8)

        def outcomes():
            for source in dtypes:
                with fx.Graph() as g, fx.Session(g) as s:
                    x = fx.placeholder(source)
                    for f in [s.compile(fx.bitcast(x, target), [x]) for target in dtypes]:
                        for shape in [(), (2,), (3, 4), (0, 8), (2, 16)]:
                            feed = raw.view(source)[: int(np.prod(shape))].reshape(shape)
                            try:
                                y = [f(feed), f(feed)][1]  # A first call is given copies.
                                assert y.size == 0 or np.shares_memory(y, feed)
                                yield y.dtype, y.shape, y.tobytes()
                            except fx.InvalidArgumentError:
                                yield "refused"
            print("native" in f.explain())

        built_in = list(outcomes())
        fx.load_op_library({str(EXAMPLES / "bitcast.c")!r})
        with fx.Graph() as g:  # A plugin kernel is given the output of another without a copy.
            raw = fx.Session(g).run(fx.bitcast(raw, "int8"))
        print(list(outcomes()) == built_in, 100 < built_in.count("refused") < 400)
        with fx.Graph() as g:
            print(fx.Session(g).run(fx.bitcast(np.float32(1), "uint32")))
    """
    assert run_python(program).split() == ["False", "True", "True", "True", "1065353216"]


def test_read_packet():
    program = """
        import os
        (first, to_first), (second, to_second) = os.pipe(), os.pipe()

        @fx.op(inputs=["packet: uint8[n]"])
        def forward(packet):
            os.write(to_first, packet.tobytes()[::-1])

        with fx.Graph() as g, fx.Session(g) as s:
            late = ops.read_packet(first, size=3)
            os.write(to_second, b"abc")
            print(late.shape, s.run([late, forward(ops.read_packet(second, size=3))])[0].tobytes())
            os.close(to_first)
            try:
                s.run(late)
            except fx.DataLossError:
                print("cut short")
    """
    assert with_example("read_packet.cc", program).splitlines() == ["[3] b'cba'", "cut short"]


def test_nearest():
    program = """
        queries, points = np.random.default_rng(0).integers(0, 99, (2, 300, 5)).astype("float32")
        with fx.Graph() as g:
            found = fx.Session(g).run(ops.nearest(queries, points))
        print(np.array_equal(found, np.square(queries[:, None] - points).sum(-1).argmin(1)))
    """
    assert with_example("nearest.cc", program) == "True"
