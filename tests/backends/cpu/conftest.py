import os

import pytest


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
