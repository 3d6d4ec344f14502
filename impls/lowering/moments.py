"""The mean and variance of a row in one pass, without float64.

Sums are taken about a pivot, so that a large mean does not cancel, and the mean is carried as the pivot and a small
rest. The pass is repeated with a better pivot if it was far from the mean, and rescaled if squares left the range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dispatch.core.dtypes import F32, F64
from dispatch.impls.ir.expr import Expr, apply, at_least, const, mad, select
from dispatch.impls.ir.program import Program

#: The squared distance from pivot to mean, over the variance, is how much rounding errors grow. 7 costs three bits.
LOPSIDED = 7
#: The first elements of a row, whose average is the first pivot.
SAMPLES = 4

#: Mean squares above the first or below the second lose bits; the third brings any of them back between the two.
_RANGE = {F32: (2.0**120, 2.0**-100, 2.0**86), F64: (2.0**1000, 2.0**-900, 2.0**600)}

#: What a piece of a row leaves for the merge. All of a rest could overflow.
PARTIALS = ("pivot", "half rest", "spread", "count")


class Moments(NamedTuple):
    """All but `pivot` are in units that are multiplied by `scale`, a power of two."""

    pivot: Expr
    scale: Expr
    #: The mean, less the pivot.
    rest: Expr
    variance: Expr

    def deviation(self, x: Expr, addend: Expr | None) -> Expr:
        """`(x + addend - pivot) * scale`, without the rounding of a large sum."""
        high, low = self.origin(addend)
        difference = mad(x, self.scale, -high)
        return difference if low is None else difference - low

    def origin(self, addend: Expr | None) -> tuple[Expr, Expr | None]:
        """`(pivot - addend) * scale`, as a rounded value and its error (Knuth's two-sum)."""
        a = self.pivot * self.scale
        if addend is None:
            return a, None
        b = -addend * self.scale
        total = a + b
        of_b = total - a
        return total, (a - (total - of_b)) + (b - of_b)

    def inverse_deviation(self, eps: Expr) -> Expr:
        return apply("rsqrt", mad(eps * self.scale, self.scale, self.variance))

    def unscaled(self, value: Expr) -> Expr:
        """`value / scale`, exactly, also where division is not correctly rounded."""
        factor = _RANGE[value.dtype][2]
        return value * select(self.scale < 1, factor, select(self.scale > 1, const(1 / factor, value.dtype), 1))

    @property
    def spread(self) -> Expr:
        """The standard deviation in the data's own units, which unlike the variance never overflows."""
        return self.unscaled(apply("sqrt", self.variance))


def _sampled(value: Expr, position: int) -> Expr:
    """A loaded and converted value, at one of the row's first positions."""
    if value.op == "load":
        return Expr("sample", (), value.dtype, (value.value, position))
    return Expr(value.op, tuple(_sampled(arg, position) for arg in value.args), value.dtype, value.value)


def _guess(x: Expr, addend: Expr | None) -> Expr:
    """Summed in pairs, so that equal samples give exactly their value, and a constant row exact zeros."""
    parts = [_sampled(x, n) if addend is None else _sampled(x, n) + _sampled(addend, n) for n in range(SAMPLES)]
    while len(parts) > 1:
        parts = [mad(a, 0.5, b * 0.5) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _moments(
    program: Program,
    guess: Expr | None,
    eps: Expr | None,
    dtype: np.dtype,
    terms: Callable[[Moments], tuple[Expr, Expr, Expr | None]],
) -> Moments:
    """`terms` gives an element's share in the sum and in the sum of squares, and its weight. No `guess`, no mean."""
    stage, zero = program.stage(), const(0, dtype)
    pivot, scale = zero if guess is None else stage.param(guess), stage.param(const(1, dtype))
    first, second, weight = terms(Moments(pivot, scale, zero, zero))
    count = Expr("count", (), dtype) if weight is None else stage.fold("sum", weight)
    rest = zero if guess is None else stage.fold("sum", first) / count
    square = stage.fold("sum", second) / count
    variance = square if guess is None else at_least(mad(-rest, rest, square), 0)
    found = Moments(pivot, scale, rest, variance)

    high, low, factor = _RANGE[dtype]
    overflow = scale.eq(1) & ~(square < high)
    # Beside a larger pivot, differences are 0 or far above the range's end.
    underflow = scale.eq(1) & ((square if eps is None else square + eps) < low) & (abs(pivot) < low**0.25)
    stage.following[scale] = select(overflow, 1 / factor, select(underflow, factor, scale))
    stage.again = overflow | underflow
    if guess is not None:
        better = found.unscaled(mad(pivot, scale, rest))
        lopsided = ~stage.again & (rest * rest > variance * LOPSIDED) & better.ne(pivot)
        stage.following[pivot] = select(lopsided, better, pivot)
        stage.again = stage.again | lopsided
    return found


def of_elements(
    program: Program, x: Expr, addend: Expr | None, eps: Expr | None, centred: bool
) -> tuple[Moments, Expr]:
    """The moments of `x + addend`, and each element's deviation from the pivot."""
    deviations = []

    def terms(about: Moments) -> tuple[Expr, Expr, None]:
        if centred:
            deviations.append(about.deviation(x, addend))
        else:
            deviations.append((x if addend is None else x + addend) * about.scale)
        return deviations[0], deviations[0] * deviations[0], None

    return _moments(program, _guess(x, addend) if centred else None, eps, x.dtype, terms), deviations[0]


def store_partials(program: Program, moments: Moments) -> None:
    dtype = moments.pivot.dtype
    values = (moments.pivot, moments.unscaled(moments.rest * 0.5), moments.spread, Expr("count", (), dtype))
    for name, value in zip(PARTIALS, values, strict=True):
        program.store(name, value)
    program.stores_elements = False


def of_partials(
    program: Program, dtype: np.dtype, addend: Callable[[], Expr | None], eps: Callable[[], Expr | None], centred: bool
) -> Moments:
    """The moments of whole rows, from those of their pieces. `addend` is one value for each piece."""
    spread, count = program.load("spread", dtype), program.load("count", dtype)
    pivot, rest = (program.load(name, dtype) if centred else const(0, dtype) for name in ("pivot", "half rest"))
    shift = addend()

    def terms(about: Moments) -> tuple[Expr, Expr, Expr]:
        within = spread * about.scale
        if not centred:
            return within, within * within * count, count
        between = mad(rest, about.scale * 2, about.deviation(pivot, shift))
        return between * count, mad(between, between, within * within) * count, count

    return _moments(program, _guess(pivot, shift) if centred else None, eps(), dtype, terms)
