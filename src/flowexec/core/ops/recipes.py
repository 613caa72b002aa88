"""How another process makes what cannot be pickled, such as the ops of a native library."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef

# Gives a function and its arguments, as `__reduce__` does. It must not refer to its object.
Recipe: TypeAlias = Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]


class Ingredient:
    """Stands for what several recipes need, so that it is sent once. It has a recipe itself."""


RECIPES: weakref.WeakKeyDictionary[OpDef | KernelDef | Ingredient, Recipe]
RECIPES = weakref.WeakKeyDictionary()
