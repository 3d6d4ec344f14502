"""The unary ops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatch.core.cases import positive
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.elementwise_rules import elementwise, floating, logical, numeric, predicate, same, signed

__all__ = [
    "abs",
    "atan",
    "ceil",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "logical_not",
    "negative",
    "reciprocal",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
    "square",
    "tan",
]


def _with_special_values(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    return np.where(values > 1, np.nan, np.where(values < -1, -np.inf, values))


def _off_the_poles(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    return np.tanh(values) * 1.5 if values.dtype.kind == "f" else values


_ABS = elementwise("abs", "x", same, exact=True)
_NEGATIVE = elementwise("negative", "x", signed, exact=True)
_SQUARE = elementwise("square", "x", numeric)
_SQRT = elementwise("sqrt", "x", floating, workload="unary", values={"x": positive})
_RSQRT = elementwise("rsqrt", "x", floating, values={"x": positive})
_RECIPROCAL = elementwise("reciprocal", "x", numeric)
_EXP = elementwise("exp", "x", floating, workload="unary")
_LOG = elementwise("log", "x", floating, workload="unary", values={"x": positive})
_SIN = elementwise("sin", "x", floating)
_COS = elementwise("cos", "x", floating)
_ERF = elementwise("erf", "x", floating)
_FLOOR = elementwise("floor", "x", same, exact=True)
_CEIL = elementwise("ceil", "x", same, exact=True)
_ROUND = elementwise("round", "x", same, exact=True)
_ATAN = elementwise("atan", "x", floating)
_EXPM1 = elementwise("expm1", "x", floating)
_ISINF = elementwise("isinf", "x", predicate, exact=True, values={"x": _with_special_values})
_ISNAN = elementwise("isnan", "x", predicate, exact=True, values={"x": _with_special_values})
_LOG1P = elementwise("log1p", "x", floating, values={"x": positive})
_SIGN = elementwise("sign", "x", signed, exact=True)
_TAN = elementwise("tan", "x", floating, values={"x": _off_the_poles})
_LOGICAL_NOT = elementwise("logical_not", "x", logical, exact=True)


def abs(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The absolute value."""
    return call(_ABS, (x,), (), post, dtype, out, impl)


def negative(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`-x`."""
    return call(_NEGATIVE, (x,), (), post, dtype, out, impl)


def square(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`x * x`."""
    return call(_SQUARE, (x,), (), post, dtype, out, impl)


def sqrt(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The square root."""
    return call(_SQRT, (x,), (), post, dtype, out, impl)


def rsqrt(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`1 / sqrt(x)`."""
    return call(_RSQRT, (x,), (), post, dtype, out, impl)


def reciprocal(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`1 / x`. Integers stay integers, as in NumPy, and their 0 gives 0."""
    return call(_RECIPROCAL, (x,), (), post, dtype, out, impl)


def exp(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`e ** x`."""
    return call(_EXP, (x,), (), post, dtype, out, impl)


def log(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The natural logarithm."""
    return call(_LOG, (x,), (), post, dtype, out, impl)


def sin(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The sine of `x` in radians."""
    return call(_SIN, (x,), (), post, dtype, out, impl)


def cos(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The cosine of `x` in radians."""
    return call(_COS, (x,), (), post, dtype, out, impl)


def erf(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The error function."""
    return call(_ERF, (x,), (), post, dtype, out, impl)


def floor(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Round down."""
    return call(_FLOOR, (x,), (), post, dtype, out, impl)


def ceil(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Round up."""
    return call(_CEIL, (x,), (), post, dtype, out, impl)


def round(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Round to the nearest whole number, and halves to the even one."""
    return call(_ROUND, (x,), (), post, dtype, out, impl)


def logical_not(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Whether `x` is zero."""
    return call(_LOGICAL_NOT, (x,), (), post, dtype, out, impl)


def atan(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The inverse tangent, in radians."""
    return call(_ATAN, (x,), (), post, dtype, out, impl)


def expm1(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`exp(x) - 1`, accurate near 0 too."""
    return call(_EXPM1, (x,), (), post, dtype, out, impl)


def isinf(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Whether `x` is an infinity."""
    return call(_ISINF, (x,), (), post, dtype, out, impl)


def isnan(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """Whether `x` is NaN."""
    return call(_ISNAN, (x,), (), post, dtype, out, impl)


def log1p(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`log(1 + x)`, accurate near 0 too."""
    return call(_LOG1P, (x,), (), post, dtype, out, impl)


def sign(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """-1, 0 or 1, and NaN for NaN."""
    return call(_SIGN, (x,), (), post, dtype, out, impl)


def tan(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The tangent of `x` in radians."""
    return call(_TAN, (x,), (), post, dtype, out, impl)
