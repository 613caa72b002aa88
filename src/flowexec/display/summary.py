"""This module defines `Summary`, a table of a graph's layers whose groups can be folded."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from flowexec.core.system.collector import collector_paused
from flowexec.display import wording as w
from flowexec.display.node_lines import weight_lines
from flowexec.display.structure.opening import OpenGroups
from flowexec.display.structure.parts import Part
from flowexec.display.summary_rows import FIGURES, Rows
from flowexec.display.table import Table
from flowexec.display.view import View, names_to_expand

_MOST_BY_DEFAULT = 64  # This is the most rows that are shown before the user expands a group.
# A notebook stores its outputs, so closed groups hold at most this many rows in all.
_MOST_FOLDED = 1500
_OPENED_IF_THERE_IS_ROOM = "scope", "stretch", "repeat", "holder"
_LINE = "white-space:pre;padding:1px 0;border-bottom:1px solid rgba(128,128,128,0.2)"
_MARKED = "display:list-item;list-style-position:outside;cursor:pointer"
_NARROWEST, _LEEWAY = 24, 8  # These are widths in characters.


class _Row(NamedTuple):
    """A row as an aligned line, and its unshortened cells if that line shortens any."""

    line: str
    whole: str


class Summary:
    """A table of a graph's layers, made by `summary`.

    In a notebook its groups open on a click. Elsewhere it prints as aligned text.
    """

    def __init__(self, view: View, expand: object = ()) -> None:
        self._view, self._root = view, view.tree.root
        with collector_paused():
            self._opening = OpenGroups(view.tree, [self._root])
            self._opening.open(self._root)
            self._opening.fill(_fits, _OPENED_IF_THERE_IS_ROOM)
            self._opening.expand(view.names, names_to_expand(expand), None)
            self._rows = Rows(view)

    def __repr__(self) -> str:
        parts = list(self._opening.visible())[1:]
        rows = {part: self._cells(part) for part in parts}
        notes = self._rows.notes()
        if closed := [x for x in parts if x.children and x not in self._opening.groups]:
            for group in closed:
                rows[group][0] += " +"
            name = self._view.names.shortest(max(closed, key=lambda x: len(x.leaves)), set(parts))
            notes.append(f"a + marks a group: open one with expand=[{name!r}], or all with '*'")
        lines = self._aligned(rows.values())
        return "\n".join(map(w.printable, [*self._view.tree.obstacles(), *lines, *notes]))

    def _repr_html_(self) -> str:
        alarms = "".join(_paragraph(x, "color:#ef5350") for x in self._view.tree.obstacles())
        if not any(part.children for part in self._root.children):  # There is nothing to fold.
            rows = map(self._cells, self._root.children)
            table = Table(self._rows.header, rows, self._rows.notes(), FIGURES)._repr_html_()
            return f'<div class="{w.NOT_MATHS}">{alarms}{table}</div>'
        return self._folding_html(alarms)

    def _folding_html(self, alarms: str) -> str:
        """Return the rows as aligned lines in nested `<details>` elements.

        The rows of a real table cannot fold without a script.
        """
        with collector_paused():
            listed = self._groups_to_list()
            cells = {part: self._cells(part) for part in _walk(self._root, listed)}
            narrowed = self._narrowed(cells)
            header, *lines = self._aligned(narrowed.values())
            rows = {
                part: _Row(line, "" if narrowed[part] == cells[part] else "  ".join(cells[part]))
                for part, line in zip(cells, lines, strict=True)
            }
            body = "".join(self._html(part, rows, listed) for part in self._root.children)
        notes = "".join(_paragraph(x, "opacity:0.8") for x in self._rows.notes())
        # The padding makes room for the groups' markers, which would otherwise shift their columns.
        return (
            f'<div class="{w.NOT_MATHS}" style="font-family:monospace;font-size:12px">{alarms}'
            '<div style="overflow-x:auto;margin-bottom:6px">'
            '<div class="flowexec-summary" style="display:inline-block;padding-left:18px">'
            f'<div style="{_LINE};font-weight:bold">{html.escape(header)}</div>\n{body}'
            f"</div></div>{notes}</div>"
        )

    def _cells(self, part: Part) -> list[str]:
        name, *cells = self._rows.cells(part)
        return list(map(w.printable, ["  " * (_depth(part) - 1) + name, *cells]))

    def _aligned(self, rows: Iterable[list[str]]) -> list[str]:
        """Return the header and a line for each row."""
        header = self._rows.header
        return w.aligned([header, *rows], [i for i, title in enumerate(header) if title in FIGURES])

    def _narrowed(self, cells: dict[Part, list[str]]) -> dict[Part, list[str]]:
        """Shorten long cells inside closed groups, so that they widen the table only a little."""
        seen = [cells[part] for part in self._opening.visible() if part in cells]
        widths = [max(_NARROWEST, *map(len, column)) for column in zip(*seen, strict=True)]
        return {
            part: [w.clip(cell, width + _LEEWAY) for cell, width in zip(row, widths, strict=True)]
            for part, row in cells.items()
        }

    def _groups_to_list(self) -> set[Part]:
        """Return the open groups, and as many closed ones as there is room for, outermost first."""
        listed, room = set(self._opening.groups), _MOST_FOLDED
        pending = [x for x in self._opening.boxes() if x.children]
        for group in pending:
            if (room := room - len(group.children)) < 0:
                break
            listed.add(group)
            pending += [x for x in group.children if x.children]
        return listed

    def _html(self, part: Part, rows: Mapping[Part, _Row], listed: set[Part]) -> str:
        """Return a part's row, with the rows of its children or its weights folded under it."""
        if part in listed:
            inside = "".join(self._html(child, rows, listed) for child in part.children)
        elif part.children:
            inside = _aside(part, [f"open it with expand=[{part.name!r}]"])
        else:
            inside = _aside(part, weight_lines(part.weights))
        line, look = html.escape(rows[part].line), _LINE
        hover = rows[part].whole and f' title="{html.escape(rows[part].whole.strip())}"'
        if self._view.times and (share := self._view.times.share(part)):
            look += f";background-color:rgba(240,104,60,{0.6 * share:.2f})"
        if not inside:
            return f'<div{hover} style="{look}">{line}</div>\n'
        state = ' open=""' * (part in self._opening.groups)
        return (
            f"<details{state}>"
            f'<summary{hover} style="{look};{_MARKED}">{line}</summary>'
            f"\n{inside}</details>"
        )


def _fits(opening: OpenGroups, holds_most: bool) -> bool:
    """Return whether the rows are few enough to show by default.

    The limit doubles if the group that was just opened holds most of the graph.
    """
    return sum(1 for _ in opening.visible()) <= _MOST_BY_DEFAULT * (1 + holds_most)


def _depth(part: Part) -> int:
    return sum(1 for _ in part.ancestors())


def _walk(group: Part, listed: set[Part]) -> Iterator[Part]:
    """Yield the parts within `group` in order, descending only into the `listed` groups."""
    for child in group.children:
        yield child
        yield from _walk(child, listed) if child in listed else ()


def _aside(part: Part, lines: list[str]) -> str:
    """Return faint lines to put under a part's row, or an empty string if there are none."""
    indent = "  " * _depth(part)
    text = html.escape("\n".join(w.printable(indent + line) for line in lines))
    return text and f'<div style="{_LINE};opacity:0.7">{text}</div>\n'


def _paragraph(text: str, look: str) -> str:
    return f'<div style="white-space:pre-wrap;{look}">{html.escape(w.printable(text))}</div>'
