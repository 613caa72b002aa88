"""The node tests that come with the `onnx` package, whose inputs are all fed."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import flowexec as fx

# The first two are random. The others ask for a loss below the rounding of float32, and feed None.
LEFT_OUT = re.compile("bernoulli|training|small_loss|empty_optional_input")
# Why a case may be refused. Any other refusal fails the test.
REASONS = re.compile(
    r"""the\ dtype\ (float[468]|u?int[24])\w*\ is\ not\ supported
    | only\ tensors\ can\ be
    | runtimes\ disagree
    | an\ empty\ optional
    | (DequantizePacked|ImageDecoder|preview\.training\.\w+)\ \(.*:\ the\ op\ is\ not\ supported
    | upgrade\ flowexec""",
    re.VERBOSE,
)


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case):
    with fx.load_model(case.model.SerializeToString()) as model:
        for inputs, outputs in case.data_sets:
            results = model(*map(as_array, inputs))
            for end, wanted in zip(case.model.graph.output, map(as_array, outputs), strict=True):
                got, stated = results[end.name], model.outputs[end.name].shape
                stated.merge(got.shape)
                assert got.shape == wanted.shape
                if wanted.dtype.kind in "OUbiu":
                    assert got.tolist() == wanted.tolist()
                    continue
                assert got.dtype == wanted.dtype
                ulps = {"float16": 2**-8, "bfloat16": 2**-5}.get(got.dtype.name, 1e-3)
                got, wanted = got.astype(complex), wanted.astype(complex)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, ulps, ulps * scale / 100 + case.atol)


@pytest.mark.timeout(600)
def test_every_case_agrees_or_is_refused_for_a_known_reason():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if not LEFT_OUT.search(case.name)]
    faults, agreeing = {}, 0
    for case in cases:
        try:
            check(case)
            agreeing += 1
        except fx.UnimplementedError as error:
            if not REASONS.search(str(error)):
                faults[case.name] = str(error)
        except (AssertionError, fx.OpError) as error:
            faults[case.name] = str(error)[:300]
    assert not faults
    assert agreeing > 0.8 * len(cases)
