import gzip
import io
import pickle
import random
import re
import tracemalloc
import zipfile

import pytest

import flowexec as fx
from flowexec.formats.graph_def import envelope
from flowexec.formats.graph_def.schema import message
from support.graph_defs import (
    BOOL,
    DOUBLING,
    RUNNING_SUMS,
    binary,
    const,
    func,
    function,
    node,
    placeholder,
    tensor,
    text_graph,
)

GRAPH = {"node": [{"name": "x", "op": "NoOp"}]}


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return buffer.getvalue()


def calling(count, each):
    """Functions f0, f1... of which each calls the next, `each` times."""
    functions = [
        function(f"f{i}", "", {}, *(node(f"c{j}", f"f{i + 1}") for j in range(each)))
        for i in range(count)
    ]
    return text_graph(node("call", "f0"), *functions)


BAD_FILES = {
    "it is empty": b"",
    "it has no nodes": b"# only a comment\n",
    "Git LFS pointer; .*git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "TFLite": b"\x1c\x00\x00\x00TFL3\x14\x00",
    "Keras model or": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "Keras model .* model.export": zipped("metadata.json"),
    "PyTorch model .* torch.onnx.export": zipped("archive/data.pkl"),
    "PyTorch model or": b"\x80\x02\x8a\x0alegacy",
    "a pickle, which is never opened": pickle.dumps({"weights": [1.0]}),
    "safetensors .* no graph": (0x4008).to_bytes(8, "little") + b'{"w": {}}',
    "an archive; unpack": zipped("model.pb"),
    "an archive": gzip.compress(binary(DOUBLING), mtime=0),
    "a web page": b"\n<!DOCTYPE html>",
    "ONNX .*fx.onnx_op": b"\x08\x08\x3a\x02\n\x00",
    "SavedModel; .* fx.load_model": b"\x08\x01"
    + message("SavedModel", meta_graphs=[{"graph_def": GRAPH}]).SerializeToString(),
    "SavedModel": b"saved_model_schema_version: 1\nmeta_graphs {}",
    "checkpoint, .* tf.saved_model.save": message("MetaGraph", graph_def=GRAPH).SerializeToString(),
    "part of a checkpoint": bytes(60) + bytes.fromhex("57fb808b247547db"),
    "checkpoint": b'model_checkpoint_path: "model.ckpt-1"\n',
    "damaged, or is neither a binary GraphDef nor a text one in UTF-8": binary(DOUBLING)[:-9],
    "nor a text one in UTF-8$": DOUBLING.decode().encode("utf-16"),
    "as text, at .2:.*inptu": b'node { name: "a" op: "NoOp" }\nnode { inptu: "a" }',
    "nested too deeply": b"node { experimental_type {" + b" args {" * 2000,
    "no name or no op": text_graph(const("a", 1), node("b", "")),
    "two nodes are named 'a'": text_graph(const("a", 1), const("a", 2)),
    "'b' has a dangling input: there is no node 'alpah'; did you mean 'alpha'": text_graph(
        const("alpha", 1), node("b", "Neg", "alpah")
    ),
    "'b' has a dangling input: there is no a:1": text_graph(const("a", 1), node("b", "Neg", "a:1")),
    "dangling input: there is no node 'gone'": text_graph(node("b", "NoOp", "^gone")),
    "a cycle: 'a' needs 'b' needs 'a'": text_graph(node("a", "Neg", "b"), node("b", "NoOp", "^a")),
    "in function 'f': .* 'gone'": text_graph(node("c", "f"), function("f", "", {"y": "gone:z:0"})),
    "node 'c': .*cannot have 3 bytes": text_graph(tensor("c", "FLOAT", 'tensor_content: "abc"', 2)),
    "cannot have 3 elements": text_graph(tensor("c", "INT32", "int_val: [1, 2, 3]", 2)),
    r"cannot have shape \[-2\]": text_graph(tensor("c", "INT32", "", -2)),
    "rank 65, and the limit is 64": text_graph(tensor("c", "INT32", "", *[1] * 65)),
    "'c' declares a constant too large": text_graph(tensor("c", "FLOAT", "float_val: 1", 10**12)),
    "declares a constant too large": text_graph(*(tensor(x, "INT8", "", 2**28) for x in "abcd")),
    "constant too large": text_graph(tensor("c", "STRING", 'string_val: "a"', 2**31, 2**31, 2**31)),
    "functions call each other in a cycle.*'f' calls 'g'|'g' calls 'f'": text_graph(
        node("call", "f"),
        function("f", "", {}, node("c", "PartitionedCall", f=func("g"))),
        function("g", "", {}, node("c", "f")),
    ),
    "it would grow to over 300,810 nodes and tensors": calling(40, 2),
    "functions are nested over 48 deep": calling(500, 1),
    "branches are nested over 48 deep": text_graph(
        placeholder("s0", BOOL), *(node(f"s{i + 1}", "Switch", f"s{i}", f"s{i}") for i in range(99))
    ),
    "loops are nested over 48 deep": text_graph(
        const("e0", 1), *(node(f"e{i + 1}", "Enter", f"e{i}") for i in range(99))
    ),
    "node 'u': it would grow to over": text_graph(
        node("x", "Placeholder", dtype=BOOL), node("u", "Unpack", "x", num=f"i: {2**40}")
    ),
    "grow to over 300,030": text_graph(node("x", "Strange"), node("y", "Neg", "x:999999999")),
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is_and_takes_no_memory(why, tmp_path, graph):
    (path := tmp_path / "model.pb").write_bytes(BAD_FILES[why])
    fx.import_graph_def(text_graph(const("warm", 1)))
    tracemalloc.start()
    try:
        with pytest.raises(fx.OpError, match=f"cannot import .*model.pb: .*({why})"):
            fx.import_graph_def(path)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert len(graph.nodes) == 1


def test_what_is_no_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "saved_model.pb").touch()
    with open(tmp_path / "huge.pb", "wb") as sparse:
        sparse.truncate(2**31)
    for source, why in [
        (tmp_path / "absent.pb", "absent.pb: No such file"),
        (tmp_path, "it is a folder"),
        (tmp_path / "model", "it is a SavedModel"),
        (tmp_path / "huge.pb", "the limit is 2 GB"),
        (DOUBLING.decode(), r"^cannot import the graph: a str is a path; encode\(\)"),
        (message("Graph"), "call its SerializeToString"),
        (None, "give a path or bytes"),
    ]:
        with pytest.raises(fx.OpError, match=why):
            fx.import_graph_def(source)


