"""The search example from end to end, on a small random model and with no network."""

import os
import re
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import flowexec as fx

pytest.importorskip("tokenizers", reason="the example needs the examples extra")

import semantic_search
from passages import Passage, split_folder
from sentence_model import open_model
from support.tiny_encoder import LETTERS, embed_in_numpy, write_model


@pytest.fixture
def model(tmp_path):
    write_model(tmp_path / "model")
    return open_model(tmp_path / "model")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes").mkdir()
    return tmp_path / "notes"


@pytest.fixture
def search(model, folder, tmp_path, capsys):
    def search(*words):
        semantic_search.main(["--model", str(tmp_path / "model"), "--folder", str(folder), *words])
        return capsys.readouterr()

    return search


def random_words(count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(LETTERS), rng.integers(1, 6))) for _ in range(count)]


def run_script(*words, **variables):
    command = [sys.executable, semantic_search.__file__, *words]
    return subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **variables}, timeout=120
    )


def test_the_script_prints_the_hits_that_numpy_ranks_first(folder, tmp_path):
    write_model(tmp_path / "model")
    (folder / "inner").mkdir()
    texts = {folder / "inner" / f"{n}.txt": " ".join(random_words(4, n)) for n in range(40)}
    for path, text in texts.items():
        path.write_text(f"\n\n{text}\n")
    query = embed_in_numpy("lazy dog")
    scores = {path: embed_in_numpy(text) @ query for path, text in texts.items()}
    best = sorted(texts, key=scores.get, reverse=True)[:10]
    assert np.diff(sorted(scores.values())[-11:]).min() > 1e-5  # float32 can tell them apart.

    done = run_script("lazy dog", "--folder", folder, "--model", tmp_path / "model", "--hits", "10")
    assert done.returncode == 0, done.stderr
    assert done.stdout == "".join(f"\n{scores[p]:.2f}  {p}:3\n      {texts[p]}\n" for p in best)
    assert re.search("Indexing: 100%.* 40/40", done.stderr)


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n", "\n\n# ", ",", "語"])
def test_a_long_file_is_split_into_passages_that_fit_and_lose_nothing(model, folder, gap):
    whole = gap.join(random_words(300)) + " " + "z" * 90
    (folder / "long.md").write_text(whole, encoding="utf-8")
    texts = split_folder(folder, model.count_tokens, 40)
    assert "".join("".join(texts.values()).split()) == "".join(whole.split())
    for passage, text in texts.items():
        assert model.count_tokens(text) <= 40
        assert passage.read() == text
        assert text.split("\n")[0] in whole.split("\n")[passage.line - 1]


def test_the_end_of_a_long_file_is_found(search, folder):
    lines = [" ".join(random_words(7, seed)) for seed in range(30)]
    (folder / "long.txt").write_text("\n\n".join([*lines, "needle" * 6]))
    assert search("needle" * 6, "--hits", "1").out.split() == [
        *("1.00", f"{folder / 'long.txt'}:61", "needle" * 6)
    ]


def test_a_bom_and_crlf_change_nothing(search, folder):
    text, outputs = "\n".join(["café", *random_words(60)]), set()
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\n"), ("utf-8", "\r\n")]:
        (folder / "words.txt").write_text(text, encoding=encoding, newline=newline)
        outputs.add(search("fox", "--hits", "50").out)
    (output,) = outputs
    assert "words.txt:1\n      café\n" in output


def test_all_that_is_skipped_is_reported(search, folder):
    (folder / "good.txt").write_text("fox")
    (folder / "binary").write_bytes(b"fox\0\1")
    (folder / "latin").write_bytes("café".encode("latin-1"))
    (folder / "blank").write_text(" \n")
    (folder / ".git").mkdir()
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to(folder / "nowhere")
    os.mkfifo(folder / "pipe")

    output = search("fox", "--hits", "5")
    assert dict(re.findall(r"Skipped .*/(.*): it is (.*)", output.err)) == {
        "binary": "not UTF-8 text",
        "latin": "not UTF-8 text",
        "blank": "empty",
        ".git": "hidden",
        "loop": "a link to a folder",
        "dangling": "not a regular file",
        "pipe": "not a regular file",
    }
    assert output.out == f"\n1.00  {folder / 'good.txt'}:1\n      fox\n"
    assert "Showing 1 of the 5 hits asked for: there are no more passages." in output.err


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (["fox"], "holds no text to search"),
        ([" "], "the query is empty"),
        (["caf\udce9"], "the query is not valid text"),
        (["x" * 39], "the query has 41 tokens; the model reads 40"),
        (["fox", "--hits", "0"], "--hits must be at least 1"),
        (["fox", "--folder", "nowhere"], "nowhere is not a folder"),
        (["fox", "--model", "."], "lacks config.json"),
    ],
)
def test_bad_input_ends_in_a_message(search, capsys, monkeypatch, folder, words, saying):
    monkeypatch.chdir(folder)
    with pytest.raises(SystemExit) as caught:
        search(*words)
    assert caught.value.code
    assert saying in f"{caught.value.code} {capsys.readouterr().err}"


def test_a_hub_that_cannot_be_reached_ends_in_a_message(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run_script(
            "fox",
            HF_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}",
            HF_HOME=str(tmp_path),
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_DISABLE_TELEMETRY="1",
            no_proxy="127.0.0.1",
        )
    assert done.returncode == 1
    assert "all-MiniLM-L6-v2 is not a folder, and could not be downloaded" in done.stderr
    assert "Traceback" not in done.stderr


def test_hits_are_fetched_concurrently(search, folder, monkeypatch):
    for word in ("ant", "bee", "cat"):
        (folder / word).write_text(word)
    all_waiting, read = threading.Barrier(3, timeout=30), Passage.read

    def read_once_all_have_started(passage):
        all_waiting.wait()
        return read(passage)

    monkeypatch.setattr(Passage, "read", read_once_all_have_started)
    assert sorted(search("fox").out.split()[2::3]) == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("spoil", "saying"),
    [(lambda path: path.write_text("dog"), "has changed"), (os.remove, "No such file")],
)
def test_a_file_that_changes_after_it_is_indexed_is_named(model, folder, spoil, saying):
    (folder / "note.txt").write_text("fox")
    texts = split_folder(folder, model.count_tokens, 40)
    spoil(folder / "note.txt")
    with pytest.raises(fx.DataLossError, match=rf"note\.txt: .*{saying}"):
        semantic_search.search("fox", texts, model, 1)
