"""Kernels written in Python for the GPU."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import flowexec as fx

DATA = np.arange(4, dtype=np.float32)
_numbers = itertools.count()


def scale_op(kernel, **options):
    name = f"GpuScale{next(_numbers)}"
    inputs, outputs = ["x: float32[n]", "by: float32[]"], ["y: float32[n]", "count: int32[]"]
    builder = fx.register_op(name, inputs=inputs, outputs=outputs, pure=True)
    fx.register_kernel(name, device="GPU", host_memory=["by", "count"], **options)(kernel)
    return builder


def scale(ctx):
    x, by = ctx.input(0), ctx.input(1)
    assert not isinstance(x, np.ndarray)
    assert isinstance(by, np.ndarray)
    ctx.allocate_output(0, x.shape)[...] = x * by.item()
    ctx.allocate_output(1, ())[...] = len(x)


class Plain(fx.OpKernel):
    def compute(self, ctx):
        assert threading.current_thread() is not threading.main_thread()
        scale(ctx)


class Awaiting(fx.OpKernel):
    async def compute(self, ctx):
        await asyncio.sleep(0)
        scale(ctx)


class CallingBack(fx.AsyncOpKernel):
    def compute_async(self, ctx, done):
        scale(ctx)
        done()


@pytest.mark.parametrize("kernel", [Plain, Awaiting, CallingBack])
@pytest.mark.parametrize("options", [{}, {"retries": 1, "limit": 2}])
@pytest.mark.parametrize("trace", [lambda: None, fx.Trace])
async def test_it_gets_cupy_arrays_but_for_its_host_memory(on_gpu, kernel, options, trace):
    y, count = scale_op(kernel, **options)(DATA, 3.0)
    got = await on_gpu.run_async([y + 1, count], trace=trace())
    assert [x.tolist() for x in got] == [[1, 4, 7, 10], 4]


@pytest.mark.parametrize("kernel", [Plain, Awaiting, CallingBack])
async def test_its_own_gpu_is_current(machine, session, kernel):
    with fx.device("GPU:1"):
        y, _ = scale_op(kernel)(DATA, 2.0)
    assert (await session.run_async(y, to_host=False)).device.id == 1


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (lambda x: (DATA, 4), "output 0.*ndarray on CPU, but must be on GPU"),
        (lambda x: (x.astype("float64"), 4), "it is float64, but must be float32"),
        (lambda x: (x[1:], 4), r"output 0.*\[3\]"),
        (lambda x: (x, x.argmax().astype("int32")), "output 1.*on GPU, but must be on CPU"),
        (lambda x: (), "output 0.*left unset"),
    ],
)
def test_a_wrong_output_is_refused(on_gpu, outputs, words):
    class Wrong(fx.OpKernel):
        def compute(self, ctx):
            for index, value in enumerate(outputs(ctx.input(0))):
                ctx.set_output(index, value)

    with pytest.raises(fx.InternalError, match=words):
        on_gpu.run(scale_op(Wrong)(DATA, 1.0))


def test_a_policy_that_reads_arrays_is_refused(on_gpu):
    with pytest.raises(fx.UnimplementedError, match="cache= works on the host's arrays"):
        on_gpu.run(scale_op(Plain, cache=4)(DATA, 1.0))


def test_an_override_runs_on_the_host(cupy, graph):
    op = scale_op(Plain)
    with fx.device("GPU"):
        y = -op(DATA, 2.0)[0]
    with fx.Session(graph, overrides={op: lambda x, by: (np.flip(x), 0)}) as session:
        assert session.run(y).tolist() == [-3, -2, -1, 0]
