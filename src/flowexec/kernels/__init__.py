"""This package defines the built-in ops. Importing one of its modules registers that module's ops.

The ops are grouped in families: `array`, `math`, `nn`, `image`, `text`, `sparse`, `state` and
`control`. The package `mixing` defines no ops. It checks that the body of an `fx.batched` keeps the
rows of a batch apart.

The parts of an op sit together in one module:

- The *shape function* infers the shapes of the outputs, and refuses inputs that cannot be right.
- The *kernel* computes the outputs from arrays. The decorator `builtin` registers it with the op.
- The *builder* is the public function that adds the op's node to a graph. Many ops have none, since
  only loaded models use them.
- Optional rules let inference follow the op's values, and let a back end compile the op.

To add an op:

1. Read `define`, which explains each part, and then a short op such as ExpandDims in `array.axes`.
2. Write the op in the module of its family. `inputs` has checks for shape functions and kernels,
   `builders` has helpers for builders, and `math.elementwise` declares an elementwise op in one
   line.
3. Call it `fx.Name`, although many ops here have no prefix. Users may name an op of their own after
   any TensorFlow op that flowexec lacks, and the prefix keeps a new release from taking that name.
4. Give it a rule in `mixing`, or else `fx.batched` refuses it on rows. List it in `on_gpu` if its
   kernel is also right on CuPy.
5. Export its builder from `flowexec/__init__.pyi`. The first line of the builder's docstring goes
   into docs/ops.md. CONTRIBUTING.md lists the tests that every op must join.

`import flowexec` loads no op. The registry calls `load_for` before it uses a name. The
`__init__.py` of a family must import none of its modules, since threads that race to a first import
would deadlock.
"""

import functools
import importlib

from flowexec.core.ops.registry import BUILTIN_PREFIX, REGISTRY

# These modules define every op whose name lacks the prefix `fx.`. Most graphs need no other op.
_UNPREFIXED_MODULES = {
    "array": """axes blocks diagonals filling gathering grouping identity joining padding
        partitioning ranges reordering repeating reshape scattering selecting shape_queries slicing
        sources splitting""",
    "control": "branches checks lists loops mapping policies",
    "image": "colours patches resizing suppression warping",
    "math": """arithmetic binning casting comparisons complex_numbers contraction division
        error_function fourier linalg logic magnitudes powers reductions scans searching segments
        trigonometry""",
    "nn": """activations convolution normalization pooling quantizing recurrent_cells softmax
        transposed_convolution""",
    "state": "sampling variables",
}


def load_for(op: str) -> None:
    """Register the built-in op called `op`, if there is one. Other ops are registered with it."""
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
