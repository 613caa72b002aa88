import struct

import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, compute, refused, run


@pytest.mark.parametrize("order", "<>=")
@pytest.mark.parametrize("code", ["i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"])
def test_packets_read_as_numpy_reads_them(order, code):
    packets = np.random.default_rng(0).integers(0, 120, (3, 2, 32), "uint8")
    got = compute(lambda x: fx.decode_raw(x, order + code), packets)
    assert_same(got, packets.view(order + code).astype(code))


def test_bytes_may_be_fed_or_given_plainly():
    packet = struct.pack(">2I", 1, 2**32 - 2)
    with fx.Graph():
        x = fx.placeholder("uint8")
        assert run(fx.decode_raw(x, ">u4"), {x: [packet]}).tolist() == [[1, 2**32 - 2]]
        assert run(fx.decode_raw(packet, np.dtype(">i4"))).tolist() == [1, -2]
        assert run(fx.decode_raw(np.float16([1.5]).tobytes(), "half")).tolist() == [1.5]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 0)])
def test_no_packets_and_empty_packets_keep_their_shape(shape):
    got = compute(lambda x: fx.decode_raw(x, ">u4"), np.zeros(shape, "uint8"))
    assert got.shape == (shape[0], shape[1] // 4)


def test_a_packet_must_hold_whole_numbers():
    with fx.Graph():
        x = fx.placeholder("uint8", [2, None])
        with refused("12 elements cannot be split into groups of 8"):
            run(fx.decode_raw(x, ">u4"), {x: np.zeros((2, 6), "uint8")})
        with refused("one uint32 takes 4 bytes, which do not divide a packet of 6"):
            fx.decode_raw(np.zeros((2, 6), "uint8"), ">u4")
        with refused("must be uint8"):
            fx.decode_raw(fx.constant([1]), ">u4")
