import os

import pytest

from flowexec.backends.cpu.backend import CpuBackend
from flowexec.compiler.backend import Rejected
from flowexec.compiler.calls import SegmentCall


@pytest.fixture
def fallbacks(monkeypatch):
    """Each set of ops that was left to the plain kernels: by the back end, or by a call."""
    found, compile_segment, run_plain = [], CpuBackend.compile, SegmentCall._run_plain

    def noting_rejections(backend, segment):
        try:
            return compile_segment(backend, segment)
        except Rejected as rejection:
            found.append(sorted(x.op.name for x in rejection.instructions))
            raise

    def noting_plain_runs(call, *arguments):
        found.append(sorted(x.op.name for x in call.instructions))
        return run_plain(call, *arguments)

    monkeypatch.setattr(CpuBackend, "compile", noting_rejections)
    monkeypatch.setattr(SegmentCall, "_run_plain", noting_plain_runs)
    return found


@pytest.fixture(scope="session", autouse=True)
def chosen_cpu(pytestconfig):
    """With FLOWEXEC_TEST_CPU set, code is generated for that CPU in the place of this one."""
    if cpu := os.environ.get("FLOWEXEC_TEST_CPU"):
        from flowexec.backends.cpu import kernels
        from flowexec.backends.cpu.llvm import target

        triple = target.host_target().triple
        target.host_target = lambda: target.Target(triple, cpu, "")
        reporter = pytestconfig.pluginmanager.get_plugin("terminalreporter")
        with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
            reporter.write_line(f"code for {cpu}: panels of {kernels.target().panel_bytes} bytes")
