"""What the lowerings of ops on images share: the order of their axes, and reading through a window with padding."""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import Shape
from dispatch.core.dtypes import I32, I64
from dispatch.core.schedule import NO_MEMORY
from dispatch.impls.ir.expr import Expr, cast, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Views
from dispatch.impls.lowering.views import View, constant_view, position_view


def sides(padding: Sequence[Any]) -> list[tuple[int, int]]:
    """For each axis, the padding before and after it."""
    return [pad if type(pad) is tuple else (pad, pad) for pad in padding]


def in_nchw(lowered: Lowered, shape: Shape) -> Shape:
    """In the order batch, channels, spatial axes."""
    return shape if lowered.attrs["channel_axis"] == 1 else (shape[0], shape[-1], *shape[1:-1])


def view_in_nchw(lowered: Lowered, view: View) -> View:
    rank = len(view.strides)
    return view if lowered.attrs["channel_axis"] == 1 else view.placed((0, *range(2, rank), 1), rank)


def outputs(lowered: Lowered) -> Views:
    """The result and the operands of the bias and the post-ops, in that order of axes."""
    views = {name: view_in_nchw(lowered, view) for name, view in step_views(lowered, 1).items()}
    if (bias := dict(lowered.step.args).get("bias")) is not None:
        views[bias] = lowered.operand(bias).placed((1,), lowered.problem.result.ndim)
    return views


class Reach(Struct, frozen=True, gc=False):
    """Where along one axis of an image each position of an iteration space reads."""

    #: Of the image.
    size: int
    start: int
    #: The axes of the space that move it, and how far a step along each does.
    axes: Shape
    steps: Shape

    def margins(self, shape: Shape) -> tuple[int, int]:
        """How far it goes beyond each end of the image."""
        low = high = self.start
        for axis, step in zip(self.axes, self.steps, strict=True):
            move = (shape[axis] - 1) * step
            low, high = (low + move, high) if move < 0 else (low, high + move)
        return max(-low, 0), max(high + 1 - self.size, 0)


class Guards(NamedTuple):
    """The axes along which a read may fall outside the image."""

    axes: int = 0
    #: Of positions.
    dtype: np.dtype = I32

    def positions(self, program: Program) -> list[tuple[Expr, Expr]]:
        """For each, the position and the image's size."""
        return [
            (program.index(("position", n), self.dtype), program.index(("size", n), self.dtype))
            for n in range(self.axes)
        ]

    def inside(self, program: Program) -> Expr:
        # Without its sign, a negative position is too large.
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return reduce(and_, [cast(at, unsigned) < cast(size, unsigned) for at, size in self.positions(program)])

    def read(self, program: OpProgram, outside: Expr, stored: np.dtype | None = None) -> Expr:
        """The element of operand 0 in the type of `outside`, or that where there is none."""
        dtype = program.signature.dtypes[0] if stored is None else stored
        if not self.axes:
            return cast(program.load(0, dtype), outside.dtype)
        program.slot(0, dtype, "gather")
        inside = self.inside(program)
        value = cast(program.load_if(0, dtype, inside), outside.dtype)
        return value if outside.op == "const" and outside.value == 0 else select(inside, value, outside)


def guarded(reaches: Sequence[Reach], shape: Shape) -> list[Reach]:
    return [reach for reach in reaches if any(reach.margins(shape))]


def guard_views(reaches: Sequence[Reach], shape: Shape) -> tuple[Guards, Views]:
    views: Views = {}
    largest = 0
    for n, reach in enumerate(reaches):
        views["position", n] = View(NO_MEMORY, reach.start, reach.steps).placed(reach.axes, len(shape))
        views["size", n] = constant_view(reach.size, len(shape))
        largest = max(largest, reach.size + sum(reach.margins(shape)))
    return Guards(len(reaches), I32 if largest < 2**30 else I64), views


def ramp(program: Program, name: Hashable, dtype: np.dtype) -> Expr:
    """A position times a step, plus a start. A device's strides have 32 bits, so in int64 the program multiplies."""
    if dtype == I32:
        return program.index(name, dtype)
    position, step, start = (program.index((name, part), dtype) for part in ("position", "step", "start"))
    return position * step + start


def ramp_views(name: Hashable, dtype: np.dtype, axis: int, rank: int, step: int, start: int = 0) -> Views:
    if dtype == I32:
        return {name: position_view(axis, rank, step, start)}
    sizes: Views = {(name, "step"): constant_view(step, rank), (name, "start"): constant_view(start, rank)}
    return sizes | {(name, "position"): position_view(axis, rank)}


def through_windows(view: View, strides: Shape, reaches: Sequence[Reach]) -> View:
    """`view` has the image's other axes in place, and `strides` are those of the axes that `reaches` are about."""
    offset, moved = view.offset, [*view.strides]
    for stride, reach in zip(strides, reaches, strict=True):
        offset += stride * reach.start
        for axis, step in zip(reach.axes, reach.steps, strict=True):
            moved[axis] += stride * step
    return replace(view, offset=offset, strides=tuple(moved))
