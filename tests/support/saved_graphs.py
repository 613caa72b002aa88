"""A graph with one of each thing that the format of saved graphs can hold."""

import numpy as np

import flowexec as fx
from flowexec.core.types.dtypes import ALL, as_dtype
from support.graph_defs import RUNNING_SUMS, const, node, text_graph

NUMERIC_DTYPES = sorted(ALL - {"object"})
# The flowexec ops that TensorFlow lacks.
OWN_OPS = {"Batched", "MapRows", "TestAsyncIdentity"} | {
    f"Variable{verb}" for verb in ("Add", "Assign", "Cell", "Read")
}
PLAIN_VALUES = {
    "a": (1, b"\xff", "\ud800", True),
    2: [None, 2**70, -0.0, float("inf"), 1 - 0.1j, np.int8(3), np.dtype("f2")],
    (): [np.eye(2, 3), np.array(["é", b"e"], object), fx.Shape([2, None, "2*n*m+k+1"])],
}
# By attr: its kind, and a value. Those with `exact` in their names are beyond a GraphDef.
TYPED_ATTRS = {
    "text": ("string", "é"),
    "exact_bytes": ("string", b"e"),
    "size": ("int", -5),
    "exact_size": ("int", 2**64),
    "rate": ("float", 0.5),
    "exact_rate": ("float", 0.1),
    "flag": ("bool", True),
    "kind": ("type", np.dtype("uint8")),
    "dims": ("shape", fx.Shape([3, None])),
    "any_dims": ("shape", fx.Shape(None)),
    "exact_dims": ("shape", fx.Shape(["n"])),
    "table": ("tensor", np.int16([[1], [2]])),
    "nothing": ("list(int)", []),
    "texts": ("list(string)", ["a", ""]),
    "sizes": ("list(int)", [1, 2]),
    "rates": ("list(float)", [0.5]),
    "flags": ("list(bool)", [True, False]),
    "kinds": ("list(type)", [np.dtype("bool"), np.dtype("object")]),
    "shapes": ("list(shape)", [fx.Shape([]), fx.Shape([1])]),
    "exact_tables": ("list(tensor)", [np.float32([1])]),
}

typed = fx.register_op("SavedTyped", attrs=[f"{x}: {kind}" for x, (kind, _) in TYPED_ATTRS.items()])


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"], name="SavedScale")
async def scale(x, *, factor: float = 1.0, options=None):
    return x * factor


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
def named_by_its_module(x):
    return x + 1


def everything():
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", "2*k"], name="x")
        _add_control_flow(graph, x)
        _add_own_ops(x)
        _add_values()
        positive = x[x > 0]
        fx.ensure_shape(positive, positive.shape, name="positive")
        fx.random_uniform([2], seed=5, name="noise")
        with fx.device("GPU:1"):
            fx.negative(x, name="far")
        with fx.device("CPU"):
            fx.negative(x, name="near")
        fx.import_graph_def(RUNNING_SUMS, prefix="sums")
        odd = node("odd", "Strange", "c", k="i: 3")
        fx.import_graph_def(text_graph(const("c", 1), odd, node("past_odd", "Neg", "odd:1")))
    return graph


def _add_control_flow(graph, x):
    flag = fx.placeholder_with_default(True, [], name="the flag: ^é%41")
    rows = fx.map_fn(lambda row: scale(row, factor=0.1), x, 3, name="rows")
    with graph.control_dependencies([fx.assert_that(flag | True, "text", name="^check")]):
        chosen = fx.cond(flag, lambda: rows * 2, lambda: -rows, name="choice")
    axis = fx.constant(0)  # The body's shapes rely on the value of this captured tensor.

    def grow(i, acc):
        return i + 1, fx.concat([acc, fx.cond(i > 0, lambda: x, lambda: chosen)], axis)

    _, grown = fx.while_loop(lambda i, acc: i < 2, grow, (0, x), ([], ["rows", "2*k"]))
    fx.identity(grown, name="grown")

    def later_outputs():
        return fx.unstack(fx.top_k([5, 7, 6], 2)[1])[1]

    fx.identity(fx.cond(flag, lambda: -1, later_outputs), name="runner_up")
    fx.cond(flag, lambda: fx.assert_that(False, "an effect"), lambda: None, name="guard")


def _add_own_ops(x):
    """Each is in a subgraph too, where a file refers to outputs by the names of arguments."""
    count = fx.Variable(5, name="count")

    def in_a_subgraph():
        inner = fx.Variable(0)
        total = count.assign_add(inner.assign(inner.read() + 2))
        doubled = fx.batched(lambda x: x * 2, [words], 7, 0.001, pad={"width": -1}, name="joined")
        return named_by_its_module(fx.async_identity(total)), fx.map_fn(fx.negative, doubled)

    words = fx.placeholder("int32", ["lines", "width"], name="words")
    total, doubled = fx.cond(x[0, 0] > 0, in_a_subgraph, lambda: (0, words), name="own")
    fx.identity(total, name="total")
    fx.identity(doubled, name="doubled")


def _add_values():
    for dtype in NUMERIC_DTYPES:
        fx.constant(np.array([[0], [1]]).astype(as_dtype(dtype)), name=dtype)
    fx.constant(np.array(["é", b"\xff", ""], object), name="mixed")
    fx.constant(np.array([["é"]], object), name="text")
    fx.constant(np.array(b"e", object), name="bytes")
    scale([1.0], options=PLAIN_VALUES, name="plain")
    typed(**{attr: value for attr, (_, value) in TYPED_ATTRS.items()}, name="typed")
