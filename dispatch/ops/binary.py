"""The binary ops and `where`. Their operands broadcast."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dispatch.core.cases import Draw, positive
from dispatch.core.desc import TensorDesc
from dispatch.core.dtypes import is_float
from dispatch.core.rules import Range
from dispatch.core.step import Step
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.elementwise_rules import (
    comparison,
    elementwise,
    logical,
    numeric,
    quotient,
    same,
    signed,
)

__all__ = [
    "add",
    "divide",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "pow",
    "remainder",
    "squared_difference",
    "subtract",
    "where",
]


def _whole_powers(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, Range]:
    def error(exponent: Any) -> Exception:
        return ValueError(f"pow: b holds {exponent}, but integers take no negative power; pass a float dtype=")

    # A narrower `dtype=` can make a negative number of a large one.
    return {} if is_float(step.compute) else {"b": Range(0, math.inf, error, step.compute)}


def _exponents(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    return positive(np.abs(values), arguments)


def _draw(name: str, post: str = "") -> Callable[[Draw], str]:
    """With integers and broadcasts too. `post` follows in float32."""

    def draw(parts: Draw) -> str:
        (rows, columns), dtype = parts.matrix(), parts.pick([parts.dtype] * 4 + ["i32", "u8"])
        others = [parts.tensor(shape, dtype=dtype) for shape in [(rows, columns), (columns,), (rows, 1)]]
        return f"{name} a={others[0]} b={parts.pick([*others, 'int'])}{post * (dtype == 'f32')}"

    return draw


_ADD_SAMPLES = ["add a=f16:2x3x29x31:nhwc b=f32:3x1x1 post=silu", "add a=u8:67x131 b=int out=u8:67x131:s1,67"]
_ADD = elementwise("add", "a b", same, weight=2, samples=_ADD_SAMPLES, draw=_draw("add"), workload="binary")
_SUBTRACT = elementwise("subtract", "a b", signed)
_MULTIPLY = elementwise("multiply", "a b", same, draw=_draw("multiply", " post=gelu"), workload="binary")
_DIVIDE = elementwise("divide", "a b", quotient)
_FLOOR_DIVIDE = elementwise("floor_divide", "a b", numeric, exact=True, draw=_draw("floor_divide"), workload="binary")
_REMAINDER = elementwise("remainder", "a b", numeric, exact=True)
_POW = elementwise("pow", "a b", numeric, ranges=_whole_powers, values={"a": positive, "b": _exponents})
_MAXIMUM = elementwise("maximum", "a b", same, exact=True, signed_zeros=False)
_MINIMUM = elementwise("minimum", "a b", same, exact=True, signed_zeros=False)
_SQUARED_DIFFERENCE = elementwise("squared_difference", "a b", signed)
_EQUAL = elementwise("equal", "a b", comparison, exact=True)
_NOT_EQUAL = elementwise("not_equal", "a b", comparison, exact=True)
_LESS = elementwise("less", "a b", comparison, exact=True, draw=_draw("less"), workload="binary")
_LESS_EQUAL = elementwise("less_equal", "a b", comparison, exact=True)
_GREATER = elementwise("greater", "a b", comparison, exact=True)
_GREATER_EQUAL = elementwise("greater_equal", "a b", comparison, exact=True)
_LOGICAL_AND = elementwise("logical_and", "a b", logical, exact=True)
_LOGICAL_OR = elementwise("logical_or", "a b", logical, exact=True)
_LOGICAL_XOR = elementwise("logical_xor", "a b", logical, exact=True)
_WHERE = elementwise("where", "cond a b", same, exact=True, samples=["where cond=bool:3x37x45 a=f32:37x1 b=float"])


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
