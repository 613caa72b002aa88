import subprocess
import sys
import textwrap


def run_python(program, cwd=None):
    """What a program prints in a process of its own. It must end by itself, cleanly."""
    source = "import numpy as np, flowexec as fx\n" + textwrap.dedent(program)
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=90, cwd=cwd
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
