"""This module sends plugins to other processes as built libraries, so that those need no
compiler.
"""

from __future__ import annotations

import functools
import operator
import os
import tempfile
from pathlib import Path
from typing import Any

from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.recipes import RECIPES, Ingredient
from flowexec.plugins.definitions import Definitions, read_definitions
from flowexec.plugins.opening import open_library


def write_recipes(
    definitions: Definitions, origin: Path, content: bytes, infer_shapes: bool
) -> None:
    """Make each definition pickle as the library's bytes and its index among the definitions."""
    RECIPES[build := Ingredient()] = lambda: (_open, (str(origin), content, infer_shapes))
    parts: list[OpDef | KernelDef] = [*definitions.ops, *definitions.kernels]
    for index, definition in enumerate(parts):
        RECIPES[definition] = functools.partial(_recipe, build, index)


def _recipe(build: Ingredient, index: int) -> tuple[Any, ...]:
    return operator.getitem, (build, index)


@functools.cache  # A library is never unloaded.
def _open(origin: str, content: bytes, infer_shapes: bool) -> list[object]:
    """Open a library that another process sent, and return its definitions.

    Nothing is registered, so sessions with different builds of one library can share a worker.
    """
    path = Path(origin)
    if not os.access(path.parent, os.W_OK):
        path = Path(tempfile.gettempdir(), path.name)
    ops, kernels, _ = read_definitions(open_library(path, content), origin, infer_shapes)
    return [*ops, *kernels]
