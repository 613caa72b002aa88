"""This module measures boxes, frames and edges, and paints them as SVG elements.

Text and lines take the colour of the page's text, and fills are faint tints, so one drawing suits
any theme. There are no ids and no style rules, which would be shared with the rest of a page.
"""

from __future__ import annotations

import html
from collections.abc import Iterable

from flowexec.display.diagram.captions import BoxCaption, EdgeCaption
from flowexec.display.layout.figure import Box, Frame, Point, Route
from flowexec.display.layout.placing import ARROW_LENGTH
from flowexec.display.wording import cells, clip, printable

# The fonts are monospaced, so that the width of a text is known without a browser.
FONTS = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono','Liberation Mono',monospace"
FONT_SIZE = 11
LINE = 15
_TITLE_SIZE, _TAG_SIZE = 12, 10
_DETAIL_LENGTH = 140
_CELL = 0.61  # This is the width of a character, as a fraction of the font's size.
_SIDE, _TOP, _STACK = 12, 5, 4

_GREY, _BLUE, _AMBER = "#8b949e", "#3b8eea", "#d9820b"
_TIME = "#f0683c"
_BAR = 4  # the height of the bar that shows a share of the time
_COLOURS = {"async": "#a371f7", "device": "#1aa39a", "obstacle": "#ef5350"}
# These colours are dark enough for white text.
_TAG_COLOURS = {"async": "#7c4ddb", "device": "#0b7a73", "obstacle": "#c62f2f"}


def text_width(text: str, size: int = FONT_SIZE) -> int:
    return round(cells(text) * size * _CELL)


def box_size(caption: BoxCaption) -> tuple[int, int]:
    widths = [text_width(_title(caption), _TITLE_SIZE), *map(text_width, caption.lines)]
    width = max(*widths, sum(_tag_widths(caption)), 40) + 2 * _SIDE
    height = LINE * (1 + len(caption.lines)) + (LINE + 2) * bool(caption.tags) + 2 * _TOP
    height += _BAR * (caption.share is not None)
    return width + _STACK * caption.is_closed, height + _STACK * caption.is_closed


def label_size(caption: EdgeCaption) -> tuple[int, int]:
    return max(text_width(line) for line, _ in caption.lines) + 2, LINE * len(caption.lines)


def title_width(title: str) -> int:
    return text_width(title) + 18


