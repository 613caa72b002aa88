"""Find the shapes of an ONNX model's outputs, as far as they can be trusted.

Nothing checks the output shapes that a model declares, which this module calls *claims*. Exporters
often leave wrong ones: the sizes of the example that was traced, or an input's name on a size that
differs. So ONNX Runtime infers the shapes afresh, from a copy of the model that has no weights and
only its inputs' shapes.

What it infers while the inputs' sizes are still names is *proven*. Such a proof seldom gets past a
Reshape, so the remaining claims are tested in *trials*, which give each name a number and so let
the arithmetic on shapes be folded. A claim is dropped if no trial confirms it, or if any
contradicts it. The model is never run.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim, named
from flowexec.core.types.shapes import Shape
from flowexec.formats.onnx.runtime.files import Model, parts

# A size in ONNX is an int, a name of any text, or None. A shape of unknown rank is None.
Size: TypeAlias = int | str | None
Sizes: TypeAlias = list[Size] | None
# A function that opens a session for a serialised model.
Loader: TypeAlias = Callable[[bytes], Any]

# Each trial is the size for the first name, and the increment for each next name. They try 1, which
# broadcasts and can be squeezed; odd sizes; and sizes that networks with strides accept.
_TRIALS = (1, 0), (3, 2), (32, 32)
# With more, the product of the trial sizes could overflow 64 bits.
_MOST_NAMES_TRIED = 8
_LARGEST_CONSTANT_BYTES = 1024
# Sizes that depend on the data get names, to show which outputs share them.
_COUNTED = {"NonZero": [False, True], "NonMaxSuppression": [True, False]}
_INT64 = 7


class _New(NamedTuple):
    """A dimension that the node introduces."""

    name: str


class _Trial(NamedTuple):
    """The sizes that were given for the inputs' names, and the output shapes that were inferred."""

    given: Mapping[Size, Size]
    outputs: list[Sizes]


def take_claims(model: Any) -> list[Sizes]:
    """Return the outputs' declared shapes, and remove those and the inner tensors' shapes from
    `model`.

    ONNX Runtime's optimiser would trust them, and could fold a Shape or fuse a Reshape wrongly.
    Subgraphs keep their shapes, since Loop and Scan do not run without them.
    """
    graph = model.graph
    claims = list(map(_declared, graph.output))
    for value in (*graph.output, *graph.value_info):
        _clear_shapes(value)
    return claims


def _clear_shapes(message: Any) -> None:
    for tensor in parts(message, "TensorType"):
        tensor.ClearField("shape")


class ShapeRule:
    """The shape function of a model's op. `inputs` names the inputs that a node has."""

    def __init__(
        self, model: Any, inputs: Sequence[str], claims: list[Sizes], load: Loader
    ) -> None:
        declared = {value.name: _declared(value) for value in model.graph.input}
        self._declared = {name: declared[name] for name in inputs}
        self._inputs = {
            name: sizes and [f"{name}[{i}]" if x is None else x for i, x in enumerate(sizes)]
            for name, sizes in self._declared.items()
        }
        self._outputs = _Evidence(model, self._inputs, claims, load).outputs()

    def __call__(self, c: InferenceContext) -> None:
        given: defaultdict[str, list[Dim]] = defaultdict(list)
        is_as_declared = True
        for index, (name, sizes) in enumerate(self._inputs.items()):
            shape = c.input(index)
            if sizes == []:  # ONNX Runtime takes any rank here, and some exporters mean that.
                is_as_declared &= shape.rank == 0
            elif sizes is not None:
                self._check(name, shape)
                for size, dim in zip(sizes, shape.with_rank(len(sizes)), strict=True):
                    if isinstance(size, str):
                        given[size].append(dim)
        # Nothing forces axes of the same name to be equal, so a name is used only if they are.
        equal = {
            name: first
            for name, (first, *others) in given.items()
            if all(dim is not None and dim == first for dim in others)
        }
        seen: set[_New] = set()

        def dim_for(size: Size | _New) -> Dim:
            if not isinstance(size, _New):
                return equal.get(size) if isinstance(size, str) else size
            if size in seen and len(equal) < len(given):
                return None
            seen.add(size)
            return named(f"{c._node_name}.{size.name}")

        for index, output in enumerate(self._outputs if is_as_declared else ()):
            c.set_output(index, None if output is None else list(map(dim_for, output)))

    def _check(self, name: str, shape: Shape) -> None:
        sizes = self._declared[name] or []
        try:
            shape.merge([x if isinstance(x, int) else None for x in sizes])
        except InvalidArgumentError:
            wanted = ", ".join("?" if x is None else str(x) for x in sizes)
            raise InvalidArgumentError(
                f"input {name!r} has shape {shape} but must be [{wanted}]"
            ) from None


