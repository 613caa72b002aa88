import itertools
import random

import pytest

from flowexec.display.layout.figure import Box, Figure, Frame, Wire
from flowexec.display.layout.placing import lay_out


def laid_out(count, links, rng=None):
    """With `rng`, sizes vary and boxes lie in nested frames."""
    figure = Figure()
    for _ in range(4 if rng else 0):
        figure.frames.append(Frame(rng.choice([figure.page, *figure.frames]), rng.randint(20, 150)))
    for index in range(count):
        frames = figure.frames[index : index + 1] or [figure.page, *figure.frames]
        size = (rng.randint(60, 200), rng.randint(25, 70)) if rng else (80, 30)
        figure.boxes.append(Box(rng.choice(frames) if rng else figure.page, *size))
    for start, ends in links:
        figure.wires.append(Wire(figure.boxes[start], [figure.boxes[x] for x in ends], 100, 15))
    lay_out(figure)
    return figure


def corners(item):
    return item.x, item.y, item.x + item.width, item.y + item.height


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def holds(a, b):
    return a[0] <= b[0] and a[1] <= b[1] and a[2] >= b[2] and a[3] >= b[3]


def crossings(figure):
    bends = [x for wire in figure.wires for route in wire.routes for x in route.strokes]
    return sum(
        (a0[1], a1[1]) == (b0[1], b1[1]) and (a0[0] - b0[0]) * (a1[0] - b1[0]) < 0
        for (a0, a1), (b0, b1) in itertools.combinations(bends, 2)
    )


@pytest.mark.parametrize("seed", range(20))
def test_in_any_figure_nothing_overlaps_and_each_wire_reaches_its_targets(seed):
    rng = random.Random(seed)
    others = [[x for x in range(12) if x != start] for start in range(12)]
    links = [(start, rng.sample(others[start], rng.randint(0, 2))) for start in range(12)]
    figure = laid_out(12, links, rng)
    routes = [route for wire in figure.wires for route in wire.routes]
    labels = [(x, y, x + 100, y + 15) for x, y in (route.label for route in routes)]
    solids = [*map(corners, figure.boxes), *labels]
    assert not any(itertools.starmap(overlap, itertools.combinations(solids, 2)))
    assert all(holds(corners(figure.page), solid) for solid in solids)
    for (x0, y0), (x1, y1) in (stroke for route in routes for stroke in route.strokes):
        assert not any(overlap((min(x0, x1), y0, max(x0, x1), y1), solid) for solid in solids)
    for frame, box in itertools.product(figure.frames, figure.boxes):
        is_member = frame in box.frame.outwards()
        assert holds(corners(frame), corners(box)) == is_member
        assert overlap(corners(frame), corners(box)) == is_member
    for wire in figure.wires:
        tips = [tip * 2 for route in wire.routes for tip in route.tips]
        assert all(any(holds(corners(box), tip) for tip in tips) for box in wire.targets)


def test_a_chain_runs_straight_down():
    boxes = laid_out(5, [(index, [index + 1]) for index in range(4)]).boxes
    assert len({box.x for box in boxes}) == 1
    assert all(a.y + a.height < b.y for a, b in itertools.pairwise(boxes))


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_in_any_order_has_no_crossings(seed):
    place = random.Random(seed).sample(range(15), 15)
    figure = laid_out(15, [(place[index], [place[(index - 1) // 2]]) for index in range(1, 15)])
    assert crossings(figure) == 0


def test_two_by_two_has_only_the_crossing_that_it_must():
    assert crossings(laid_out(4, [(0, [2, 3]), (1, [2, 3])])) == 1
