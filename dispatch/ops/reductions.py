"""The reductions."""

import math
from typing import Any

from dispatch.calls import call
from dispatch.core import dtypes
from dispatch.definition import Arguments, Op, Outcome, define
from dispatch.ops import Axes, Operand, Post


def _reduction(name: str) -> Op:
    def rule(args: Arguments) -> Outcome:
        x = args.tensors["x"]
        axes, keepdims, largest = args.axes(x.ndim), args.flag("keepdims"), 0
        if name in ("mean", "var", "std"):
            compute, dtype = args.float_types(x.dtype)
        elif name in ("sum", "prod"):
            wide = dtypes.U64 if x.dtype.kind == "u" else dtypes.I64
            compute, dtype = args.types(x.dtype if dtypes.is_float(x.dtype) else wide, from_any_integer=True)
        else:
            if not (length := math.prod([x.shape[axis] for axis in axes])):
                raise ValueError(f"{name}: x of shape {x.shape} has no elements along axis={args.attrs['axis']}")
            if name.startswith("arg"):
                usual, largest = dtypes.I64, length - 1
            else:
                usual = x.dtype
                args.refuse_lossy_dtype()
            compute, dtype = x.dtype, usual if args.dtype is None else args.dtype
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
        return Outcome(tuple(shape), compute, dtype, x, (("axis", axes), ("keepdims", keepdims)), largest=largest)

    return define(Op(name, "reduction", ("x",), ("axis", "keepdims"), rule, {"axis": None, "keepdims": False}))


_MEAN = _reduction("mean")
_SUM = _reduction("sum")
_PROD = _reduction("prod")
_MAX = _reduction("max")
_MIN = _reduction("min")
_VAR = _reduction("var")
_STD = _reduction("std")
_ARGMAX = _reduction("argmax")
_ARGMIN = _reduction("argmin")


def mean(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The mean. Integers give float64, and no elements give NaN."""
    return call(_MEAN, (x,), (axis, keepdims), post, dtype, out, impl)


def sum(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The sum. Integers and bool widen to 64 bits."""
    return call(_SUM, (x,), (axis, keepdims), post, dtype, out, impl)


def prod(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The product. Integers and bool widen to 64 bits."""
    return call(_PROD, (x,), (axis, keepdims), post, dtype, out, impl)


def max(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The largest element, or NaN if there is one."""
    return call(_MAX, (x,), (axis, keepdims), post, dtype, out, impl)


def min(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The smallest element, or NaN if there is one."""
    return call(_MIN, (x,), (axis, keepdims), post, dtype, out, impl)


def var(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The variance about the mean, divided by the number of elements."""
    return call(_VAR, (x,), (axis, keepdims), post, dtype, out, impl)


def std(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The square root of `var`."""
    return call(_STD, (x,), (axis, keepdims), post, dtype, out, impl)


def argmax(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The index of the first largest element or NaN. Over several axes, it counts through them in C order."""
    return call(_ARGMAX, (x,), (axis, keepdims), post, dtype, out, impl)


def argmin(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The index of the first smallest element or NaN. Over several axes, it counts through them in C order."""
    return call(_ARGMIN, (x,), (axis, keepdims), post, dtype, out, impl)
