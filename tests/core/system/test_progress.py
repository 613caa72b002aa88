"""The line that a long job shows, on a real pseudo-terminal."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"

# Each job waits at its end until the test has seen its line, so that no test depends on speed.
PROGRAM = """
import contextlib, sys
import flowexec as fx
from flowexec.core.system import progress

shown, progress.DELAY_SECONDS = progress.shown, {delay}

@contextlib.contextmanager
def held(job):
    with shown(job):
        yield
        if job.startswith({job!r}):
            sys.stdin.read()

progress.shown = held
model = lambda: fx.load_model({model!r})
{statement}
print("the end", file=sys.stderr)
"""


@contextlib.contextmanager
def started(statement, job, stderr, delay=0, **variables):
    program = PROGRAM.format(
        statement=statement, job=job, delay=delay, model=str(EXAMPLES / "tiny.onnx")
    )
    command, environment = [sys.executable, "-c", program], os.environ | variables
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr, env=environment) as child:
        yield child
    assert child.returncode == 0


@pytest.fixture
def terminal():
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    yield screen, device
    os.close(screen)
    os.close(device)


def read_until(screen, text):
    seen = b""
    while text.encode() not in seen:
        seen += os.read(screen, 4096)
    return seen.decode()


@pytest.mark.parametrize(
    ("statement", "job", "line"),
    [
        ("model()", "Loading", "Loading a model (nodes: 3, "),
        ("model().warm_up()", "Compiling", "Compiling (kernels: "),
        (f"fx.load_op_library({str(EXAMPLES / 'native/my_add.c')!r})", "Building", "'my_add.c' ("),
    ],
    ids=["load", "compile", "build"],
)
def test_a_long_job_shows_a_line_and_erases_it(terminal, cache_folder, statement, job, line):
    screen, device = terminal
    with started(statement, job, device) as child:
        seen = read_until(screen, line)
        child.stdin.close()
        seen += read_until(screen, "the end")
    *_, last_line, blanks, after = seen.removesuffix("\r\n").split("\r")
    assert last_line.startswith(job)
    assert (blanks, after) == (" " * len(blanks), "the end")
    assert len(blanks) >= len(last_line.rstrip())


@pytest.mark.parametrize("settings", [{"delay": 600}, {"TQDM_DISABLE": "1"}], ids=["short", "off"])
def test_a_terminal_may_stay_silent(terminal, cache_folder, settings):
    screen, device = terminal
    with started("model().warm_up()", "no job", device, **settings):
        assert read_until(screen, "the end").strip() == "the end"


def test_a_pipe_gets_nothing(cache_folder):
    with started("model().warm_up()", "no job", subprocess.PIPE) as child:
        assert child.stderr.read() == b"the end\n"
