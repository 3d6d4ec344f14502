"""What attention, the order ops, padding and writing at indices promise beyond agreeing with the reference."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest

import dispatch as dp
from dispatch.eager import cache, text
from dispatch.testing import comparing

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def placed(family, *arrays):
    return [dp.to_device(array) if family == "opencl" else array.copy() for array in arrays]


@pytest.mark.parametrize("impl", ["numba:serial", "numba:tiled-parallel", "opencl:direct", "opencl:split"])
def test_the_memory_of_attention_grows_with_the_length(impl, request):
    place = f"@{request.getfixturevalue('device').name}" if "opencl" in impl else ""
    q = f"f32:2x4x20000x40{place}"
    described = dp.describe(f"attention q={q} k={q} v={q} length=i64:2{place} causal=true", impl=impl)
    schedule = described.choice.schedule(described.problem)
    workspace = max(getattr(step, "workspace_bytes", 0) for step in schedule.steps)
    assert (
        workspace + schedule.host_scratch_bytes + schedule.device_scratch_bytes < 1.1 * described.problem.result.nbytes
    )


def test_the_reference_does_not_hold_all_scores_either():
    q = normal(1500, 2)
    tracemalloc.start()
    dp.attention(q, q, q, impl="reference")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500**2 * 4


def test_a_finite_mask_hides_nothing_however_low(family):
    q, v = normal(4, 40), normal(5, 40)
    np.testing.assert_allclose(dp.attention(q, v, v, np.full(5, -1e300)), np.tile(v.mean(0), (4, 1)), atol=1e-6)


def before_a_guard_page(values, room):
    """An array of `room` rows that starts with `values`. Touching any other row kills the process."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + room * values[0].nbytes), np.uint8)
    array = memory[size - values.nbytes :][: room * values[0].nbytes].view(values.dtype).reshape(room, -1)
    array[: len(values)] = values
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), len(memory) - size, 0)
    return array


@pytest.mark.parametrize("impl", ["numba:parallel", "numba:tiled-parallel"])
def test_keys_past_the_length_are_never_read(impl):
    q, k, v = normal(4, 40), normal(333, 40), normal(333, 40)
    got = dp.attention(q, before_a_guard_page(k, 700), before_a_guard_page(v, 700), length=333, impl=impl)
    np.testing.assert_allclose(got, dp.attention(q, k, v, impl="reference"), atol=1e-6)


def test_no_gather_reads_past_the_end():
    x = before_a_guard_page(values := normal(5, 37), 6)[None, :5]
    for options in ({"size": 100, "mode": "linear"}, {"size": 30}):
        expected = dp.interpolate(values[None], **options, impl="reference")
        np.testing.assert_allclose(dp.interpolate(x, **options, impl="numba"), expected, atol=1e-6)


@pytest.mark.parametrize("impl", ["numba:serial", "numba:tiled-serial", "opencl:direct"])
def test_a_long_sum_of_values_does_not_drift(impl, request):
    if "opencl" in impl and request.getfixturevalue("device").facts.kind == "simulator":
        pytest.skip("too long to simulate")
    q, k = np.zeros((130 if "serial" in impl else 1, 2), np.float32), np.zeros((300_000, 2), np.float32)
    np.testing.assert_allclose(dp.attention(q, k, k + np.float32(0.1), impl=impl), 0.1, rtol=3e-6)


