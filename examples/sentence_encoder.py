"""A BERT sentence encoder, such as all-MiniLM-L6-v2, as a flowexec graph.

texts   -> tokenize  -> ids, mask    -> encode -> states              -> pool -> embeddings
[batch]    (our op)     [batch, seq]              [batch, seq, width]            [batch, width]
"""

import math

import numpy as np
from numpy.typing import NDArray

import flowexec as fx
from sentence_model import Model


def embed(texts: fx.Tensor, model: Model) -> fx.Tensor:
    """A vector of length 1 for each text. The closer their meanings, the larger their product."""
    ids, mask = tokenize(texts, model=model, name="tokenize")
    ids = fx.ensure_shape(ids, ["batch", "seq"], name="ids")
    mask = fx.ensure_shape(mask, ["batch", "seq"], name="mask")
    return pool(encode(ids, mask, model), mask)


@fx.op(
    inputs=["texts: string[n]"],
    outputs=["ids: int64[n, seq]", "mask: int64[n, seq]"],
    expensive=True,
)
def tokenize(texts: NDArray[np.object_], *, model: Model) -> tuple[list[list[int]], ...]:
    """Each text's tokens, padded to the longest, and a mask that is 0 on the padding."""
    encodings = model.tokenizer.encode_batch(texts.tolist())
    if (longest := max(map(len, encodings), default=0)) > model.max_tokens:
        raise fx.InvalidArgumentError(
            f"a text has {longest} tokens, but the model reads at most {model.max_tokens}"
        )
    return [each.ids for each in encodings], [each.attention_mask for each in encodings]


def encode(ids: fx.Tensor, mask: fx.Tensor, model: Model) -> fx.Tensor:
    """The state of each token after the last layer."""
    with fx.name_scope("input"):
        x = look_up(ids, model)
        # Added to attention's scores, this leaves the padding a weight of exactly 0.
        penalty = fx.where(mask[:, None, None, :], np.float32(0), np.finfo(np.float32).min)
    for index in range(model.size("num_hidden_layers")):
        layer = f"encoder.layer.{index}"
        with fx.name_scope(f"layer{index}"):
            attended = attend(x, penalty, model, f"{layer}.attention")
            x = layer_norm(x + attended, model, f"{layer}.attention.output.LayerNorm")
            x = layer_norm(x + feed_forward(x, model, layer), model, f"{layer}.output.LayerNorm")
    return fx.identity(x, name="states")


def pool(states: fx.Tensor, mask: fx.Tensor) -> fx.Tensor:
    """The mean of the real tokens' states, scaled to length 1. Their sum points the same way."""
    with fx.name_scope("pool"):
        total = fx.sum(states * fx.cast(mask[:, :, None], "float32"), axis=1)
        length = fx.sqrt(fx.sum(fx.square(total), axis=1, keepdims=True))
    return fx.divide_no_nan(total, length, name="embeddings")


def look_up(ids: fx.Tensor, model: Model) -> fx.Tensor:
    def table(name: str, rows: str) -> NDArray[np.float32]:
        shape = model.size(rows), model.size("hidden_size")
        return model.weight(f"embeddings.{name}_embeddings.weight", *shape)

    words = fx.gather(table("word", "vocab_size"), ids)
    places = fx.gather(table("position", "max_position_embeddings"), fx.arange(fx.shape(ids)[1]))
    first_segment = table("token_type", "type_vocab_size")[0]
    return layer_norm(words + first_segment + places, model, "embeddings.LayerNorm")


def attend(x: fx.Tensor, penalty: fx.Tensor, model: Model, name: str) -> fx.Tensor:
    width, heads = model.size("hidden_size"), model.size("num_attention_heads")
    batch, seq, _ = fx.shape(x)

    def by_head(part: str) -> fx.Tensor:
        whole = dense(x, width, model, f"{name}.self.{part}")
        return fx.transpose(fx.reshape(whole, [batch, seq, heads, width // heads]), [0, 2, 1, 3])

    query, key, value = map(by_head, ["query", "key", "value"])
    scores = fx.matmul(query, key, transpose_b=True) / math.sqrt(width // heads)
    mixed = fx.softmax(scores + penalty, name="attention") @ value
    joined = fx.reshape(fx.transpose(mixed, [0, 2, 1, 3]), [batch, seq, width])
    return dense(joined, width, model, f"{name}.output.dense")


def feed_forward(x: fx.Tensor, model: Model, name: str) -> fx.Tensor:
    wide = dense(x, model.size("intermediate_size"), model, f"{name}.intermediate.dense")
    gelu = wide * 0.5 * (1 + fx.erf(wide / math.sqrt(2)))
    return dense(gelu, model.size("hidden_size"), model, f"{name}.output.dense")


def dense(x: fx.Tensor, width: int, model: Model, name: str) -> fx.Tensor:
    weight = model.weight(f"{name}.weight", width, x.shape[-1])
    return x @ weight.T + model.weight(f"{name}.bias", width)


def layer_norm(x: fx.Tensor, model: Model, name: str) -> fx.Tensor:
    gain, bias = (model.weight(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
    centred = x - fx.mean(x, axis=-1, keepdims=True)
    variance = fx.mean(fx.square(centred), axis=-1, keepdims=True)
    return centred * fx.rsqrt(variance + model.config.get("layer_norm_eps", 1e-12)) * gain + bias
