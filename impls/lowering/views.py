"""Views of tensors over an iteration space, and how that space collapses to a few axes."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.dtypes import I32, I64
from dispatch.core.schedule import NO_MEMORY


@lru_cache(maxsize=4096)
def _scattered(strides: Shape, axes: Shape, rank: int) -> Shape:
    """Most strides stay the same from one shape to the next."""
    placed = [0] * rank
    for axis, stride in zip(axes, strides, strict=True):
        placed[axis] += stride
    return tuple(placed)


class View(Struct, frozen=True, gc=False):
    """Where the element at each position of an iteration space lies. All numbers count elements."""

    #: Its number in the schedule.
    buffer: int
    offset: int
    strides: Shape
    #: With a block above 1, the stride of `axis` is that of its blocks.
    block: int = 1
    axis: int = 0

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost."""
        return sorted(range(len(self.strides)), key=lambda axis: -abs(self.strides[axis]) or -(1 << 62))

    def placed(self, axes: Sequence[int], rank: int) -> "View":
        """In a space of `rank` axes, of which this view's own are `axes`. It is broadcast along the others."""
        return View(
            self.buffer,
            self.offset,
            _scattered(self.strides, tuple(axes), rank),
            self.block,
            axes[self.axis] if self.block > 1 else 0,
        )

    def broadcast(self, rank: int) -> "View":
        extra = rank - len(self.strides)
        return (
            View(self.buffer, self.offset, (0,) * extra + self.strides, self.block, self.axis + extra)
            if extra
            else self
        )

    def reach(self, axis: int, position: int) -> int:
        if self.block > 1 and axis == self.axis:
            return position // self.block * self.strides[axis] + position % self.block
        return position * self.strides[axis]

    def starting_at(self, axis: int, position: int) -> "View":
        return replace(self, offset=self.offset + self.reach(axis, position))

    def pinned(self, *axes: int) -> "View":
        """Staying at the start of these axes, along which a program finds its own way."""
        return replace(self, strides=tuple([0 if n in axes else stride for n, stride in enumerate(self.strides)]))

    def split(self, axis: int, inner: int) -> "View":
        """With a plain axis as two, of which the second has `inner` elements."""
        strides = (*self.strides[:axis], self.strides[axis] * inner, *self.strides[axis:])
        return replace(self, strides=strides, axis=self.axis + (self.axis > axis))


def view_of(buffer: int, desc: TensorDesc) -> View:
    strides = desc.strides
    if 1 in desc.shape:
        strides = tuple([0 if size == 1 else stride for size, stride in zip(desc.shape, strides, strict=True)])
    if not desc.blocking:
        return View(buffer, 0, strides)
    axis = desc.channel_axis
    if desc.has_adjacent_channels:
        return View(buffer, 0, (*strides[:axis], int(desc.shape[axis] > 1), *strides[axis + 1 :]))
    return View(buffer, 0, strides, desc.block, axis)


def constant_view(value: int, rank: int) -> View:
    """For an index slot: the way that a size reaches a kernel at run time."""
    return View(NO_MEMORY, value, (0,) * rank)


def position_view(axis: int, rank: int, step: int = 1, start: int = 0) -> View:
    """For an index slot: the position along an axis."""
    return View(NO_MEMORY, start, _scattered((step,), (axis,), rank))


def offset_dtype(desc: TensorDesc) -> np.dtype:
    """The narrower type that holds every position and offset within a tensor."""
    low, high = desc.extent
    return I32 if max(high - low, desc.size) < 2**30 else I64


class Axis(Struct, frozen=True, gc=False):
    size: int
    #: One for each view.
    strides: Shape


class Nest(Struct, gc=False):
    """A box of an iteration space, with its axes merged, and in the first view's order from outermost to innermost."""

    offsets: Shape
    kept: list[Axis]
    reduced: list[Axis]
    #: The volumes of the two.
    rows: int = 1
    length: int = 1

    def __post_init__(self) -> None:
        self.rows, self.length = math.prod(map(_SIZE, self.kept)), math.prod(map(_SIZE, self.reduced))

    @property
    def across_rows(self) -> bool:
        """Whether neighbours in the first view's memory belong to different rows."""
        return not self.reduced or (bool(self.kept) and _distance(self.kept[-1]) < _distance(self.reduced[-1]))


_SIZE, _STRIDES, _OFFSET, _BLOCK = map(attrgetter, ("size", "strides", "offset", "block"))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(map(_SIZE, axes))


def _distance(axis: Axis) -> int:
    return abs(axis.strides[0]) or 1 << 62


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """With each axis that continues the next one joined to it."""
    result = list(axes[:1])
    for axis in axes[1:]:
        size, strides, last = axis.size, axis.strides, result[-1]
        # The first stride alone tells most pairs apart.
        if last.strides[0] == strides[0] * size and last.strides == tuple([stride * size for stride in strides]):
            result[-1] = Axis(last.size * size, strides)
        else:
            result.append(axis)
    return result


def _in_order(axes: list[Axis]) -> list[Axis]:
    return merged(sorted(axes, key=_distance, reverse=True)) if len(axes) > 1 else axes


def _pieces(size: int, blocks: list[int]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Cut an axis into ranges that are regular in every block size: each one's start, and its (count, step) pairs."""
    start, steps = 0, [*blocks, 1]
    for place, step in enumerate(steps):
        if count := (size - start) // step:
            inner = [(outer // fine, fine) for outer, fine in zip(steps[place:], steps[place + 1 :], strict=False)]
            yield start, [(count, step), *inner]
            start += count * step


def nests(shape: Shape, reduced: Collection[int], views: Sequence[View]) -> list[Nest]:
    """The space as one nest, or as several where a blocked axis ends in a part of a block."""
    kept: list[Axis] = []
    folded: list[Axis] = []
    blocked = () if max(map(_BLOCK, views)) == 1 else {view.axis for view in views if view.block > 1}
    for axis, strides in enumerate(zip(*map(_STRIDES, views), strict=True)):
        if shape[axis] != 1 and axis not in blocked:
            (folded if axis in reduced else kept).append(Axis(shape[axis], strides))
    offsets = tuple(map(_OFFSET, views))
    if not blocked:
        return [Nest(offsets, _in_order(kept), _in_order(folded))]
    boxes = [(offsets, kept, folded)]
    for axis in sorted(blocked):
        blocks = sorted({view.block for view in views if view.block > 1 and view.axis == axis}, reverse=True)
        pieces, cut = list(_pieces(shape[axis], blocks)), []
        assert axis not in reduced or len(pieces) == 1, "a row cannot span launches; see Lowering.takes_blocked"
        for (offsets, kept, folded), (start, parts) in itertools.product(boxes, pieces):
            moved = tuple([offset + view.reach(axis, start) for offset, view in zip(offsets, views, strict=True)])
            steps = [Axis(n, tuple([view.reach(axis, step) for view in views])) for n, step in parts if n > 1]
            cut.append((moved, kept, folded + steps) if axis in reduced else (moved, kept + steps, folded))
        boxes = cut
    return [Nest(offsets, _in_order(kept), _in_order(folded)) for offsets, kept, folded in boxes]
