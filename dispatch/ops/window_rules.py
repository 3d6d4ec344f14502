"""What the rules of the ops on images share: 1 to 3 spatial axes, and arguments with a value for each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dispatch.core.desc import Shape, integers
from dispatch.core.rules import Arguments

#: One integer for all spatial axes, or one for each.
type Sizes = int | Sequence[int]
#: The same, where an axis may have a pair: before, and after.
type Padding = int | Sequence[int | Sequence[int]]
Sides = Sequence[tuple[int, int]]


def per_axis(args: Arguments, name: str, least: int, count: int, value: Any) -> Shape:
    if type(value) is int and least <= value < 2**31:
        return (value,) * count
    sizes = integers(value, f"{args.op}: {name}")
    if len(sizes) not in (1, count) or not all(least <= size < 2**31 for size in sizes):
        wanted = ("an integer", "one or two integers", "one or three integers")[count - 1]
        raise ValueError(f"{args.op}: {name} must be {wanted} of {least} or more, got {value}")
    return sizes * (count // len(sizes))


def padding_sides(args: Arguments, count: int, value: Any) -> Sides:
    """For each axis, the padding before and after it."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(items, tuple | list) and any([isinstance(item, tuple | list) for item in items]):
        if len(items) not in (1, count):
            raise ValueError(f"{args.op}: padding must have one pair, or one for each of {count} axes, got {value}")
        return [(*per_axis(args, "padding", 0, 2, item),) for item in items] * (count // len(items))  # type: ignore[return-value]
    if count == 1:
        return [per_axis(args, "padding", 0, 2, value)]  # type: ignore[list-item]
    return [(pad, pad) for pad in per_axis(args, "padding", 0, count, value)]


def padding_attr(sides: Sides) -> tuple[Any, ...]:
    """As a problem has it: pairs only if the sides of some axis differ."""
    return tuple([low for low, _ in sides]) if all([low == high for low, high in sides]) else tuple(sides)


def image_axes(args: Arguments, count: int) -> tuple[int, Shape]:
    """The channel axis, and the sizes of the spatial ones."""
    x = args.tensors["x"]
    if x.ndim != count + 2:
        raise ValueError(f"{args.op}: x must have rank {count + 2}, got shape {x.shape}")
    axis = args.channel_axis()
    if axis not in (1, count + 1):
        raise ValueError(f"{args.op}: channel_axis must be 1 or -1, got {args.attrs['channel_axis']}")
    return axis, x.shape[2:] if axis == 1 else x.shape[1:-1]


def image_shape(args: Arguments, axis: int, channels: int, sizes: Sequence[int], window: Callable[[], str]) -> Shape:
    x = args.tensors["x"]
    if min(sizes) < 1:
        raise ValueError(f"{args.op}: the window of {window()} does not fit x of shape {x.shape} with its padding")
    return (x.shape[0], channels, *sizes) if axis == 1 else (x.shape[0], *sizes, channels)
