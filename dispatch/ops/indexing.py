"""The ops that read or write at indices."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import FLOATS, ROWS, Cases, Draw
from dispatch.core.desc import Shape, TensorDesc, checked_axis, reshaped_strides
from dispatch.core.errors import IndexOutOfRange
from dispatch.core.op import Op
from dispatch.core.rules import INDICES, Arguments, Outcome, Range, broadcast
from dispatch.core.step import Step
from dispatch.eager.calls import Describing, call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.movement import moved, movement, reshape
from dispatch.tensor.operands import checked_target, desc_of

__all__ = ["index_copy", "put_along_axis", "take", "take_along_axis"]


def _axis(args: Arguments, may_flatten: bool = False) -> Any:
    """The axis that the indices point into."""
    x, indices, given = args.tensors["x"], args.tensors["indices"], args.attrs["axis"]
    axis = None if given is None and may_flatten else checked_axis(given, x.ndim, f"{args.op}: axis")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{args.op}: indices must be integers, got {indices.dtype}")
    if indices.size and not (x.size if axis is None else x.shape[axis]):
        place = "x" if axis is None else f"axis {axis} of x"
        raise IndexOutOfRange(f"{args.op}: indices point into {place}, which is empty (shape {x.shape})")
    return axis


def _take(args: Arguments) -> Outcome:
    x, indices, axis = args.tensors["x"], args.tensors["indices"], _axis(args, may_flatten=True)
    if axis is None:
        return moved(args, indices.shape, None, ("axis", None))
    return moved(args, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x, ("axis", axis))


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _along(args: Arguments, axis: int, x_broadcasts: bool) -> Shape:
    """The shape of what is taken or put."""
    x, indices = args.tensors["x"], args.tensors["indices"]
    if indices.ndim == x.ndim:
        own = _with_size(x.shape, axis, indices.shape[axis])
        if (shape := broadcast(own, indices.shape)) is not None and (x_broadcasts or shape == own):
            return shape
    raise ValueError(
        f"{args.op}: indices has shape {indices.shape}, but needs the rank of x of shape {x.shape}, and has to "
        f"broadcast to it on all axes but {axis}"
    )


def _take_along_axis(args: Arguments) -> Outcome:
    axis = _axis(args)
    return moved(args, _along(args, axis, x_broadcasts=True), args.tensors["x"], ("axis", axis))


def _updated(args: Arguments, axis: int, shape: Shape) -> Outcome:
    x, values = args.tensors["x"], args.tensors["values"]
    if broadcast(shape, values.shape) != shape:
        raise ValueError(f"{args.op}: values has shape {values.shape}, which does not broadcast to {shape}")
    dtype = x.dtype if args.dtype is None else args.dtype
    if dtypes.is_float(values.dtype) and not dtypes.is_float(dtype):
        raise TypeError(f"{args.op}: values is {values.scalar or values.dtype}, which a tensor of {dtype} cannot hold")
    return Outcome(x.shape, dtype, dtype, x, (("axis", axis),), exact=True)


def _put_along_axis(args: Arguments) -> Outcome:
    axis = _axis(args)
    return _updated(args, axis, _along(args, axis, x_broadcasts=False))


def _index_copy(args: Arguments) -> Outcome:
    x, indices, axis = args.tensors["x"], args.tensors["indices"], _axis(args)
    if indices.ndim > 1:
        raise ValueError(f"index_copy: indices must be one integer or a vector of them, got shape {indices.shape}")
    return _updated(args, axis, _with_size(x.shape, axis, indices.size))


def _index_range(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, Range]:
    axis = step.attr("axis")
    size = operands[0].size if axis is None else operands[0].shape[axis]

    def error(index: int) -> Exception:
        where = f"x of {size} elements" if axis is None else f"axis {axis} of size {size}"
        return IndexOutOfRange(f"{step.op}: indices hold {index}, out of range for {where}")

    return {"indices": Range(-size, size - 1, error)}


def _random_indices(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    x, axis, is_signed = arguments["x"], arguments.get("axis", 0), arguments["indices"].dtype.kind == "i"
    size = x.size if axis is None else x.shape[axis]
    return np.random.default_rng(np.abs(values[:8]).astype(int)).integers(-size * is_signed, max(size, 1), values.size)


def _draw_take(parts: Draw) -> str:
    shape = parts.matrix()
    return f"take x={parts.tensor(shape)} indices={parts.tensor(shape[:1], dtype='i64')}"


def _draw_along(name: str, parts: Draw) -> str:
    rows, columns = parts.matrix()
    picked = [rows, parts.between(1, columns)]
    values = f" values={parts.tensor(picked)}" * (name == "put_along_axis")
    return f"{name} x={parts.tensor([rows, columns])} indices={parts.tensor(picked, dtype='i64')}{values} axis=1"


def _draw_index_copy(parts: Draw) -> str:
    positions = parts.size // 256 + 1
    count = parts.pick([1, parts.between(1, positions)])
    x, values = (parts.tensor([4, size, 64]) for size in (positions, count))
    return f"index_copy x={x} indices={parts.tensor([count], dtype='i64')} values={values} axis=1"


def _indexing(
    name: str, rule: Callable[[Arguments], Outcome], draw: Callable[[Draw], str], *samples: str, **more: Any
) -> Op:
    cases = Cases([f"{name} {sample}" for sample in samples], draw, "indexing", values={"indices": _random_indices})
    cases = cases._replace(integers={"indices": lambda arguments: 0})
    operands = "x indices values" if more.get("updates") else "x indices"
    return movement(name, operands, "axis", rule, cases, roles={"indices": INDICES}, ranges=_index_range, **more)


_TAKE = _indexing(
    "take",
    _take,
    _draw_take,
    f"x={ROWS} indices=i64:7x9 axis=0",
    f"x={ROWS}:s1,67 indices=i64:71x59 axis=none",
    defaults={"axis": 0},
)
_TAKE_ALONG_AXIS = _indexing(
    "take_along_axis",
    _take_along_axis,
    partial(_draw_along, "take_along_axis"),
    f"x={FLOATS} indices=i32:3x1x50 axis=2",
    defaults={"axis": -1},
)
_PUT_ALONG_AXIS = _indexing(
    "put_along_axis",
    _put_along_axis,
    partial(_draw_along, "put_along_axis"),
    f"x={ROWS} indices=i64:67x50 values=f32:67x50 axis=1",
    updates=True,
    in_place=("x",),
)
_INDEX_COPY = _indexing(
    "index_copy",
    _index_copy,
    _draw_index_copy,
    f"x={FLOATS} indices=i64:20 values=f16:3x20x45 axis=1",
    updates=True,
    in_place=("x",),
)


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


def take_along_axis(
    x: Operand,
    indices: Operand,
    axis: int | None = -1,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """From each row along `axis`, the elements at that row's `indices`. With None, those of the flattened `x`."""
    return call(_TAKE if axis is None else _TAKE_ALONG_AXIS, (x, indices), (axis,), post, dtype, out, impl)


