"""Tensor descriptions: a shape is logical, and a layout is an order in memory."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from dispatch.core.dtypes import real_dtype

HOST = "cpu"
MAX_RANK = 32

#: How many channels each blocked layout keeps together, and pads the channel count to.
BLOCKS = {"nc4hw4": 4, "nc8hw8": 8, "nc16hw16": 16, "nhwc4": 4}
LAYOUTS = ("nchw", "nhwc", *BLOCKS)

Shape = tuple[int, ...]
_ONLY_INT = frozenset({int})


def integer(value: Any, where: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | np.integer):
        raise TypeError(f"{where} must be an integer, got {value!r}")
    return operator.index(value)


def integers(value: Any, where: str) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (value,)
    if type(value) is tuple and _ONLY_INT.issuperset(map(type, value)):
        return value
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple([integer(item, where) for item in (items if isinstance(items, tuple | list | range) else (items,))])


def checked_axis(value: Any, rank: int, where: str) -> int:
    axis = integer(value, where)
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(f"{where}={axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def dense_strides(shape: Sequence[int], order: Sequence[int], step: int = 1) -> Shape:
    """The strides that leave no gaps, with `order` listing the axes from outermost to innermost."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def layout_order(layout: str, rank: int, channel_axis: int) -> list[int]:
    others = [axis for axis in range(rank) if axis != channel_axis]
    if rank < 2:
        return list(range(rank))
    if layout in ("nhwc", "nhwc4"):
        return [*others, channel_axis]
    return [channel_axis, *others] if channel_axis == 0 else [others[0], channel_axis, *others[1:]]


