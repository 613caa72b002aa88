"""SavedModels that are damaged, incomplete or hostile."""

import os
import sys
from collections import Counter

import numpy as np
import pytest

import flowexec as fx
from flowexec.formats.graph_def.schema import message
from flowexec.formats.saved_model.sorted_table import read_table
from support.damaged_models import load_damaged
from support.graph_defs import const, node
from support.saved_models import (
    EMBEDDER,
    KEYS,
    bundle,
    embedder,
    initialiser,
    meta_graph,
    model_files,
    signature,
    sorted_table,
    variable,
    write,
)

INDEX, DATA = "variables/variables.index", "variables/variables.data-00000-of-00001"
WORDS, GRAPH = "assets/words.txt", "saved_model.pb"
GOOD = embedder()
POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def flipped(name, at):
    content = bytearray(GOOD[name])
    content[at] ^= 1
    return {name: content}


def with_entry(**fields):
    entries = read_table(GOOD[INDEX])
    (entry := message("BundleEntry")).ParseFromString(entries[key := KEYS[0].encode()])
    entry.MergeFrom(message("BundleEntry", **fields))
    return {INDEX: sorted_table(entries | {key: entry.SerializeToString()})}


def naming_the_asset(name):
    return model_files(EMBEDDER.replace("words.txt", name))


CHANGES = {
    "cut short: it does not parse as a SavedModel": {GRAPH: GOOD[GRAPH][:-5]},
    "it has no graph": {GRAPH: GOOD[GRAPH][:2]},
    "it is empty": {GRAPH: b""},
    "it is a Git LFS pointer": {GRAPH: POINTER},
    "00001' is a Git LFS pointer": {DATA: POINTER},
    "words.txt' is a Git LFS pointer": {WORDS: POINTER},
    "index' is damaged or cut short: it does not end": {INDEX: GOOD[INDEX][:-1]},
    "index' is damaged or cut short: the checksum": flipped(INDEX, 20),
    "variable 'layer/table.* its checksum does not match": flipped(DATA, 9),
    "cut short: .* has only 10 bytes": {DATA: GOOD[DATA][:10]},
    "index' cannot be read": {INDEX: None},
    "00001' cannot be read": {DATA: None},
    "'assets/words.txt' cannot be read": {WORDS: None},
    "lacks the variable 'layer/table": bundle({"other": np.float32(1)}),
    r"is float32\[3, 2\], but its stored value is float32\[2\]": bundle(
        {KEYS[0]: np.ones(2, "f4")}
    ),
    "elements cannot have 24 bytes": with_entry(shape={"dim": [{"size": 2**40}]}),
    "has only 32 bytes": with_entry(shape={"dim": [{"size": 2**40}]}, size=24 * 2**40),
    "entry of the index is missing": with_entry(slices=[{"extent": [{}, {}]}]),
    "secret', which is outside its folder": naming_the_asset("../../secret"),
}


@pytest.mark.parametrize("complaint", CHANGES)
def test_a_damaged_model_gets_one_clear_error(tmp_path, complaint):
    (tmp_path / "secret").write_text("tea\n")
    files = {name: x for name, x in (GOOD | CHANGES[complaint]).items() if x is not None}
    with pytest.raises(fx.OpError, match=f"^cannot load .*model: .*{complaint}"):
        fx.load_model(write(tmp_path / "model", files))


def test_a_link_may_not_lead_out_of_the_folder(tmp_path):
    folder = write(tmp_path / "model", GOOD)
    (folder / WORDS).rename(tmp_path / "secret")
    (folder / WORDS).symlink_to(tmp_path / "secret")
    with pytest.raises(fx.PermissionDeniedError, match="is a link that leads outside its folder"):
        fx.load_model(folder)
    (folder / WORDS).unlink()
    os.mkfifo(folder / WORDS)
    with pytest.raises(fx.InvalidArgumentError, match="is not a plain file"):
        fx.load_model(folder)


def test_a_model_may_be_links_into_the_blobs_of_a_cache(tmp_path):
    write(tmp_path / "blobs", {str(i): x for i, x in enumerate(GOOD.values())})
    for index, name in enumerate(GOOD):
        (link := tmp_path / "snapshots/abc" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "blobs" / str(index))
    (tmp_path / "latest").symlink_to(tmp_path / "snapshots/abc")
    assert fx.load_model(tmp_path / "latest")(["tea"])["ids"].tolist() == [1]


def test_what_is_not_one_model_is_explained(tmp_path):
    with pytest.raises(fx.InvalidArgumentError, match="give the path of its folder"):
        fx.load_model(GOOD[GRAPH])
    with pytest.raises(fx.InvalidArgumentError, match=r"a folder with no saved_model\.pb"):
        fx.load_model(tmp_path)
    write(tmp_path, {"model.weights.h5": b"\x89HDF\r\n"})
    with pytest.raises(fx.InvalidArgumentError, match="h5, it is a Keras model"):
        fx.load_model(tmp_path)
    write(tmp_path / "0001", GOOD)
    with pytest.raises(fx.InvalidArgumentError, match=r"give one of \['0001'\]"):
        fx.load_model(tmp_path)


def test_a_compressed_index_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    write(tmp_path, embedder(compress=True))
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(fx.FailedPreconditionError, match=r"flowexec\[snappy\]"):
        fx.load_model(tmp_path)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ([const("n", [2**20, 2**20]), node("v", "Fill", "n", "v0")], "computes over 1 GiB"),
        (
            [*(node(f"v{i + 1}", "Neg", f"v{i}") for i in range(999)), node("v", "Neg", "v999")],
            "too long a chain",
        ),
    ],
)
def test_an_initialiser_may_not_ask_for_too_much(nodes, complaint):
    parts = const("v0", 1.0), variable("y", op="Variable"), node("set", "Assign", "y", "v")
    meta = meta_graph(*parts, *nodes, initialiser("set"), signature({}, {"y": "y:0"}))
    with pytest.raises(fx.ResourceExhaustedError, match=complaint):
        fx.load_model(model_files(meta)[GRAPH])


def test_random_damage_gives_a_model_or_an_op_error(tmp_path):
    outcomes = Counter(load_damaged(tmp_path, seed) for seed in range(400))
    assert min(outcomes[x] for x in ("loaded", "DataLossError", "InvalidArgumentError")) > 20
    assert not outcomes.keys() & {"InternalError", "UnknownError"}
