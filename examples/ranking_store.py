"""The SQLite database behind `ranking_server.py`: a made-up catalogue, and its users' tastes."""

import contextlib
import sqlite3
from pathlib import Path

import numpy as np

WIDTH = 16
USERS = 100
CATEGORIES = {"books": 300, "films": 40, "games": 3}


def create_store(path: Path) -> None:
    """Each item and each taste is a seeded vector of `WIDTH` float32s."""
    rng = np.random.default_rng(0)

    def vector() -> bytes:
        return rng.normal(size=WIDTH).astype("<f4").tobytes()

    items = [(name, vector()) for name, count in CATEGORIES.items() for _ in range(count)]
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, category TEXT, features BLOB)")
        db.execute("CREATE INDEX by_category ON items (category)")
        db.execute("CREATE TABLE tastes (user INTEGER PRIMARY KEY, taste BLOB)")
        db.executemany("INSERT INTO items (category, features) VALUES (?, ?)", items)
        db.executemany("INSERT INTO tastes VALUES (?, ?)", [(i, vector()) for i in range(USERS)])


def as_vectors(blobs: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), WIDTH)
