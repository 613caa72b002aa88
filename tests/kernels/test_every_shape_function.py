"""The shape function and the value function of every built-in op, against real runs.

A trial draws sizes for a case, and first runs it with every input fed and no size declared, so that
the kernels alone say what comes of it. It then builds the case with sizes declared in one of the
`STYLES`, and compares all that inference states with the run.
"""

import functools
import itertools
import random
import re

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from support.shape_cases import CASES, VALUE_CASES, Data, Sizes

SIZES = [0, 0, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8]
NAMES = dict(zip("abcdef", "mnpqrs", strict=True))
# What may be declared for a letter, where {} is a name of its own. A number is its real size.
STYLES = {
    "names": ["{}"],
    "shared names": ["m", "n", "{}"],
    "expressions": ["2*{}", "{}+1", "{}//2", "{}%3", "max({}-1, 0)", "min({}, m)", "m", "number"],
    "unknown sizes": ["?", "?", "{}", "number"],
    "fed sizes": ["{}", "number"],
}
ROUNDS = 4
# A draw that the kernel refuses is drawn again, up to this many times.
ATTEMPTS = 200

DEPEND_ON_DATA = {
    "fx.CTCGreedyDecoder",
    *("DynamicPartition", "DynamicStitch", "ParallelDynamicStitch", "ListDiff"),
    *("SegmentMax", "SegmentMean", "SegmentMin", "SegmentProd", "SegmentSum"),
    *(f"NonMaxSuppression{version}" for version in ("", "V2", "V3", "V4")),
    *("Unique", "UniqueWithCounts", "Where"),
    *("fx.SplitText", "fx.Tokenize", "fx.UniqueRows"),
    *(f"fx.{op}" for op in ("DecodeRaw", "ParseExample", "ParseExampleV2", "ParseSingleExample")),
    *(f"fx.String{op}" for op in ("NGrams", "Split", "SplitV2")),
    *(f"fx.Unicode{op}" for op in ("Decode", "DecodeWithOffsets")),
    *(f"fx.Ragged{op}" for op in ("Cross", "Gather", "Range")),
    *(f"fx.Sparse{op}" for op in ("Cross", "FillEmptyRows", "Slice")),
    *(f"fx.SparseSegment{kind}" for kind in ("Mean", "SqrtN", "Sum")),
}
TESTED_ELSEWHERE = {
    *("Const", "Placeholder", "PlaceholderWithDefault"),  # Their shapes are attrs.
    "fx.StatelessRandomGetAlg",  # It has no input.
    "Assert",  # It has no output.
    *("Batched", "fx.Guarded", "If", "MapRows", "While"),  # They take subgraphs.
    *("VariableAdd", "VariableAssign", "VariableCell", "VariableRead"),  # They need a variable.
}


def test_every_op_with_a_shape_function_has_a_case():
    ops = {name for name, op in REGISTRY.ops.items() if op.module is None and op.shape_fn}
    on_lists = {name for name in ops if "TensorList" in name}
    assert ops - on_lists - TESTED_ELSEWHERE == {case.op for case in CASES if case.op}, (
        "give each new op a row of `_TABLE` in tests/support/shape_cases.py"
    )


@functools.cache
def compiled(text):
    return compile(text, "<size>", "eval")


def real_input(spec, letters, rng):
    if isinstance(spec, Sizes):
        return np.array(eval(compiled(spec.value), dict(letters)), spec.dtype)
    if not isinstance(spec, Data):
        return np.array(spec, "int32" if np.asarray(spec).dtype == "int64" else None)
    shape = eval(compiled(f"[{spec.shape}]"), dict(letters))
    values = rng.integers(0, 2, shape) if spec.fill is None else np.full(shape, spec.fill)
    return np.asarray(values, spec.dtype)


def outputs_of(case, inputs):
    outputs = case.build(*inputs)
    return [outputs] if isinstance(outputs, fx.Tensor) else list(outputs)


