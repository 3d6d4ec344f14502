"""The ops that depend on the order along an axis: running sums, and the largest elements."""

from typing import Any

from dispatch.core import dtypes
from dispatch.core.cases import FLOATS, ROWS, Cases, Draw
from dispatch.core.desc import checked_axis, integer
from dispatch.core.op import Op, define
from dispatch.core.rules import Arguments, Outcome
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.reductions import sum_of_terms, total_types

__all__ = ["cumsum", "topk"]


def _cumsum(args: Arguments) -> Outcome:
    x, given = args.tensors["x"], args.attrs["axis"]
    compute, dtype, _ = total_types(args, 0)
    if given is None:
        return Outcome((x.size,), compute, dtype, None, (("axis", None),))
    return Outcome(x.shape, compute, dtype, x, (("axis", checked_axis(given, x.ndim, "cumsum: axis")),))


def _topk(args: Arguments) -> Outcome:
    x, k = args.tensors["x"], integer(args.attrs["k"], "topk: k")
    axis = checked_axis(args.attrs["axis"], x.ndim, "topk: axis")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: k={k} must be from 0 to the size of axis {axis} of x of shape {x.shape}")
    args.refuse_lossy_dtype()
    shape, attrs = (
        (*x.shape[:axis], k, *x.shape[axis + 1 :]),
        (("k", k), ("axis", axis), ("largest", args.flag("largest"))),
    )
    indices = Outcome(shape, dtypes.I64, dtypes.I64, x, largest=max(x.shape[axis] - 1, 0))
    return Outcome(shape, x.dtype, x.dtype if args.dtype is None else args.dtype, x, attrs, True, further=[indices])


def _draw_topk(parts: Draw) -> str:
    rows, columns = parts.matrix()
    return f"topk x={parts.tensor([rows, columns])} k={min(parts.pick([1, 5, 8, 50, 300, 1000]), columns)}"


_CUMSUM = define(
    Op(
        "cumsum",
        "scan",
        ("x",),
        ("axis",),
        _cumsum,
        Cases(
            [f"cumsum x={FLOATS} axis=1", f"cumsum x={ROWS} axis=1"],
            lambda parts: f"cumsum x={parts.tensor(parts.matrix())} axis={parts.pick(['0', '1', '1', 'none'])}",
            "order",
            scale=sum_of_terms,
        ),
        {"axis": None},
        in_place=("x",),
    )
)
_TOPK = define(
    Op(
        "topk",
        "select",
        ("x",),
        ("k", "axis", "largest"),
        _topk,
        Cases([f"topk x={ROWS} k=5", "topk x=f16:2x2501 k=130 largest=false"], _draw_topk, "order", signed_zeros=True),
        {"axis": -1, "largest": True},
        further_results=("indices",),
        compiled=("largest",),
        implied=("largest",),
    )
)


def cumsum(
    x: Operand,
    axis: int | None = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The running sum along `axis`, or with None of the flattened `x`. Integers and bool widen to 64 bits."""
    return call(_CUMSUM, (x,), (axis,), post, dtype, out, impl)


def topk(
    x: Operand,
    k: int,
    axis: int = -1,
    largest: bool = True,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The `k` largest or smallest elements along `axis`, in order, and their indices. NaN is the largest of all.

    Of equal elements the lower index comes first. `post` and `dtype` are for the values, and `out` is a pair.
    """
    return call(_TOPK, (x,), (k, axis, largest), post, dtype, out, impl)
