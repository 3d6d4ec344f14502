"""The rule for products and convolutions, and `dp.precision`."""

import json
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import dispatch as dp
from dispatch.eager import text
from dispatch.testing.comparing import mismatch

RANDOM = np.random.default_rng(0)
CONV = "conv2d x=f32:1x64x28x28:nhwc weight=f32:64x64x3x3:const padding=1"


def on_the_cpu(op, *args, **options):
    """The automatic choice, and each of our CPU kernels that is let in."""
    with dp.exclude("opencl"):
        names = [c.impl for c in dp.describe(op, *args, **options).candidates if c.reason is None]
        for impl in (None, *(name for name in names if name.startswith("numba"))):
            yield impl, getattr(dp, op)(*args, **options, impl=impl)


def image(pixel, elsewhere):
    x = np.full((1, 64, 28, 28), elsewhere, np.float32)
    x[0, :, 9, 9] = pixel
    return x


def test_a_large_pixel_stays_within_its_windows():
    for impl, y in on_the_cpu("conv2d", image(1e9, 1), np.full((64, 64, 3, 3), 1 / 576, np.float32), padding=1):
        y[..., 8:11, 8:11] = 1
        assert np.abs(y[..., 1:-1, 1:-1] - 1).max() < 1e-5, impl


def test_windows_of_zeros_give_zeros():
    for impl, y in on_the_cpu("conv2d", image(1, 0), np.ones((64, 64, 3, 3), np.float32), padding=1, post="sqrt"):
        assert (np.count_nonzero(y), set(np.unique(y))) == (64 * 9, {0, 8}), impl