def paint_box(box: Box, caption: BoxCaption) -> str:
    marks = [mark for mark, _ in caption.tags]
    colour = _BLUE if caption.is_end else _GREY
    colour = next((_COLOURS[x] for x in ("obstacle", "async", "device") if x in marks), colour)
    stack = _STACK * caption.is_closed
    x, y, width, height = box.x, box.y, box.width - stack, box.height - stack
    radius = 13 if "async" in marks and not stack else 4
    border = f'stroke="{colour}"' + ' stroke-dasharray="5 3"' * ("obstacle" in marks)
    if caption.is_centre:
        border = 'stroke="currentColor" stroke-width="2.5"'
    parts = [_rect(x, y, width, height, radius, f'fill="{colour}" fill-opacity=".14" {border}')]
    if stack:
        outline = f"M{x + width} {y + 4}q4 0 4 4v{height - 8}q0 4-4 4h{8 - width}q-4 0-4-4"
        parts.append(f'<path d="{outline}" fill="none" stroke="{colour}"/>')
    if caption.share is not None:
        length = max(round((width - 8) * caption.share), 1)
        parts.append(_rect(x + 4, y + height - _BAR - 2, length, _BAR, 2, f'fill="{_TIME}"'))
    middle, y = x + width // 2, y + _TOP
    look = f'font-size="{_TITLE_SIZE}" font-weight="600"'
    parts.append(paint_text(middle, y, _title(caption), look))
    for line in caption.lines:
        parts.append(paint_text(middle, y := y + LINE, line, 'opacity=".8"'))
    widths = _tag_widths(caption)
    x, y = middle - sum(widths) // 2, y + LINE + 2
    for (mark, word), room in zip(caption.tags, widths, strict=True):
        parts.append(_rect(x + 2, y, room - 4, LINE - 1, 7, f'fill="{_TAG_COLOURS[mark]}"'))
        parts.append(paint_text(x + room // 2, y - 1, word, f'font-size="{_TAG_SIZE}" fill="#fff"'))
        x += room
    return _group("node", 'text-anchor="middle"', caption.details, parts)


def paint_frame(frame: Frame, title: str, name: str) -> str:
    look = f'fill="{_GREY}" fill-opacity=".06" stroke="{_GREY}" stroke-opacity=".55"'
    parts = [
        _rect(frame.x, frame.y, frame.width, frame.height, 8, look),
        paint_text(frame.x + 8, frame.y + 2, title, 'font-weight="600" opacity=".8"'),
    ]
    return _group("scope", "", [name], parts)


def paint_edge(route: Route, caption: EdgeCaption) -> str:
    is_unknown = any(flag for _, flag in caption.lines)
    colour = _AMBER if is_unknown else _GREY
    pen = f'stroke="{colour}" stroke-width="1.3"' + ' stroke-dasharray="2 3"' * caption.is_control
    back = -route.direction * ARROW_LENGTH
    heads = "".join(f"M{x} {y}l-3.5 {back}h7z" for x, y in route.tips)
    parts = [
        f'<path d="{_path(route.strokes)}" fill="none" {pen}/>',
        f'<path d="{heads}" fill="{colour}"/>',
    ]
    x, y = route.label
    for line, shows_unknown in caption.lines:
        if shows_unknown:
            tint = f'fill="{_AMBER}" fill-opacity=".22"'
            parts.append(_rect(x - 2, y, text_width(line) + 4, LINE - 1, 3, tint))
        parts.append(paint_text(x, y, line, 'font-style="italic"' * caption.is_control))
        y += LINE
    return _group("edge", "", caption.details, parts)


def paint_text(x: int, top: int, text: str, look: str = "") -> str:
    place = f'x="{x}" y="{top + FONT_SIZE}" {look}'.rstrip()
    return f"<text {place}>{html.escape(text, quote=False)}</text>"


def paint_note(top: int, text: str, is_alarm: bool) -> str:
    """Paint a line of the notes above a drawing. An alarm says why the graph cannot run."""
    look = f'fill="{_COLOURS["obstacle"]}" font-weight="600"' if is_alarm else 'opacity=".8"'
    indent = len(text) - len(text.lstrip(" "))  # SVG drops the spaces that a text starts with.
    return paint_text(text_width(" " * indent), top, text[indent:], look)


def _title(caption: BoxCaption) -> str:
    return caption.title + f" ×{caption.count:,}" * (caption.count > 1)


def _tag_widths(caption: BoxCaption) -> list[int]:
    return [text_width(word, _TAG_SIZE) + 16 for _, word in caption.tags]


def _path(strokes: Iterable[tuple[Point, Point]]) -> str:
    """Return SVG path data for the strokes of a route. A stroke that moves sideways is a curve."""
    steps, pen = [], None
    for start, end in sorted(set(strokes), key=lambda stroke: (stroke[0][::-1], stroke[1])):
        (x0, y0), (x1, y1) = start, end
        if start == end:
            continue
        if start != pen:
            steps.append(f"M{x0} {y0}")
        half = (y0 + y1) // 2
        steps.append(f"V{y1}" if x0 == x1 else f"C{x0} {half} {x1} {half} {x1} {y1}")
        pen = end
    return "".join(steps)


def _rect(x: int, y: int, width: int, height: int, radius: int, look: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="{radius}" {look}/>'


def _group(kind: str, look: str, details: list[str], parts: list[str]) -> str:
    """Wrap SVG elements in a group whose hover text is `details`."""
    # The first line is a name to copy, so it stays whole.
    lines = [printable(details[0]), *(clip(line, _DETAIL_LENGTH) for line in details[1:])]
    hover = html.escape("\n".join(lines), quote=False).replace("\n", "&#10;")
    start = f'class="flowexec-{kind}" {look}'.rstrip()
    return f"<g {start}><title>{hover}</title>{''.join(parts)}</g>"
