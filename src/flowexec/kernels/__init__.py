"""The built-in ops, by family. Importing a family registers its ops."""

# These have no builders, so the public API would not import them.
from flowexec.kernels import (  # noqa: F401
    binning,
    blocks,
    colours,
    cropping,
    detections,
    diagonals,
    filtered_resizing,
    fourier,
    lists,
    numpy_ops,
    partitioning,
    patches,
    quantizing,
    recurrent_cells,
    slicing,
)