def test_a_running_sum_counts_past_the_end_of_float32s_integers(family, large):
    count = large(2**25)
    assert dp.cumsum(np.ones(count, np.float32), 0)[[count // 2 + 1, -1]].tolist() == [count // 2 + 2, count]


@pytest.mark.parametrize("k", [3, 40, 200, 2500])
def test_selection_from_rows_in_any_order(family, large, k):
    rising = np.arange(large(6000), dtype=np.float32)
    x = np.stack([rising, -rising, rising * 0, rising % 7, np.where(rising % 3, -np.inf, np.nan), rising * 1e-45])
    for largest in (True, False):
        for got, expected in zip(
            dp.topk(x, k, largest=largest), dp.topk(x, k, largest=largest, impl="reference"), strict=True
        ):
            np.testing.assert_array_equal(got, expected)


def test_selection_and_running_sums_of_one_long_row(family, large):
    x = RANDOM.integers(-50_000, 50_000, large(1_100_001), np.int32)
    x[::1000] = np.iinfo(np.int32).min
    np.testing.assert_array_equal(dp.topk(x, 20)[1], np.argsort(~x, kind="stable")[:20])
    np.testing.assert_array_equal(dp.cumsum(x), np.cumsum(x))


def test_a_decode_step_is_one_problem_and_touches_one_position(family):
    q, rows = normal(4, 1, 16), normal(2, 9, 16)
    keys, own_q, own_rows = placed(family, np.full((2, 50, 16), np.nan, np.float32), q, rows)
    primitives = []
    for position in range(9):
        assert dp.index_copy(keys, 1, position, own_rows[:, position : position + 1]) is keys
        got = dp.attention(own_q, keys, keys, length=position + 1, causal=True)
        primitives.append(set(cache.primitives))
    assert primitives[0] == primitives[-1]
    np.testing.assert_allclose(got, dp.attention(q, rows, rows, impl="reference"), atol=1e-6)
    if family != "reference":
        described = dp.describe("index_copy", keys, 1, 3, own_rows[:, :1])
        assert described.choice.work[0].terms["launches"] == 1


def test_writing_at_indices_in_place_or_to_out(family):
    x, values, out = placed(
        family, np.arange(8, dtype=np.float32).reshape(4, 2), np.float32([[-1, -2]] * 2), normal(4, 2)
    )
    assert dp.index_copy(x, 0, [0, -1], values, out=out) is out
    assert (x.tolist()[0], out.tolist()) == ([0, 1], [[-1, -2], [2, 3], [4, 5], [-1, -2]])
    # The values are read before any is overwritten.
    assert dp.index_copy(x, 0, [1, 0], x[:2]).tolist() == [[2, 3], [0, 1], [4, 5], [6, 7]]
    assert dp.put_along_axis(x, [1, 7], 9, None).tolist() == [[2, 9], [0, 1], [4, 5], [6, 9]]
    run = dp.describe("index_copy", x, 0, 2, values[:1]).create()
    run(x, values[:1])
    assert x.tolist()[2] == [-1, -2]
    with pytest.raises(TypeError, match="works in place"):
        run(x, values[:1], out=out)
    with pytest.raises(IndexError, match="indices hold 4, out of range for axis 0 of size 4"):
        dp.index_copy(x, 0, [0, 4], values)
    assert x.tolist()[0] == [2, 9]


def test_writing_in_place_reaches_an_array_that_no_description_fits(family):
    x = np.zeros((3, 2), ">f4")
    dp.index_copy(x, 0, 1, np.float32([[1, 2]]))
    assert x.tolist() == [[0, 0], [1, 2], [0, 0]]


def test_a_bad_index_or_length_on_a_device_spoils_the_result_for_good(cl):
    x, values, good, bad = map(dp.to_device, (normal(4, 16), normal(1, 16), np.array([1]), np.array([5])))
    for result in (
        dp.attention(values, x, x, length=bad),
        dp.index_copy(dp.index_copy(x, 0, bad, values), 0, good, values),
    ):
        with pytest.raises(IndexError, match="out of range"):
            np.asarray(result)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_powers_at_the_edges(family, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1.7, -1.7, 1e-20, -1e20, 3e38, 1e-42], dtype)[:, None]
    exponents = (np.arange(-18, 19) / 2).astype(dtype)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.longdouble), np.tile(exponents, (len(x), 1))).astype(dtype)
    got = dp.pow(x, exponents)
    np.testing.assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).smallest_subnormal * 2)
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    def products(text):
        return dp.describe(text, impl="numba:tiled-serial").choice.work[0].terms["vector products"]

    phase = products("conv2d x=f32:1x64x61x61:nhwc weight=f32:64x64x2x2")
    assert products("conv_transpose2d x=f32:1x64x60x60:nhwc weight=f32:64x64x4x4 stride=2 padding=1") == 4 * phase


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_places_that_outgrow_32_bits(family, large):
    x = normal(1, 1, 1, large(70_001))
    for call in (
        lambda **o: dp.interpolate(x[0, :, :, :50], scale_factor=2**0.5, mode="linear", **o),
        lambda **o: dp.interpolate(x[0], size=40_009, mode="linear", **o),
        lambda **o: dp.adaptive_avg_pool2d(x, (1, 40_009), **o),
    ):
        np.testing.assert_allclose(call(), call(impl="reference"), atol=1e-5)


def test_a_device_declines_padding_that_outgrows_its_positions(device):
    x, weight = np.float32([[[1, 2, 3]]]), np.ones((1, 1, 2), np.float32)
    for far, impl in ((2**28 - 1, "opencl:direct"), (2**31 - 1, "numba")):
        assert dp.conv1d(x, weight, stride=far, padding=far, impl=impl).tolist() == [[[0, 3, 0]]]
    with pytest.raises(dp.Unimplemented, match="32-bit positions"):
        dp.conv1d(x, weight, stride=far, padding=far, impl="opencl")


@pytest.mark.parametrize(
    "problem",
    [
        # The taps of a vector within two vectors of pixels, within four, and further apart.
        "interpolate x=f32:2x5x9x211 size=9,333 mode=bilinear",
        "interpolate x=f32:2x5x9x211 size=7,83 mode=bicubic",
        "interpolate x=f32:2x5x9x211 size=11,23 mode=bilinear",
        "interpolate x=u8:2x3x21x50:nhwc size=33,71",
        "interpolate x=f32:2x3x21x150:nhwc size=33,71 mode=bilinear",
        "interpolate x=i32:3x14x2x1x3 channel_axis=-1 scale_factor=0.3,0.5,3.0",
        # Parts of very different sizes in one launch.
        "pad x=f32:3x17x70x33 pad_width=0+1,0+0,3+3,19+19 mode=reflect post=add a=result b=f32:71",
        "astype x=f16:67x131:s131,-1 dtype=f32",
    ],
)
def test_rows_that_share_their_taps_and_borders_that_share_a_launch(problem):
    assert not comparing.compare(text.parse(problem), ["numba:serial", "numba:parallel"])
