"""This module is `flowexec inspect`. Its text is made from the same report that `--json` prints."""

from __future__ import annotations

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flowexec.cli import array_files, models, terminal
from flowexec.core.errors import OpError
from flowexec.core.system.files import write_atomically
from flowexec.core.types.dtypes import Array
from flowexec.display.values import held_array
from flowexec.display.wording import amount, first_few
from flowexec.formats.importing.outlining import Outline
from flowexec.graph import endpoints
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes
from flowexec.graph.tensor import Tensor

_NODES_NAMED = 3


def run(parser: terminal.Parser, words: list[str]) -> None:
    models.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON, for scripts")
    parser.add_argument("--html", metavar="FILE", help="also write a page on which to explore it")
    parser.add_argument(
        "--expand",
        metavar="NAME",
        action="append",
        default=[],
        help="a group to start open on that page; may be repeated",
    )
    options = parser.parse_all(words)
    if options.expand and options.html is None:
        parser.error("--expand needs --html")
    models.load_libraries(options)
    model = models.open_model(options)
    if options.html is not None:
        _write_page(model.graph, options)
    report = _report(model)
    lines = _lines(report, "likely outputs" if model.outline else "outputs")
    terminal.show(json.dumps(report, indent=2).split("\n") if options.json else lines)


def _write_page(graph: Graph, options: argparse.Namespace) -> None:
    array_files.check_writable(options.html, models.files_read(options))
    text = graph.show(expand=options.expand).explore()._page(Path(options.model).name)
    write_atomically(Path(options.html), text.encode())


def _report(model: models.Model) -> dict[str, Any]:
    graph, outputs = model.graph, list(model.outputs.values())
    if model.outline is None:
        nodes: Sequence[Any] = list(all_nodes(graph))
        weight_bytes = _bytes_held_by(nodes)
    else:
        nodes = model.outline.nodes
        weight_bytes = sum(_bytes_in_file(node, model.outline) for node in nodes)
    return {
        "inputs": [
            {
                **_described(name, x),
                "has_default": name in model.defaults or x.node.op == "PlaceholderWithDefault",
            }
            for name, x in _real_inputs(model).items()
        ],
        "outputs": [_described(name, x) for name, x in model.outputs.items()],
        "nodes": len(nodes),
        "ops": dict(Counter(sorted(node.op for node in nodes)).most_common()),
        "weight_bytes": weight_bytes,
        "unsupported": _unsupported(graph, outputs),
        "feed_instead": [
            _described(x.name, x) for x in endpoints.feeds_past_unsupported(graph, outputs)
        ],
    }


def _real_inputs(model: models.Model) -> Mapping[str, Tensor]:
    """Return the inputs of a model's signature, or else the placeholders that its outputs need."""
    if model.outline is None or not model.outputs:
        return model.inputs
    needed = endpoints.needed_for(model.outputs.values())
    if (declared := model.graph._endpoints) is not None:
        needed.update(x.node for x in declared.inputs.values())
    return {name: x for name, x in model.inputs.items() if x.node in needed}


def _described(name: str, tensor: Tensor) -> dict[str, Any]:
    dims = tensor.shape.dims
    shape = None if dims is None else [x if isinstance(x, int | None) else str(x) for x in dims]
    return {"name": name, "dtype": str(tensor.dtype), "shape": shape}


def _bytes_held_by(nodes: Sequence[Node]) -> int:
    holders = [x for x in nodes if x.op in ("Const", "VariableCell") and x._def.obstacle is None]
    return sum(_bytes_of(held_array(node)) for node in holders)


def _bytes_in_file(node: Any, outline: Outline) -> int:
    """Return the size of the constant that a GraphDef's node holds, or 0 for any other node."""
    if node.op not in ("Const", "HostConst") or "value" not in node.attr:
        return 0
    try:
        return _bytes_of(outline.weights.array(node.attr["value"].tensor))
    except OpError:  # The constant cannot be read, and the report lists it as unsupported.
        return len(outline.weights.content(node.attr["value"].tensor))


def _bytes_of(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes


def _unsupported(graph: Graph, outputs: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Group the nodes that cannot run by op and reason, and say whether `outputs` need them."""
    needed = set(endpoints.unsupported_in(endpoints.needed_for(outputs)))
    groups: defaultdict[tuple[str, str | None], list[Node]] = defaultdict(list)
    for node in endpoints.unsupported_in(graph.nodes):
        groups[node.op, node._def.obstacle].append(node)
    return [
        {
            "op": op,
            "reason": reason,
            "nodes": [node.name for node in nodes],
            "needed": not needed.isdisjoint(nodes),
        }
        for (op, reason), nodes in groups.items()
    ]


def _lines(report: dict[str, Any], outputs: str) -> Iterator[str]:
    yield from _section("Inputs", map(_tensor_row, report["inputs"]))
    yield from _section(outputs.capitalize(), map(_tensor_row, report["outputs"]))
    ops = [(op, f"{count:,}") for op, count in report["ops"].items()]
    yield from _section(f"Ops ({report['nodes']:,} nodes)", ops)
    yield f"Weights: {amount(report['weight_bytes'])}"
    if groups := [x for x in report["unsupported"] if x["needed"]]:
        yield f"Unsupported ops that the {outputs} need:"
        for reason in dict.fromkeys(x["reason"] for x in groups):
            rows = [_unsupported_row(x) for x in groups if x["reason"] == reason]
            yield from terminal.table(rows, "  ")
            yield f"    why: {reason}"
    else:
        yield "Unsupported ops: none" + f" that the {outputs} need" * bool(report["unsupported"])
    if report["feed_instead"]:
        yield from _section("Feed these instead", map(_tensor_row, report["feed_instead"]))


def _section(title: str, rows: Iterable[Sequence[str]]) -> list[str]:
    lines = terminal.table(rows, "  ")
    return [f"{title}:", *lines] if lines else [f"{title}: none"]


def _tensor_row(tensor: dict[str, Any]) -> tuple[str, str, str]:
    dims = ["..."] if tensor["shape"] is None else tensor["shape"]
    shape = ", ".join("?" if dim is None else str(dim) for dim in dims)
    note = "has a default" if tensor.get("has_default") else ""
    return tensor["name"], f"{tensor['dtype']}[{shape}]", note


def _unsupported_row(group: dict[str, Any]) -> tuple[str, str]:
    return group["op"], ", ".join(first_few(group["nodes"], _NODES_NAMED))
