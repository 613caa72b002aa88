"""Seeded damage to ONNX files. Run it with a number of rounds to fuzz for longer than the tests."""

import functools
import random
import sys

import numpy as np
import onnx

import flowexec as fx
from support.onnx_models import Fed, floats, one_node, parsed

NUMBERS = [0, 1, -1, 2, 3, -7, 64, 1000, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})

CONTROL = """g (float[n, 4] x, bool flag) => (float[] y, float[] all) {
    h = local.Block<axis = 1>(x, w)
    y, all = Loop (two, flag, h) <body = b (int64 i, bool c, float[] v)
        => (bool d, float[] u, float[] item) {
        d = Not(c) item = ReduceMax(v)
        u = If (c) <then_branch = t () => (float[] p) { p = Relu(v) },
            else_branch = e () => (float[] q) { s = SplitToSequence(v) q = SequenceAt(s, i) }>
    }>
}
<domain: "local", opset_import: ["": 18]>
Block <axis> (a, b) => (c) { d = MatMul(a, b) c = Softmax<axis: int = @axis>(d) }"""
LAYERS = """g (float[n, 2, h, 6] x) => (float[] y, int64[] at) {
    a = Conv<pads = [1, 1, 1, 1], strides = [1, 2], group = 2>(x, w)
    b = Resize<mode = "linear">(a, , scales)
    c = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(b)
    d = Pad<mode = "reflect">(c, pads) e = Reshape(d, shape) f = Slice(e, one, shape, one)
    g, k = Split<axis = 1, num_outputs = 2>(e) y, at = TopK(k, one)
}"""


@functools.cache
def samples():
    layers = {"scales": np.float32([1, 1, 2, 2]), "pads": [0, 0, 1, 1] * 2, "shape": [0, -1]}
    return [
        parsed(CONTROL, w=floats(4, 300), two=2),
        parsed(LAYERS, w=floats(2, 1, 3, 3), one=[1], **layers),
        one_node("GRU", Fed(floats(3, 2, 2)), floats(1, 6, 2), floats(1, 6, 2), hidden_size=2)[0],
        one_node("Attention", *[Fed(floats(2, 2, 3, 4))] * 3, is_causal=1, opset=23)[0],
    ]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(item)


def _change_a_field(model, rng):
    fields = [(x, *pair) for x in _messages(model) for pair in x.ListFields()]
    message, field, value = rng.choice(fields)
    names = [
        name for x in _messages(model) for name in getattr(x, "output", ()) if type(name) is str
    ]
    is_list = not isinstance(value, str | bytes | int | float) and not hasattr(value, "ListFields")
    item = value[0] if is_list else value
    if field.message_type is not None or rng.random() < 0.2:
        value.pop(rng.randrange(len(value))) if is_list else message.ClearField(field.name)
        return
    if isinstance(item, bytes):
        number = np.int64(rng.choice(NUMBERS)).tobytes()
        start = rng.randrange(0, len(item) + 1, 8)
        other = item[:start] + number + item[start + 8 :]
    elif isinstance(item, str):
        other = rng.choice(OPS if field.name == "op_type" else [*names, ""])
    else:
        other = rng.choice(NUMBERS if field.cpp_type == field.CPPTYPE_INT64 else range(2))
        other = rng.randrange(30) if field.name in ("data_type", "elem_type") else other
    if is_list:
        value[rng.randrange(len(value))] = other
    else:
        setattr(message, field.name, other)


def damaged(model, seed):
    """Return the bytes of `model` with a few of its fields, or else of its bytes, changed."""
    rng = random.Random(seed)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    if rng.random() < 0.7:
        for _ in range(rng.randint(1, 2)):
            _change_a_field(copy, rng)
        return copy.SerializeToString()
    content = bytearray(copy.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content))
        content[start : start + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1]))
    return bytes(content)


def try_damaged(model, seed):
    """Return whether it was "loaded" or "refused". Anything but an OpError is raised."""
    try:
        fx.load_model(damaged(model, seed))
    except fx.OpError:
        return "refused"
    return "loaded"


if __name__ == "__main__":
    outcomes = [try_damaged(x, seed) for seed in range(int(sys.argv[1])) for x in samples()]
    print({outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
