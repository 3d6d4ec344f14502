"""The reference of the ops that follow PyTorch against PyTorch itself, in float64, on seeded arguments."""

import itertools
import random

import numpy as np
import pytest

import dispatch as dp

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_the_reference():
    with dp.force("reference"):
        yield


def same(torch, name, *arrays, **options):
    tensors = [torch.from_numpy(array) for array in arrays]
    expected = getattr(torch.nn.functional, name)(*tensors, **options)
    np.testing.assert_allclose(getattr(dp, name)(*arrays, **options), expected, atol=1e-10, err_msg=str(options))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:Using padding")
def test_windows(torch, count):
    source = random.Random(count)

    def each(*choices):
        return tuple(source.choice(choices) for _ in range(count))

    for _ in range(15):
        x, window, stride = RANDOM.standard_normal((2, 4, *each(9, 10, 12))), each(2, 3, 4), each(1, 2, 3)
        options = {"stride": stride, "padding": each(0, 1), "dilation": each(1, 2), "groups": 2}
        weight, extra = RANDOM.standard_normal((4, 2, *window)), tuple(source.randrange(step) for step in stride)
        same(torch, f"conv{count}d", x, weight, RANDOM.standard_normal(4), **options)
        same(torch, f"conv{count}d", x, weight, padding="same", groups=2)
        same(torch, f"conv_transpose{count}d", x, weight, RANDOM.standard_normal(4), output_padding=extra, **options)
        options = {"kernel_size": window, "stride": stride, "padding": each(0, 1), "ceil_mode": source.random() < 0.5}
        same(torch, f"max_pool{count}d", x, **options)
        same(torch, f"avg_pool{count}d", x, **options, count_include_pad=source.random() < 0.5)


def test_adaptive_pooling(torch):
    for size in (1, 3, (7, 20), (None, 4)):
        same(torch, "adaptive_avg_pool2d", RANDOM.standard_normal((2, 3, 10, 13)), output_size=size)


def test_the_nearest_pixels(torch):
    """In float32, where PyTorch's rounding decides some of them."""
    for size, count in itertools.product((3, 7, 26, 41, 50, 224), range(1, 130, 3)):
        x = np.arange(size, dtype=np.float32).reshape(1, 1, -1)
        same(torch, "interpolate", x, size=count)
        if int(size * count / 41) != size and size * count >= 41:
            same(torch, "interpolate", x, scale_factor=count / 41)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 3), ("bilinear", 4), ("bicubic", 4), ("trilinear", 5)])
def test_interpolation(torch, mode, rank):
    x = RANDOM.standard_normal((2, 2, 7, 10, 4)[:rank])
    sizes = [{"size": n} for n in (1, 3, 7, 16)] + [{"scale_factor": n} for n in (0.3, 0.5, 1.7, 2, 2**0.5)]
    for size, aligns in itertools.product(sizes, (False, True)):
        same(torch, "interpolate", x, **size, mode=mode, align_corners=aligns)


def test_attention(torch):
    q, k, v = (RANDOM.standard_normal(shape) for shape in ((2, 6, 70, 8), (2, 2, 90, 8), (2, 2, 90, 5)))

    def expected(mask, scale=None):
        tensors = map(torch.from_numpy, (q, k, v, mask))
        return torch.nn.functional.scaled_dot_product_attention(*tensors, scale=scale, enable_gqa=True)

    for mask in (RANDOM.random((2, 1, 70, 90)) < 0.5, RANDOM.standard_normal((6, 1, 90))):
        np.testing.assert_allclose(dp.attention(q, k, v, mask, scale=0.2), expected(mask, 0.2), atol=1e-12)
    lengths = np.array([80, 60])
    seen = np.stack([np.tri(70, 90, length - 70, bool) for length in lengths])[:, None]
    np.testing.assert_allclose(dp.attention(q, k, v, causal=True, length=lengths), expected(seen), atol=1e-12)


def test_its_dtypes_are_ours(torch):
    for name in ("float16", "bfloat16", "float32", "float64", "int16", "uint8", "int64", "bool"):
        dtype = getattr(torch, name)
        made = dp.astype([1, 0], dtype), dp.zeros(2, dtype=dtype), dp.empty(2, dtype, "cpu"), dp.constant([1]).to(dtype)
        assert {own.dtype.name for own in made} == {name}
    with pytest.raises(TypeError, match="real dtype"):
        dp.zeros(2, torch.complex64)
