"""Padding: one map that works out where each element comes from, or where launches are cheap, a copy of each part."""

import itertools
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, at_least, at_most, cast, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import images
from dispatch.impls.lowering.elementwise import copy_program, moved, reorder
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.images import Guards, Reach
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.views import View, constant_view, offset_dtype

#: With more padded axes, the parts are too many to plan.
MOST_AXES = 3
Sides = dict[int, tuple[int, int]]


def _source(mode: str, position: Expr, size: Expr, is_far: bool) -> Expr:
    """The position in the tensor that one in its padding repeats. `is_far` says that it may take several bounces."""
    if mode == "edge":
        return at_most(at_least(position, 0), size - 1)
    period = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode]
    if is_far:
        position = formulas.divmod_(position, period)[1]
    else:
        position = position + select(position < 0, period, select(position >= period, -period, 0))
    return position if mode == "wrap" else at_most(position, period - position - int(mode == "symmetric"))


@memoised
def _program(signature: Signature, guards: Guards, is_far: bool) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    dtype, mode = signature.dtypes[0], program.step.attr("mode")
    if mode == "constant":
        inside = guards.inside(program)
        values = (program.load_if(0, dtype, inside), program.raw(1))
        return program.finish(select(inside, *(cast(cast(x, program.step.dtype), program.accumulator) for x in values)))
    offsets = [
        _source(mode, position, size, is_far) * program.index(("stride", n), guards.dtype)
        for n, (position, size) in enumerate(guards.positions(program))
    ]
    return moved(program, program.gather(0, dtype, reduce(add, offsets)))


def _at_once(lowered: Lowered, sides: Sides, is_far: bool) -> None:
    x, shape, source = lowered.descs[0], lowered.problem.result.shape, lowered.operand(0)
    reaches = [Reach(x.shape[axis], -low, (axis,), (1,)) for axis, (low, _) in sides.items()]
    guards, views = images.guard_views(reaches, shape)
    strides = tuple([source.strides[axis] for axis in sides])
    views[0], views[1] = source.pinned(*sides), lowered.operand(1).broadcast(x.ndim)
    if lowered.attrs["mode"] == "constant":
        views[0] = images.through_windows(views[0], strides, reaches)
    views |= {("stride", n): constant_view(stride, x.ndim) for n, stride in enumerate(strides)}
    guards = guards._replace(dtype=np.promote_types(guards.dtype, offset_dtype(x)))
    lowered.launch(_program(lowered.signature, guards, is_far), shape, step_views(lowered, 1) | views)


class Part(NamedTuple):
    """Along one axis: the tensor itself, one of its borders, or both if they are equally wide."""

    length: int
    #: For each of the one or two, where it starts in the result and in the tensor.
    targets: tuple[int, ...]
    sources: tuple[int, ...]
    #: In the tensor.
    step: int
    is_border: bool = True


def _parts(mode: str, size: int, low: int, high: int) -> list[Part]:
    first, second, step = {
        "reflect": (low, size - 2, -1),
        "symmetric": (low - 1, size - 1, -1),
        "wrap": (size - low, 0, 1),
    }.get(mode, (0, size - 1, 0))
    borders = [Part(low, (0,), (first,), step), Part(high, (low + size,), (second,), step)]
    if low == high:
        borders = [Part(low, (0, low + size), (first, second), step)]
    return [part for part in (Part(size, (low,), (0,), 1, is_border=False), *borders) if part.length]


def _part_by_part(lowered: Lowered, sides: Sides) -> None:
    """The space has one more axis for each padded one, which goes from a border to its opposite."""
    x, mode, outputs = lowered.descs[0], lowered.attrs["mode"], step_views(lowered, 1)

    def placed(view: View, starts: list[tuple[int, ...]], steps: list[int]) -> View:
        own, strides = [view.strides[axis] for axis in sides], [*view.strides]
        for axis, step in zip(sides, steps, strict=True):
            strides[axis] *= step
        strides += [stride * (places[-1] - places[0]) for stride, places in zip(own, starts, strict=True)]
        offset = sum([stride * places[0] for stride, places in zip(own, starts, strict=True)])
        return replace(view, offset=view.offset + offset, strides=tuple(strides))

    for parts in itertools.product(*[_parts(mode, x.shape[axis], *pair) for axis, pair in sides.items()]):
        lengths, targets, sources, steps, borders = map(list, zip(*parts, strict=True))
        shape = (*(dict(enumerate(x.shape)) | dict(zip(sides, lengths, strict=True))).values(), *map(len, targets))
        views: Views = {name: placed(view, targets, [1] * len(parts)) for name, view in outputs.items()}
        views[0], views[1] = placed(lowered.operand(0), sources, steps), lowered.operand(1).broadcast(len(shape))
        lowered.launch_part(copy_program(lowered.signature, int(mode == "constant" and any(borders))), shape, views)


def lower(lowered: Lowered) -> None:
    sides = {axis: pair for axis, pair in enumerate(lowered.attrs["pad_width"]) if any(pair)}
    bounces = lowered.attrs["mode"] not in ("constant", "edge")
    is_far = bounces and any([max(pair) >= lowered.descs[0].shape[axis] for axis, pair in sides.items()])
    if not sides:
        reorder(lowered)
    elif lowered.target.hoists and len(sides) <= MOST_AXES and not is_far:
        _part_by_part(lowered, sides)
    else:
        _at_once(lowered, sides, is_far)


LOWERINGS = {"pad": Lowering(lower)}
