import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_in(page, "python")], ids=lambda page: page.name
)
def test_the_examples_on_a_page_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if page.name != "README.md":  # Its commands install the project and run these tests.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        commands = ["sh", "-euc", code_in(page, "sh")]
        subprocess.run(commands, cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    program = f"{code_in(page, 'python')}\nprint('the end')"
    assert run_python(program, cwd=tmp_path).endswith("the end")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        text = (page.parent / (path or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