class Trial:
    """One draw of sizes, and of how they are declared."""

    def __init__(self, case, style, rng):
        self.case, self.style = case, style
        self.sizes = {name: rng.choice(SIZES) for name in NAMES.values()}
        self.declared, self.letters = {}, {}
        for letter, name in NAMES.items():
            text = rng.choice(STYLES[style]).format(name)
            self.declared[letter] = str(self.sizes[name]) if text == "number" else text
            self.letters[letter] = self.evaluate(name if text in ("?", "number") else text)
        self.feeds = {}

    def evaluate(self, text):
        return eval(compiled(text.replace("y.", "y_")), dict(self.sizes))

    def fed(self, array, shape):
        tensor = fx.placeholder(array.dtype, shape)
        self.feeds[tensor] = array
        return tensor

    def spelt(self, size):
        text = re.sub(r"\b[a-f]\b", lambda letter: f"({self.declared[letter[0]]})", size)
        return None if "?" in text else text

    def measured(self, letter):
        """A letter's size as a tensor, which is read from the shape of an input."""
        return fx.size(self.fed(np.zeros(self.letters[letter]), [self.spelt(letter)]))

    def tensor(self, spec, array):
        if isinstance(spec, Data):
            return self.fed(array, list(map(self.spelt, d.split_list(spec.shape))))
        if not isinstance(spec, Sizes):
            return fx.constant(array)
        if self.style == "fed sizes":
            return self.fed(array, array.shape)
        letters = {x: self.measured(x) for x in sorted(set(re.findall(r"\b[a-f]\b", spec.value)))}
        value = eval(compiled(spec.value), {"min": fx.minimum, "max": fx.maximum, **letters})
        return fx.cast(packed(value), spec.dtype)

    def check(self, dims, reals):
        """Hold each of `dims` to its real size: as it prints, or as tracked if that is `?`."""
        for dim, real in zip(dims, reals, strict=True):
            if isinstance(dim, d.Symbolic) and dim.name:  # It may be new: a size of the data.
                self.sizes.setdefault(dim.name, real)
                self.sizes.setdefault(dim.name.replace("y.", "y_"), real)
        for dim, real in zip(dims, reals, strict=True):
            if isinstance(dim, d.Symbolic) and any(".size" in x for x in dim.names - {*self.sizes}):
                continue  # A long expression got a name, which no checked tensor has for a size.
            if d.is_unknown(dim) or not re.fullmatch(r"([^.]|\by\.)*", str(dim)):
                assert d.substitute(dim, self.sizes) in (None, real), self
            else:
                assert self.evaluate(str(dim)) == real, self

    def check_tensor(self, tensor, real):
        facts = tensor._facts.tracked or tensor._facts
        if facts.shape:
            self.check(facts.shape.dims, real.shape)
        if facts.value is not None:
            self.check(facts.value.ravel().tolist(), real.ravel().tolist())

    def __repr__(self):
        return f"{self.declared} with {self.sizes} in\n{next(iter(self.feeds)).graph.summary()}"


def packed(value):
    if isinstance(value, list):
        return fx.stack(list(map(packed, value)))
    return value if isinstance(value, fx.Tensor) else fx.constant(value)


def runnable_trials(case, rounds, seed):
    """Yield trials, each with its inputs and the results of its kernels."""
    rng, numbers = random.Random(seed), np.random.default_rng(0)
    example = [real_input(spec, dict.fromkeys(NAMES, 4), numbers) for spec in case.inputs]
    with fx.Graph() as graph:
        # A builder needs ranks.
        inputs = [fx.placeholder(x.dtype, None if case.op else [None] * x.ndim) for x in example]
        outputs = outputs_of(case, inputs)
    with fx.Session(graph, optimize=False) as session:
        for _, style in itertools.product(range(rounds), STYLES):
            for _ in range(ATTEMPTS):
                trial = Trial(case, style, rng)
                try:
                    arrays = [real_input(spec, trial.letters, numbers) for spec in case.inputs]
                    results = session.run(outputs, dict(zip(inputs, arrays, strict=True)))
                except (ValueError, fx.InvalidArgumentError):  # ValueError is a negative size.
                    continue
                yield trial, arrays, results
                break
            else:
                pytest.fail(f"no draw of {style} could run")


def checked_outputs(case, rounds, seed):
    """Yield each output of each trial, once it has been found sound."""
    for trial, arrays, results in runnable_trials(case, rounds, seed):
        with fx.Graph() as graph:
            outputs = outputs_of(case, list(map(trial.tensor, case.inputs, arrays)))
        if any(node.op == "Reshape" for node in graph.nodes):
            # Beside a 0, any size would do for a -1, and the kernel picks the one inferred.
            with fx.Session(graph, optimize=False) as session:
                results = session.run(outputs, trial.feeds)
        for tensor, real in [*trial.feeds.items(), *zip(outputs, results, strict=True)]:
            trial.check_tensor(tensor, real)
        yield from ((trial, output) for output in outputs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_a_shape_holds_in_the_run_and_is_exact(case):
    for trial, output in checked_outputs(case, ROUNDS, case.label):
        if trial.style not in ("unknown sizes", "fed sizes"):
            assert output.shape, trial
            assert None not in output.shape, trial
        if trial.style in ("names", "shared names"):
            assert case.op in DEPEND_ON_DATA or output.shape.names <= {*NAMES.values()}, trial


@pytest.mark.parametrize("case", VALUE_CASES, ids=lambda case: case.label)
def test_arithmetic_on_sizes_holds_in_the_run_and_is_exact(case):
    for trial, output in checked_outputs(case, ROUNDS, case.label):
        if trial.style == "names":
            assert output._facts.value is not None, trial
            assert None not in output._facts.value.ravel().tolist(), trial