def test_a_laplacian_of_large_whole_numbers():
    x = RANDOM.integers(30_000, 30_004, (1, 64, 28, 28)).astype(np.float32)
    weight = np.float32(np.eye(64)[..., None, None] * [[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    expected = dp.conv2d(x, weight, impl="reference")
    for impl, y in on_the_cpu("conv2d", x, weight):
        assert np.abs(y - expected).max() <= 12e-4, impl


def window_norms(x, side, **options):
    return np.sqrt(dp.conv2d(x.astype(float) ** 2, np.ones((1, x.shape[1], side, side)), **options, impl="reference"))


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([8, 19, 70]), st.integers(3, 40), st.integers(3, 40), st.integers(0, 3))
def test_each_output_is_accurate_by_its_own_window_and_filter(seed, channels, height, width, padding):
    random = np.random.default_rng(seed)
    # Pixels and filters of wildly different sizes, and some pixels of zeros.
    sizes = 10.0 ** random.integers(-9, 10, (2, height, width, 1)) * (random.random((2, height, width, 1)) < 0.4)
    x = np.float32(random.standard_normal((2, height, width, channels)) * sizes).transpose(0, 3, 1, 2)
    weight = np.float32(random.standard_normal((24, channels, 3, 3)) * 10.0 ** random.integers(-5, 6, (24, 1, 1, 1)))
    filters = np.sqrt((weight.astype(float) ** 2).sum((1, 2, 3)))[:, None, None]
    expected = dp.conv2d(x.astype(float), weight, padding=padding, impl="reference")
    for impl in ("numba:tiled-parallel", "numba:winograd2-parallel"):
        error = np.abs(dp.conv2d(x, weight, padding=padding, impl=impl) - expected)
        assert (error <= 1e-5 * window_norms(x, 3, padding=padding) * filters).all(), impl
    # With 4x4 tiles, any pixel within three of a window counts.
    with dp.precision("fast"):
        error = np.abs(dp.conv2d(x, weight, padding=padding, impl="numba:winograd4-parallel") - expected)
    assert (error <= 1e-5 * window_norms(x, 9, padding=padding + 3) * filters).all()


@pytest.mark.parametrize(
    ("impl", "rows", "inner"),
    [
        ("numba:tiled-serial", 2, 4096),
        ("numba:tiled-parallel", 13, 1_000_001),
        ("opencl:tile32", 3, 8191),
        ("opencl:tile128", 3, 8191),
    ],
)
def test_long_products_do_not_drift(impl, rows, inner, request, monkeypatch):
    if impl.startswith("opencl"):
        # On one compute unit, a sum is not cut into pieces to fill the device.
        device = request.getfixturevalue("device")
        monkeypatch.setattr(device, "facts", replace(device.facts, units=1))
        rows, inner = (rows, 1023) if device.facts.kind == "simulator" else (131, inner)
    equal, outlier = np.full((rows, inner), 0.1, np.float32), np.full((rows, inner), 2.4e-4, np.float32)
    outlier[:, 0] = 1
    for a in (equal, outlier):
        expected = np.sum(a[0].astype(float) ** 2)
        assert np.abs(dp.matmul(a, a.T.copy(), impl=impl) / expected - 1).max() < 1e-5
    equal[0, 5] = np.inf
    assert np.isposinf(dp.matmul(equal, outlier.T.copy(), impl=impl)[0]).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("side", [2, 4])
def test_winograd_keeps_what_is_not_finite_within_its_window(side, poison):
    x, skip = RANDOM.standard_normal((2, 1, 8, 12, 12), np.float32)
    weight = RANDOM.uniform(-0.5, 0.5, (8, 8, 3, 3)).astype(np.float32)
    # Finite values can overflow in a transform, which adds them up.
    x[0, 3, 5:7, 5:7] = poison
    expected = dp.conv2d(x, weight, padding=1, post=("add", skip), impl="reference")
    with dp.precision("fast"):
        # In place, so that a second try would add its own first result.
        got = dp.conv2d(x, weight, padding=1, post=("add", skip), out=skip, impl=f"numba:winograd{side}-serial")
    assert mismatch(got, expected, 1e-4, np.maximum(np.abs(expected), 1)) is None


def test_4x4_tiles_need_fast_precision():
    def reason():
        return next(c.reason for c in dp.describe(CONV).candidates if c.impl == "numba:winograd4-serial")

    assert 'dp.precision("fast")' in reason()
    with dp.precision("fast"):
        assert reason() is None
        with dp.precision("strict"):
            assert reason()
        others = []
        thread = threading.Thread(target=lambda: others.append(reason()))
        thread.start()
        thread.join()
        assert others[0]
    with pytest.raises(ValueError, match="must be 'strict' or 'fast', got 'quick'"):
        dp.precision("quick")


def test_precision_is_part_of_the_problem(tmp_path):
    x, weight = image(1e9, 1), dp.constant(np.full((64, 64, 3, 3), 1 / 576, np.float32))
    with dp.perf_log(tmp_path / "log.jsonl"), dp.exclude("opencl"):
        with dp.precision("fast"):
            dp.conv2d(x, weight, padding=1)
            descriptor = dp.describe("conv2d", x, weight, padding=1)
        # The primitive that was just cached must not serve this call.
        assert dp.conv2d(x, weight, padding=1)[0, 0, 8, 11] == pytest.approx(1)
    fast, strict = (json.loads(line)["problem"] for line in (tmp_path / "log.jsonl").read_text().splitlines())
    assert fast == f"{strict} precision=fast" == str(descriptor).splitlines()[0]
    assert pickle.loads(pickle.dumps(descriptor)).problem == dp.describe(fast).problem != dp.describe(strict).problem
    with pytest.raises(dp.FormatError, match="must be 'strict' or 'fast'"):
        text.parse(f"{strict} precision=none")


def test_precision_by_the_environment(python, tmp_path):
    code = """
        assert str(dp.describe("relu x=f32:3").problem) == "relu x=f32:3 precision=fast"
        with dp.perf_log("strict.jsonl"), dp.precision("strict"):
            dp.relu(np.float32([1, 2, 3]))
        dp.replay("strict.jsonl", "again.jsonl")
        assert "precision" not in open("again.jsonl").read()
    """
    python(code, DISPATCH_PRECISION="fast", DISPATCH_EXCLUDE="opencl")
