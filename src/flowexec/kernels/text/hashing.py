"""Define the ops that hash strings into the same buckets as TensorFlow does."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.text.encoding import map_strings, string_cost, text_package

Hash: TypeAlias = Callable[[bytes], int]

MURMUR_FACTOR = 0xC6A4A7935BD1E995
WORD = 2**64
_LEGACY_SEED = 0xDECAFCAFFE
_BUCKETS = "num_buckets: int >= 1"


def fast_hash() -> Hash:
    """Return FarmHash's 64-bit fingerprint function."""
    fingerprint: Hash = text_package("farmhash").fingerprint64
    return fingerprint


def keyed_hash(key: Sequence[int]) -> Hash:
    """Return SipHash-2-4 under a key of two 64-bit words."""
    if len(key) != 2:
        raise InvalidArgumentError(f"the key of a hash must have 2 elements, not {len(key)}")
    siphash = text_package("siphash24").siphash24
    secret = struct.pack("<2Q", *(word % WORD for word in key))
    return lambda string: int.from_bytes(siphash(string, key=secret).digest(), "little")


def _legacy_hash(string: bytes) -> int:
    """Return MurmurHash64A, which the packages for MurmurHash do not offer with a 64-bit seed."""
    whole = len(string) // 8 * 8
    state = (_LEGACY_SEED ^ len(string) * MURMUR_FACTOR) % WORD
    for (word,) in struct.iter_unpack("<Q", string[:whole]):
        word = word * MURMUR_FACTOR % WORD
        state = (state ^ (word ^ word >> 47) * MURMUR_FACTOR) * MURMUR_FACTOR % WORD
    if tail := string[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * MURMUR_FACTOR % WORD
    state = (state ^ state >> 47) * MURMUR_FACTOR % WORD
    return state ^ state >> 47


def _buckets(hash_fn: Hash, x: Array, count: int) -> Array:
    return map_strings(lambda string: hash_fn(string) % count, x, np.int64)


def _fast_shape(c: InferenceContext) -> None:
    fast_hash()
    c.set_output(0, c.input(0))


@builtin(
    "fx.StringToHashBucketFast",
    inputs=["input: string"],
    outputs=["output: int64"],
    attrs=[_BUCKETS],
    shape_fn=_fast_shape,
    cost=string_cost,
)
def _fast_buckets(x: Array, *, num_buckets: int) -> Array:
    return _buckets(fast_hash(), x, num_buckets)


def _strong_shape(c: InferenceContext) -> None:
    keyed_hash(c.get_attr("key"))
    c.set_output(0, c.input(0))


@builtin(
    "fx.StringToHashBucketStrong",
    inputs=["input: string"],
    outputs=["output: int64"],
    attrs=[_BUCKETS, "key: list(int)"],
    shape_fn=_strong_shape,
    cost=string_cost,
)
def _strong_buckets(x: Array, *, num_buckets: int, key: list[int]) -> Array:
    return _buckets(keyed_hash(key), x, num_buckets)


@builtin(
    "fx.StringToHashBucket",
    inputs=["string_tensor: string"],
    outputs=["output: int64"],
    attrs=[_BUCKETS],
    shape_fn=unchanged_shape,
    cost=lambda inputs, output: 8 * string_cost(inputs, output),
)
def _legacy_buckets(x: Array, *, num_buckets: int) -> Array:
    return _buckets(_legacy_hash, x, num_buckets)
