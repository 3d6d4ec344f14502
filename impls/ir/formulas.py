"""Each elementwise op, once, for both compiled back ends: alone and as a post-op.

The arguments have the op's own names, and have been converted to one type: float32, float64, an integer type or bool.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dispatch.core.dtypes import BOOL, F32, F64
from dispatch.impls.ir.expr import (
    Expr,
    apply,
    at_least,
    at_most,
    bitcast,
    bits,
    cast,
    checked,
    const,
    copysign,
    finite_or_zero,
    fma,
    mad,
    select,
)

#: What `checked` records on a device.
BAD_INDEX, NEGATIVE_POWER = 1, 2


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == BOOL else a + b


def multiply(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype == BOOL else a * b


def _or_nan(value: Expr, other: Expr) -> Expr:
    """All bits set is a NaN. Unlike a second select, this adds only one cycle to a running maximum."""
    word = bits(value)
    return bitcast(word | -cast(other.ne(other), word.dtype), value.dtype)


def maximum(a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return a | b
    return _or_nan(at_least(a, b), b) if a.is_float else at_least(a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return a & b
    return _or_nan(at_most(a, b), b) if a.is_float else at_most(a, b)


def clip(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def relu(x: Expr) -> Expr:
    return x if x.dtype.kind in "ub" else at_least(x, 0)


def relu6(x: Expr) -> Expr:
    return at_most(relu(x), 6)


def divmod_(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """NumPy's floor division and remainder."""
    if a.is_float:
        rest = apply("fmod", a, b)
        quotient = apply("div", a - rest, b)
        below = rest.ne(0) & ((b < 0) ^ (rest < 0))
        quotient = select(below, quotient - 1, quotient)
        whole = apply("floor", quotient)
        whole = select(quotient - whole > 0.5, whole + 1, whole)
        plain = apply("div", a, b)
        whole = select(b.eq(0), plain, select(quotient.eq(0), copysign(0.0, plain), whole))
        return whole, select(rest.eq(0), copysign(0.0, b), select(below, rest + b, rest))
    # A divisor of 0, or of -1 under the lowest integer, would stop the process.
    flips = b.eq(-1) if a.dtype.kind == "i" else const(False, BOOL)
    divisor = select(b.eq(0) | flips, 1, b)
    quotient = apply("quot", a, divisor)
    rest = a - quotient * divisor
    below = rest.ne(0) & ((rest < 0) ^ (b < 0))
    whole = select(flips, -a, quotient - cast(below, a.dtype))
    return select(b.eq(0), 0, whole), select(below, rest + b, rest)


def reciprocal(x: Expr) -> Expr:
    return apply("div", 1, x) if x.is_float else select(abs(x).eq(1), x, 0)