def layout_strides(shape: Shape, layout: str, channel_axis: int) -> Shape:
    block = BLOCKS.get(layout, 1)
    blocks = [-(-size // block) if axis == channel_axis else size for axis, size in enumerate(shape)]
    return dense_strides(blocks, layout_order(layout, len(shape), channel_axis), block)


class _Fields(NamedTuple):
    shape: Shape
    dtype: np.dtype
    #: In elements. On a blocked channel axis, from one block to the next.
    strides: Shape
    device: str = HOST
    #: The name of a blocked layout, or "".
    blocking: str = ""
    channel_axis: int = 1
    constant: bool = False
    #: "bool", "int" or "float" for a Python scalar, whose value belongs to each call; else "".
    scalar: str = ""
    #: False for a view on a device whose first element is not on a 16-byte boundary.
    aligned: bool = True


class TensorDesc(_Fields):
    """All that the choice of an implementation knows about a tensor. It can stand for an operand of `describe`."""

    __slots__ = ()

    def __new__(
        cls,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        layout: str = "nchw",
        device: Any = HOST,
        *,
        channel_axis: int = 1,
        strides: Sequence[int] | None = None,
        constant: bool = False,
    ) -> Self:
        sizes = integers(shape, "shape")
        if min(sizes, default=0) < 0 or len(sizes) > MAX_RANK or prod(filter(None, sizes)) >= 2**60:
            raise ValueError(
                f"shape must have up to {MAX_RANK} sizes, none negative, and under 2**60 elements: {shape}"
            )
        if layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
        if layout != "nchw" and len(sizes) < 2:
            raise ValueError(f"layout {layout!r} needs a batch and a channel axis, got shape {sizes}")
        axis = checked_axis(channel_axis, len(sizes), "channel_axis") if len(sizes) > 1 else 1
        steps = layout_strides(sizes, layout, axis) if strides is None else integers(strides, "strides")
        if len(steps) != len(sizes):
            raise ValueError(f"strides {steps} do not match shape {sizes}")
        blocking, axis = (layout, axis) if layout in BLOCKS else ("", 1)
        return cls.of(sizes, real_dtype(dtype, "dtype"), steps, device or HOST, blocking, axis, constant)

    @classmethod
    def of(
        cls,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape,
        device: str = HOST,
        blocking: str = "",
        channel_axis: int = 1,
        constant: bool = False,
        scalar: str = "",
        aligned: bool = True,
    ) -> Self:
        """From fields that are known to be valid."""
        return tuple.__new__(cls, (shape, dtype, strides, device, blocking, channel_axis, constant, scalar, aligned))

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorDesc.of, tuple(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def block(self) -> int:
        return BLOCKS[self.blocking] if self.blocking else 1

    @property
    def has_adjacent_channels(self) -> bool:
        """Whether a blocked tensor's channels follow each other in memory, as in `nhwc4` or within one block."""
        return self.shape[self.channel_axis] <= self.block or self.strides[self.channel_axis] == self.block

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take, pad lanes included."""
        return prod(self.padded().shape if self.blocking else self.shape) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Those whose stride says nothing keep their logical place."""
        order, strides = list(range(len(self.shape))), [*self.strides]
        if sorted(strides, reverse=True) == strides and (not strides or strides[-1] >= 0):
            return order
        telling = [axis for axis in order if self.shape[axis] > 1 and self.strides[axis]]
        if len(telling) > 1:
            for place, axis in zip(telling, sorted(telling, key=lambda a: -abs(self.strides[a])), strict=True):
                order[place] = axis
        return order

    @property
    def layout(self) -> str:
        """The layout's name, or "strided" for an order of axes that has none."""
        if self.blocking:
            return self.blocking
        order = [axis for axis in self.order if self.shape[axis] > 1]
        for name in ("nchw", "nhwc"):
            if order == [axis for axis in layout_order(name, self.ndim, 1) if self.shape[axis] > 1]:
                return name
        return "strided"

    @property
    def dense(self) -> bool:
        """Whether the elements fill one stretch of memory, which starts with the first."""
        raw = self.padded()
        tight = dense_strides(raw.shape, raw.order)
        return 0 in raw.shape or all(n == 1 or a == b for n, a, b in zip(raw.shape, raw.strides, tight, strict=True))

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of the lowest element and of one past the highest."""
        raw = self.padded()
        if 0 in raw.shape:
            return 0, 0
        # The negative and the positive reaches, from their sum and the sum of their sizes.
        reaches = [(size - 1) * stride for size, stride in zip(raw.shape, raw.strides, strict=True)]
        total, spread = sum(reaches), sum(map(abs, reaches))
        return (total - spread) // 2, (total + spread) // 2 + 1

    def viewed(self, shape: Shape, strides: Shape) -> "TensorDesc":
        """Another view of the same memory."""
        return tuple.__new__(TensorDesc, (shape, self.dtype, strides, *self[3:]))

    def strides_over(self, shape: Shape) -> Shape:
        """Its strides along the axes of a shape that it broadcasts to."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return (*[0] * (len(shape) - len(own)), *own)

    def padded(self) -> "TensorDesc":
        """The same memory as a plain tensor, in which a blocked channel axis is two: blocks, then lanes."""
        if not self.blocking:
            return self
        axis, block = self.channel_axis, self.block
        shape = (*self.shape[:axis], -(-self.shape[axis] // block), block, *self.shape[axis + 1 :])
        return TensorDesc.of(shape, self.dtype, (*self.strides[: axis + 1], 1, *self.strides[axis + 1 :]), self.device)

    def like(self, shape: Shape, dtype: np.dtype, device: str) -> "TensorDesc":
        """A new dense tensor, in this one's layout if it has the same rank."""
        if len(shape) != len(self.shape):
            return contiguous(shape, dtype, device)
        if self.blocking:
            strides = layout_strides(shape, self.blocking, self.channel_axis)
            return TensorDesc.of(shape, dtype, strides, device, self.blocking, self.channel_axis)
        return TensorDesc.of(shape, dtype, dense_strides(shape, self.order), device)


def contiguous(shape: Shape, dtype: np.dtype, device: str = HOST) -> TensorDesc:
    return TensorDesc.of(shape, dtype, dense_strides(shape, range(len(shape))), device)


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides that show the same elements in the shape `target`, or None where that takes a copy."""
    if 0 in shape:
        return dense_strides(target, range(len(target)))
    source = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    result, left, step = [], 1, 1
    for size in reversed(target):
        if left == 1 and size != 1:
            left, step = source.pop()
        while left % size:
            outer, stride = source.pop()
            if stride != left * step:
                return None
            left *= outer
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
