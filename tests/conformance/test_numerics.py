"""The rules of docs/numerics.md, at sizes and positions where each kind of fault would show."""

import ml_dtypes
import numpy as np
import pytest

import dispatch as dp
from benchmarks import ulp
from dispatch.eager import text
from dispatch.testing import filling
from dispatch.testing.comparing import mismatch

RANDOM = np.random.default_rng(0)
compiled = pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)


def on_every_variant(family, op, *args, tolerance=1e-5, **options):
    expected = getattr(dp, op)(*args, **options, impl="reference")
    impls = [
        c.impl for c in dp.describe(op, *args, **options).candidates if c.reason is None and c.impl.startswith(family)
    ]
    assert impls
    for impl in impls:
        assert mismatch(getattr(dp, op)(*args, **options, impl=impl), expected, tolerance) is None, impl


HARD_ROWS = {
    "large mean": lambda x: x + 30_000,
    "overflowing squares": lambda x: x * 1e30 + 1e33,
    "widest range": lambda x: np.sign(x) * 3e38,
    "underflowing squares": lambda x: x * 1e-30,
    "outliers first": lambda x: np.where(np.arange(x.size).reshape(x.shape) < 4, 1e4, x),
    "a step": lambda x: x + 1e3 * (np.arange(x.size).reshape(x.shape) > x.size // 3),
}


@compiled
@pytest.mark.parametrize("kind", HARD_ROWS)
def test_statistics_survive(family, large, kind):
    side = int(large(40_000) ** 0.5) // 4 * 4
    x = HARD_ROWS[kind](RANDOM.standard_normal((1, 4, side, side))).astype(np.float32)
    for layout in ("nchw", "nhwc"):
        on_every_variant(family, "group_norm", dp.reorder(x, layout, impl="reference"), 2, eps=0)
    on_every_variant(family, "std", x.reshape(-1, 32), 0)
    on_every_variant(family, "rms_norm", x.reshape(2, -1), eps=0)


@compiled
def test_a_large_sum_with_an_addend_is_not_rounded(family):
    x, small = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 8, 6, 6), (2, 8, 6, 6)))
    on_every_variant(family, "group_norm", x + 30_000, 2, add=small[..., 0, 0].copy())
    on_every_variant(family, "layer_norm", x + 30_000, residual=small)
    on_every_variant(family, "batch_norm", x + 30_000, np.full(8, 30_000.001), np.ones(8))


