"""Each rewrite happens, and keeps the answers of the function as it is written, NaN included."""

import math

import numpy as np
import pytest

import dispatch as dp
from dispatch.testing.comparing import mismatch

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ops_of(function, *args, device="cpu"):
    """It also checks the answers."""
    with dp.force("reference"):
        expected = function(*args)
    compiled = dp.compile(function, device=device)
    assert mismatch(compiled(*args), expected, 2e-5) is None
    return [step.problem.op for step in compiled.describe(*args).steps if step.impl != "transfer"]


def with_special_rows():
    x = normal(7, 40) * 2
    x[1, 3], x[2, 5], x[3, 0], x[4], x[5] = np.nan, np.inf, -np.inf, -np.inf, 0
    return x


GAIN, SHIFT = normal(40), normal(40)


def centred(x):
    return x - x.mean(-1, keepdims=True)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("gelu", lambda x: 0.5 * dp.multiply(x, 1 + dp.erf(dp.divide(x, math.sqrt(2))))),
        ("gelu", lambda x: dp.multiply(x, dp.erf(dp.multiply(x, 0.7071068)) * 0.5 + 0.5)),
        ("gelu", lambda x: 0.5 * x * (1 + dp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("gelu", lambda x: x * 0.5 * (1 + dp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))),
        ("layer_norm", lambda x: GAIN * centred(x) / dp.sqrt(x.var(-1, keepdims=True) + 1e-5) + SHIFT),
        ("layer_norm", lambda x: centred(x) * dp.rsqrt((centred(x) ** 2).mean(1)[:, None] + 1e-5)),
        ("rms_norm", lambda x: x * (1 / dp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) * GAIN),
        ("rms_norm", lambda x: x / dp.square(x).mean(0) ** 0.5),
        ("softmax", lambda x: (e := dp.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_op_that_is_written_out(op, function):
    assert ops_of(function, with_special_rows()) == [op]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + dp.erf(x * 0.7)),
        lambda x: 0.5 * x * (1 + dp.erf(x[::-1] * math.sqrt(0.5))),
        lambda x: centred(x) / dp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-5),
        lambda x: centred(x) / dp.sqrt(x.var(0, keepdims=True) + 1e-5),
        # Without its axis, the mean of each row meets a column.
        lambda x: x / dp.sqrt((x * x).mean(1) + 1e-5),
        lambda x: (e := dp.exp(x - x.max(0))) / e.sum(1, keepdims=True),
    ],
)
def test_what_only_looks_like_one_stays(function):
    assert not {"gelu", "layer_norm", "rms_norm", "softmax"} & {*ops_of(function, normal(12, 12))}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("queries", "is_added"), [(1, False), (40, True), (40, False)])
def test_attention_keeps_the_nan_of_its_parts(queries, is_added, family):
    def function(q, k, v, mask):
        scores = dp.matmul(q, dp.transpose(k, (0, 1, 3, 2))) / 4
        return dp.matmul(dp.softmax(scores + mask if is_added else dp.where(mask, scores, -np.inf)), v)

    q, k, v, mask = normal(5, 2, queries, 16), normal(5, 1, 70, 16), normal(5, 1, 70, 8), np.ones((5, 1, 1, 70), bool)
    # A hidden key and a hidden value that are not finite, a query with no key, and a block of keys that is all hidden.
    mask[..., 2:], mask[2], k[0, 0, 69, 0], v[1, 0, 69, 0] = False, False, np.nan, np.inf
    mask = np.where(mask, np.float32(0), -np.inf) if is_added else mask
    ops = ops_of(function, q, k, v, mask, device="opencl" if family == "opencl" else "cpu")
    assert (ops == ["attention"]) == (family != "reference")


def test_a_batch_norm_goes_into_constant_weights_where_that_is_safe():
    x, weight, bias = normal(2, 4, 9, 9), dp.constant(normal(6, 4, 3, 3)), dp.constant(normal(6, 1, 1))

    def steps(var, keep=dp.constant):
        statistics = [keep(own) for own in (normal(6), np.full(6, var, np.float32), normal(6), normal(6))]

        def function(x):
            return dp.batch_norm(dp.add(dp.conv2d(x, weight), bias), *statistics, eps=0)

        ops_of(function, x)
        return sum(len(step.problem.steps) for step in dp.compile(function, device="cpu").describe(x).steps)

    assert (steps(0.5), steps(0.0), steps(0.5, np.asarray)) == (1, 2, 2)


def test_products_that_share_a_factor_are_one():
    weights, biases = [dp.constant(normal(24, n)) for n in (8, 8, 5)], [dp.constant(normal(n)) for n in (8, 8, 5)]

    def function(x):
        q, k, v = (dp.add(dp.matmul(x, weight), bias) for weight, bias in zip(weights, biases, strict=True))
        return dp.einsum("ik,kj->ij", dp.einsum("if,jf->ij", q, k), v)

    assert ops_of(function, normal(9, 24)) == ["matmul", "einsum", "einsum"]


def test_a_write_between_two_parts_keeps_them_apart():
    def function(x):
        x = dp.astype(x, x.dtype)
        first, root = dp.exp(x), dp.rsqrt(dp.mean(dp.square(x), 1, keepdims=True))
        x[0] = 3
        return x * root + first + dp.exp(x)

    assert "rms_norm" not in ops_of(function, normal(4, 9))
