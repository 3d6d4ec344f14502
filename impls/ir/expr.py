"""Expressions over one element. Formulas are written with these, and each compiled back end turns them into code.

The operations that a back end has to provide:

- leaves: const, load, sample, index, count, param, and fold (see program.py)
- arithmetic: add sub mul neg abs, div (correctly rounded), ratio (may be a few ULP off), mad (may be fused),
  fma (fused), sqrt rsqrt floor ceil trunc rint copysign, quot (of integers, truncated), ipow
- logic: lt le eq ne select and or xor not shl shr
- types: convert, bitcast, and widen and narrow for the two half types
- functions: exp expm1 log log1p sin cos tan atan tanh erf pow fmod, and the special forms in approximations.py
- gather, keep and checked, and scan, ranks and scatter (see program.py)
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dispatch.core.dtypes import BOOL, F16, F32, F64, I32, I64, U32, U64, is_float, is_half


def _binary(op: str, swap: bool = False, truth: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        return apply(op, *((other, self) if swap else (self, other)), dtype=BOOL if truth else None)

    return method


class Expr:
    """A node. Nodes are equal only to themselves; `eq` and `ne` compare values."""

    __slots__ = ("args", "dtype", "op", "value")

    def __init__(self, op: str, args: tuple["Expr", ...], dtype: np.dtype, value: Any = None) -> None:
        self.op, self.args, self.dtype, self.value = op, args, dtype, value

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("ratio"), _binary("ratio", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", truth=True), _binary("lt", swap=True, truth=True)
    __le__, __ge__ = _binary("le", truth=True), _binary("le", swap=True, truth=True)
    eq, ne = _binary("eq", truth=True), _binary("ne", truth=True)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __abs__(self) -> "Expr":
        return self if self.dtype.kind in "ub" else apply("abs", self)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until a kernel runs; use select")

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)


def const(value: Any, dtype: np.dtype) -> Expr:
    return Expr("const", (), dtype, dtype.type(value).item())


def _alike(values: Iterable[Any]) -> tuple[Expr, ...]:
    """Python numbers take the type of the expressions among them, which must agree."""
    values = tuple(values)
    (dtype,) = {value.dtype for value in values if isinstance(value, Expr)}
    return tuple(value if isinstance(value, Expr) else const(value, dtype) for value in values)


def apply(op: str, *args: Any, dtype: np.dtype | None = None, value: Any = None) -> Expr:
    args = _alike(args)
    return Expr(op, args, args[0].dtype if dtype is None else dtype, value)


def select(condition: Expr, yes: Any, no: Any) -> Expr:
    yes, no = _alike((yes, no))
    return Expr("select", (condition, yes, no), yes.dtype)


def mad(a: Any, b: Any, c: Any) -> Expr:
    return apply("mad", a, b, c)


def fma(a: Any, b: Any, c: Any) -> Expr:
    return apply("fma", a, b, c)


def copysign(magnitude: Any, sign: Expr) -> Expr:
    return apply("copysign", magnitude, sign)


def at_least(x: Expr, bound: Any) -> Expr:
    """Keeps a NaN in `x`, and is one instruction on most processors."""
    return select(x < bound, bound, x)


def at_most(x: Expr, bound: Any) -> Expr:
    return select(x > bound, bound, x)


def finite_or_zero(x: Expr) -> Expr:
    return select(abs(x) < np.inf, x, 0)


def polynomial(x: Expr, coefficients: Iterable[float]) -> Expr:
    """Horner's rule, with the constant term first in `coefficients`."""
    *lower, top = coefficients
    total = const(top, x.dtype)
    for coefficient in reversed(lower):
        total = mad(total, x, coefficient)
    return total


def keep(x: Expr) -> Expr:
    """`x`, which a back end may hold from one pass over a row to the next, in place of computing it again."""
    return apply("keep", x)


def checked(x: Expr, valid: Expr, fault: int) -> Expr:
    """`x`. On a device, where no call can check values before it returns, an invalid one records `fault`."""
    return Expr("checked", (x, valid), x.dtype, fault)


def bitcast(x: Expr, dtype: np.dtype) -> Expr:
    return Expr("bitcast", (x,), dtype)


def bits(x: Expr) -> Expr:
    return bitcast(x, I32 if x.dtype.itemsize == 4 else I64)


def cast(x: Expr, dtype: np.dtype) -> Expr:
    """NumPy's `astype`: one rounding, whatever the two types."""
    if x.dtype == dtype:
        return x
    if x.op == "widen" and x.args[0].dtype == dtype:
        return x.args[0]
    if is_half(x.dtype):
        return cast(Expr("widen", (x,), F32), dtype)
    if dtype == BOOL:
        return x.ne(0)
    if is_half(dtype):
        return Expr("narrow", (_rounded_to_odd(x, dtype),), dtype)
    return Expr("convert", (x,), dtype)


def _rounded_to_odd(x: Expr, target: np.dtype) -> Expr:
    """As float32, with the last bit set if any was lost: a second rounding then gives what a single one would."""
    if x.dtype == F64:
        near = cast(x, F32)
        back = cast(near, F64)
        toward_zero = bits(near) - cast(abs(back) > abs(x), I32)
        return select((back < x) | (back > x), bitcast(toward_zero | 1, F32), near)
    if target != F16 and x.dtype in (I32, U32, I64, U64):
        exact, low = (2**24, 0xFF) if x.dtype.itemsize == 4 else (2**53, 0x7FF)
        large = (x > exact) | (x < -exact) if x.dtype.kind == "i" else x > exact
        x = select(large, (x | (x & low) + low) & ~const(low, x.dtype), x)
        return cast(x, F32) if x.dtype.itemsize == 4 else _rounded_to_odd(cast(x, F64), target)
    return cast(x, F32)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda node: False) -> Iterator[Expr]:
    """Each node once, after its arguments. The arguments of a node for which `stop` holds are left out."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(arg, False) for arg in reversed(node.args)]
