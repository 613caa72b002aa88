"""Code for CPUs other than this one."""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pytest

import flowexec as fx
from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.specs import Spec
from support.ops import raw

HERE = Path(__file__).parent
# Parts that take about as long, to run side by side.
BASELINE_TESTS = (
    ["fusion_rules", "products"],
    ["calls", "loops", "reductions", "order_of_arithmetic"],
    ["narrow_dtypes", "attention", "forests"],
)
# These start a process of their own, which would generate code for this CPU once more.
IN_OTHER_PROCESSES = "forking or usable_llvm"
STUMP = [[0]], [0], [0.5], [[-1, -1, -2, -2]], [[1.0], [2.0]]


def run_for_baseline(names):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
    command += ["-k", f"not ({IN_OTHER_PROCESSES})", *(HERE / f"test_{x}.py" for x in names)]
    environment = {**os.environ, "FLOWEXEC_TEST_CPU": "x86-64"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
@pytest.mark.timeout(600)
def test_the_tests_of_compiled_code_pass_on_baseline_x86_64():
    with ThreadPoolExecutor() as pool:
        for done in pool.map(run_for_baseline, BASELINE_TESTS):
            assert done.returncode == 0, done.stdout[-3000:]
            assert "code for x86-64: panels of 32 bytes" in done.stdout


def specs_of_every_kind(monkeypatch):
    specs, load = {"runtime": "runtime"}, kernels.load
    monkeypatch.setattr(kernels, "load", lambda spec: load(specs.setdefault(repr(spec), spec)))
    with fx.Graph() as graph:
        inputs, outputs = [fx.placeholder(x, [None] * 4) for x in ("float32", "float64")], []
        for x in inputs:
            outputs += [fx.relu(x @ x), fx.depthwise_conv2d(x, x), fx.max_pool(x, 2)]
            outputs.append(fx.softmax(x @ fx.abs(x)) @ x)
            outputs.append(raw("fx.TreeEnsemble", combine="add")(x[0, 0], *STUMP))
            outputs += [reduce(x, 0) for reduce in (fx.sum, fx.mean, fx.max, fx.min)]
            outputs += [fx.cast(fx.tanh(fx.sin(x)) % fx.erf(x) ** x > 0, "int64")]
            outputs += [fx.gather(fx.log_softmax(x), fx.arange(fx.shape(x)[1]), 0)]
        for dtype in "float16", "bfloat16":
            inputs.append(x := fx.placeholder(dtype, [None] * 4))
            outputs += [fx.relu(x @ x), fx.max_pool(x, 2), fx.softmax(x * 3), fx.mean(x, -1)]
        outputs += [fx.cast(inputs[1], "float16"), fx.cast(inputs[2], "float64")]
        inputs.append(x := fx.placeholder("int8", [None, 4]))
        for right in x, fx.ones([4, 4], "int8"):
            outputs.append(raw("fx.MatMulInteger")(x, right, x[0, 0], fx.zeros([], "int8")))
    fx.Session(graph).compile(outputs, inputs)
    return list(specs.values())


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "elf_machine"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "+neon", 183),
        ("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512f,+avx512bw,+f16c", 62),
        ("x86_64-unknown-linux-gnu", "icelake-server", "+avx512f,+avx512bw,+avx512vnni", 62),
        ("x86_64-unknown-linux-gnu", "alderlake", "+avx,+avx2,+f16c,+avxvnni", 62),
        ("x86_64-unknown-linux-gnu", "sandybridge", "+avx", 62),
    ],
)
def test_everything_compiles_for(monkeypatch, triple, cpu, features, elf_machine):
    assert kernels.is_available()
    from llvmlite import binding

    from flowexec.backends.cpu.llvm.generating import generate
    from flowexec.backends.cpu.llvm.target import Target

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    monkeypatch.setattr(Target, "multiplies_bytes", True)
    specs = specs_of_every_kind(monkeypatch)
    kinds = {spec if isinstance(spec, str) else type(spec) for spec in specs}
    assert kinds == {x for kind in get_args(Spec) for x in get_args(kind) or [kind]}
    for spec in specs:
        code, _ = generate(Target(triple, cpu, features), spec)
        assert (code[:4], code[18]) == (b"\x7fELF", elf_machine)
        # The process may lack such a helper of compiler-rt, and LLVM would then end it.
        assert not re.search(rb"__(trunc|extend|gnu_|fix|float)\w+", code)
