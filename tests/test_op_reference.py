import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "ops.md").read_text("utf-8")

NEW_FAMILY = '''
from flowexec.kernels.define import builtin

attrs = ["T: {half, bfloat16, float, double, int8}", "N: int >= 2", "way: {'up', 'down'} = 'up'"]
builtin("Twirl", inputs=["xs: N * T"], outputs=["n: int64"], attrs=attrs)("add")

def twirl(xs: list, turns: int = 2, *, name: str | None = None):
    """Twirl them.

    And more.
    """
'''


def generate(folder, **variables):
    command = [sys.executable, ROOT / "scripts" / "op_reference.py", folder / "ops.md"]
    subprocess.run(command, check=True, env={**os.environ, **variables})
    return (folder / "ops.md").read_text("utf-8")


def row_of(op, page=PAGE):
    (row,) = [line for line in page.splitlines() if line.startswith(f"| {op} |")]
    return [cell.strip() for cell in row.split("|")[2:-1]]


def test_the_page_is_current(tmp_path):
    assert generate(tmp_path) == PAGE, "run `make docs`"


def test_the_table_of_what_models_may_use_is_current(tmp_path):
    current = (ROOT / "docs" / "models.md").read_text("utf-8")
    (page := tmp_path / "models.md").write_text(current.rsplit("\n|", 1)[0], "utf-8")
    subprocess.run([sys.executable, ROOT / "scripts" / "model_support.py", page], check=True)
    assert page.read_text("utf-8") == current, "run `make docs`"


def test_it_has_a_row_for_each_built_in_op_and_for_no_other():
    fx.register_op("NotBuiltIn", outputs=["y: float"])
    listed = [line.split()[1] for line in PAGE.splitlines() if line.startswith("| ")]
    built_in = [name for name, op in REGISTRY.ops.items() if op.module is None]
    assert sorted(name for name in listed if name not in ("Op", "---")) == sorted(built_in), (
        "run `make docs`"
    )


@pytest.mark.parametrize(
    ("op", "dtypes", "fuses"),
    [
        ("Sin", "`T`: floats, complex", "yes"),
        ("FloorDiv", "`T`: reals", "floats"),
        ("RealDiv", "`T`: floats, complex", "yes"),  # Its definition admits integers too.
        ("IdentityN", "`T`: a list of any", "yes"),
        ("Softmax", "`T`: floats", "floats"),
        ("EnsureShape", "`T`: any", ""),
    ],
)
def test_dtypes_and_fusion_are_those_of_the_kernel(op, dtypes, fuses):
    assert row_of(op)[-2:] == [dtypes, fuses]


def test_a_new_family_is_found(tmp_path):
    package = shutil.copytree(Path(fx.__file__).parent, tmp_path / "flowexec")
    (package / "kernels" / "fancy_moves.py").write_text(NEW_FAMILY)
    with (package / "__init__.pyi").open("a") as exports:
        exports.write("from .kernels.fancy_moves import twirl as twirl\n")

    page = generate(tmp_path, PYTHONPATH=str(tmp_path))
    assert "## Fancy moves\n\n- `twirl(xs, turns=2)`: Twirl them.\n\n| Op |" in page
    attrs = "`N: int >= 2`, `way: {'down', 'up'} = 'up'`"
    assert row_of("Twirl", page) == ["`xs: N * T`", "`n: int64`", attrs, "`T`: floats, int8", ""]
