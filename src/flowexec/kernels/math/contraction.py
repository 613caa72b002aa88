"""Define Einsum, which turns all the sums over two operands into one matrix product."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import product
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import NUMBERS, Array
from flowexec.core.types.shapes import SCALAR, Shape, broadcast
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import in_common_dtype
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.accumulating import wide_sum
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.math.linalg import product_cost, stacked_product

# Each axis has a label: a letter, or under an ellipsis a number that counts from its end (-2, -1).
_Labels: TypeAlias = list[str | int]


@functools.lru_cache(maxsize=256)
def _parse(equation: str | bytes, count: int) -> tuple[tuple[str, ...], str]:
    """Return the terms of the inputs and of the output, with each ellipsis written as one dot."""
    text = equation if isinstance(equation, str) else equation.decode("latin-1")
    if text.count("->") != 1:
        raise InvalidArgumentError(f"the equation {text!r} must have one '->'")
    left, output = text.split("->")
    *inputs, output = terms = [*left.split(","), output]
    if len(inputs) != count:
        raise InvalidArgumentError(f"{text!r} is for {len(inputs)} inputs, but there are {count}")
    for term in terms:
        if "." in term.replace("...", "", 1):
            raise InvalidArgumentError(f"the dots in {term!r} must be one ellipsis")
    if strays := sorted(set(output) - set("".join(inputs)) - {"."}):
        raise InvalidArgumentError(f"the output label {strays[0]!r} is in no input of {text!r}")
    return tuple(term.replace("...", ".") for term in inputs), output.replace("...", ".")


def _labels(term: str, rank: int) -> _Labels:
    head, dot, tail = term.partition(".")
    spare = rank - len(head) - len(tail)
    if spare < 0 or (spare and not dot):
        raise InvalidArgumentError(
            f"the labels {term.replace('.', '...')!r} do not fit rank {rank}"
        )
    return [*head, *range(-spare, 0), *tail]


def axis_labels(equation: str | bytes, ranks: Sequence[int]) -> tuple[list[_Labels], _Labels]:
    """Return the labels of each input's axes, and those of the output's."""
    terms, output = _parse(equation, len(ranks))
    inputs = list(map(_labels, terms, ranks))
    spare = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    return inputs, _labels(output, len(output.replace(".", "")) + spare)


def _result_shape(terms: Sequence[str], output: str, shapes: Sequence[Shape]) -> Shape:
    sizes: dict[str, Dim] = {}
    middle = SCALAR  # This is the shape that the ellipsis stands for.
    for term, shape in zip(terms, shapes, strict=True):
        if shape.dims is None:
            middle = shape if "." in term else middle
            continue
        axes = list(zip(_labels(term, len(shape)), shape, strict=True))
        own_middle = Shape([size for label, size in axes if isinstance(label, int)])
        if own_middle.rank and "." not in output:
            raise InvalidArgumentError(f"... stands for {own_middle}, so the output needs one too")
        middle = broadcast(middle, own_middle)
        for label, size in axes:
            if isinstance(label, str):
                if d.provably_differ(known := sizes.get(label), size):
                    raise InvalidArgumentError(f"the label {label!r} is both {known} and {size}")
                sizes[label] = d.most_precise(known, size)
    head, dot, tail = output.partition(".")
    if dot and middle.dims is None:
        return middle
    return Shape([*map(sizes.get, head), *(middle if dot else ()), *map(sizes.get, tail)])


def _einsum_shape(c: InferenceContext) -> None:
    if c.num_inputs > 2:
        raise InvalidArgumentError("the op takes one or two inputs; fx.einsum takes more")
    terms, output = _parse(c.get_attr("equation"), c.num_inputs)
    c.set_output(0, _result_shape(terms, output, list(map(c.input, range(c.num_inputs)))))


def _diagonal(xp: ModuleType, x: Array, labels: _Labels) -> tuple[Array, _Labels]:
    """Return a view of `x` along the diagonals of its repeated labels, and the view's labels."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        x = xp.einsum(x, list(map(distinct.index, labels)), list(range(len(distinct))))
    return x, distinct


def _summed(xp: ModuleType, x: Array, labels: _Labels, needed: _Labels) -> tuple[Array, _Labels]:
    """Sum `x` over the labels that are not `needed`, and return the sum and its labels."""
    x, labels = _diagonal(xp, x, labels)
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in needed):
        x = xp.asarray(wide_sum(xp, x, axes, False)).astype(x.dtype, copy=False)
    return x, [label for label in labels if label in needed]


def _contracted(
    xp: ModuleType, x: Array, x_labels: _Labels, y: Array, y_labels: _Labels, output: _Labels
) -> tuple[Array, _Labels]:
    """Multiply two operands as stacks of matrices, and return the product and its labels."""
    batch = [label for label in x_labels if label in y_labels and label in output]
    inner = [label for label in x_labels if label not in output]
    rows = [label for label in x_labels if label not in y_labels]
    columns = [label for label in y_labels if label not in x_labels]
    sizes = dict(zip(x_labels + y_labels, x.shape + y.shape, strict=True))

    def matrices(array: Array, labels: _Labels, *sides: _Labels) -> Array:
        array = array.transpose([labels.index(label) for label in itertools.chain(batch, *sides)])
        merged = [math.prod([sizes[label] for label in side]) for side in sides]
        return array.reshape(*array.shape[: len(batch)], *merged)

    x, y = matrices(x, x_labels, rows, inner), matrices(y, y_labels, inner, columns)
    result = stacked_product(xp, x, y) if inner else x * y
    shape = [*result.shape[:-2], *[sizes[label] for label in rows + columns]]
    return result.reshape(shape), batch + rows + columns


