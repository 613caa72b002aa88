import os
import signal
import subprocess
import sys

import pytest

import flowexec as fx
from support.plugins import flowexec_command
from support.processes import run_python

COMMAND = [sys.executable, "-m", "flowexec"]


def test_an_ascii_locale(graph_def):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = flowexec_command("run", graph_def("größe Const"), "--fetch", "größe", **ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(r"gr\xf6\xdfe  float32[5]")


@pytest.mark.parametrize("count", [1, 2000])
def test_a_closed_pipe(graph_def, count):
    model = graph_def(*(f"x{n} Placeholder" for n in range(count)))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", model], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c(graph):
    fx.negative(fx.placeholder("int64", name="x"))
    graph.save("m.pb")
    os.mkfifo("x.npy")
    words = [*COMMAND, "run", "m.pb", "--feed", "x=x.npy"]
    # Opening the pipe waits until the command is reading its feed.
    with subprocess.Popen(words, stderr=subprocess.PIPE) as process, open("x.npy", "wb"):
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"interrupted\n", 130)


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["build", "--cflags"], {"google.protobuf", "flowexec.compiler"}),
        (["inspect", "m.pbtxt"], {"flowexec.compiler", "flowexec.plugins", "llvmlite"}),
    ],
)
def test_a_command_imports_only_what_it_needs(graph_def, words, unwanted):
    graph_def("x Const")
    program = (
        f"import sys, flowexec.cli\nassert not flowexec.cli.main({words})\nprint(*sys.modules)"
    )
    loaded = set(run_python(program).split())
    assert f"flowexec.cli.{words[0]}" in loaded
    assert not loaded & unwanted