@compiled
@pytest.mark.parametrize("axis", [0, 1, None])
def test_long_sums_do_not_drift(family, large, axis):
    x = np.full((large(3_000_000) // 24, 24), 0.1, np.float32)
    on_every_variant(family, "sum", x if axis != 1 else x.reshape(3, -1), axis, tolerance=2e-6)


@compiled
def test_a_nan_is_found_at_every_position(family):
    x = RANDOM.standard_normal((77, 77), np.float32)
    np.fill_diagonal(x, np.nan)
    for axis in (0, 1):
        assert np.isnan(dp.max(x, axis)).all()
        assert np.isnan(dp.softmax(x, axis)).all()
        assert dp.argmin(x, axis).tolist() == list(range(77))


def test_masked_pieces_of_a_softmax(family, large):
    x = np.full((1, large(600_000)), -np.inf, np.float32)
    x[0, -2:] = 0
    on_every_variant(family, "softmax", x)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_casts_to_half_round_once(family, large, half):
    every = np.arange(0, 65536, 65536 // large(65536) | 1, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float64)
        assert mismatch(dp.astype(every, "float32"), wide.astype(np.float32), 0, signed_zeros=True) is None
        neighbours = (every.view(np.uint16) + 1).view(half).astype(np.float64)
        ties = ((wide + neighbours) / 2)[np.isfinite(neighbours)]
        for values in (ties, ties * (1 + 1e-12), ties * (1 - 1e-12)):
            expected = np.where(
                values == ties,
                ties.astype(np.float32).astype(half),
                np.where(
                    abs(values) > abs(ties), neighbours[np.isfinite(neighbours)], wide[np.isfinite(neighbours)]
                ).astype(half),
            )
            finite = np.isfinite(ties)
            assert mismatch(dp.astype(values, half)[finite], expected[finite], 0) is None


def test_large_integers_round_once_to_bfloat16(family):
    assert dp.astype(np.array([2**30 + 2**22 + 1], np.int32), "bfloat16").astype(float) == 2**30 + 2**23
    assert dp.astype(np.array([-(2**60) - 2**52 - 1]), "bfloat16").astype(float) == -(2**60) - 2**53


def test_a_chain_on_half_data_rounds_only_at_the_store(family):
    x = np.array([60000], np.float16)
    assert dp.multiply(x, 4, post=("divide", 8)).tolist() == [30000]
    assert dp.add(np.float16([2048]), 1, post=("subtract", 2048)).tolist() == [1]


@pytest.mark.parametrize("layout", ["nc4hw4", "nhwc4"])
def test_pad_lanes_are_never_read_and_are_zero_afterwards(family, layout):
    values = RANDOM.standard_normal((2, 6, 3, 3), np.float32)
    dirty = dp.reorder(np.ones_like(values), layout, impl="reference")
    is_padding = dirty.physical() == 0
    dp.astype(values, "float32", out=dirty, impl="reference").physical()[is_padding] = np.nan
    for op, args in (("exp", ()), ("softmax", (1,)), ("group_norm", (2,))):
        result = getattr(dp, op)(dirty, *args)
        np.testing.assert_allclose(result, getattr(dp, op)(values, *args, impl="reference"), atol=1e-5)
        assert not result.physical()[is_padding].any()
    assert not dp.exp(dirty, out=dirty).physical()[is_padding].any()


@pytest.mark.parametrize("name", ulp.FUNCTIONS)
def test_error_in_ulp_on_the_cpu(name):
    assert ulp.worst_error(name, 4099, "numba") <= (4 if name in ulp.PLAIN else 16)


def test_the_tanh_form_of_gelu_keeps_its_bound_down_the_tail():
    x = np.linspace(-9.9, -2, 1_000_003, dtype=np.float32)
    exact = dp.gelu(x.astype(float), "tanh", impl="reference")
    assert np.abs((dp.gelu(x, "tanh", impl="numba") - exact) / np.spacing(np.float32(exact))).max() <= 16
    wide = np.linspace(-21, 30, 999)
    exact = dp.gelu(wide, "tanh", impl="reference")
    assert mismatch(dp.gelu(wide, "tanh", impl="numba"), exact, 1e-12, np.abs(exact)) is None


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "erf", "gelu", "softplus", "mish", "elu"])
def test_float64_functions(name):
    x = np.concatenate([np.linspace(-30, 30, 999), [1e-310, 1e-20, 700, -700, 1e300, np.inf, -np.inf, np.nan]])
    expected = getattr(dp, name)(x, impl="reference")
    assert mismatch(getattr(dp, name)(x, impl="numba"), expected, 1e-12, np.abs(expected)) is None


@pytest.mark.parametrize("problem", ["sum x=f32:3000x700 axis=0", "var x=f32:2000001", "softmax x=f32:2x400000"])
def test_bits_do_not_depend_on_the_thread_count(problem):
    call = text.parse(problem)
    arguments = filling.filled(call)
    assert (
        len({getattr(dp, call.op)(**arguments, impl=impl).tobytes() for impl in ["numba:serial", "numba:parallel"] * 3})
        == 1
    )


def test_offsets_beyond_32_bits():
    """The pages in between are never touched, so this takes no real memory."""
    memory = np.zeros(2**32 + 64, np.uint8)
    rows = np.lib.stride_tricks.as_strided(memory, (3, 40), (2**31 + 8, 1))
    dp.add(rows, np.array([[1], [2], [3]], np.uint8), out=rows, impl="numba")
    assert dp.sum(rows, 1, impl="numba").tolist() == [40, 80, 120]


def test_a_device_declines_more_than_32_bit_offsets_reach(device):
    with pytest.raises(dp.Unimplemented, match="32-bit offsets"):
        dp.describe("relu", dp.TensorDesc((2**31 + 5,), "int8"), impl="opencl").create()