def _update(op: Op, x: Any, indices: Any, values: Any, axis: Any, post: Post, dtype: Any, out: Any, impl: Any) -> Any:
    if type(indices) is list and not indices:
        indices = np.empty(0, np.int64)
    target = checked_target(x, f"{op.name}: x") if out is None else x
    result = call(op, (target, indices, values), (axis,), post, dtype, out, impl)
    return x if out is None and type(impl) is not Describing else result


def put_along_axis(
    x: Operand,
    indices: Operand,
    values: Operand,
    axis: int | None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Write `values` at each row's `indices` along `axis`, and return `x`. Of equal indices the last wins.

    With `out`, that gets the result, and `x` stays as it is.
    """
    if axis is None and type(impl) is Describing:
        raise TypeError("put_along_axis: axis=None works on a flattened view of x; describe that, with axis=0")
    if axis is not None:
        return _update(_PUT_ALONG_AXIS, x, indices, values, axis, post, dtype, out, impl)
    where, written = "put_along_axis: " + ("x" if out is None else "out"), x if out is None else out
    desc = desc_of(target := checked_target(written, where), where)
    if desc.blocking or reshaped_strides(desc.shape, desc.strides, (desc.size,)) is None:
        raise ValueError(f"{where} has strides {desc.strides}, so axis=None cannot flatten it without a copy")
    flat = reshape(target, -1)
    source, flat = (flat, None) if out is None else (reshape(x, -1), flat)
    _update(_PUT_ALONG_AXIS, source, indices, values, 0, post, dtype, flat, impl)
    return written


def index_copy(
    x: Operand,
    axis: int,
    indices: Operand,
    values: Operand,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Write the slices of `values` along `axis` to the places `indices` of `x`, and return `x`. The last of equal wins.

    The indices are run-time values, so a cache can be written at any position by the same problem. With `out`, that
    gets the result, and `x` stays as it is.
    """
    return _update(_INDEX_COPY, x, indices, values, axis, post, dtype, out, impl)
