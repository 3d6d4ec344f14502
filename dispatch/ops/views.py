"""More ways to view a tensor, and to join or split them. Some are just a `reshape` or a slice."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dispatch.core.cases import ROWS, Cases
from dispatch.core.desc import Shape, TensorDesc, checked_axis, integers
from dispatch.core.dlpack import exportable
from dispatch.core.op import BUILT_ON
from dispatch.core.rules import LIST, Arguments, Outcome, broadcast
from dispatch.eager.calls import Describing, call
from dispatch.ops.arguments import Axes, Operand, Post
from dispatch.ops.movement import listed, moved, movement, reorder, reshape, viewable
from dispatch.tensor import Tensor
from dispatch.tensor.operands import coerce, desc_of

__all__ = ["broadcast_to", "expand_dims", "split", "squeeze", "stack"]


def broadcast_shape(args: Arguments, name: str) -> Shape:
    """The attribute `shape`, which that operand has to broadcast to."""
    try:
        shape = TensorDesc(args.attrs["shape"]).shape
    except (TypeError, ValueError) as error:
        raise type(error)(f"{args.op}: {error}") from None
    if broadcast(shape, args.tensors[name].shape) != shape:
        raise ValueError(f"{args.op}: {name} has shape {args.tensors[name].shape}, which does not broadcast to {shape}")
    return shape


def _broadcast_to(args: Arguments) -> Outcome:
    shape = broadcast_shape(args, "x")
    return moved(args, shape, args.tensors["x"], ("shape", shape))


def _stack(args: Arguments) -> Outcome:
    first = args.tensors["tensors[0]"].shape
    for name, tensor in args.tensors.items():
        if tensor.shape != first:
            raise ValueError(f"stack: {name} has shape {tensor.shape}, but tensors[0] has {first}")
    axis = checked_axis(args.attrs["axis"], len(first) + 1, "stack: axis")
    return moved(args, (*first[:axis], len(args.tensors), *first[axis:]), None, ("axis", axis))


_BROADCAST_TO = movement(
    "broadcast_to",
    "x",
    "shape",
    _broadcast_to,
    Cases(
        ["broadcast_to x=f32:67x131 shape=2,67,131 dtype=f16"],
        lambda parts: f"broadcast_to x={parts.tensor([parts.size // 4 + 1])} shape=4,{parts.size // 4 + 1} dtype=f32",
    ),
)
_STACK = movement(
    "stack",
    "tensors",
    "axis",
    _stack,
    Cases(
        [f"stack tensors={ROWS} tensors=f16:67x131 axis=1"],
        lambda parts: "stack" + f" tensors={parts.tensor(parts.matrix())}" * 2,
    ),
    defaults={"axis": 0},
    roles={"tensors": LIST},
)
BUILT_ON.update(squeeze="reshape", expand_dims="reshape", split="reshape")


def _described(x: Any, where: str) -> tuple[Any, TensorDesc]:
    value = coerce(x, where)
    return value, desc_of(value, where)


def _axes(op: str, given: Any, rank: int) -> list[int]:
    return list(Arguments(op, {}, {"axis": given}, None, None, {}).axes(rank))


def broadcast_to(
    x: Operand,
    shape: int | Sequence[int],
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`x` repeated to `shape`. A view, unless `x` is blocked or `post`, `dtype` or `out` is given."""
    value = viewable("broadcast_to", x, post, dtype, out, impl)
    if value is None or (desc := desc_of(value, "broadcast_to: x")).blocking:
        return call(_BROADCAST_TO, (x,), (shape,), post, dtype, out, impl)
    sizes = broadcast_shape(Arguments("broadcast_to", {"x": desc}, {"shape": shape}, None, None, {}), "x")
    if isinstance(value, Tensor):
        return value.view_as(desc.viewed(sizes, desc.strides_over(sizes)))
    return exportable(np.broadcast_to(value, sizes))


def squeeze(
    x: Operand,
    axis: Axes = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Without these axes of size 1, or all such. A view, as `reshape` gives one."""
    x, desc = _described(x, "squeeze: x")
    axes = [n for n in _axes("squeeze", axis, desc.ndim) if axis is not None or desc.shape[n] == 1]
    if any([desc.shape[n] != 1 for n in axes]):
        raise ValueError(f"squeeze: axis={axis} of x of shape {desc.shape} does not have size 1")
    shape = [size for n, size in enumerate(desc.shape) if n not in axes]
    return reshape(x, shape, post=post, dtype=dtype, out=out, impl=impl)


def expand_dims(
    x: Operand,
    axis: int | Sequence[int],
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """With new axes of size 1 at these places of the result. A view, as `reshape` gives one."""
    x, desc = _described(x, "expand_dims: x")
    shape = list(desc.shape)
    for place in _axes("expand_dims", axis, desc.ndim + len(integers(axis, "expand_dims: axis"))):
        shape.insert(place, 1)
    return reshape(x, shape, post=post, dtype=dtype, out=out, impl=impl)


def stack(
    tensors: Sequence[Operand],
    axis: int = 0,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Join tensors of one shape along a new axis."""
    return call(_STACK, listed("stack", tensors), (axis,), post, dtype, out, impl)


def split(
    x: Operand,
    indices_or_sections: int | Sequence[int],
    axis: int = 0,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """A list of so many equal parts, or of the parts between these indices, as in NumPy.

    They are views, unless `x` is blocked or `post`, `dtype` or a list `out` is given.
    """
    x, desc = _described(x, "split: x")
    if type(impl) is Describing or isinstance(x, TensorDesc):
        raise TypeError("split: it gives views of a tensor with values, and has no problem of its own to describe")
    axis, cuts = (
        checked_axis(axis, desc.ndim, "split: axis"),
        integers(indices_or_sections, "split: indices_or_sections"),
    )
    if not np.ndim(indices_or_sections):
        (count,), size = cuts, desc.shape[axis]
        if count < 1 or size % count:
            raise ValueError(f"split: axis {axis} of x of shape {desc.shape} does not divide into {count} equal parts")
        cuts = tuple([size // count * n for n in range(1, count)])
    if out is not None and (not isinstance(out, list | tuple) or len(out) != len(cuts) + 1):
        raise TypeError(f"split: out must be a list with an array or tensor for each of the {len(cuts) + 1} parts")
    x = reorder(x, "nchw", impl=impl) if desc.blocking else x
    parts = [x[(*[slice(None)] * axis, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]
    targets = [None] * len(parts) if out is None else out
    return [
        reshape(part, part.shape, post=post, dtype=dtype, out=target, impl=impl)
        for part, target in zip(parts, targets, strict=True)
    ]
