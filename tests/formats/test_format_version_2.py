"""Version 2 added sizes with `//`, `%`, `min` and `max`. Never write its file again."""

from pathlib import Path

import numpy as np
import pytest

import flowexec as fx

SHAPES = {
    "x": "[n, max(m-1, 0)]",
    "halved": "[(n+1)//2, max(m-1, 0)]",
    "odd": "[n%3, min(m, n), n//m]",
    "doubled": "[max(n-1, 0), max(m-1, 0)]",
}


@pytest.mark.parametrize("saves_again", [False, True])
def test_sizes_come_back_exact(saves_again, tmp_path):
    graph = fx.load(Path(__file__).parent / "format_version_2.pb")
    if saves_again:
        graph.save(tmp_path / "again.pb")
        graph = fx.load(tmp_path / "again.pb")
    assert {name: str(graph.tensor(name).shape) for name in SHAPES} == SHAPES
    assert fx.Session(graph).run("doubled", {"x": np.ones((3, 1))}).tolist() == [[8], [8]]