def sign(x: Expr) -> Expr:
    return select(x.ne(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def power(a: Expr, b: Expr) -> Expr:
    if a.is_float:
        return apply("pow", a, b)
    negative = b < 0
    return checked(apply("ipow", a, select(negative, 0, b)), ~negative, NEGATIVE_POWER)


def sigmoid(x: Expr) -> Expr:
    small = apply("decay", -abs(x))
    return select(x < 0, small, 1) / (1 + small)


def mish(x: Expr) -> Expr:
    # With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2). From 20 on that rounds to 1 in float64.
    grown = apply("exp", at_most(x, 20))
    n = grown * (grown + 2)
    return x * (n / (n + 2))


def _tanh_gelu(x: Expr) -> Expr:
    """`x * sigmoid(z)`, with z = k * x * (x**2 + c)."""
    exact_c, exact_k = 1 / 0.044715, -0.044715 * 2 * math.sqrt(2 / math.pi)
    # c is rounded as a number of 64 or more is, so that `c - inner` is exact wherever the result is not 0.
    c, k = float(x.dtype.type(exact_c + 64)) - 64, float(x.dtype.type(exact_k))
    c_low, k_low = exact_c - c, exact_k - k
    # From 23 on the sigmoid is 0 or 1 even in float64.
    a = at_most(abs(x), 23)
    inner = fma(a, a, c)
    cubic = a * inner
    exponent = cubic * k
    # Each rounding of the exponent would cost as many ULP as it is large, so they are put back to first order.
    lost = mad(fma(a, a, c - inner) + c_low, a, fma(a, inner, -cubic))
    lost = mad(lost, k, mad(cubic, k_low, fma(cubic, k, -exponent)))
    small = apply("decay", exponent)
    return x * (select(x < 0, mad(small, lost, small), 1) / (1 + small))


def gelu(x: Expr, approximate: str) -> Expr:
    return _tanh_gelu(x) if approximate == "tanh" else x * apply("normal_cdf", x)


def hardsigmoid(x: Expr) -> Expr:
    return relu6(x + 3) * (1 / 6)


def square(x: Expr) -> Expr:
    return x * x


def less(a: Expr, b: Expr) -> Expr:
    return ~a & b if a.dtype == BOOL else a < b


def less_equal(a: Expr, b: Expr) -> Expr:
    return ~a | b if a.dtype == BOOL else a <= b


def _function(name: str) -> Callable[..., Expr]:
    return lambda x: apply(name, x) if x.is_float else x


FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "floor", "ceil")},
    **{name: _function(name) for name in ("sin", "cos", "tan", "atan", "tanh")},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if x.is_float else x.ne(x),
    "sign": sign,
    "round": _function("rint"),
    "abs": lambda x: abs(x),
    "negative": lambda x: -x,
    "square": square,
    "reciprocal": reciprocal,
    "logical_not": lambda x: ~x,
    "astype": lambda x: x,
    "relu": relu,
    "relu6": relu6,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x: x * hardsigmoid(x),
    "mish": mish,
    "softplus": lambda x: relu(x) + apply("small_log1p", apply("decay", -abs(x))),
    "leaky_relu": lambda x, alpha: select(x > 0, x, alpha * x),
    "elu": lambda x, alpha: select(x > 0, x, alpha * copysign(apply("decay_m1", at_most(x, 0)), x)),
    "gelu": gelu,
    "clip": clip,
    "add": add,
    "subtract": lambda a, b: a - b,
    "multiply": multiply,
    "divide": lambda a, b: apply("div", a, b),
    "floor_divide": lambda a, b: divmod_(a, b)[0],
    "remainder": lambda a, b: divmod_(a, b)[1],
    "pow": power,
    "maximum": maximum,
    "minimum": minimum,
    "squared_difference": lambda a, b: square(a - b),
    "equal": lambda a, b: a.eq(b),
    "not_equal": lambda a, b: a.ne(b),
    "less": less,
    "less_equal": less_equal,
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: less_equal(b, a),
    "logical_and": lambda a, b: a & b,
    "logical_or": lambda a, b: a | b,
    "logical_xor": lambda a, b: a ^ b,
    "where": lambda cond, a, b: select(cond, a, b),
    "bias_add": lambda x, bias: add(x, bias),
    "prelu": lambda x, slope: select(x > 0, x, slope * x),
}


class TwoParts(NamedTuple):
    """A formula with a costly part that is the same for a whole channel, and may get a small launch of its own.

    Both parts take the operands in their own types, and the type to compute in.
    """

    #: The operands that only the first part reads.
    inputs: tuple[str, ...]
    per_channel: Callable[[Mapping[str, Expr], np.dtype], Expr]
    #: It also takes the first part's value.
    per_element: Callable[[Mapping[str, Expr], np.dtype, Expr], Expr]


def _gain(raw: Mapping[str, Expr], dtype: np.dtype) -> Expr:
    scale = apply("rsqrt", cast(raw["var"], dtype) + cast(raw["eps"], dtype))
    return scale * cast(raw["weight"], dtype) if "weight" in raw else scale


def _batch_norm(raw: Mapping[str, Expr], dtype: np.dtype, gain: Expr) -> Expr:
    centred = cast(raw["x"], dtype) - cast(raw["mean"], dtype)
    if raw["mean"].dtype == F64 and dtype == F32:
        # What rounding takes from a large mean is not small beside the spread.
        low = cast(raw["mean"] - cast(cast(raw["mean"], F32), F64), F32)
        centred = centred - finite_or_zero(low)
    return mad(centred, gain, cast(raw["bias"], dtype)) if "bias" in raw else centred * gain


TWO_PART_FORMULAS = {"batch_norm": TwoParts(("var", "eps", "weight"), _gain, _batch_norm)}
