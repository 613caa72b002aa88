"""Install flowexec as its users do, and use it from outside the checkout.

Each Python gets the wheel, and the last commit by its git URL, with the README's extra.
The first also gets the wheel with the lowest versions that pyproject.toml allows.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent

EXTRA = "onnx"

# The tests' helpers write a SavedModel, so that this needs no TensorFlow.
_WRITE_SAVED_MODEL = """
import pathlib, sys
from support.saved_models import embedder, write

write(pathlib.Path(sys.argv[1]), embedder())
"""

_MODELS = """
import numpy as np
import onnxruntime
import flowexec as fx

feeds = {"features": np.eye(16, dtype="float32")}
(expected,) = onnxruntime.InferenceSession("examples/tiny.onnx").run(None, feeds)
assert np.allclose(fx.load_model("examples/tiny.onnx")(**feeds)["logits"], expected, atol=1e-5)
assert fx.load_model("saved")(words=["tea", "?"])["rows"].tolist() == [[1, 2], [0, 0]]
"""

_CPP_OP = """
import sys
import numpy as np
import flowexec as fx

ops = fx.load_op_library(sys.argv[1])
with fx.Graph() as g:
    x = fx.placeholder("int32", ["batch", 2], name="x")
    y = ops.my_add(x, x, name="y")
assert fx.Session(g).run(y, {x: [[1, 2]]}).tolist() == [[2, 4]]
g.save("model.pb")
np.save("x.npy", [[3, 4]])
"""


class Installation:
    """A new virtual environment, and a folder to work in."""

    def __init__(self, folder: Path, python: str, requirements: list[str]) -> None:
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.flowexec = folder / "venv/bin/flowexec"
        folder.mkdir()
        run(python, "-m", "venv", folder / "venv")
        self.run(self.python, "-m", "pip", "install", "--no-compile", *requirements)

    def run(self, *command: str | Path) -> str:
        # A warning fails too: without llvmlite, the engine would only warn and run on NumPy.
        settings = {"PYTHONWARNINGS": "error::RuntimeWarning", "PYTHONPATH": ""}
        settings["XDG_CACHE_HOME"] = str(self.folder / "cache")
        return run(*command, cwd=self.folder, env=os.environ | settings)

    def use(self) -> None:
        (example,) = re.findall(r"```python\n(.*?)```", read("README.md"), re.DOTALL)
        (self.folder / "examples").mkdir()
        shutil.copy(ROOT / "examples/tiny.onnx", self.folder / "examples")
        self.run(self.python, "-c", example)
        run(sys.executable, "-c", _WRITE_SAVED_MODEL, self.folder / "saved", cwd=ROOT / "tests")
        self.run(self.python, "-c", _MODELS)
        for name in ("annotated.py", "native/my_add.c", "native/my_add.cc"):
            shutil.copy(ROOT / "examples" / name, self.folder)
        self.run(self.python, "annotated.py")
        self.run(self.python, "-c", _CPP_OP, "my_add.cc")
        self._use_the_command_line()

    def check_types(self) -> None:
        mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", self.python]
        shutil.copy(ROOT / "tests/kernels/test_typed_use.py", self.folder)
        run(*mypy, "annotated.py", "test_typed_use.py", cwd=self.folder)

    def _use_the_command_line(self) -> None:
        model = ["model.pb", "--library", "my_add.so"]
        self.run(self.flowexec, "build", "my_add.c", "-o", "my_add.so")
        found = json.loads(self.run(self.flowexec, "inspect", *model, "--json"))
        assert found["ops"] == {"MyAdd": 1, "Placeholder": 1}, found
        self.run(self.flowexec, "run", *model, "--feed", "x=x.npy", "--fetch", "y", "-o", "y.npz")
        check = "import numpy; assert numpy.load('y.npz')['y'].tolist() == [[6, 8]]"
        self.run(self.python, "-c", check)


def run(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def read(name: str) -> str:
    return (ROOT / name).read_text("utf-8")


def lowest_versions() -> list[str]:
    pins, project = [], tomllib.loads(read("pyproject.toml"))["project"]
    for text in [*project["dependencies"], *project["optional-dependencies"][EXTRA]]:
        requirement = Requirement(text)
        (floor,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        if requirement.marker is None or requirement.marker.evaluate():
            pins.append(f"{requirement.name}=={floor}")
    return pins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="interpreters, the oldest first")
    pythons = parser.parse_args().pythons
    if missing := [python for python in pythons if shutil.which(python) is None]:
        parser.error(f"there is no {missing[0]}; name your interpreters in PYTHONS")
    with tempfile.TemporaryDirectory() as scratch:
        # The wheel is built from the source archive, so that is checked too.
        run(sys.executable, "-m", "build", "--outdir", scratch)
        (wheel,) = [f"{path}[{EXTRA}]" for path in Path(scratch).glob("*.whl")]
        # Older releases of pip refuse a named requirement whose URL has no host.
        url = f"flowexec[{EXTRA}] @ git+{ROOT.as_uri().replace('://', '://localhost', 1)}"
        sources = {"the wheel": [wheel], "the git URL": [url]}
        cases = [(python, *source) for python in pythons for source in sources.items()]
        cases.append((pythons[0], "the lowest versions", [wheel, *lowest_versions()]))

        def check(index: int) -> str:
            python, label, requirements = cases[index]
            installation = Installation(Path(scratch, f"user {index}"), python, requirements)
            installation.use()
            if index == 0:
                installation.check_types()
            shutil.rmtree(installation.folder)
            return f"works: {run(python, '--version').strip()}, {label}"

        with ThreadPoolExecutor(2) as pool:
            for line in pool.map(check, range(len(cases))):
                print(line, flush=True)


if __name__ == "__main__":
    main()