class _Evidence:
    """The results of the proof and the trials for one model."""

    def __init__(
        self, model: Any, inputs: Mapping[str, Sizes], claims: list[Sizes], load: Loader
    ) -> None:
        self._inputs, self._claims, self._load = inputs, claims, load
        self._bare = _bare_copy(model, inputs)
        sizes = [x for shape in inputs.values() for x in shape or ()]
        self._names = list(dict.fromkeys(x for x in sizes if isinstance(x, str)))
        self._proven = self._infer({name: name for name in self._names}).outputs
        self._trials: list[_Trial] = []
        if self._proven != self._claims and len(self._names) <= _MOST_NAMES_TRIED:
            self._trials = [
                self._infer({name: first + step * i for i, name in enumerate(self._names)})
                for first, step in (_TRIALS if self._names else _TRIALS[:1])
            ]
        self._new: dict[object, _New] = {}

    def outputs(self) -> list[list[Size | _New] | None]:
        return [self._output(index) for index in range(len(self._claims))]

    def _output(self, index: int) -> list[Size | _New] | None:
        claim, proven = self._claims[index], self._proven[index]
        tried = [(x.given, sizes) for x in self._trials if (sizes := x.outputs[index]) is not None]
        if proven is None:
            if claim is None or {len(sizes) for _, sizes in tried} != {len(claim)}:
                return None
            proven = [None] * len(claim)
        if claim is None or len(claim) != len(proven):
            claim = [None] * len(proven)
        tried = [(given, sizes) for given, sizes in tried if len(sizes) == len(proven)]
        return [
            self._size(claim[axis], proven[axis], [(given, sizes[axis]) for given, sizes in tried])
            for axis in range(len(proven))
        ]

    def _size(
        self, claim: Size, proven: Size, tried: list[tuple[Mapping[Size, Size], Size]]
    ) -> Size | _New:
        """Return one size of an output: the proven size, a confirmed claim, a new dimension or
        None.
        """
        if isinstance(proven, int) or proven in self._names:
            return proven
        found = [(given, size) for given, size in tried if isinstance(size, int)]
        is_informative = any(set(given.values()) != {1} for given, _ in found)
        if isinstance(claim, str) and claim not in self._names:
            evidence = proven or (tuple(size for _, size in tried) if is_informative else object())
            return self._new_dimension(claim, evidence)
        agrees = all(size == given.get(claim, claim) for given, size in found)
        return claim if is_informative and agrees else None

    def _new_dimension(self, text: str, evidence: object) -> _New:
        """Return the dimension for the claimed name `text`. Axes share it only if their `evidence`
        is equal.
        """
        if (text, evidence) not in self._new:
            name = stem = re.sub(r"\W+", "_", text).strip("_") or "size"
            count = 1
            while _New(name) in self._new.values():
                name = f"{stem}_{(count := count + 1)}"
            self._new[text, evidence] = _New(name)
        return self._new[text, evidence]

    def _infer(self, given: Mapping[Size, Size]) -> _Trial:
        """Infer the outputs' shapes, with the `given` size for each name in the inputs' shapes."""
        model, count = Model.FromString(self._bare), len(self._claims)
        for value in model.graph.input:
            if (sizes := self._inputs.get(value.name)) is not None:
                _set_shape(value, [given[x] if isinstance(x, str) else x for x in sizes])
        try:
            shapes = [x.shape for x in self._load(model.SerializeToString()).get_outputs()]
        except OpError:  # The model does not take these sizes.
            return _Trial(given, [None] * count)
        pairs = zip(shapes[:count], shapes[count:], strict=True)
        return _Trial(given, [_checked(x) if rank == [len(x)] else None for x, rank in pairs])


def _checked(sizes: list[Size]) -> Sizes:
    return [None if isinstance(x, int) and x < 0 else x for x in sizes]


def _declared(value: Any) -> Sizes:
    if not (tensor := value.type.tensor_type).HasField("shape"):
        return None
    dims = tensor.shape.dim
    return _checked([x.dim_value if x.HasField("dim_value") else x.dim_param or None for x in dims])


def _set_shape(value: Any, sizes: Sequence[Size]) -> None:
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    for size in sizes:
        shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})


def _bare_copy(model: Any, inputs: Mapping[str, Sizes]) -> bytes:
    """Return `model` serialised with no shapes, and with its weights as inputs. This destroys
    `model`.
    """
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)  # From version 4, a weight need not be an input.
    _remove(graph.input, lambda value: value.name not in inputs)
    _clear_shapes(model)
    for weight in _remove(graph.initializer, _is_weight):
        _add_value(graph.input, weight.name, weight.data_type, weight.dims)
    counted = {x.output[0]: _COUNTED[x.op_type] for x in graph.node if x.op_type in _COUNTED}
    _remove(graph.value_info, lambda value: value.name in counted)
    outputs = {value.name: value for value in graph.output}
    for name, axes in counted.items():
        sizes = [f"count of {name}" if is_counted else None for is_counted in axes]
        if name in outputs:
            _set_shape(outputs[name], sizes)
        else:
            _add_value(graph.value_info, name, _INT64, sizes)
    # ONNX Runtime shows a scalar and an unknown rank alike. The length of a Shape tells them apart.
    for index, name in enumerate([value.name for value in graph.output]):
        graph.node.add(op_type="Shape", input=[name], output=[f"shape of output {index}"])
        graph.output.add(name=f"shape of output {index}")
    return bytes(model.SerializeToString())


def _is_weight(tensor: Any) -> bool:
    return bool(tensor.data_location or tensor.ByteSize() > _LARGEST_CONSTANT_BYTES)


def _remove(items: Any, is_unwanted: Callable[[Any], bool]) -> list[Any]:
    return [items.pop(i) for i in reversed(range(len(items))) if is_unwanted(items[i])]


def _add_value(values: Any, name: str, dtype: int, sizes: Sequence[Size]) -> None:
    _set_shape(values.add(name=name, type={"tensor_type": {"elem_type": dtype}}), sizes)
