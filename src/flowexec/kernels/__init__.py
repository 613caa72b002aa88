"""The built-in ops, by family. Importing a family registers its ops."""

# These have no builders, so the public API would not import them.
from flowexec.kernels import blocks, cropping, lists, partitioning, quantizing, slicing  # noqa: F401
