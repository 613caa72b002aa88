"""This module finds the arrays that `run` and `bench` feed to a model, or makes them up."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Container, Mapping

import numpy as np

from flowexec.cli import models
from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array, is_float
from flowexec.core.types.shapes import Shape
from flowexec.graph.graph import Graph
from flowexec.graph.tensor import Tensor

_MOST_ELEMENTS = 2**48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--feed",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=FILE.npy",
        help="an input or any tensor, and the array to give it; may be repeated",
    )


def _assignment(word: str) -> str:
    if "=" not in word.strip("="):
        raise argparse.ArgumentTypeError(f"expected NAME=FILE.npy, not {word!r}")
    return word


def feed_files(
    model: models.Model, inputs: Container[str], assignments: list[str]
) -> dict[Tensor, str]:
    """Return the path of the file for each fed tensor.

    `inputs` names every input of the whole model. A feed for one that `model` lacks is ignored,
    since the model may have been cut down to some of its outputs.
    """

    def plausibility(split: tuple[str, str]) -> tuple[bool, bool]:
        name, path = split
        return os.path.exists(path), name in inputs or _has_tensor(model.graph, name)

    files: dict[Tensor, str] = {}
    for text in assignments:
        # Both the name and the path may hold an `=`, so the most plausible split is taken.
        places = [at for at, x in enumerate(text) if x == "="]
        name, path = max(
            [(models.as_name(text[:at]), text[at + 1 :]) for at in places], key=plausibility
        )
        if name in inputs and name not in model.inputs:
            continue
        if (tensor := _tensor(model, name)) in files:
            raise InvalidArgumentError(f"{tensor.name!r} is fed twice")
        files[tensor] = path
    return files


def _tensor(model: models.Model, name: str) -> Tensor:
    if name in model.inputs:
        return model.inputs[name]
    if model.outline is None and not _has_tensor(model.graph, name):
        raise NotFoundError(f"the model has no input {name!r}; it has {list(model.inputs)}")
    return model.graph.tensor(name)


def _has_tensor(graph: Graph, name: str) -> bool:
    try:
        graph.tensor(name)
    except NotFoundError:
        return False
    return True


def made_up(inputs: Mapping[str, Tensor], sizes: Mapping[str, int]) -> dict[str, Array]:
    """Return an array for each input, to time a model with. `sizes` gives the symbolic sizes.

    An open size that comes first in a shape is taken to be the batch size, and defaults to 1.
    """
    firsts = [x.shape[0] for x in inputs.values() if x.shape.rank]
    batches = {dim.name: 1 for dim in firsts if isinstance(dim, d.Symbolic) and dim.name}
    sizes = {**batches, **sizes}
    missing = sorted({name for x in inputs.values() for name in x.shape.names} - sizes.keys())
    rng, arrays = np.random.default_rng(0), dict[str, Array]()
    for name, x in inputs.items():
        shape = _whole_shape(name, x.shape, sizes, missing)
        if math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
            raise InvalidArgumentError(f"the input {name!r} is too large with shape {shape}")
        if is_float(x.dtype):
            arrays[name] = rng.random(shape).astype(x.dtype)
        else:  # The value 1 is a valid token in any vocabulary, and masks nothing.
            arrays[name] = np.full(shape, "text" if x.dtype.hasobject else 1, x.dtype)
    return arrays


def _whole_shape(
    name: str, shape: Shape, sizes: Mapping[str, int], missing: list[str]
) -> list[int]:
    """Return `shape` as numbers, or raise an error that says which option would supply them."""
    dims = [d.substitute(dim, sizes) for dim in shape.dims or ()]
    dims[:1] = [1 if dim is None else dim for dim in dims[:1]]
    known = [dim for dim in dims if isinstance(dim, int) and dim >= 0]
    if shape.dims is not None and len(known) == len(dims):
        return known
    advice = " ".join(f"--size {size}=N" for size in missing) or f"--shape {name}=SIZES"
    raise InvalidArgumentError(
        f"the input {name!r} has shape {shape}; give {advice}, or --feed {name}=FILE.npy"
    )
