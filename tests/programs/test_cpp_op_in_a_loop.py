"""A C++ op in a loop in a map: run, saved, and used again from other processes."""

import json
import subprocess
import sys

import numpy as np
import pytest

import flowexec as fx

SOURCE = """
#include "tensorflow/core/framework/op_kernel.h"
using namespace tensorflow;

REGISTER_OP("CollatzStep")
    .Input("n: int64")
    .Output("next: int64")
    .Attr("ceiling: int")
    .SetShapeFn(shape_inference::ScalarShape);

class CollatzStep : public OpKernel {
 public:
  explicit CollatzStep(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("ceiling", &ceiling_));
  }
  void Compute(OpKernelContext* c) override {
    const int64_t n = c->input(0).scalar<int64_t>()();
    OP_REQUIRES(c, n <= ceiling_, errors::OutOfRange(n, " is above the ceiling"));
    Tensor* next;
    OP_REQUIRES_OK(c, c->allocate_output(0, {}, &next));
    next->scalar<int64_t>()() = n % 2 ? 3 * n + 1 : n / 2;
  }

 private:
  int64_t ceiling_;
};
REGISTER_KERNEL_BUILDER(Name("CollatzStep").Device(DEVICE_CPU), CollatzStep);
"""
ELSEWHERE = """
import flowexec as fx

fx.load_op_library("collatz.so")
graph, trace = fx.load("collatz.pb"), fx.Trace()
print(fx.Session(graph).run("lengths", {"starts": [6, 7]}, trace=trace).tolist())
print(sum(span.op == "CollatzStep" for span in trace.spans))
graph.show(expand=["lengths/body/orbit"]).save("collatz.svg")
"""
STEP = "lengths/body/orbit/body/step"
RUN = "-m", "flowexec", "run", "collatz.pb", "--feed", "starts=starts.npy"


def python(folder, *words):
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def traced_steps(path):
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event["name"] == STEP and event["ph"] in "Xb"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collatz")
    (folder / "collatz.cc").write_text(SOURCE)
    built = python(folder, "-m", "flowexec", "build", "collatz.cc", "-O0", "-o", "collatz.so")
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="module", autouse=True)
def collatz(folder):
    ops = fx.load_op_library(folder / "collatz.so")

    def advance(n, count):
        return ops.collatz_step(n, ceiling=1000, name="step"), count + 1

    def length(start):
        return fx.while_loop(lambda n, count: n > 1, advance, (start, 0), name="orbit")[1]

    with fx.Graph() as graph:
        fx.map_fn(length, fx.placeholder("int64", ["n"], name="starts"), name="lengths")
    graph.save(folder / "collatz.pb")
    return graph


def test_a_failure_in_the_loop_names_its_node_and_harms_no_later_step(collatz):
    with fx.Session(collatz) as session:
        with pytest.raises(fx.OutOfRangeError, match="1186 is above the ceiling") as caught:
            session.run("lengths", {"starts": [6, 27]})
        assert caught.value.node_name == STEP
        assert session.run("lengths", {"starts": [1, 6, 7]}).tolist() == [0, 8, 16]


def test_another_process_loads_traces_and_draws_it(folder):
    done = python(folder, "-c", ELSEWHERE)
    assert done.stdout.splitlines() == ["[8, 16]", "24"], done.stderr
    assert "CollatzStep" in (folder / "collatz.svg").read_text("utf-8")


def test_the_command_line_runs_and_traces_it(folder):
    np.save(folder / "starts.npy", [6, 7])
    done = python(folder, *RUN, "--library", "collatz.so", "--trace", "ok.json", "-o", "out.npz")
    assert done.returncode == 0, done.stderr
    with np.load(folder / "out.npz") as results:
        assert results["lengths:0"].tolist() == [8, 16]
    assert len(traced_steps(folder / "ok.json")) == 24


def test_the_command_line_traces_it_up_to_a_failure(folder):
    np.save(folder / "starts.npy", [999])
    done = python(folder, *RUN, "--library", "collatz.so", "--trace", "failed.json")
    assert done.returncode == 1
    assert f"node '{STEP}' (op CollatzStep): 2998 is above the ceiling" in done.stderr
    assert len(traced_steps(folder / "failed.json")) == 2


def test_the_command_line_names_the_op_whose_library_is_missing(folder):
    np.save(folder / "starts.npy", [6])
    done = python(folder, *RUN)
    assert done.returncode == 1
    assert f"CollatzStep ('{STEP}')" in done.stderr
    assert "--library" in done.stderr
