import numpy as np
import pytest
from scipy import special
from scipy.linalg import dft

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw, refused, sample

PRECISIONS = [("float32", "complex64", 1e-5), ("float64", "complex128", 1e-13)]


@pytest.mark.parametrize(("real", "spectral", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("length", [1, 6, 7])
def test_a_transform_is_a_matrix_product_and_its_inverse_undoes_it(
    real, spectral, tolerance, length
):
    def check(got, want, dtype):
        np.testing.assert_allclose(got, want.astype(dtype), atol=tolerance, strict=True)

    z, x, n = sample(spectral, (2, length)), sample(real, (2, 7)), np.int32([length])
    check(compute(raw("FFT"), z), z @ dft(length), spectral)
    check(compute(raw("IFFT"), z), z @ dft(length).conj() / length, spectral)
    spectrum = (x[:, :length] @ dft(length)).astype(spectral)
    check(compute(raw("RFFT", Tcomplex=spectral), x, n), spectrum[:, : length // 2 + 1], spectral)
    check(compute(raw("IRFFT", Treal=real), spectrum, n), x[:, :length], real)


def test_nothing_to_transform():
    empty = np.zeros((2, 0), np.complex64)
    assert_same(compute(raw("FFT"), empty), empty)
    assert_same(compute(raw("RFFT"), np.ones((2, 3), np.float32), np.int32([0])), empty)
    assert_same(compute(raw("IRFFT"), empty, np.int32([4])), np.zeros((2, 4), np.float32))


@pytest.mark.parametrize(
    ("op", "inputs", "saying"),
    [
        ("FFT", [1j], "input must have at least one axis"),
        ("RFFT", [np.float32([1, 2]), np.int32([3])], "needs 3 elements, but the last axis has 2"),
        ("IRFFT", [np.complex64([1, 2]), np.int32([4])], "needs 3 elements"),
        ("RFFT", [np.float32([1, 2]), np.int32(2)], "fft_length must have shape [1], not []"),
        ("RFFT", [np.float32([1, 2]), np.int32([-1])], "fft_length cannot be negative"),
    ],
)
def test_refusals(op, inputs, saying):
    assert_refused(raw(op), *inputs, saying=saying)


def test_shapes_and_precisions():
    def spectrum(x):
        return raw("RFFT")(x, fx.constant(np.int32([512])))

    assert inferred(spectrum, ["batch", "frames", None]) == "[batch, frames, 257]"
    with refused("float64 and complex64 differ in precision"):
        inferred(spectrum, [512], dtype="float64")


@pytest.mark.parametrize("count", [2, 3])
def test_transforms_over_several_axes_agree_with_numpy(count):
    x, axes = np.random.default_rng(0).normal(size=(2, 3, 4, 6)), range(-count, 0)
    lengths, wide = np.int32([3, 3, 5][-count:]), {"Treal": "float64", "Tcomplex": "complex128"}
    spectrum = compute(raw(f"fx.FFT{count}D"), x + 0j)
    np.testing.assert_allclose(spectrum, np.fft.fftn(x, axes=axes), atol=1e-12)
    np.testing.assert_allclose(compute(raw(f"fx.IFFT{count}D"), spectrum), x, atol=1e-12)
    half = compute(raw(f"fx.RFFT{count}D", **wide), x, lengths)
    restored = compute(raw(f"fx.IRFFT{count}D", **wide), half, lengths)
    np.testing.assert_allclose(half, np.fft.rfftn(x, lengths, axes), atol=1e-12)
    np.testing.assert_allclose(restored, x[..., :3, :5], atol=1e-12)


def test_the_bessel_function_of_kaiser_windows_agrees_with_scipy():
    x = np.array([0, -0.5, 12, 699.9, 700, -5000, 1e300, np.inf, np.nan])
    np.testing.assert_allclose(compute(raw("fx.BesselI0e"), x), special.i0e(x), rtol=1e-14)
