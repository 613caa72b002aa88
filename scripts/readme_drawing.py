"""Draw the graph of the README's example, to the file named. `make docs` runs it."""

import contextlib
import linecache
import re
import sys
from pathlib import Path

README = Path(__file__).parent.parent / "README.md"

if __name__ == "__main__":
    (example,) = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)
    # A node's hover text quotes the line that made it.
    linecache.cache["example"] = len(example), None, example.splitlines(keepends=True), "example"
    names = {"__name__": "__main__"}
    with contextlib.chdir(README.parent), contextlib.redirect_stdout(None):
        exec(compile(example, "example", "exec"), names)
    names["classify"].show(expand="batched").save(sys.argv[1])
