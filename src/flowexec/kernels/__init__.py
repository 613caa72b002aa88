"""The built-in ops, by family. Importing a module registers its ops.

No op is loaded by `import flowexec`. The registry calls `load_for` before it uses a name.

Users may name an op of their own after any of TensorFlow's that flowexec lacks. So that no release
takes such a name from them, every new built-in op is called `fx.Name`.
"""

import functools
import importlib

from flowexec.core.ops.registry import BUILTIN_PREFIX, REGISTRY

# These modules define every op whose name has no `fx.`, which is all that most graphs need.
_UNPREFIXED_MODULES = {
    "array": """axes blocks diagonals filling gathering grouping identity joining one_hot padding
        partitioning ranges reordering repeating reshape scattering selecting shape_queries slicing
        sources splitting""",
    "control": "branches checks lists loops mapping policies",
    "image": "colours cropping detections filtered_resizing patches resizing suppression",
    "math": """arithmetic binning casting comparisons complex_numbers contraction division
        error_function fourier linalg logic magnitudes powers ranking reductions rounding scans
        searching segments sums trigonometry""",
    "nn": """activations convolution normalization pooling quantizing recurrent_cells softmax
        transposed_convolution""",
    "state": "sampling variables",
}


def load_for(op: str) -> None:
    """Register the built-in op called `op`, if there is one, along with others."""
    if op.startswith(BUILTIN_PREFIX):
        load_all()
    else:
        _load_unprefixed()


@functools.cache
def load_all() -> None:
    """Register every built-in op."""
    import pkgutil

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


@functools.cache
def _load_unprefixed() -> None:
    for family, modules in _UNPREFIXED_MODULES.items():
        for module in modules.split():
            importlib.import_module(f"{__name__}.{family}.{module}")


REGISTRY.load_builtins = load_for
