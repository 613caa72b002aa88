import os
import subprocess
import sys
import textwrap


def run_python(program, cwd=None, launcher=()):
    """What a program prints in a process of its own. It must end by itself, cleanly."""
    source = "import numpy as np, flowexec as fx\n" + textwrap.dedent(program)
    done = subprocess.run(
        [*launcher, sys.executable, "-c", source],
        capture_output=True,
        text=True,
        timeout=90,
        cwd=cwd,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_unprivileged(program):
    """Like `run_python`, but a file's mode binds the process even if it is root's."""
    launcher = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    return run_python(program, launcher=launcher if os.geteuid() == 0 else ())
