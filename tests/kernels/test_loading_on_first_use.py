"""The built-in ops load on first use. Each case needs a process in which none has been used."""

import pytest

from support.processes import run_python


def test_importing_loads_no_op_and_no_event_loop():
    program = """
        import sys
        print([x for x in sys.modules if x.startswith(("flowexec.kernels.", "asyncio"))])
    """
    assert run_python(program) == "[]"


def test_one_lookup_loads_every_op_without_the_prefix():
    program = """
        from flowexec import kernels
        from flowexec.core.ops.registry import REGISTRY

        assert not REGISTRY.has_op("Missing")
        first = set(REGISTRY.ops)
        kernels.load_all()
        later = set(REGISTRY.ops) - first
        assert later
        print([x for x in later if not x.startswith("fx.")])
    """
    assert run_python(program) == "[]"


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        (
            'fx.register_op("Roll", inputs=["x: int32"], outputs=[])',
            "defined as a built-in",
        ),
        ('fx.register_kernel("Roll", host_memory=["y"])(Kernel)', "no input or output of op Roll"),
    ],
)
def test_a_registration_is_checked_against_ops_that_were_not_yet_used(statement, error):
    program = f"""
        class Kernel(fx.OpKernel):
            def compute(self, ctx): ...

        try:
            {statement}
        except fx.OpError as error:
            print(error)
    """
    assert error in run_python(program)


def test_threads_may_race_to_the_first_use():
    program = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        names = ["tanh", "sum", "argmax", "softmax", "cumsum", "shape"]
        together = threading.Barrier(len(names))

        def first_use(name):
            together.wait()
            with fx.Graph() as g:
                y = getattr(fx, name)(np.zeros(1), *[0] * (name in ("argmax", "cumsum")))
            return fx.Session(g).run(y).item()

        with ThreadPoolExecutor(len(names)) as pool:
            print(list(pool.map(first_use, names)))
    """
    assert run_python(program) == "[0.0, 0.0, 0, 1.0, 0.0, 1]"
