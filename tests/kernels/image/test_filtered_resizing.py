import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_refused, assert_same, compute, inferred, raw, refused, sample

ROW = np.uint8([0, 8, 1, 4, 9, 2, 7])
IMAGE = sample("float32", (2, 3, 4, 2))
SIZE, UNSCALED, UNMOVED = np.int32([3, 4]), np.float32([1, 1]), np.float32([0, 0])


@pytest.mark.parametrize(
    ("kernel", "antialiased", "plain"),
    [  # from TensorFlow 2.22
        ("lanczos1", [3.909, 4.5239, 4.9463], [6.4, 4.0, 3.0]),
        ("lanczos3", [3.2334, 4.7586, 5.5448], [6.003, 4.0, 2.878]),
        ("lanczos5", [3.1776, 4.7991, 5.533], [5.862, 4.0, 2.891]),
        ("gaussian", [3.5832, 4.6197, 5.2811], [5.1873, 4.213, 3.8184]),
        ("box", [4.0, 4.6667, 4.5], [8.0, 4.0, 2.0]),
        ("triangle", [3.6429, 4.5882, 5.2857], [5.3333, 4.0, 3.6667]),
        ("keyscubic", [3.4315, 4.6728, 5.4194], [5.9286, 4.0, 3.1071]),
        ("mitchellcubic", [3.4516, 4.6604, 5.4045], [5.5211, 4.1111, 3.4648]),
    ],
)
@pytest.mark.parametrize("plane", [(1, 7), (7, 1)])
def test_shrinking_a_row_or_a_column(kernel, antialiased, plain, plane):
    size = np.int32(np.minimum(plane, 3))
    inputs = ROW.reshape(1, *plane, 1), size, np.float32(size / plane), UNMOVED
    for antialias, want in [(True, antialiased), (False, plain)]:
        got = compute(raw("ScaleAndTranslate", kernel_type=kernel, antialias=antialias), *inputs)
        np.testing.assert_allclose(got.ravel(), np.float32(want), atol=1e-4, strict=True)


def test_what_a_translation_uncovers_is_zero():
    build = raw("ScaleAndTranslate", kernel_type="triangle")
    want = np.pad(IMAGE[:, :-1, 2:], [(0, 0), (1, 0), (0, 2), (0, 0)])
    assert_same(compute(build, IMAGE, SIZE, UNSCALED, np.float32([1, -2])), want)


def test_refusals():
    build = raw("ScaleAndTranslate")
    assert_refused(build, IMAGE, SIZE, UNSCALED[:1], UNMOVED, saying="scale must have shape [2]")
    with refused("scale must be positive"):
        compute(build, IMAGE, SIZE, -UNSCALED, UNMOVED)
    with refused("not 'sharp'"):
        compute(raw("ScaleAndTranslate", kernel_type="sharp"), IMAGE, SIZE, UNSCALED, UNMOVED)


def test_names_are_kept():
    def build(x, pair):
        return raw("ScaleAndTranslate")(x, fx.shape(x)[1:3] * 2, pair, pair)

    assert inferred(build, ["batch", "h", "w", 3], [2]) == "[batch, 2*h, 2*w, 3]"
