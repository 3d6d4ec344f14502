"""The ops that move elements. Those that can give a view do so before any dispatch."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import FLOATS, IMAGE, ROWS, Cases, Draw
from dispatch.core.desc import LAYOUTS, MAX_RANK, Shape, TensorDesc, checked_axis, integers, reshaped_strides
from dispatch.core.dlpack import exportable
from dispatch.core.op import Op, define
from dispatch.core.rules import INDICES, LIST, NUMBER, Arguments, Outcome
from dispatch.core.step import Step
from dispatch.eager.calls import Describing, call
from dispatch.ops.arguments import Operand, Post
from dispatch.selection import registry
from dispatch.tensor import Tensor
from dispatch.tensor.operands import coerce, desc_of

__all__ = ["astype", "concatenate", "reorder", "reshape", "transpose"]


def moved(args: Arguments, shape: Shape, like: TensorDesc | None, *attrs: tuple[str, Any]) -> Outcome:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{args.op}: the result would have rank {len(shape)}; the limit is {MAX_RANK}")
    data = [name for name in args.tensors if args.roles.get(name) not in (INDICES, NUMBER)]
    dtype = args.promoted(data) if args.dtype is None else args.dtype
    return Outcome(shape, dtype, dtype, like, attrs, exact=True)


def _new_shape(old: Shape, given: Any) -> Shape:
    if (shape := _completed(integers(given, "reshape: shape"), math.prod(old))) is None:
        raise ValueError(f"reshape: cannot give x of shape {old} the shape {given}")
    return shape


@lru_cache(maxsize=1024)
def _completed(shape: Shape, size: int) -> Shape | None:
    """With its -1 worked out, if it can have so many elements."""
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple([size // known if n == -1 else n for n in shape])
    return None if min(shape, default=0) < 0 or math.prod(shape) != size or len(shape) > MAX_RANK else shape


def _permutation(rank: int, given: Any) -> Shape:
    return tuple(reversed(range(rank))) if given is None else _checked_order(rank, integers(given, "transpose: axes"))


@lru_cache(maxsize=1024)
def _checked_order(rank: int, given: Shape) -> Shape:
    axes = tuple([checked_axis(axis, rank, "transpose: axes") for axis in given])
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"transpose: axes={given} must name each of the {rank} axes of x once")
    return axes


def _reshape(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    shape = _new_shape(x.shape, args.attrs["shape"])
    return moved(args, shape, x, ("shape", shape))


def _transpose(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    axes = _permutation(x.ndim, args.attrs["axes"])
    return moved(args, tuple([x.shape[axis] for axis in axes]), x, ("axes", axes))


def _before_reshape(step: Step, shape: Shape, strides: Shape) -> Shape | None:
    assert step.viewed is not None
    return reshaped_strides(shape, strides, step.viewed)


def _before_transpose(step: Step, shape: Shape, strides: Shape) -> Shape:
    return tuple([stride for _, stride in sorted(zip(step.attr("axes"), strides, strict=True))])


def _reorder(args: Arguments) -> Outcome:
    x, layout = args.tensors["x"], args.attrs["layout"]
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"reorder: layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    axis = 1 if layout == "nchw" and x.ndim < 2 else args.channel_axis()
    like = TensorDesc(x.shape, x.dtype, layout, channel_axis=axis)
    return moved(args, x.shape, like, ("layout", layout), ("channel_axis", axis))


def _astype(args: Arguments) -> Outcome:
    x, dtype = args.tensors["x"], dtypes.real_dtype(args.attrs["dtype"], f"{args.op}: dtype")
    return Outcome(x.shape, dtype, dtype, x, (("dtype", dtype),), exact=True)


def _concatenate(args: Arguments) -> Outcome:
    first = args.tensors["tensors[0]"]
    if args.attrs["axis"] is None:
        return moved(args, (sum(tensor.size for tensor in args.tensors.values()),), None, ("axis", None))
    axis = checked_axis(args.attrs["axis"], first.ndim, "concatenate: axis")
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for name, tensor in args.tensors.items():
        if (tensor.ndim, tensor.shape[:axis], tensor.shape[axis + 1 :]) != (first.ndim, before, after):
            raise ValueError(
                f"concatenate: {name} has shape {tensor.shape} and tensors[0] has {first.shape}, "
                f"but they may differ only along axis {axis}"
            )
    length = sum(tensor.shape[axis] for tensor in args.tensors.values())
    like = next((tensor for tensor in args.tensors.values() if tensor.size), first)
    return moved(args, (*before, length, *after), like, ("axis", axis))


def _draw_reshape(parts: Draw) -> str:
    shape = parts.image()[0]
    return f"reshape x={parts.tensor(shape, 'nhwc')} shape={shape[0]},-1 dtype=f32"


def _draw_reorder(parts: Draw) -> str:
    shape, layout = parts.image()
    target = parts.pick([name for name in ("nchw", "nhwc", "nc4hw4") if name != layout])
    return f"reorder x={parts.tensor(shape, layout)} layout={target}{parts.pick(['', '', ' dtype=f16'])}"


def _draw_concatenate(parts: Draw) -> str:
    rows, columns = parts.matrix()
    half = parts.tensor((rows, -(-columns // 2)))
    return f"concatenate tensors={half} tensors={half} axis=1"


def movement(
    name: str, operands: str, attrs: str, rule: Callable[[Arguments], Outcome], cases: Cases, **more: Any
) -> Op:
    cases = cases._replace(signed_zeros=True)
    return define(Op(name, "movement", tuple(operands.split()), tuple(attrs.split()), rule, cases, **more))


_RESHAPE = movement(
    "reshape",
    "x",
    "shape",
    _reshape,
    Cases([f"reshape x=f32:{IMAGE}:nhwc shape=8,3,247 dtype=f32"], _draw_reshape),
    unview=_before_reshape,
)
_TRANSPOSE = movement(
    "transpose",
    "x",
    "axes",
    _transpose,
    Cases(
        [f"transpose x={FLOATS} axes=2,0,1 dtype=f16"],
        lambda parts: f"transpose x={parts.tensor(parts.matrix())} dtype=f32",
        "movement",
    ),
    defaults={"axes": None},
    unview=_before_transpose,
)
_REORDER = movement(
    "reorder",
    "x",
    "layout channel_axis",
    _reorder,
    Cases(
        ["reorder x=f32:2x7x19x23 layout=nc4hw4", "reorder x=u8:2x3x29x31:nhwc layout=nchw dtype=f16"],
        _draw_reorder,
        "movement",
        3,
    ),
    defaults={"channel_axis": 1},
    in_place=("x",),
    implied=("channel_axis",),
)
_CONCATENATE = movement(
    "concatenate",
    "tensors",
    "axis",
    _concatenate,
    Cases(
        [
            f"concatenate tensors={ROWS} tensors=f16:67x5 tensors=f32:67x1 axis=1",
            f"concatenate tensors={ROWS}:s1,67 tensors=f32:2x6x3x1:nc4hw4 tensors=f32:0d axis=none",
        ],
        _draw_concatenate,
        "movement",
    ),
    defaults={"axis": 0},
    roles={"tensors": LIST},
)
_ASTYPE = define(
    Op(
        "astype",
        "elementwise",
        ("x",),
        ("dtype",),
        _astype,
        Cases(
            [f"astype x={FLOATS} dtype=bf16"],
            lambda parts: f"astype x={parts.tensor(parts.matrix())} dtype=f16",
            signed_zeros=True,
        ),
        in_place=("x",),
        fusable=True,
        rounds=True,
    )
)


def viewable(op: str, x: Any, post: Post, dtype: Any, out: Any, impl: Any) -> Any:
    """`x` as an array or tensor, if the call asks for nothing that a view could not give."""
    if post is not None or dtype is not None or out is not None or type(impl) is Describing or x is None:
        return None
    if impl is not None:
        registry.check_name(impl, f"{op}: impl")
    if isinstance(x, Tensor):
        return x
    value = coerce(x, f"{op}: x")
    if type(value) is np.ndarray:
        dtypes.real_dtype(value.dtype, f"{op}: x")
    return value if isinstance(value, np.ndarray) else None


@lru_cache(maxsize=1024)
def _reshaped(desc: TensorDesc, shape: Shape) -> TensorDesc | None:
    kept = 0
    if desc.blocking:
        kept = desc.channel_axis + 1
        if len(shape) != desc.ndim or shape[:kept] != desc.shape[:kept] or not desc.size:
            return None
    strides = reshaped_strides(desc.shape[kept:], desc.strides[kept:], shape[kept:])
    return None if strides is None else desc.viewed(shape, desc.strides[:kept] + strides)


@lru_cache(maxsize=1024)
def _transposed(desc: TensorDesc, order: Shape) -> TensorDesc:
    return desc.viewed(*[tuple([sizes[axis] for axis in order]) for sizes in (desc.shape, desc.strides)])


def reshape(
    x: Operand,
    shape: int | Sequence[int],
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The same elements in logical order, in a new shape with at most one -1. A view wherever one will do."""
    value = viewable("reshape", x, post, dtype, out, impl)
    if value is not None:
        sizes = _new_shape(value.shape, shape)
        if isinstance(value, Tensor):
            if (desc := _reshaped(value.desc, sizes)) is not None:
                return value.view_as(desc)
        elif value.flags.c_contiguous or reshaped_strides(value.shape, value.strides, sizes) is not None:
            return exportable(value.reshape(sizes))
    return call(_RESHAPE, (x,), (shape,), post, dtype, out, impl)


