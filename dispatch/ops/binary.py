"""The binary ops and `where`. Their operands broadcast."""

from typing import Any

from dispatch.calls import call
from dispatch.ops import Operand, Post
from dispatch.ops.elementwise_rules import (
    comparison,
    elementwise,
    logical,
    numeric,
    quotient,
    same,
    signed,
    whole_powers,
)

_ADD = elementwise("add", "a b", same)
_SUBTRACT = elementwise("subtract", "a b", signed)
_MULTIPLY = elementwise("multiply", "a b", same)
_DIVIDE = elementwise("divide", "a b", quotient)
_FLOOR_DIVIDE = elementwise("floor_divide", "a b", numeric, exact=True)
_REMAINDER = elementwise("remainder", "a b", numeric, exact=True)
_POW = elementwise("pow", "a b", numeric, checks=whole_powers)
_MAXIMUM = elementwise("maximum", "a b", same, exact=True)
_MINIMUM = elementwise("minimum", "a b", same, exact=True)
_SQUARED_DIFFERENCE = elementwise("squared_difference", "a b", signed)
_EQUAL = elementwise("equal", "a b", comparison, exact=True)
_NOT_EQUAL = elementwise("not_equal", "a b", comparison, exact=True)
_LESS = elementwise("less", "a b", comparison, exact=True)
_LESS_EQUAL = elementwise("less_equal", "a b", comparison, exact=True)
_GREATER = elementwise("greater", "a b", comparison, exact=True)
_GREATER_EQUAL = elementwise("greater_equal", "a b", comparison, exact=True)
_LOGICAL_AND = elementwise("logical_and", "a b", logical, exact=True)
_LOGICAL_OR = elementwise("logical_or", "a b", logical, exact=True)
_LOGICAL_XOR = elementwise("logical_xor", "a b", logical, exact=True)
_WHERE = elementwise("where", "cond a b", same, exact=True)


def add(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a + b`."""
    return call(_ADD, (a, b), (), post, dtype, out, impl)


def subtract(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a - b`."""
    return call(_SUBTRACT, (a, b), (), post, dtype, out, impl)


def multiply(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a * b`."""
    return call(_MULTIPLY, (a, b), (), post, dtype, out, impl)


def divide(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a / b`. Integers give float64."""
    return call(_DIVIDE, (a, b), (), post, dtype, out, impl)


def floor_divide(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a // b`. An integer divided by 0 gives 0."""
    return call(_FLOOR_DIVIDE, (a, b), (), post, dtype, out, impl)


def remainder(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a % b`, with the sign of `b`. An integer divided by 0 leaves 0."""
    return call(_REMAINDER, (a, b), (), post, dtype, out, impl)


def pow(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a ** b`."""
    return call(_POW, (a, b), (), post, dtype, out, impl)


def maximum(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """The larger of the two, or NaN if either is."""
    return call(_MAXIMUM, (a, b), (), post, dtype, out, impl)


def minimum(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """The smaller of the two, or NaN if either is."""
    return call(_MINIMUM, (a, b), (), post, dtype, out, impl)


def squared_difference(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`(a - b) ** 2`."""
    return call(_SQUARED_DIFFERENCE, (a, b), (), post, dtype, out, impl)


def equal(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a == b`."""
    return call(_EQUAL, (a, b), (), post, dtype, out, impl)


def not_equal(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a != b`."""
    return call(_NOT_EQUAL, (a, b), (), post, dtype, out, impl)


def less(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a < b`."""
    return call(_LESS, (a, b), (), post, dtype, out, impl)


def less_equal(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a <= b`."""
    return call(_LESS_EQUAL, (a, b), (), post, dtype, out, impl)


def greater(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a > b`."""
    return call(_GREATER, (a, b), (), post, dtype, out, impl)


def greater_equal(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`a >= b`."""
    return call(_GREATER_EQUAL, (a, b), (), post, dtype, out, impl)


def logical_and(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """Whether both are nonzero."""
    return call(_LOGICAL_AND, (a, b), (), post, dtype, out, impl)


def logical_or(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """Whether either is nonzero."""
    return call(_LOGICAL_OR, (a, b), (), post, dtype, out, impl)


def logical_xor(
    a: Operand, b: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """Whether exactly one is nonzero."""
    return call(_LOGICAL_XOR, (a, b), (), post, dtype, out, impl)


def where(
    cond: Operand,
    a: Operand,
    b: Operand,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`a` where `cond` is nonzero, and `b` elsewhere."""
    return call(_WHERE, (cond, a, b), (), post, dtype, out, impl)
