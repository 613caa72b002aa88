"""Ops that use the real Eigen, and how a build finds out that they do."""

import shlex
import subprocess

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.dtypes import as_dtype
from flowexec.plugins import toolchain
from support.plugins import SOURCES, flowexec_command

INCLUDES = '#include "tensorflow/core/framework/op_kernel.h"\nusing namespace tensorflow;\n'


def summing_op(name):
    """The source of an op that needs Eigen, and never names it."""
    return f"""{INCLUDES}
REGISTER_OP("{name}").Output("y: int64");
struct Sum : OpKernel {{
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {{
    Tensor x(DT_INT64, {{3}}), y(DT_INT64, {{}});
    y.scalar<int64>() = x.flat<int64>().setConstant(4).sum();
    ctx->set_output(0, y);
  }}
}};
REGISTER_KERNEL_BUILDER(Name("{name}").Device(DEVICE_CPU), Sum);
"""


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_expression_runs_on_the_device(eigen, session, dtype):
    x = np.random.default_rng(0).normal(size=(300, 401)).astype(as_dtype(dtype))
    np.testing.assert_array_equal(
        session.run(eigen.eigen_squash(x)), x / (abs(x) + x.dtype.type(1))
    )


@pytest.mark.parametrize("sizes", [(2, 3, 4), (130, 140, 150), (4, 20_000, 4), (0, 3, 2)])
def test_products_sums_and_matrices(eigen, session, sizes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float32) for shape in (sizes[:2], sizes[1:]))
    results = session.run(eigen.eigen_product(a, b))
    for got, expected in zip(results, [a @ b, (a @ b).sum(), a.T], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


X = np.arange(15, dtype=np.float32).reshape(5, 3)


def test_assigning_a_view_copies_its_elements(eigen, session):
    np.testing.assert_array_equal(session.run(eigen.eigen_act(X, act="copy the tail")), X[1:])


@pytest.mark.parametrize(
    ("act", "error", "why"),
    [
        ("misaligned", fx.InternalError, "not aligned needs unaligned_flat"),
        ("two shapes", fx.InternalError, "Eigen requires dimensions_match"),
        ("stray", fx.OutOfRangeError, "no element 3 among a tensor's 3"),
        ("stray in braces", fx.OutOfRangeError, "no element 5 among a tensor's 5"),
    ],
)
def test_what_would_crash_in_eigen_fails_the_step(eigen, session, act, error, why):
    with pytest.raises(error, match=why):
        session.run(eigen.eigen_act(X, act=act))


def test_a_source_that_includes_eigen_and_needs_none_reads_none(tmp_path):
    built = toolchain.build([SOURCES / "helpers.cc"], tmp_path / "op.so", ["-O0"])
    assert {x.name for x in built.files_read} & {"Tensor", "Core", "with_eigen.h"} == {"Tensor"}


def test_one_source_that_needs_eigen_gives_it_to_all(tmp_path, op_name, value_of):
    (first := tmp_path / "plain.cc").write_text(INCLUDES)
    (second := tmp_path / "sum.cc").write_text(summing_op(op_name))
    fx.load_op_library(first, flags=[second, "-O0"])
    assert value_of(op_name) == 12


def test_with_no_eigen_the_error_says_how_to_get_it(tmp_path, op_name, monkeypatch):
    monkeypatch.setattr(toolchain, "_eigen_folders", list)
    (source := tmp_path / "sum.cc").write_text(summing_op(op_name))
    with pytest.raises(fx.InvalidArgumentError, match=r"(?s)no member named .sum.*flowexec\[eigen"):
        fx.load_op_library(source)


def test_another_build_system_asks_for_eigen_for_all_its_sources(tmp_path, op_name, value_of):
    def compile_and_link(name, *objects, asking):
        cflags, ldflags = (flowexec_command("build", *x).stdout for x in (asking, ["--ldflags"]))
        for words in (
            [*shlex.split(cflags), "-c", f"{name}.cc"],
            [f"{name}.o", *objects, *shlex.split(ldflags), "-o", f"{name}.so"],
        ):
            subprocess.run(["c++", "-std=c++17", *words], cwd=tmp_path, check=True)
        return tmp_path / f"{name}.so"

    (tmp_path / "sum.cc").write_text(summing_op(op_name))
    (tmp_path / "plain.cc").write_text(INCLUDES)
    fx.load_op_library(compile_and_link("sum", asking=["--cflags", "--eigen"]))
    assert value_of(op_name) == 12
    with pytest.raises(fx.FailedPreconditionError, match=r"only some .* `--cflags --eigen`"):
        fx.load_op_library(compile_and_link("plain", "sum.o", asking=["--cflags"]))
