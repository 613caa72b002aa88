"""The search example's encoder, on small random models that the tests write."""

import json

import numpy as np
import pytest

import flowexec as fx

pytest.importorskip("tokenizers", reason="the example needs the examples extra")

from sentence_encoder import embed, encode, pool, tokenize
from sentence_model import ModelError, load_model
from support.tiny_bert import CONFIG, embed_in_numpy, write_model

TEXTS = ["a quick brown fox", "", "jumps", "x" * 38]
OTHER_SIZES = {
    "hidden_size": 10,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "intermediate_size": 7,
    "max_position_embeddings": 50,
    "type_vocab_size": 1,
    "vocab_size": 64,
    "layer_norm_eps": 1e-12,
}


def embeddings_from(folder):
    return embed(fx.placeholder("string", ["batch"], name="texts"), load_model(folder))


def test_the_encoder_can_be_batched_with_or_without_its_tokenizer(session, tmp_path):
    config, weights = write_model(tmp_path)
    model, texts = load_model(tmp_path), fx.placeholder("string", ["batch"])
    ids, mask = (fx.ensure_shape(x, ["batch", "seq"]) for x in tokenize(texts, model=model))
    whole = fx.batched(lambda x: pool(encode(*(y := tokenize(x, model=model)), model), y[1]), texts)
    padded = fx.batched(
        lambda ids, mask: pool(encode(ids, mask, model), mask), [ids, mask], pad={"seq": 0}
    )
    want = [embed_in_numpy(text, config, weights) for text in TEXTS]
    for got in session.run([whole, padded], {texts: TEXTS}):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, OTHER_SIZES, {"dtype": "float16"}, {"dtype": "bfloat16"}], ids=range(4)
)
def test_embeddings_equal_numpys_whatever_shares_their_batch(graph, tmp_path, settings, optimize):
    config, weights = write_model(tmp_path, **settings)
    want = np.array([embed_in_numpy(text, config, weights) for text in TEXTS])
    with fx.Session(graph, optimize=optimize) as session:
        function = session.compile(embeddings_from(tmp_path), ["texts"])
        for count in (4, 3, 1, 0):
            np.testing.assert_allclose(function(TEXTS[:count]), want[:count], rtol=0, atol=1e-5)


def test_batch_and_seq_survive(graph, tmp_path):
    write_model(tmp_path)
    assert str(embeddings_from(tmp_path).shape) == "[batch, 12]"
    assert str(graph.tensor("layer1/attention").shape) == "[batch, 3, seq, seq]"
    assert str(graph.tensor("states").shape) == "[batch, seq, 12]"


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
    config, weights = write_model(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    (got,) = session.run(embeddings_from(tmp_path), {"texts": ["fox"]})
    np.testing.assert_allclose(got, embed_in_numpy("fox", config, weights), atol=1e-5)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_broken_or_missing_is_named(tmp_path, name):
    write_model(tmp_path)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ModelError, match=f"cannot read .*{name}"):
        load_model(tmp_path)
    path.unlink()
    with pytest.raises(ModelError, match=f"lacks {name}"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        ("config.json", CONFIG | {"model_type": "mpnet"}, "model_type 'mpnet'; only 'bert'"),
        ("config.json", CONFIG | {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("config.json", CONFIG | {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", CONFIG | {"num_hidden_layers": 3}, "lacks encoder.layer.2"),
        ("config.json", CONFIG | {"intermediate_size": 21}, r"\(20, 12\) .* but \(21, 12\)"),
        ("config.json", CONFIG | {"num_attention_heads": 5}, "does not divide"),
        ("config.json", CONFIG | {"vocab_size": 9}, "more tokens than the vocab_size"),
        ("config.json", {}, "must give hidden_size"),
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
