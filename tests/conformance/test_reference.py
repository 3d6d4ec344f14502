"""The reference against values worked out apart from it: with `math`, with fractions, and with plain loops."""

import itertools
import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.testing import Forced

reference = Forced("reference")
RANDOM = np.random.default_rng(0)

SCALAR = {
    **{name: getattr(math, name) for name in ("exp", "sin", "cos", "erf", "tanh", "floor", "ceil")},
    **{name: getattr(math, name) for name in ("expm1", "tan", "atan", "isnan", "isinf")},
    "sign": lambda x: math.copysign(1, x),
    "round": round,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "hardsigmoid": lambda x: 0 if x < -3 else 1 if x > 3 else x / 6 + 0.5,
    "hardswish": lambda x: 0 if x < -3 else x if x > 3 else x * (x + 3) / 6,
    "softplus": lambda x: math.log1p(math.exp(x)),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "leaky_relu": lambda x: x if x > 0 else x / 100,
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "gelu": lambda x: x * statistics.NormalDist().cdf(x),
}


@pytest.mark.parametrize("name", SCALAR)
def test_scalar_functions(name):
    x = [-4.25, -2.5, -0.3, 0.01, 1.5, 3.5, 7.75]
    np.testing.assert_allclose(getattr(reference, name)(x), [SCALAR[name](value) for value in x], rtol=1e-10)


def test_other_scalar_functions():
    assert reference.rsqrt(4.0) == 0.5
    assert reference.gelu(1.0, "tanh") == pytest.approx(0.5 * (1 + math.tanh(math.sqrt(2 / math.pi) * 1.044715)))
    assert reference.squared_difference(7, 4) == 9
    assert reference.prelu([[-2.0, -2.0, 3.0]], [0.5, 2, 9]).tolist() == [[-1, -4, 3]]


@settings(max_examples=100)
@given(st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=9), st.sampled_from([0, 1e6]))
def test_statistics_against_exact_fractions(values, offset):
    values = [value + offset for value in values]
    mean = sum(map(Fraction, values)) / len(values)
    variance = sum((Fraction(value) - mean) ** 2 for value in values) / len(values)
    assert reference.mean(values) == pytest.approx(float(mean), rel=1e-15, abs=1e-12)
    assert reference.var(values) == pytest.approx(float(variance), rel=1e-12)
    normalised = [float(Fraction(value) - mean) / math.sqrt(variance + Fraction(1, 10**5)) for value in values]
    np.testing.assert_allclose(reference.layer_norm(values), normalised, atol=1e-12)
    np.testing.assert_allclose(
        reference.rms_norm(values), np.divide(values, math.sqrt(variance + mean**2 + 1e-5)), atol=1e-12
    )
    weights = [math.exp(value - max(values)) for value in values]
    np.testing.assert_allclose(reference.softmax(values), np.divide(weights, math.fsum(weights)), atol=1e-12)


def test_channel_norms_against_loops():
    x, add, weight, bias = (RANDOM.standard_normal(shape) for shape in ((2, 4, 3), (2, 4), 4, 4))

    def by_loops(x, members):
        y = np.empty_like(x)
        for n, c, i in np.ndindex(x.shape):
            row = [x[m, d, j] for m, d, j in np.ndindex(x.shape) if members(n, c, m, d)]
            y[n, c, i] = (x[n, c, i] - statistics.fmean(row)) / math.sqrt(statistics.pvariance(row) + 1e-5) * weight[
                c
            ] + bias[c]
        return y

    grouped = by_loops(x + add[..., None], lambda n, c, m, d: (n, c // 2) == (m, d // 2))
    np.testing.assert_allclose(reference.group_norm(x, 2, weight, bias, add=add), grouped)
    np.testing.assert_allclose(
        reference.instance_norm(x, weight, bias), by_loops(x, lambda n, c, m, d: (n, c) == (m, d))
    )
    np.testing.assert_allclose(
        reference.batch_norm(x, None, None, weight, bias), by_loops(x, lambda n, c, m, d: c == d)
    )
    assert reference.batch_norm([[7.0]], [1], [4], [10], [0.5], eps=0) == 30.5


def test_convolution_against_loops():
    x, weight, bias = (RANDOM.standard_normal(shape) for shape in ((2, 4, 6, 7), (6, 2, 3, 2), 6))
    expected = np.zeros((2, 6, 3, 5)) + bias[:, None, None]
    for (n, o, h, w), (i, r, s) in itertools.product(np.ndindex(expected.shape), np.ndindex(2, 3, 2)):
        if 0 <= (row := 2 * h - 1 + r) < 6:
            expected[n, o, h, w] += x[n, o // 3 * 2 + i, row, w + 2 * s] * weight[o, i, r, s]
    got = reference.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)
    np.testing.assert_allclose(got, expected)


def test_pooling_by_hand():
    x = -np.arange(1.0, 17).reshape(1, 1, 4, 4)
    assert reference.max_pool2d(x, 3, stride=2, padding=1).tolist() == [[[[-1, -2], [-5, -6]]]]
    # The padding counts towards the divisor, and what a window covers beyond the padding does not.
    averages = reference.avg_pool2d(x, 3, stride=2, padding=1, ceil_mode=True)[0, 0]
    np.testing.assert_allclose(
        averages, -np.array([[14 / 9, 30 / 9, 12 / 6], [57 / 9, 99 / 9, 36 / 6], [27 / 6, 45 / 6, 16 / 4]])
    )


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "floor_divide", "pow", "maximum", "less"])
def test_dtypes_promote_as_in_numpy(name):
    kinds = [np.ones(2, kind) for kind in ("?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8")]
    for a, b in itertools.product(kinds, [*kinds, 1, 1.0, np.float32(1)]):
        if name != "subtract" or np.result_type(a, b).kind != "b":
            assert getattr(reference, name)(a, b).dtype == getattr(np, name)(a, b).dtype, (a, b)


@pytest.mark.parametrize(
    "name", ["abs", "square", "sqrt", "exp", "floor", "reciprocal", "sum", "prod", "mean", "var", "max", "argmin"]
)
def test_result_dtypes_are_numpys(name):
    for kind in ("?", "i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "g"):
        assert (
            getattr(dp, name)(np.ones(2, kind), impl="reference").dtype == getattr(np, name)(np.ones(2, kind)).dtype
        ), kind
