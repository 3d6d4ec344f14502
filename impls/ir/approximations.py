"""Functions in terms of plain arithmetic, so that they vectorise. docs/numerics.md has their measured errors.

Besides the usual ones there are special forms for the activations: `decay` is exp and `decay_m1` is exp(x) - 1, both
for x <= 0; `small_log1p` is log(1 + x) for 0 <= x <= 1; `normal_cdf` is the standard normal distribution function.

The float32 coefficients are minimax fits by Lawson's iteration, each rounded before the next was fitted; the comment
beside each gives its relative error. The float64 ones are Taylor series, cut off below 2**-53.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dispatch.core.dtypes import F16, F32, F64, I32, U16, U32
from dispatch.impls.ir.expr import (
    Expr,
    apply,
    at_least,
    at_most,
    bitcast,
    bits,
    cast,
    const,
    copysign,
    finite_or_zero,
    fma,
    mad,
    polynomial,
    select,
)

_EXP = {  # exp(r) for |r| <= ln(2) / 2: 9.2e-8
    F32: (1.0, 0.9999997, 0.49999148, 0.16667648, 0.041898247, 0.00828982),
    F64: tuple(1 / math.factorial(k) for k in range(14)),
}
_EXPM1 = {  # (exp(r) - 1 - r) / r**2 on the same range: 1.4e-8
    F32: (0.49999997, 0.16666546, 0.041667435, 0.008366273, 0.0013870709),
    F64: _EXP[F64][2:],
}
_ATANH = {  # (atanh(u) - u) / u**3 in u**2, for |u| <= 1 / 3: 4.6e-9
    F32: (0.33333206, 0.20010869, 0.13999279, 0.14013556),
    F64: tuple(1 / k for k in range(3, 35, 2)),
}
# (atan(t) - t) / t**3 in t**2, for |t| <= tan(pi / 8). Both are Taylor series; the float32 one has the error 7e-9.
_ATAN = {dtype: tuple((-1) ** k / (2 * k + 1) for k in range(1, end)) for dtype, end in ((F32, 9), (F64, 20))}
# (log(1 + f) - f) / f**2 for |f| <= 1 / 3: 2.6e-8
_LOG = (-0.49999937, 0.333332, -0.2500775, 0.20011073, -0.1641703, 0.13997135, -0.15383598, 0.14020583)
# (sin(r) - r) / r**3 in r**2, for |r| <= pi / 2: 6.3e-9
_SIN = (-0.1666666, 0.008333068, -0.00019809666, 2.605784e-06)
# log(erfc(a)) / a for 0 <= a <= 4: 2e-7 of erf
_ERF = (-1.1283793, -0.6366049, -0.10294121, 0.019802826, -0.0010266574, -0.00056657905, 0.00010932248)
# normal_cdf(-a) * exp(a**2 / 2) / t in t = 1 / (a + 3), for 0 <= a <= 14.5: 5.2e-8
_TAIL = (0.39886937, 1.2019166, 3.0412042, 9.639834, -12.426796, 157.16022, -586.5976, 840.24457, -441.70132)

# Constants in two parts. The first has so few bits that its product with a whole number of steps is exact.
_LN2 = {F32: (0.693359375, math.log(2) - 0.693359375), F64: (0.6931471803691238, 1.9082149292705877e-10)}
_PI = (3.1415926553308964, -1.7411031391008332e-09)


def _format(x: Expr) -> tuple[int, int]:
    """The bits of the fraction, and the bias of the exponent."""
    return (23, 127) if x.dtype == F32 else (52, 1023)


def _in_steps_of_ln2(x: Expr, bias: int, parts: Sequence[float] = ()) -> tuple[Expr, Expr]:
    """With x = n * ln(2) + r: an integer whose low bits are n + bias, and r."""
    # Adding this leaves no bits for a fraction, which rounds, and puts the whole number in the low bits.
    magic = 1.5 * 2.0 ** _format(x)[0] + bias
    rounded = mad(x, 1 / math.log(2), magic)
    n = rounded - magic
    for part in parts or _LN2[x.dtype]:
        x = mad(n, -part, x)
    return bits(rounded), x


def decay(x: Expr) -> Expr:
    # The power of two is made too large by `extra` bits, and the polynomial too small, so that results can be
    # subnormal. At the clamp the power's exponent field is 0: the product is a plain zero, with no slow underflow.
    fraction, bias = _format(x)
    extra = fraction + 1
    exponent, r = _in_steps_of_ln2(at_least(x, -(bias + extra) * math.log(2)), bias + extra)
    return polynomial(r, [c * 2.0**-extra for c in _EXP[x.dtype]]) * bitcast(exponent << fraction, x.dtype)


def exp(x: Expr) -> Expr:
    fraction, bias = _format(x)
    limit = (bias + fraction + 2) * math.log(2)
    exponent, r = _in_steps_of_ln2(at_most(at_least(x, -limit), limit), 2 * bias)
    # Two factors, as 2**n itself may be out of range where the result is not.
    half = exponent >> 1
    first, second = (bitcast(part << fraction, x.dtype) for part in (half, exponent - half))
    return polynomial(r, _EXP[x.dtype]) * first * second


def decay_m1(x: Expr) -> Expr:
    fraction, bias = _format(x)
    # An error in r that grows with -x is scaled down by exp(x), so ln(2) in one part is enough.
    exponent, r = _in_steps_of_ln2(at_least(x, -40), bias, (math.log(2),))
    power = bitcast(exponent << fraction, x.dtype)
    return mad(power, mad(r * r, polynomial(r, _EXPM1[x.dtype]), r), power - 1)


def expm1(x: Expr) -> Expr:
    fraction, bias = _format(x)
    # With half of the power of two, which is in range wherever the result is.
    exponent, r = _in_steps_of_ln2(at_most(at_least(x, -40), (bias + 2) * math.log(2)), bias - 1)
    half = bitcast(exponent << fraction, x.dtype)
    value = mad(half, mad(r * r, polynomial(r, _EXPM1[x.dtype]), r), half - 0.5) * 2
    return select(abs(x) < 2.0**-60, x, select(x > (bias + 1.25) * math.log(2), math.inf, value))


def weight(x: Expr) -> Expr:
    """exp(x) for x <= 0, as a softmax needs it: the error is small beside 1, and what would be subnormal is 0."""
    fraction, bias = _format(x)
    exponent, r = _in_steps_of_ln2(at_least(x, -bias * math.log(2)), bias, (math.log(2),))
    return polynomial(r, _EXP[x.dtype]) * bitcast(exponent << fraction, x.dtype)


def small_log1p(x: Expr) -> Expr:
    twice = x / mad(x, 0.5, 1)
    square = twice * twice * 0.25
    return mad(twice * square, polynomial(square, _ATANH[x.dtype]), twice)


def _log_of_normal(x: Expr, shift: int) -> Expr:
    """log(x / 2**shift)."""
    fraction, word = _format(x)[0], bits(x)
    # x = 2**exponent * (1 + f), with 1 + f between 2 / 3 and 4 / 3.
    exponent = (word - int(np.array(2 / 3, x.dtype).view(word.dtype))) >> fraction
    f = bitcast(word - (exponent << fraction), x.dtype) - 1
    n = cast(cast(exponent, I32), x.dtype)
    near_one = mad(f * f, polynomial(f, _LOG), f) if x.dtype == F32 else small_log1p(f)
    return mad(n - shift if shift else n, math.log(2), near_one)


def log(x: Expr) -> Expr:
    fraction, tiny = _format(x)[0], float(np.finfo(x.dtype).tiny)
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    unusual = select((x > 0) & (x < tiny), _log_of_normal(x * 2.0**fraction, fraction), special)
    return _rarely(~((x >= tiny) & (x < math.inf)), unusual, _log_of_normal(x, 0))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    # What the sum lost is put back to first order.
    lost = finite_or_zero((x - (rounded - 1)) / rounded)
    return select(rounded.eq(1), x, log(rounded) + lost)


def tanh(x: Expr) -> Expr:
    t = decay_m1(abs(x) * -2)
    return copysign(t / (t + 2), x)


def _rarely(condition: Expr, slow: Expr, usual: Expr) -> Expr:
    """A select whose first branch is computed only when some lane needs it."""
    return Expr("rarely", (condition, slow, usual), usual.dtype)


def _libm(name: str, *args: Expr) -> Expr:
    return apply("libm", *args, value=name)


def _sine(x: Expr, name: str) -> Expr:
    if x.dtype == F64:
        return _libm(name, x)
    wide, phase, magic = cast(abs(x), F64), 0.5 if name == "cos" else 0.0, 1.5 * 2.0**52
    rounded = mad(wide, 1 / math.pi, phase) + magic
    turns = rounded - magic - phase
    r = cast(mad(turns, -_PI[1], mad(turns, -_PI[0], wide)), F32)
    sign = cast(bits(rounded), I32) << 31
    sign = sign ^ (bits(x) & -(2**31)) if name == "sin" else sign
    value = mad(r * (r * r), polynomial(r * r, _SIN), r)
    return _rarely(abs(x) > 2.0**20, _libm(name, x), bitcast(bits(at_least(at_most(value, 1), -1)) ^ sign, F32))


def tan(x: Expr) -> Expr:
    if x.dtype == F64:
        return _libm("tan", x)
    wide, magic = cast(x, F64), 1.5 * 2.0**52
    rounded = mad(wide, 2 / math.pi, magic)
    quarters = rounded - magic
    r = cast(mad(quarters, -_PI[1] / 2, mad(quarters, -_PI[0] / 2, wide)), F32)
    # Lambert's continued fraction, cut off after 11. For |r| <= pi / 4 its error is 1e-10.
    square = r * r
    top = mad(r * square, polynomial(square, (-4 / 33, 1 / 495)), r)
    bottom = polynomial(square, (1, -5 / 11, 2 / 99, -1 / 10395))
    is_odd = (cast(bits(rounded), I32) & 1).ne(0)
    value = select(is_odd, -bottom, top) / select(is_odd, top, bottom)
    return _rarely(abs(x) > 2.0**20, _libm("tan", x), select(x.eq(0), x, value))


def atan(x: Expr) -> Expr:
    # About 0, 1 or infinity, whichever leaves |t| <= tan(pi / 8).
    a = abs(x)
    middle, high = a > math.sqrt(2) - 1, a > math.sqrt(2) + 1
    t = select(high, -1, select(middle, a - 1, a)) / select(high, a, select(middle, a + 1, 1))
    start = select(high, math.pi / 2, select(middle, const(math.pi / 4, x.dtype), 0))
    return copysign(start + mad(t * (t * t), polynomial(t * t, _ATAN[x.dtype]), t), x)


def erf(x: Expr) -> Expr:
    if x.dtype == F64:
        return _libm("erf", x)
    a = at_most(abs(x), 4)
    return copysign(decay_m1(a * polynomial(a, _ERF)), x)


def normal_cdf(x: Expr) -> Expr:
    if x.dtype == F64:
        return _libm("erfc", x * -math.sqrt(0.5)) * 0.5
    a = at_most(abs(x), 14.5)
    t, minus_half = 1 / (a + 3), a * -0.5
    exponent = minus_half * a
    # The rounding of the exponent would cost a**2 / 2 ULP, so it is put back to first order.
    tail = apply("decay", exponent) * (polynomial(t, _TAIL) * mad(t, fma(minus_half, a, -exponent), t))
    return select(x < 0, tail, 1 - tail)


def with_small_powers(a: Expr, b: Expr, general: Expr) -> Expr:
    """`a ** b` by multiplying where `b` is a whole or half number up to 8 in size, and else `general`.

    As a rule `b` is one number, so that its tests leave the loop.
    """
    size = abs(b)
    is_small = (size <= 8) & apply("trunc", size * 2).eq(size * 2)
    halves = cast(select(is_small, size * 2, 0), I32)
    value, factor = const(1, a.dtype), a
    for bit in (2, 4, 8, 16):
        is_set = (halves & bit).ne(0)
        value = select(is_set, value * factor, value)
        # Squares that are not needed could be subnormal, which is slow.
        factor = select(halves >= 2 * bit, factor, 1)
        factor = factor * factor
    value = _rarely((halves & 1).ne(0), abs(value * apply("sqrt", select(a.eq(-math.inf), math.inf, a))), value)
    # A reciprocal may be in range where the power itself is not.
    is_lost = (b < 0) & ((abs(value) < float(np.finfo(a.dtype).tiny)) | abs(value).eq(math.inf))
    return _rarely(~is_small | is_lost, general, _rarely(b < 0, 1 / value, value))


def power(a: Expr, b: Expr) -> Expr:
    if a.dtype == F64:
        return with_small_powers(a, b, _libm("pow", a, b))
    size = cast(exp(cast(b, F64) * log(cast(abs(a), F64))), F32)
    size = select(b.eq(0) | abs(a).eq(1), 1, size)
    whole = apply("trunc", b).eq(b)
    odd = whole & apply("trunc", b * 0.5).ne(b * 0.5)
    general = select((a < 0) & (a > -math.inf) & ~whole, math.nan, select(odd, copysign(size, a), size))
    return with_small_powers(a, b, general)


def fmod(a: Expr, b: Expr) -> Expr:
    top, bottom = abs(a), abs(b)
    quotient = apply("trunc", apply("div", top, bottom))
    # While the quotient is a small whole number it is right or one too high, and the fused product is exact.
    rest = fma(-quotient, bottom, top)
    usual = copysign(select(rest < 0, rest + bottom, rest), a)
    return _rarely(~((quotient < 2.0 ** _format(a)[0]) & (bottom < math.inf)), _libm("fmod", a, b), usual)


def widen(half: Expr) -> Expr:
    word = cast(bitcast(half, U16), U32)
    if half.dtype != F16:
        return bitcast(word << 16, F32)
    size = (word & 0x7FFF) << 13
    finite = bitcast(bitcast(size, F32) * 2.0**112, U32)
    return bitcast(select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | (word & 0x8000) << 16, F32)


def narrow(x: Expr, dtype: np.dtype) -> Expr:
    """Round float32 to a half type, ties to even."""
    word = bitcast(x, U32)
    if dtype != F16:
        rounded = select(x.ne(x), word | 0x400000, word + (word >> 16 & 1) + 0x7FFF) >> 16
        return bitcast(cast(rounded, U16), dtype)
    size = word & 0x7FFFFFFF
    normal = (size - (112 << 23) + (size >> 13 & 1) + 0xFFF) >> 13
    # Beside 0.5, a float32 has the spacing of the subnormal float16 values.
    subnormal = bitcast(abs(x) + 0.5, U32) - 0x3F000000
    rounded = select(x.ne(x), 0x7E00, select(abs(x) >= 65536, 0x7C00, select(abs(x) < 2.0**-14, subnormal, normal)))
    return bitcast(cast(rounded | (word >> 16 & 0x8000), U16), dtype)


#: In float64 these call the C library for each element.
IN_THE_LIBRARY = ("sin", "cos", "tan", "erf", "normal_cdf")
EXPANSIONS: dict[str, Callable[..., Any]] = {
    "decay": decay,
    "exp": exp,
    "decay_m1": decay_m1,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "small_log1p": small_log1p,
    "tan": tan,
    "atan": atan,
    "tanh": tanh,
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "erf": erf,
    "normal_cdf": normal_cdf,
    "pow": power,
    "fmod": fmod,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
}


def expand(node: Expr) -> Expr:
    if node.op == "narrow":
        return narrow(node.args[0], node.dtype)
    return widen(*node.args) if node.op == "widen" else EXPANSIONS[node.op](*node.args)
