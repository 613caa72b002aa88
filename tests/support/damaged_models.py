"""Loading SavedModels that have been damaged at random. Run it for a longer trial than CI's:

PYTHONPATH=tests python -m support.damaged_models FIRST_SEED COUNT
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import flowexec as fx
from flowexec.formats.graph_def.schema import message
from flowexec.formats.saved_model import importing
from flowexec.formats.saved_model.sorted_table import read_table
from support.graph_defs import FLOAT, const, func, function, node, old_loop, placeholder
from support.saved_models import (
    STRING,
    embedder,
    meta_graph,
    model_files,
    restoring,
    signature,
    sorted_table,
    variable,
    write,
)

_INDEX = "variables/variables.index"
_NUMBERS = [-(2**31), -2, -1, 0, 1, 2, 3, 7, 9, 20, 64, 2**31 - 1]
_OPS = [*sorted(importing.HANDLED_OPS), "Case", "Const", "Fill", "Identity", "If", "Merge", "While"]


def _stateful():
    """A model with slices, strings, both kinds of loop, and writes to both kinds of variable."""
    body = node("w/less", "Less", "w/0", "w/const1"), node("w/r", "ReadVariableOp", "w/const0")
    meta = meta_graph(
        placeholder("x", FLOAT),
        *[variable("a", 4, 2), variable("b"), variable("s", 2, dtype=STRING)],
        variable("c", op="VariableV2"),
        const("one", 1.0),
        node("d", "PlaceholderWithDefault", "one", dtype=FLOAT, shape="shape { }"),
        old_loop("w", ["x"], "w/less", ["w/r"], *body, constants=["b", "d"]),
        node("loop", "While", "b", "w/out0", cond=func("test"), body=func("step")),
        node("count", "AssignAdd", "c", "loop:1"),
        *[node(f"{x}/read", "ReadVariableOp", x, "^count") for x in "as"],
        function("test", "vx", {"go": "x"}),
        function("step", "vx", {"v": "v", "x": "x"}, node("set", "AssignVariableOp", "v", "x")),
        restoring(*"absc", parts=["4 2 -:-", "", "", ""]),
        signature({"x": "x:0", "d": "d:0"}, {"a": "a/read:0", "s": "s/read:0", "c": "c:0"}),
    )
    rows, one = np.ones((2, 2), "float32"), np.float32(1)
    variables = {"a": [rows, rows], "b": one, "c": one, "s": np.array([b"a", b"bc"], object)}
    return model_files(meta, variables=variables, shards=2)


MODELS = [embedder(), embedder(compress=True, as_text=True), _stateful()]


def _damaged_bytes(content, rng):
    content, at = bytearray(content), rng.randrange(len(content) or 1)
    kind = rng.randrange(4)
    new = [b"", rng.randbytes(1), b"\xff" * 9, content[rng.randrange(at + 1) :][:20]][kind]
    content[at : len(content) if kind == 0 else at + rng.randrange(3)] = new
    return bytes(content)


def _places(proto):
    """Yield each message within `proto`, with a field that it has."""
    for field, value in proto.ListFields():
        yield proto, field
        if field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            is_one = hasattr(value, "ListFields")
            for inner in (
                [value] if is_one else [value[x] for x in sorted(value)] if is_map else value
            ):
                yield from _places(inner) if hasattr(inner, "ListFields") else ()


def _damaged_message(kind, content, rng):
    """Change fields, so that the damage gets past the parser."""
    (proto := message(kind)).ParseFromString(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        if not (places := list(_places(proto))):
            break
        names = [getattr(x, "name") for x, field in places if field.name == "name"] or [""]  # noqa: B009
        owner, field = rng.choice(places)
        value, name = getattr(owner, field.name), rng.choice(["", "^"]) + rng.choice(names)
        if field.name == "op":
            owner.op = rng.choice(_OPS)
        elif field.name == "input":
            value[rng.randrange(len(value))] = name + rng.choice(["", "", ":1", ":output:0"])
        elif type(value) is int:
            is_unsigned = field.name == "crc32c"
            setattr(
                owner, field.name, rng.choice([x for x in _NUMBERS if x >= 0 or not is_unsigned])
            )
        elif type(value) is str:
            setattr(owner, field.name, name)
        else:
            owner.ClearField(field.name)
    return proto.SerializeToString(deterministic=True)


def load_damaged(folder, seed):
    """Return what came of one damaged model. Any error but an `OpError` is raised."""
    rng = random.Random(seed)
    files = dict(rng.choice(MODELS))
    name = rng.choice([*files, _INDEX, *[x for x in files if x.startswith("saved_model")] * 4])
    if name == "saved_model.pb" and rng.random() < 0.8:
        files[name] = _damaged_message("SavedModel", files[name], rng)
    elif name == _INDEX and rng.random() < 0.8:  # Its checksums are made to match.
        key = rng.choice(list(entries := read_table(files[name])))
        entries[key] = _damaged_message("BundleEntry" if key else "BundleHeader", entries[key], rng)
        files[name] = sorted_table(entries)
    else:
        files[name] = _damaged_bytes(files[name], rng)
    try:
        fx.load_model(write(folder, files))
    except fx.OpError as error:
        return type(error).__name__
    finally:
        for name in files:
            (folder / name).unlink()
    return "loaded"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as temporary:
        print(Counter(load_damaged(Path(temporary), x) for x in range(first, first + count)))