def test_the_deepest_nesting_allowed_builds_and_runs():
    branch = func("f0")
    functions = [
        function(
            f"f{i}",
            "p",
            {"y": "c:output:0"},
            node("c", "If", "p", "p", then_branch=func(f"f{i + 1}"), else_branch=func("f47")),
        )
        for i in range(47)
    ]
    source = text_graph(
        placeholder("p", BOOL),
        node("y", "If", "p", "p", then_branch=branch, else_branch=func("f47")),
        *functions,
        function("f47", "p", {"y": "p"}),
    )
    assert fx.Session(fx.import_graph_def(source)).run("y", {"p": True})


def mutated_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(content)), rng.randrange(len(content))
        change = rng.choice([[rng.randrange(256)], [content[at] ^ 1], [content[other]], []])
        content[at : at + 1] = change
    return bytes(content)


def mutated_words(text, rng):
    """Names, ops, numbers and dtypes swapped about, which leaves the syntax whole."""
    pattern = rng.choice(
        [rb'(?<=input: )"[^"]*"', rb'(?<=op: )"\w*"', rb'"[^"]*"', rb"-?\d+", rb"DT_\w+"]
    )
    for _ in range(rng.randint(1, 3)):
        words = list(re.finditer(pattern, text))
        place, new = rng.choice(words), rng.choice(words)[0]
        if rng.random() < 0.2 and new.startswith(b'"'):
            new = rng.choice([b'"^' + new[1:], new[:-1] + b':1"', b'"Switch"', b'"Merge"', b'""'])
        text = text[: place.start()] + new + text[place.end() :]
    return text


def mutated_save(content, rng):
    payload = mutated_bytes(content[envelope.SIZE :], rng)
    return envelope.header(payload) + payload


@pytest.mark.parametrize("mutate", [mutated_bytes, mutated_words, mutated_save])
@pytest.mark.parametrize("original", [DOUBLING, RUNNING_SUMS], ids=["functions", "frames"])
def test_nothing_but_op_errors_come_out_of_a_mutated_file(original, mutate, tmp_path):
    if mutate is mutated_save:
        fx.import_graph_def(original).save(tmp_path / "saved.pb")
        original = (tmp_path / "saved.pb").read_bytes()
    elif mutate is mutated_bytes:
        original = binary(original)
    outcomes = set()
    for seed in range(150):
        try:
            graph = fx.import_graph_def(mutate(original, random.Random(seed)))
            inputs = [x.outputs[0] for x in graph.nodes if x.op == "Placeholder" and x.outputs]
            with fx.Session(graph, optimize=False) as session:
                session.compile(graph.nodes, inputs)
            outcomes.add("planned")
        except fx.OpError:
            outcomes.add("refused")
    assert outcomes == {"planned", "refused"}
