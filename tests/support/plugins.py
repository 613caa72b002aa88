"""Helpers for the tests of C and C++ ops."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import flowexec as fx

SOURCES = Path(__file__).parent.parent / "plugins" / "sources"
EXAMPLES = Path(__file__).parent.parent.parent / "examples" / "native"
STRICT = ["-O0", "-Wall", "-Wextra", "-Werror"]


class SocketGate:
    """A socket at which a plugin kernel says that it has arrived, and waits to be let through."""

    def __init__(self):
        self._ours, theirs = socket.socketpair()
        self._ours.settimeout(60)
        self.descriptor = theirs.detach()  # Left open, as the kernel may outlive the test.

    def arrival(self):
        return self._ours.recv(1)

    def open(self):
        self._ours.send(b".")

    def close(self):
        """Let all through, now and later."""
        self._ours.close()


def plugin_output(acts, array):
    """`array` as the output of a plugin kernel, which another is given without a copy."""
    with fx.Graph() as graph, fx.Session(graph) as session:
        words = session.run(acts.c_act(array.reshape(-1).view("int32")))
    return words.view(array.dtype).reshape(array.shape)


def flowexec_command(*words, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, "-m", "flowexec", *map(str, words)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **variables},
        timeout=120,
    )


def constant_op(name, value, extra=""):
    """The C source of an op that gives the int64 `value`, which may be any C expression."""
    return f"""
#include "{SOURCES / "support.h"}"
static void compute(void* unused, TF_OpKernelContext* ctx) {{ put(ctx, 0, {value}); }}
__attribute__((constructor)) static void register_{name}(void) {{
  DEFINE("{name}", NULL, ">value: int64");
  implement(TF_NewKernelBuilder("{name}", "CPU", NULL, compute, NULL));
  {extra}
}}
"""
