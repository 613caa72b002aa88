"""Write the table of supported ops at the end of the page named. `make docs` runs it."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from flowexec.formats.onnx import schemas
from flowexec.formats.onnx.rules import RULES
from flowexec.formats.saved_model.importing import HANDLED_OPS

HEADING = "## What is supported\n"
INTRODUCTION = """
`make docs` generates this table. A form of an op that is not supported, such as an attribute that
only training uses, is refused when the model is loaded.
"""


def row(source: str, status: str, ops: Iterable[str]) -> str:
    return f"| {source} | {status} | {', '.join(sorted(ops))} |"


def standard_rows(domain: str, opsets: range) -> Iterator[str]:
    names = {x.name for x in onnx.defs.get_all_schemas() if x.domain == domain}
    groups = defaultdict(list)
    for name in names:
        if (schema := schemas.schema_in(domain, name, opsets[-1])) is None:
            continue  # It is newer than the rules are.
        if f"{domain}.{name}".lstrip(".") in RULES:
            groups["yes"].append(name)
        else:
            groups["by ONNX's own function" if schemas.has_body(schema) else "no"].append(name)
    source = f"`{domain or 'ai.onnx'}`, opsets {opsets[0]} to {opsets[-1]}"
    for status in ("yes", "by ONNX's own function", "no"):
        if groups[status]:
            yield row(source if len(opsets) > 1 else f"`{domain}`", status, groups[status])


def table() -> str:
    rows = ["| From | Supported | Ops |", "|---|---|---|"]
    for domain, opsets in schemas.OPSETS.items():
        rows += standard_rows(domain, opsets)
    others = [op.rpartition(".") for op in RULES]
    rows += [
        row(
            "`com.microsoft`", "yes", [op for domain, _, op in others if domain == "com.microsoft"]
        ),
        "| TensorFlow | yes | all of its [that are built in](ops.md), with or without `fx.` |",
        row("TensorFlow", "as the model is loaded", HANDLED_OPS),
    ]
    return "\n".join(rows)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    start, _ = page.read_text("utf-8").split(HEADING)
    page.write_text(f"{start}{HEADING}{INTRODUCTION}\n{table()}\n", "utf-8")
