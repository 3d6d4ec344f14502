"""The ops that move elements. Those that can give a view do so before any dispatch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dispatch import registry
from dispatch.calls import Describing, call
from dispatch.core import dtypes
from dispatch.core.desc import LAYOUTS, MAX_RANK, Shape, TensorDesc, checked_axis, integers, reshaped_strides
from dispatch.core.dlpack import exportable
from dispatch.core.errors import IndexOutOfRange
from dispatch.core.problem import Step
from dispatch.definition import Arguments, Op, Outcome, ValueCheck, define
from dispatch.operands import coerce, desc_of
from dispatch.ops import Operand, Post
from dispatch.tensor import Tensor


def _moved(args: Arguments, shape: Shape, like: TensorDesc | None, *attrs: tuple[str, Any]) -> Outcome:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{args.op}: the result would have rank {len(shape)}; the limit is {MAX_RANK}")
    dtype = args.promoted([name for name in args.tensors if name != "indices"]) if args.dtype is None else args.dtype
    return Outcome(shape, dtype, dtype, like, attrs, exact=True)


def _new_shape(old: Shape, given: Any) -> Shape:
    shape, size = integers(given, "reshape: shape"), math.prod(old)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple([size // known if n == -1 else n for n in shape])
    if min(shape, default=0) < 0 or math.prod(shape) != size or len(shape) > MAX_RANK:
        raise ValueError(f"reshape: cannot give x of shape {old} the shape {given}")
    return shape


def _permutation(rank: int, given: Any) -> Shape:
    if given is None:
        return tuple(reversed(range(rank)))
    axes = tuple([checked_axis(axis, rank, "transpose: axes") for axis in integers(given, "transpose: axes")])
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"transpose: axes={given} must name each of the {rank} axes of x once")
    return axes


def _reshape(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    shape = _new_shape(x.shape, args.attrs["shape"])
    return _moved(args, shape, x, ("shape", shape))


def _transpose(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    axes = _permutation(x.ndim, args.attrs["axes"])
    return _moved(args, tuple([x.shape[axis] for axis in axes]), x, ("axes", axes))


def _reorder(args: Arguments) -> Outcome:
    x, layout = args.tensors["x"], args.attrs["layout"]
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"reorder: layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    axis = 1 if layout == "nchw" and x.ndim < 2 else args.channel_axis()
    like = TensorDesc(x.shape, x.dtype, layout, channel_axis=axis)
    return _moved(args, x.shape, like, ("layout", layout), ("channel_axis", axis))


def _astype(args: Arguments) -> Outcome:
    x, dtype = args.tensors["x"], dtypes.real_dtype(args.attrs["dtype"], f"{args.op}: dtype")
    return Outcome(x.shape, dtype, dtype, x, (("dtype", dtype),), exact=True)


def _concatenate(args: Arguments) -> Outcome:
    first = args.tensors["tensors[0]"]
    if args.attrs["axis"] is None:
        return _moved(args, (sum(tensor.size for tensor in args.tensors.values()),), None, ("axis", None))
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
    return _moved(args, (*before, length, *after), like, ("axis", axis))


def _take(args: Arguments) -> Outcome:
    x, indices = args.tensors["x"], args.tensors["indices"]
    axis = None if args.attrs["axis"] is None else checked_axis(args.attrs["axis"], x.ndim, "take: axis")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"take: indices must be integers, got {indices.dtype}")
    if indices.size and not (x.size if axis is None else x.shape[axis]):
        place = "x" if axis is None else f"axis {axis} of x"
        raise IndexOutOfRange(f"take: indices point into {place}, which is empty (shape {x.shape})")
    if axis is None:
        return _moved(args, indices.shape, None, ("axis", None))
    return _moved(args, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x, ("axis", axis))


def _check_indices(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, ValueCheck]:
    axis = step.attr("axis")
    size = operands[0].size if axis is None else operands[0].shape[axis]
    where = f"x of {size} elements" if axis is None else f"axis {axis} of size {size}"

    def check(indices: Any) -> None:
        for index in (int(np.min(indices)), int(np.max(indices))) if np.size(indices) else ():
            if not -size <= index < size:
                raise IndexOutOfRange(f"take: indices hold {index}, out of range for {where}")

    return {"indices": check}


_RESHAPE = define(Op("reshape", "movement", ("x",), ("shape",), _reshape))
_TRANSPOSE = define(Op("transpose", "movement", ("x",), ("axes",), _transpose, {"axes": None}))
_REORDER = define(
    Op("reorder", "movement", ("x",), ("layout", "channel_axis"), _reorder, {"channel_axis": 1}, in_place=("x",))
)
_ASTYPE = define(Op("astype", "elementwise", ("x",), ("dtype",), _astype, fusable=True, in_place=("x",)))
_CONCATENATE = define(Op("concatenate", "movement", ("tensors",), ("axis",), _concatenate, {"axis": 0}))
_TAKE = define(Op("take", "movement", ("x", "indices"), ("axis",), _take, {"axis": 0}, checks=_check_indices))


def _viewable(op: str, x: Any, post: Post, dtype: Any, out: Any, impl: Any) -> Any:
    """`x` as an array or tensor, if the call asks for nothing that a view could not give."""
    if post is not None or dtype is not None or out is not None or type(impl) is Describing or x is None:
        return None
    if impl is not None:
        registry.check_name(impl, f"{op}: impl")
    value = coerce(x, f"{op}: x")
    if type(value) is np.ndarray:
        dtypes.real_dtype(value.dtype, f"{op}: x")
    return value if isinstance(value, np.ndarray | Tensor) else None


def _reshaped_view(x: Tensor, shape: Shape) -> Tensor | None:
    desc, kept = x.desc, 0
    if desc.blocking:
        kept = desc.channel_axis + 1
        if len(shape) != desc.ndim or shape[:kept] != desc.shape[:kept] or not desc.size:
            return None
    strides = reshaped_strides(desc.shape[kept:], desc.strides[kept:], shape[kept:])
    return None if strides is None else x.view_as(desc._replace(shape=shape, strides=desc.strides[:kept] + strides))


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
    value = _viewable("reshape", x, post, dtype, out, impl)
    if value is not None:
        sizes = _new_shape(value.shape, shape)
        if isinstance(value, Tensor):
            if (view := _reshaped_view(value, sizes)) is not None:
                return view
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
    value = _viewable("transpose", x, post, dtype, out, impl)
    if value is None or (isinstance(value, Tensor) and value.desc.blocking):
        return call(_TRANSPOSE, (x,), (axes,), post, dtype, out, impl)
    order = _permutation(value.ndim, axes)
    if not isinstance(value, Tensor):
        return exportable(value.transpose(order))
    shape, strides = (tuple([sizes[axis] for axis in order]) for sizes in (value.shape, value.desc.strides))
    return value.view_as(value.desc._replace(shape=shape, strides=strides))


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
            Arguments("reorder", {"x": target}, {"layout": layout, "channel_axis": channel_axis}, None, None)
        )
        assert wanted.like is not None
        if target.size and (target.blocking, target.order) != (wanted.like.blocking, wanted.like.order):
            raise ValueError(f"reorder: out has layout {target.layout}, but layout={layout!r}")
    return call(_REORDER, (x,), (layout, channel_axis), post, dtype, out, impl)


def astype(x: Operand, dtype: Any, *, post: Post = None, out: Any = None, impl: str | None = None) -> Any:
    """A copy in another dtype. Floats round to the nearest, and become integers by truncation."""
    return call(_ASTYPE, (x,), (dtype,), post, None, out, impl)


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
    if not isinstance(tensors, list | tuple | np.ndarray | Tensor) or isinstance(tensors, TensorDesc):
        raise TypeError(f"concatenate: tensors must be a list or tuple, got {type(tensors).__name__}")
    if not len(tensors):
        raise ValueError("concatenate: tensors is empty")
    return call(_CONCATENATE, tuple(tensors), (axis,), post, dtype, out, impl)


def take(
    x: Operand,
    indices: Operand,
    axis: int | None = 0,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The elements at `indices` along `axis`, or with None of the flattened `x`. Negative ones count from the end."""
    if type(indices) is list and not indices:
        indices = np.empty(0, np.int64)
    return call(_TAKE, (x, indices), (axis,), post, dtype, out, impl)
