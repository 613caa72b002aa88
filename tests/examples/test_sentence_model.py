"""The search example's encoder, on small random models that the tests write."""

import json

import numpy as np
import pytest

import flowexec as fx

pytest.importorskip("tokenizers", reason="the example needs the examples extra")

from sentence_model import ModelError, embed, open_model, tokenize
from support.tiny_encoder import embed_in_numpy, write_model

TEXTS = ["a quick brown fox", "", "jumps", "x" * 38]


def embeddings_from(folder):
    return embed(fx.placeholder("string", ["batch"], name="texts"), open_model(folder))


def test_the_encoder_can_be_batched_with_or_without_its_tokenizer(session, tmp_path):
    write_model(tmp_path)
    model, texts = open_model(tmp_path), fx.placeholder("string", ["batch"])
    ids, mask = (fx.ensure_shape(x, ["batch", "seq"]) for x in tokenize(texts, model=model))

    def first_state(ids, mask):
        return model.encoder(ids, mask, np.zeros_like(ids))["last_hidden_state"][:, 0]

    whole = fx.batched(lambda x: embed(x, model), texts)
    padded = fx.batched(first_state, [ids, mask], pad={"seq": 0})
    embeddings, *states = session.run([whole, padded, first_state(ids, mask)], {texts: TEXTS})
    np.testing.assert_allclose(embeddings, list(map(embed_in_numpy, TEXTS)), rtol=0, atol=1e-5)
    np.testing.assert_allclose(*states, rtol=0, atol=1e-5)


@pytest.mark.parametrize("optimize", [True, False])
def test_embeddings_equal_numpys_whatever_shares_their_batch(graph, tmp_path, optimize):
    write_model(tmp_path)
    want = np.array(list(map(embed_in_numpy, TEXTS)))
    embeddings = embeddings_from(tmp_path)
    assert str(embeddings.shape) == "[batch, 12]"
    with fx.Session(graph, optimize=optimize) as session:
        function = session.compile(embeddings, ["texts"])
        for count in (4, 3, 1, 0):
            np.testing.assert_allclose(function(TEXTS[:count]), want[:count], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("asked", "limit"), [(None, 40), (20, 20), (512, 40)])
def test_a_text_that_is_too_long_is_refused_and_not_cut(session, tmp_path, asked, limit):
    write_model(tmp_path)
    if asked:
        (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": asked}))
    function = session.compile(embeddings_from(tmp_path), ["texts"])
    assert function(["x" * (limit - 2)]).shape == (1, 12)
    with pytest.raises(fx.InvalidArgumentError, match=f"{limit + 1} tokens.*at most {limit}"):
        function(["short", "x" * (limit - 1)])


def test_json_files_may_have_a_bom(session, tmp_path):
    write_model(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    (got,) = session.run(embeddings_from(tmp_path), {"texts": ["fox"]})
    np.testing.assert_allclose(got, embed_in_numpy("fox"), atol=1e-5)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "onnx/model.onnx"])
def test_a_file_that_is_broken_or_missing_is_named(tmp_path, name):
    write_model(tmp_path)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises((ModelError, fx.DataLossError), match=f"cannot (read|load) .*{name}"):
        open_model(tmp_path)
    path.unlink()
    with pytest.raises(ModelError, match=f"lacks {name}"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        ("config.json", {}, "must give max_position_embeddings"),
        ("config.json", [1], "cannot read"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pooling_mode_cls_token"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "a Dense module"),
    ],
)
def test_a_model_that_computes_something_else_is_refused(graph, tmp_path, name, content, saying):
    write_model(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=saying):
        embeddings_from(tmp_path)
