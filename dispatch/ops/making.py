"""The functions that make a tensor. Like NumPy's they give arrays, unless `device` says otherwise."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from dispatch.core import dtypes
from dispatch.core.cases import Cases
from dispatch.core.desc import HOST, integer
from dispatch.core.op import BUILT_ON, Op, define
from dispatch.core.rules import Arguments, Outcome
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.movement import movement
from dispatch.ops.views import broadcast_shape
from dispatch.tensor import devices

__all__ = ["arange", "full", "ones", "zeros"]


def _place(args: Arguments) -> str:
    return HOST if args.attrs["device"] == HOST else devices.find(args.attrs["device"]).name


def _full(args: Arguments) -> Outcome:
    shape = broadcast_shape(args, "fill_value")
    dtype = args.promoted(["fill_value"]) if args.dtype is None else args.dtype
    return Outcome(shape, dtype, dtype, None, (("shape", shape),), exact=True, device=_place(args))


def _arange(args: Arguments) -> Outcome:
    count, given = integer(args.attrs["count"], "arange: count"), args.promoted(["start", "step"])
    if not 0 <= count < 2**60:
        raise ValueError(f"arange: the result would have {count} elements; the limit is 2**60")
    if any([tensor.shape for tensor in args.tensors.values()]) or args.dtype == dtypes.BOOL:
        raise TypeError("arange: start and step must be numbers, and dtype a number type")
    args.refuse_lossy_dtype()
    dtype = given if args.dtype is None else args.dtype
    # A step may be negative where the result's type is not.
    compute = dtype if dtypes.is_float(dtype) or dtype == dtypes.U64 else dtypes.I64
    return Outcome((count,), compute, dtype, None, (("count", count),), device=_place(args))


_FULL = movement(
    "full",
    "fill_value",
    "shape device",
    _full,
    Cases(
        ["full fill_value=f32:131 shape=67,131"],
        lambda parts: f"full fill_value=float shape={parts.size} dtype={parts.dtype}",
    ),
    defaults={"device": HOST},
)
_ARANGE: Op = define(
    Op(
        "arange",
        "movement",
        ("start", "step"),
        ("count", "device"),
        _arange,
        Cases(
            ["arange start=-7 step=0.25 count=4567 dtype=f32"],
            lambda parts: f"arange start=int step=int count={parts.size} dtype={parts.dtype}",
        ),
        {"device": HOST},
        by_keywords=lambda start, step, count, device=HOST, post=None, dtype=None, out=None, impl=None: call(
            _ARANGE, (start, step), (count, device), post, dtype, out, impl
        ),
    )
)
BUILT_ON.update(zeros="full", ones="full")


def full(
    shape: int | Sequence[int],
    fill_value: Operand,
    dtype: Any = None,
    *,
    device: Any = HOST,
    post: Post = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`fill_value` everywhere, by default in its own type. As for `to_device`, a `device` of None is the best."""
    return call(_FULL, (fill_value,), (shape, device), post, dtype, out, impl)


def zeros(
    shape: int | Sequence[int],
    dtype: Any = None,
    *,
    device: Any = HOST,
    post: Post = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Zeros, by default in float64."""
    return call(_FULL, (0.0,), (shape, device), post, dtype, out, impl)


def ones(
    shape: int | Sequence[int],
    dtype: Any = None,
    *,
    device: Any = HOST,
    post: Post = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Ones, by default in float64."""
    return call(_FULL, (1.0,), (shape, device), post, dtype, out, impl)


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = HOST,
    post: Post = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """From `start` in steps to before `stop`, or with one argument from 0 to before that."""
    ends = (0, start, step) if stop is None else (0 if start is None else start, stop, step)
    if not all([isinstance(end, numbers.Real) for end in ends]):
        raise TypeError(f"arange: start, stop and step must be numbers, got {ends!r:.80}")
    if not step or not all(map(math.isfinite, ends)):
        raise ValueError(f"arange: start, stop and step must be finite, and step not 0; got {ends}")
    if all([isinstance(end, numbers.Integral) for end in ends]):
        start, stop, step = map(int, ends)
        count = -((start - stop) // step)
    else:
        start, stop, step = map(float, ends)
        # The step as NumPy rounds it.
        count, step = math.ceil(min((stop - start) / step, 2**60)), (start + step) - start
    return call(_ARANGE, (start, step), (max(count, 0), device), post, dtype, out, impl)
