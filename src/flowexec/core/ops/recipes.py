"""This module records how another process can rebuild an op or a kernel that cannot be pickled.

The ops of a C or C++ library are an example. The code that defines such an object puts a *recipe*
in `RECIPES`, and `cluster.packing` pickles the recipe's result in place of the object.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef

# A recipe returns a function and its arguments, as `__reduce__` does. It must not refer to its
# object, or the weak dictionary would keep that object alive.
Recipe: TypeAlias = Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]


class Ingredient:
    """A key for something that several recipes need. It has its own recipe, and is sent once."""


RECIPES: weakref.WeakKeyDictionary[OpDef | KernelDef | Ingredient, Recipe]
RECIPES = weakref.WeakKeyDictionary()
