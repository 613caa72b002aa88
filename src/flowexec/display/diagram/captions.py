"""What is written in a box and on an edge, and what appears on hover."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from flowexec.devices import CPU
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.diagram.groups import Group
from flowexec.display.diagram.wiring import Wiring
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, type_of

Mark = Literal["async", "device", "obstacle"]

_NAME_LENGTH, _LINE_LENGTH, _TYPE_LENGTH, _DETAIL_LENGTH = 36, 40, 52, 140
_MOST_LINES = 3
_MOST_DETAILS = 8


@dataclass
class BoxCaption:
    title: str
    lines: list[str]
    tags: list[tuple[Mark, str]]
    details: list[str]
    is_input: bool = False
    is_closed: bool = False
    is_centre: bool = False


@dataclass
class EdgeCaption:
    lines: list[tuple[str, bool]]  # each with whether it shows an unknown size
    details: list[str] = field(default_factory=list)
    is_control: bool = False


def title_of(name: str, prefix: str) -> str:
    """`name` as it reads inside the frame of the scope `prefix`."""
    relative = _last(name) if f"{name}/" == prefix else name.removeprefix(prefix)
    return w.clip(relative or name, _NAME_LENGTH)


def node_caption(node: Node, prefix: str, wiring: Wiring) -> BoxCaption:
    constants = [_constant_line(node, *pair) for pair in wiring.constants(node)]
    is_parameter = node.op == "Placeholder" and bool(wiring.operands[node])
    op = "parameter" if is_parameter else w.short_op(node)
    lines = [*[op] * (not w.is_named_after_op(node)), *_few_lines(constants)]
    title = title_of(node.name, prefix)
    details = _node_details(node, wiring)
    return BoxCaption(title, lines, _tags([node]), details, node.op == "Placeholder")


def group_caption(group: Group, prefix: str, wiring: Wiring) -> BoxCaption:
    ops = Counter(map(w.short_op, group.nodes)).most_common()
    size, title = w.counted(len(group.nodes), "node"), title_of(group.name, prefix)
    details = [f"{group.name}: {size}", *w.first_few([f"{n:,} {op}" for op, n in ops], 12)]
    if group.kind == "holder":
        holder = group.nodes[-1]
        size, details = w.counted(len(group.nodes) - 1, "node"), _node_details(holder, wiring)
        lines = [size if w.is_named_after_op(holder) else f"{w.short_op(holder)} of {size}"]
    elif len(ops) == 1:
        lines = [f"{size}, all {ops[0][0]}"]
    else:
        lines = [size, _commonest([op for op, _ in ops])]
    details = [*_clipped(details), w.printable(f"open it with expand=[{group.name!r}]")]
    title += "/" * (group.kind == "scope")
    lines = [w.clip(line, _LINE_LENGTH) for line in lines]
    return BoxCaption(title, lines, _tags(group.nodes), details, is_closed=True)


def edge_caption(tensors: Sequence[Tensor]) -> EdgeCaption:
    if not tensors:
        return EdgeCaption([("control", False)], ["a control input: it only sets the order"], True)
    kinds = Counter((x.dtype, x.shape) for x in tensors)
    lines = [
        (
            f"{count:,} \N{MULTIPLICATION SIGN} " * (count > 1)
            + w.clip(f"{dtype}{shape}", _TYPE_LENGTH),
            traits.is_partly_unknown(shape),
        )
        for (dtype, shape), count in kinds.items()
    ]
    if len(lines) > _MOST_LINES:
        rest = sum(list(kinds.values())[_MOST_LINES - 1 :])
        is_unknown = any(flag for _, flag in lines[_MOST_LINES - 1 :])
        lines[_MOST_LINES - 1 :] = [(f"and {rest:,} more", is_unknown)]
    details = _some([f"{x.name}  {type_of(x)}" for x in tensors[:_MOST_DETAILS]], len(tensors))
    if any(is_unknown for _, is_unknown in lines):
        details.append("fx.explain_shape tells where a size was lost")
    return EdgeCaption(lines, _clipped(details))


def _last(name: str) -> str:
    return name.rpartition("/")[2] or name


def _commonest(ops: list[str]) -> str:
    count = 3 if len(", ".join(ops[:3])) <= 24 else 2 if len(", ".join(ops[:2])) <= 30 else 1
    return ", ".join(ops[:count] + ["…"] * (len(ops) > count))


def _constant_line(user: Node, role: str, constant: Tensor) -> str:
    """A constant goes by its own name, unless that is a made-up one or a long one."""
    name = _last(constant.node.name)
    # TensorFlow names an operand after its user, as in `slice/stack_1`, and a weight `resource`.
    is_made_up = w.is_named_after_op(constant.node) or constant.name.startswith(f"{user.name}/")
    if is_made_up or name == "resource" or len(name) > 16 or not name[0].isalpha():
        name = role
    return f"{name}: {w.constant_text(constant)}"


def _few_lines(lines: list[str]) -> list[str]:
    if len(lines) > _MOST_LINES:
        lines[1:] = [f"and {len(lines) - 1:,} more constants"]
    return [w.clip(line, _LINE_LENGTH) for line in lines]


def _tags(nodes: Sequence[Node]) -> list[tuple[Mark, str]]:
    def tag(mark: Mark, word: str, count: int) -> list[tuple[Mark, str]]:
        return [(mark, word if len(nodes) == 1 else f"{count:,} {word}")] * bool(count)

    devices = list(dict.fromkeys(node.device for node in nodes))
    listed = w.clip(", ".join(w.first_few(devices, 2)), _LINE_LENGTH)
    tags = tag("async", "async", sum(map(traits.is_async, nodes)))
    if devices != [CPU]:
        tags.append(("device", listed))
    return tags + tag("obstacle", "cannot run", sum(x._def.obstacle is not None for x in nodes))


def _node_details(node: Node, wiring: Wiring) -> list[str]:
    def described(x: Tensor) -> str:
        value = w.constant_text(x)
        return f"{w.short_name(x)}  {type_of(x)}" + f" = {value}" * (value != type_of(x))

    details = [node.name, f"op {node.op}, on {node.device}"]
    for word, tensors in ("in", node.inputs), ("out", node.outputs):
        details += _some([f"{word}: {described(x)}" for x in tensors[:_MOST_DETAILS]], len(tensors))
    details += w.first_few([f"after: {other.name}" for other in node.control_inputs], _MOST_DETAILS)
    if node._def.obstacle is None:
        implied = {attr for arg in node._def.inputs for attr in (arg.type_attr, arg.length_attr)}
        attrs = [f"{k} = {w.attr_text(v)}" for k, v in node._attrs.items() if k not in implied]
        details += w.first_few(attrs, _MOST_DETAILS)
    # The text of the line and not its place: a cell's file name changes from run to run.
    if not wiring.is_from_one_line and (code := linecache.getline(*node.source).strip()):
        details.append(f"made by: {code}")
    why = [w.printable(f"cannot run: {node._def.obstacle}")] * (node._def.obstacle is not None)
    return _clipped(details) + why


def _some(shown: list[str], total: int) -> list[str]:
    return shown + [f"and {total - len(shown):,} more"] * (total > len(shown))


def _clipped(details: list[str]) -> list[str]:
    return [w.clip(line, _DETAIL_LENGTH) for line in details]
