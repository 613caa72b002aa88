"""This module defines `Table`, a plain table with notes under it."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence

from flowexec.display import wording as w

# A cell of up to this many characters stays on one line, and the table scrolls if it must.
_LONGEST_LINE = 48


class Table:
    """A table that is HTML in a notebook and text elsewhere. A trace's `summary` returns one."""

    def __init__(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        notes: Iterable[str] = (),
        flush_right: Collection[str] = (),
    ) -> None:
        self._rows = [list(map(w.printable, row)) for row in [header, *rows]]
        self._notes = list(map(w.printable, notes))
        self._right = [index for index, title in enumerate(header) if title in flush_right]

    def __repr__(self) -> str:
        return "\n".join([*w.aligned(self._rows, self._right), *self._notes])

    def _repr_html_(self) -> str:
        header, *rows = self._rows
        body = "\n".join(self._html_row("td", row) for row in rows)
        notes = "<br/>".join(map(html.escape, self._notes))
        return (
            f'<div class="{w.NOT_MATHS}"><div style="overflow-x:auto"><table>'
            f"<thead>{self._html_row('th', header)}</thead><tbody>\n{body}\n</tbody></table>"
            f"</div>{notes and f'<p>{notes}</p>'}</div>"
        )

    def _html_row(self, tag: str, cells: list[str]) -> str:
        sides = ["right" if index in self._right else "left" for index in range(len(cells))]
        marked = [
            f'<{tag} style="text-align:{side};{_wrapping(cell)}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        ]
        return f"<tr>{''.join(marked)}</tr>"


def _wrapping(cell: str) -> str:
    # Each cell needs a style of its own, since JupyterLab's rule for cells overrides the table's.
    if len(cell) <= _LONGEST_LINE:
        return "white-space:pre"
    return "white-space:pre-wrap;min-width:24em"
