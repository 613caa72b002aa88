"""A row of the table, and the races that make them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from timing import Timer, median_seconds, repeated

Work = Callable[[], Any]


class Row(NamedTuple):
    """`target`, if any, is the least that the peer's figure divided by ours should be."""

    work: str
    ours: float
    peer_name: str
    peer: float
    target: float | None
    unit: str = "s"

    def __str__(self) -> str:
        ratio, verdict = self.peer / self.ours, ""
        if self.target is not None:
            verdict = f"≥ {round(self.target, 2):g}" + (
                "" if ratio >= self.target else ", **missed**"
            )
        ours, peer = _quantity(self.ours, self.unit), _quantity(self.peer, self.unit)
        return f"| {self.work} | {ours} | {self.peer_name} | {peer} | {ratio:.2f} | {verdict} |"


HEADER = (
    "| Work | flowexec | Peer | Its figure | Peer ÷ flowexec | Target |\n|---|---|---|---|---|---|"
)


def race(
    work: str,
    ours: Work,
    peers: Mapping[str, Work | Sequence[Work]],
    targets: Mapping[str, float],
    **options: int,
) -> Iterator[Row]:
    """A peer with several ways to do the work is credited with its fastest."""
    ways = {name: x if isinstance(x, Sequence) else [x] for name, x in peers.items()}
    for name, each in ways.items():
        for way in each:
            assert_agree(ours(), way(), name)
    timers = {name: list(map(repeated, each)) for name, each in ways.items()}
    return compare(work, repeated(ours), timers, targets, **options)


def compare(
    work: str,
    ours: Timer,
    peers: Mapping[str, Sequence[Timer]],
    targets: Mapping[str, float],
    **options: int,
) -> Iterator[Row]:
    seconds = median_seconds([ours, *(x for each in peers.values() for x in each)], **options)
    for name, each in peers.items():
        if each:
            yield Row(work, seconds[ours], name, min(map(seconds.get, each)), targets.get(name))


def assert_agree(ours: Any, theirs: Any, peer: str, tolerance: float = 1e-4) -> None:
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
    for got, want in pairs:
        if (want := np.asarray(want)).dtype.kind == "f":
            np.testing.assert_allclose(
                got, want, tolerance, tolerance * abs(want).max(initial=0), err_msg=peer
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=peer)


def geometric_mean(work: str, rows: Sequence[Row], target: float | None) -> Row:
    ours, peer = (
        math.prod(figures) ** (1 / len(rows))
        for figures in ([row.ours for row in rows], [row.peer for row in rows])
    )
    return Row(work, ours, rows[0].peer_name, peer, target)


def _quantity(value: float, unit: str) -> str:
    scale, prefix = next(p for p in [(1e6, "M"), (1, ""), (1e-3, "m"), (0, "µ")] if value >= p[0])
    return f"{float(f'{value / (scale or 1e-6):.3g}'):g} {prefix}{unit}"
