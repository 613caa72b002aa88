"""The built-in ops, by family. Importing a module registers its ops.

Users may name an op of their own after any of TensorFlow's that flowexec lacks. So that no release
takes such a name from them, every new built-in op is called `fx.Name`. Those ops are loaded when
one is first looked up, which keeps `import flowexec` quick.
"""

import functools
import importlib

from flowexec.core.ops.registry import REGISTRY

# These have no builders, so the public API would not import them.
from flowexec.kernels.array import blocks, diagonals, partitioning, slicing  # noqa: F401
from flowexec.kernels.control import lists  # noqa: F401
from flowexec.kernels.image import (  # noqa: F401
    colours,
    cropping,
    detections,
    filtered_resizing,
    patches,
)
from flowexec.kernels.math import binning, fourier  # noqa: F401
from flowexec.kernels.nn import quantizing, recurrent_cells  # noqa: F401


@functools.cache
def load_all() -> None:
    """Register every built-in op."""
    import pkgutil

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


REGISTRY.load_builtins = load_all
