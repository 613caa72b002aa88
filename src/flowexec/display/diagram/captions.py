"""This module writes the text in a box and on an edge, and their hover text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from flowexec.devices import CPU
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.details import part_details
from flowexec.display.structure import describing
from flowexec.display.structure.parts import Part
from flowexec.display.structure.repeats import follows
from flowexec.display.times import percent
from flowexec.display.trace_summary import duration
from flowexec.display.values import count_parameters
from flowexec.display.view import View
from flowexec.graph.tensor import Tensor

Mark = Literal["async", "device", "obstacle"]

_NAME_LENGTH, _LINE_LENGTH, _TYPE_LENGTH = 48, 64, 64
_MOST_LINES = 3
_MOST_DETAILS = 8


@dataclass
class BoxCaption:
    """The text of a box, and the flags that decide its look.

    `details` is the hover text. `count` is the number of repetitions that the box stands for, and
    `share` is its fraction of a trace's time.
    """

    title: str
    lines: list[str]
    tags: list[tuple[Mark, str]]
    details: list[str]
    count: int = 1
    share: float | None = None
    is_end: bool = False
    is_closed: bool = False
    is_centre: bool = False


@dataclass
class EdgeCaption:
    lines: list[tuple[str, bool]]  # Each line is paired with whether it shows an unknown size.
    details: list[str] = field(default_factory=list)
    is_control: bool = False


def title_of(part: Part) -> str:
    return w.clip(part.label, _NAME_LENGTH)


def box_caption(part: Part, view: View) -> BoxCaption:
    repetitions = describing.repetitions(part)
    is_node = (
        len(part.nodes) == 1 and part.kind != "output" and (part.is_user_made or not part.weights)
    )
    lines = _node_lines(part) if is_node else _group_lines(part, repetitions)
    caption = BoxCaption(
        title_of(part),
        [w.clip(line, _LINE_LENGTH) for line in lines if line],
        _tags(part),
        part_details(part, view),
        count=len(repetitions),
        is_end=part.is_end,
        is_closed=bool(part.children),
    )
    if view.times is not None and (seconds := view.times.seconds(part)):
        caption.share = view.times.share(part)
        caption.lines.append(f"{percent(caption.share)} of the time, {duration(seconds)}")
    return caption


def edge_caption(tensors: Sequence[Tensor], view: View) -> EdgeCaption:
    """Return the label of an edge that carries `tensors`. An edge with none is a control input."""
    if not tensors:
        return EdgeCaption([("control", False)], ["a control input: it only sets the order"], True)
    # Scalars go last, since a scale is less informative than the data that it scales.
    tensors = sorted(tensors, key=lambda x: x.shape.rank == 0)
    kinds = Counter((view.type_of(x), traits.is_partly_unknown(view.shapes[x])) for x in tensors)
    lines = [
        (f"{count:,} × " * (count > 1) + w.clip(text, _TYPE_LENGTH), is_unknown)
        for (text, is_unknown), count in kinds.items()
    ]
    if len(lines) > _MOST_LINES:
        rest = sum(list(kinds.values())[_MOST_LINES - 1 :])
        is_unknown = any(flag for _, flag in lines[_MOST_LINES - 1 :])
        lines[_MOST_LINES - 1 :] = [(f"and {rest:,} more", is_unknown)]
    details = w.first_few([f"{x.name}  {view.type_of(x)}" for x in tensors], _MOST_DETAILS)
    if any(is_unknown for _, is_unknown in lines):
        details.append("fx.explain_shape tells where a size was lost")
    return EdgeCaption(lines, details)


def _node_lines(leaf: Part) -> list[str]:
    """Return the lines under the title of a single node: its op, constants and settings."""
    constants = [_constant_line(leaf, role, x) for x, role in leaf.constants.items()]
    if len(constants) > 1 and not leaf.is_user_made:
        # These are the bounds of a slice or the like, which the shapes already show.
        constants = []
    elif len(constants) > _MOST_LINES:
        constants[1:] = [f"and {len(constants) - 1:,} more constants"]
    kind = describing.kind_of(leaf)
    is_in_title = w.is_named_after(leaf.label, kind) and bool(constants or leaf.kind == "op")
    return [*[kind] * (not is_in_title), *constants, ", ".join(leaf.settings)]


def _group_lines(part: Part, repetitions: list[Part]) -> list[str]:
    """Return the lines under the title of a group or a model's layer: its ops and its weights."""
    contents = describing.weights_and_settings(part)
    if not contents and (weights := repetitions[0].all_weights()):
        is_shared = len(repetitions) > 1 and describing.shares_weights(part)
        how = ", shared" if is_shared else " each" * (len(repetitions) > 1)
        contents = w.counted(count_parameters(weights), "parameter") + how
        contents = ", ".join([contents, *describing.strides_in(part)])
    is_side_by_side = (
        len(repetitions) > 1 and not part.is_end and not follows(repetitions[:1], repetitions[1:2])
    )
    return [describing.kind_of(part) + ", side by side" * is_side_by_side, contents]


def _constant_line(leaf: Part, role: str, constant: Tensor) -> str:
    """Return a constant's name and value. A generated or long name is replaced by `role`."""
    name = constant.node.name.rpartition("/")[2]
    # TensorFlow names an operand after its consumer, as in `slice/stack_1`.
    is_made_up = w.is_named_after_op(constant.node) or not leaf.is_user_made
    if is_made_up or constant.name.startswith(f"{leaf.name}/") or not name[:1].isalpha():
        name = role
    return f"{role if len(name) > 16 else name}: {w.constant_text(constant)}"


def _tags(part: Part) -> list[tuple[Mark, str]]:
    """Return the badges of a box: for async nodes, other devices, and nodes that cannot run."""
    nodes = [node for leaf in part.leaves for node in leaf.nodes]

    def tag(mark: Mark, word: str, count: int) -> list[tuple[Mark, str]]:
        return [(mark, f"{count:,} {word}" if part.children else word)] * bool(count)

    devices = list(dict.fromkeys(node.device for node in nodes))
    tags = tag("async", "async", part.async_nodes)
    if set(devices) - {CPU}:
        tags.append(("device", w.clip(", ".join(w.first_few(devices, 2)), _LINE_LENGTH)))
    return tags + tag("obstacle", "cannot run", sum(x._def.obstacle is not None for x in nodes))