def _lower(site: Site, *sides: AbstractArray) -> AbstractArray:
    """Lower a product of two operands that takes no diagonal, and sums within neither operand."""
    inputs, output = axis_labels(site.attrs["equation"], [x.ndim for x in sides])
    counts = Counter(itertools.chain(*inputs, output))
    if (
        len(sides) != 2
        or any(len(set(x)) < len(x) for x in (*inputs, output))
        or 1 in counts.values()
    ):
        raise Unsupported
    tape, (left, right) = site.tape, inputs
    sizes: dict[str | int, Int] = {}
    for label, size in zip(left + right, sides[0].shape + sides[1].shape, strict=True):
        combine = tape.merge if isinstance(label, str) else tape.broadcast_shapes
        [sizes[label]] = combine([sizes.get(label, size)], [size])
    batch = [label for label in output if counts[label] == 3]
    rows = [label for label in output if label not in right]
    columns = [label for label in output if label not in left]
    if not (inner := [label for label in left if label not in output]):
        raise Unsupported

    def arranged(x: AbstractArray, labels: _Labels, *groups: _Labels) -> AbstractArray:
        order = [*batch, *itertools.chain(*groups)]
        x = tape.broadcast_to(
            x.transpose(list(map(labels.index, order))), [sizes[i] for i in order]
        )
        merged = [product(sizes[label] for label in group) for group in groups]
        return tape.reshape(x, [*x.shape[: len(batch)], *merged])

    a, b = arranged(sides[0], left, rows, inner), arranged(sides[1], right, inner, columns)
    order = batch + rows + columns
    result = tape.reshape(tape.multiply(tape.factor(a), b), [sizes[label] for label in order])
    return result.transpose(list(map(order.index, output)))


@builtin(
    "Einsum",
    inputs=["inputs: N * T"],
    outputs=["output: T"],
    attrs=["equation: string", "N: int >= 1", type_attr("T", NUMBERS)],
    shape_fn=_einsum_shape,
    lowering=Lowering(_lower, "sum"),
    cost=product_cost,
)
def _einsum(*inputs: Array, xp: ModuleType, equation: str | bytes) -> Any:
    terms, result_term = _parse(equation, len(inputs))
    shape = _result_shape(terms, result_term, [Shape(x.shape) for x in inputs]).as_list()
    output = _labels(result_term, len(shape))
    labels = [_labels(term, x.ndim) for term, x in zip(terms, inputs, strict=True)]
    if len(inputs) == 1:
        result, order = _summed(xp, widened(inputs[0]), labels[0], output)
    else:
        first = _summed(xp, widened(inputs[0]), labels[0], output + labels[1])
        second = _summed(xp, widened(inputs[1]), labels[1], output + labels[0])
        result, order = _contracted(xp, *first, *second, output)
    result = result.transpose([order.index(label) for label in dict.fromkeys(output)])
    if result.ndim == len(output):
        return result.astype(inputs[0].dtype, copy=len(inputs) == 1)
    spread = xp.zeros(shape, inputs[0].dtype)  # A label that the output repeats is a diagonal.
    _diagonal(xp, spread, output)[0][...] = result
    return spread


def _implied_output(inputs: str) -> str:
    """Return the output term that NumPy implies: any ellipsis, then the sorted labels used once."""
    counts = Counter(inputs.replace(",", "").replace(".", ""))
    return "..." * ("." in inputs) + "".join(sorted(x for x in counts if counts[x] == 1))


def einsum(equation: str, *operands: TensorLike, name: str | None = None) -> Tensor:
    """Sum products of the operands in Einstein's notation, as in `einsum("bij,bjk->bik", x, y)`.

    Operands are combined from left to right. Only the axes under `...` broadcast.
    """
    with all_or_nothing("Einsum", name, *operands):
        if not isinstance(equation, str):
            raise InvalidArgumentError(f"the equation comes first, and is text, not {equation!r}")
        equation = equation.replace(" ", "")
        if "->" not in equation:
            equation += f"->{_implied_output(equation)}"
        terms, output = _parse(equation, len(operands))
        if len(operands) > 2:
            operands = tuple(in_common_dtype(*operands))
        first, term = operands[0], terms[0]
        for index in range(1, len(operands) - 1):
            later = "".join([".", *terms[index + 1 :], output])
            kept = "".join(x for x in dict.fromkeys(term + terms[index]) if x in later)
            step = f"{term},{terms[index]}->{kept}".replace(".", "...")
            first, term = add_node("Einsum", [first, operands[index]], equation=step), kept
        if len(operands) > 2:
            equation = f"{term},{terms[-1]}->{output}".replace(".", "...")
            operands = first, operands[-1]
        return add_node("Einsum", operands, equation=equation, name=name)
