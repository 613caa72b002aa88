"""The SQLite database of the reranking service: made-up passages, each about one topic."""

import contextlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path

import numpy as np

PASSAGES = 5000
TOPICS = [
    "tea kettle leaves green black brew cup water hot steep",
    "train station ticket platform rail journey late seat engine track",
    "garden soil seeds roses spring plant shade roots grow rain",
    "piano chord melody concert keys practice song rhythm band stage",
    "planet orbit telescope star moon light space comet sky galaxy",
]
# Lengths are log-normal, as those of real texts are: most are short, and a few are very long.
MEDIAN_WORDS, SPREAD, MOST_WORDS = 45, 0.8, 254


def made_up_passages() -> list[str]:
    """Return seeded strings of words. Passage `i` is about topic `i % 5`."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(MEDIAN_WORDS), SPREAD, PASSAGES).clip(4, MOST_WORDS)
    return [
        " ".join(rng.choice(TOPICS[index % len(TOPICS)].split(), int(length)))
        for index, length in enumerate(lengths)
    ]


def create_store(path: Path, passages: Iterable[str]) -> None:
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE passages (id INTEGER PRIMARY KEY, text TEXT)")
        db.executemany("INSERT INTO passages VALUES (?, ?)", enumerate(passages))
