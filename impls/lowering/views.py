"""Views of tensors over an iteration space, and how that space collapses to a few axes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from dispatch.core.desc import Shape, TensorDesc

#: Values of `View.buffer` other than the place of a kernel's argument.
SCRATCH, NO_MEMORY = -1, -2


class View(NamedTuple):
    """Where the element at each position of an iteration space lies. All numbers count elements."""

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
        strides = [0] * rank
        for axis, stride in zip(axes, self.strides, strict=True):
            strides[axis] = stride
        return View(self.buffer, self.offset, tuple(strides), self.block, axes[self.axis] if self.block > 1 else 0)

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
        return self._replace(offset=self.offset + self.reach(axis, position))

    def split(self, axis: int, inner: int) -> "View":
        """With a plain axis as two, of which the second has `inner` elements."""
        strides = (*self.strides[:axis], self.strides[axis] * inner, *self.strides[axis:])
        return self._replace(strides=strides, axis=self.axis + (self.axis > axis))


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


class Axis(NamedTuple):
    size: int
    #: One for each view.
    strides: Shape


class Nest(NamedTuple):
    """A box of an iteration space, with its axes merged, and in the first view's order from outermost to innermost."""

    offsets: Shape
    kept: list[Axis]
    reduced: list[Axis]

    @property
    def rows(self) -> int:
        return volume(self.kept)

    @property
    def length(self) -> int:
        return volume(self.reduced)

    @property
    def across_rows(self) -> bool:
        """Whether neighbours in the first view's memory belong to different rows."""
        return not self.reduced or (bool(self.kept) and _distance(self.kept[-1]) < _distance(self.reduced[-1]))


def volume(axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis.size
    return total


def _distance(axis: Axis) -> int:
    return abs(axis.strides[0]) or 1 << 62


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """With each axis that continues the next one joined to it."""
    result = list(axes[:1])
    for axis in axes[1:]:
        size, strides = axis
        if result[-1].strides == tuple([stride * size for stride in strides]):
            result[-1] = Axis(result[-1].size * size, strides)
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
    boxes = [Nest(tuple([view.offset for view in views]), [], [])]
    blocked = [view for view in views if view.block > 1]
    for axis, strides in enumerate(zip(*[view.strides for view in views], strict=True)):
        size, side = shape[axis], 2 if axis in reduced else 1
        if size == 1:
            continue
        blocks = sorted({view.block for view in blocked if view.axis == axis}, reverse=True) if blocked else []
        if not blocks:
            for box in boxes:
                box[side].append(Axis(size, strides))  # type: ignore[union-attr]
            continue
        cut = []
        for box in boxes:
            for start, parts in _pieces(size, blocks):
                offsets = tuple(
                    offset + view.reach(axis, start) for offset, view in zip(box.offsets, views, strict=True)
                )
                cut.append(Nest(offsets, list(box.kept), list(box.reduced)))
                steps = [Axis(n, tuple(view.reach(axis, step) for view in views)) for n, step in parts if n > 1]
                cut[-1][side].extend(steps)  # type: ignore[union-attr]
        assert side == 1 or len(cut) == len(boxes), "a row cannot span launches; see takes_blocked"
        boxes = cut
    return [Nest(box.offsets, _in_order(box.kept), _in_order(box.reduced)) for box in boxes]
