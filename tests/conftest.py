import gc
import os
import signal
import tempfile
import threading
import weakref

import pytest
from hypothesis import HealthCheck, settings

import flowexec as fx
from flowexec import kernels

kernels.load_all()  # Some tests go through every op.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # A worker of pytest-xdist inherits the folder, so each kernel is compiled once.
    # A fixture would come too late for what runs as tests are collected. Subprocesses inherit it.
    folder, patch = tempfile.TemporaryDirectory(prefix="flowexec-cache-"), pytest.MonkeyPatch()
    patch.setenv("FLOWEXEC_CACHE_DIR", folder.name)
    # After loading and after each call, OpenBLAS's threads would spin for a tenth of a second.
    patch.setenv("OPENBLAS_THREAD_TIMEOUT", "4")
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    # A full collection would walk all that earlier tests left, for long enough to upset a timeout.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def children_hear_ctrl_c():
    # A background job starts with SIGINT ignored. Children inherit that, but not a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """A cache for this test and its subprocesses alone. It does not exist yet."""
    monkeypatch.setenv("FLOWEXEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def graph():
    with fx.Graph() as graph:
        yield graph


@pytest.fixture
def session(graph):
    with fx.Session(graph) as session:
        yield session


@pytest.fixture
def compilations(monkeypatch, cache_folder):
    """The thread of each kernel's compilation, starting from empty caches."""
    pytest.importorskip("llvmlite", reason="compiled code needs llvmlite")
    from flowexec.backends.cpu import kernels
    from flowexec.backends.cpu.llvm import generating

    assert kernels.is_available()
    threads, generate = [], generating.generate
    monkeypatch.setattr(kernels, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(
        generating, "generate", lambda *a: threads.append(threading.get_ident()) or generate(*a)
    )
    return threads


@pytest.fixture
def fallbacks(monkeypatch):
    """Each set of ops that was left to the plain kernels: by a back end, or by a call."""
    from flowexec.backends.cpu.backend import CpuBackend
    from flowexec.backends.cuda.backend import CudaBackend
    from flowexec.compiler.backend import Rejected
    from flowexec.compiler.calls import PlainSegment

    found, run_plain = [], PlainSegment.run

    def noting_rejections(compile_segment):
        def compile(backend, segment):
            try:
                return compile_segment(backend, segment)
            except Rejected as rejection:
                found.append(sorted(x.op.name for x in rejection.instructions))
                raise

        return compile

    def noting_plain_runs(plain, *arguments):
        found.append(sorted(x.op.name for x in plain._segment.instructions))
        return run_plain(plain, *arguments)

    for backend in CpuBackend, CudaBackend:
        monkeypatch.setattr(backend, "compile", noting_rejections(backend.compile))
    monkeypatch.setattr(PlainSegment, "run", noting_plain_runs)
    return found


def fail_instead_of_skipping(report):
    if report.skipped and os.environ.get("FLOWEXEC_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, though FLOWEXEC_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_instead_of_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_instead_of_skipping((yield))
