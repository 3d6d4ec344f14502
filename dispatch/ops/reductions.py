"""The reductions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import FLOATS, IMAGE, ROWS, Cases, Draw, Values, finite_magnitudes
from dispatch.core.desc import integer
from dispatch.core.op import Op, define
from dispatch.core.rules import Arguments, Outcome
from dispatch.eager.calls import call
from dispatch.ops.arguments import Axes, Operand, Post

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]


#: From the arguments and the number of elements that each output has: the types to compute in and to give, and the
#: largest index that can come up.
Typing = Callable[[Arguments, int], tuple[np.dtype, np.dtype, int]]


def _statistic(args: Arguments, length: int) -> tuple[np.dtype, np.dtype, int]:
    return *args.float_types(args.tensors["x"].dtype), 0


def total_types(args: Arguments, length: int) -> tuple[np.dtype, np.dtype, int]:
    given = args.tensors["x"].dtype
    wide = dtypes.U64 if given.kind == "u" else dtypes.I64
    return *args.types(given if dtypes.is_float(given) else wide, from_any_integer=True), 0


def _position(args: Arguments, length: int) -> tuple[np.dtype, np.dtype, int]:
    x = args.tensors["x"]
    if not length:
        raise ValueError(f"{args.op}: x of shape {x.shape} has no elements along axis={args.attrs['axis']}")
    return x.dtype, dtypes.I64 if args.dtype is None else args.dtype, length - 1


def _extreme(args: Arguments, length: int) -> tuple[np.dtype, np.dtype, int]:
    given = _position(args, length)[0]
    args.refuse_lossy_dtype()
    return given, given if args.dtype is None else args.dtype, 0


def _truth(args: Arguments, length: int) -> tuple[np.dtype, np.dtype, int]:
    return dtypes.BOOL, dtypes.BOOL if args.dtype is None else args.dtype, 0


def sum_of_terms(attrs: Mapping[str, Any], arguments: Mapping[str, Any]) -> float:
    """A sum's scale is that of its terms."""
    terms = finite_magnitudes(arguments["x"])
    return float(np.asarray(terms.sum(attrs["axis"])).max(initial=0))


def _mean_of_terms(attrs: Mapping[str, Any], arguments: Mapping[str, Any]) -> float:
    return sum_of_terms(attrs, arguments) / (math.prod(arguments["x"].shape[axis] for axis in attrs["axis"]) or 1)


def _near_one(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    return 1 + values / 1024 if values.dtype.kind == "f" else values


def _seldom(truth: bool) -> Values:
    """So that rows of a hundred give both answers."""
    return lambda values, arguments: values * ((values > 2.4) == truth) if values.dtype.kind == "f" else values


def _draw_mean(parts: Draw) -> str:
    return f"mean x={parts.tensor(*parts.image())} axis={parts.pick(['2,3', '2,3', '1'])}"


def _reduction(name: str, typing: Typing, sample: str, has_ddof: bool = False, **cases: Any) -> Op:
    def rule(args: Arguments) -> Outcome:
        x = args.tensors["x"]
        axes, keepdims = args.axes(x.ndim), args.flag("keepdims")
        compute, dtype, largest = typing(args, math.prod([x.shape[axis] for axis in axes]))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
        attrs: tuple[tuple[str, Any], ...] = (("axis", axes), ("keepdims", keepdims))
        if has_ddof:
            if not 0 <= (ddof := integer(args.attrs["ddof"], f"{name}: ddof")) < 2**60:
                raise ValueError(f"{name}: ddof must be a count of elements, got {ddof}")
            attrs += (("ddof", ddof),)
        return Outcome(tuple(shape), compute, dtype, x, attrs, largest=largest)

    def draw(parts: Draw) -> str:
        return f"{name} x={parts.tensor(parts.matrix())} axis={parts.pick(['0', '1', '1', '0,1'])}"

    own = Cases([f"{name} {sample}"], **{"draw": draw, **cases})
    defaults: dict[str, Any] = {"axis": None, "keepdims": False}
    defaults |= {"ddof": 0} if has_ddof else {}
    return define(Op(name, "reduction", ("x",), (*defaults,), rule, own, defaults, implied=("keepdims", "ddof")))


_BLOCKED = f"x=f16:{IMAGE}:nc4hw4 axis=2,3 keepdims=true"
_MEAN = _reduction("mean", _statistic, _BLOCKED, draw=_draw_mean, workload="reduction", scale=_mean_of_terms)
_SUM = _reduction("sum", total_types, f"x={ROWS} axis=0", workload="reduction", scale=sum_of_terms)
_PROD = _reduction("prod", total_types, f"x={ROWS} axis=1", values={"x": _near_one})
_MAX = _reduction("max", _extreme, f"x={ROWS} axis=1", workload="reduction")
_MIN = _reduction("min", _extreme, f"x={FLOATS} axis=0,2")
_VAR = _reduction("var", _statistic, f"x={ROWS} axis=1", has_ddof=True, workload="reduction")
_STD = _reduction("std", _statistic, f"x={ROWS} axis=0 ddof=1", has_ddof=True)
_ANY = _reduction("any", _truth, f"x={ROWS} axis=1", values={"x": _seldom(True)})
_ALL = _reduction("all", _truth, f"x={ROWS} axis=0", values={"x": _seldom(False)})
_ARGMAX = _reduction("argmax", _position, f"x={ROWS} axis=1", workload="reduction")
_ARGMIN = _reduction("argmin", _position, f"x={ROWS} axis=0")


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
    ddof: int = 0,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The variance about the mean, divided by the number of elements less `ddof`."""
    return call(_VAR, (x,), (axis, keepdims, ddof), post, dtype, out, impl)


def std(
    x: Operand,
    axis: Axes = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The square root of `var`."""
    return call(_STD, (x,), (axis, keepdims, ddof), post, dtype, out, impl)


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


def any(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Whether any element is not zero. No elements give False."""
    return call(_ANY, (x,), (axis, keepdims), post, dtype, out, impl)


def all(
    x: Operand,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Whether no element is zero. No elements give True."""
    return call(_ALL, (x,), (axis, keepdims), post, dtype, out, impl)
