import os

import pytest

from flowexec.compiler.native.call import NativeCall


@pytest.fixture
def fallbacks(monkeypatch):
    """Each set of ops that a native call has had to leave to their plain kernels."""
    found, fallback = [], NativeCall._fallback

    def noting(call, unsuited):
        found.append(sorted(instruction.node.op for instruction in unsuited))
        return fallback(call, unsuited)

    monkeypatch.setattr(NativeCall, "_fallback", noting)
    return found


@pytest.fixture(scope="session", autouse=True)
def chosen_cpu(pytestconfig):
    """With FLOWEXEC_TEST_CPU set, code is generated for that CPU in the place of this one."""
    if cpu := os.environ.get("FLOWEXEC_TEST_CPU"):
        from flowexec.compiler.native import backend
        from flowexec.backends.cpu.llvm import jit, target

        triple = target.host_target().triple
        jit.host_target = lambda: target.Target(triple, cpu, "")
        reporter = pytestconfig.pluginmanager.get_plugin("terminalreporter")
        with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
            reporter.write_line(f"native code for {cpu}: panels of {backend.panel_bytes()} bytes")