def transpose(
    x: Operand,
    axes: Sequence[int] | None = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Permute the axes (default: reverse them). A view, unless `x` is blocked or `post`, `dtype` or `out` is given."""
    value = viewable("transpose", x, post, dtype, out, impl)
    if value is None or (isinstance(value, Tensor) and value.desc.blocking):
        return call(_TRANSPOSE, (x,), (axes,), post, dtype, out, impl)
    order = _permutation(value.ndim, axes)
    if not isinstance(value, Tensor):
        return exportable(value.transpose(order))
    return value.view_as(_transposed(value.desc, order))


def reorder(
    x: Operand,
    layout: str,
    dtype: Any = None,
    *,
    channel_axis: int = 1,
    post: Post = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """A copy in another layout, and with `dtype` another type. The shape stays."""
    if out is not None:
        target = desc_of(coerce(out, "reorder: out"), "reorder: out")
        wanted = _reorder(
            Arguments("reorder", {"x": target}, {"layout": layout, "channel_axis": channel_axis}, None, None, {})
        )
        assert wanted.like is not None
        if target.size and (target.blocking, target.order) != (wanted.like.blocking, wanted.like.order):
            raise ValueError(f"reorder: out has layout {target.layout}, but layout={layout!r}")
    return call(_REORDER, (x,), (layout, channel_axis), post, dtype, out, impl)


def astype(x: Operand, dtype: Any, *, post: Post = None, out: Any = None, impl: str | None = None) -> Any:
    """A copy in another dtype. Floats round to the nearest, and become integers by truncation."""
    return call(_ASTYPE, (x,), (dtype,), post, None, out, impl)


def listed(op: str, tensors: Any) -> tuple[Operand, ...]:
    if not isinstance(tensors, list | tuple | np.ndarray | Tensor) or isinstance(tensors, TensorDesc):
        raise TypeError(f"{op}: tensors must be a list or tuple, got {type(tensors).__name__}")
    if not len(tensors):
        raise ValueError(f"{op}: tensors is empty")
    return tuple(tensors)


def concatenate(
    tensors: Sequence[Operand],
    axis: int | None = 0,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Join tensors along an existing axis, or with None all their elements in logical order."""
    return call(_CONCATENATE, listed("concatenate", tensors), (axis,), post, dtype, out, impl)
