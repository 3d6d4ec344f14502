"""Interpolation: each output is a weighted sum of a few pixels along each axis, its taps.

A device works the taps out as it goes, in one launch. Where launches are cheap they come from a small table, and the
axes are blended one at a time, which takes fewer taps.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from dispatch.core.desc import Shape
from dispatch.core.dtypes import F32, I32, I64
from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, apply, at_least, at_most, bitcast, cast, mad, polynomial, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.elementwise import copy_program, moved, reorder
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.images import ramp, ramp_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.views import View, constant_view, offset_dtype, position_view

#: float32 finds the pixels of a shorter axis, exactly or to within one.
FLOAT32_PIXELS = 2**22
#: Half of the widest vector.
FEW_CHANNELS = 8
#: Along one axis: the offsets of the taps, and their weights unless there is only one.
Taps = tuple[Sequence[Expr], Sequence[Expr]]


class Places(NamedTuple):
    """How a program finds the taps."""

    #: Of positions and offsets.
    dtype: np.dtype
    #: Whether the nearest pixel is found in float32, as PyTorch does.
    in_float32: bool


def _divided(program: OpProgram, n: int, dtype: np.dtype, clamps: bool) -> tuple[Expr, Expr]:
    """The pixel at or before an output's place, and how far the place is beyond it.

    The place is a fraction of integers. In float32 it would be off by 1e-4 at the end of a row of a thousand.
    """
    top = ramp(program, ("numerator", n), dtype)
    bottom, size = (program.index((name, n), dtype) for name in ("denominator", "size"))
    top = at_most(at_least(top, 0), (size - 1) * bottom) if clamps else top
    real = program.accumulator if program.accumulator.kind == "f" else F32
    inverse = 1 / cast(bottom, real)
    if dtype == I64:
        pixel, rest = formulas.divmod_(top, bottom)
    else:
        pixel = cast(apply("floor", cast(top, real) * inverse), dtype)
        rest = top - pixel * bottom
        pixel = select(rest < 0, pixel - 1, select(rest >= bottom, pixel + 1, pixel))
        rest = select(rest < 0, rest + bottom, select(rest >= bottom, rest - bottom, rest))
    return pixel, cast(rest, real) * inverse


def _pixels(program: OpProgram, n: int, places: Places) -> Taps:
    """Along resized axis `n`: the pixels that an output is made of, and their weights."""
    dtype = places.dtype
    mode, last = program.step.attr("mode"), program.index(("size", n), dtype) - 1
    if mode == "nearest" and not places.in_float32:
        return [_divided(program, n, dtype, clamps=True)[0]], ()
    if mode == "nearest":
        place = cast(program.index(("output", n), I32), F32) * bitcast(program.index(("step", n), I32), F32)
        return [at_most(cast(place, dtype), last)], ()
    pixel, t = _divided(program, n, dtype, clamps=mode != "bicubic")
    if mode != "bicubic":
        return [pixel, at_most(pixel + 1, last)], (1 - t, t)
    # Keys' kernel with a = -0.75, at the distances 1 + t, t, 1 - t and 2 - t. In this form its zeros are exact.
    s = 1 - t
    near, far = (polynomial(u, (1, 0, -2.25, 1.25)) for u in (t, s))
    return [at_most(at_least(pixel + tap, 0), last) for tap in range(-1, 3)], (
        t * s * s * -0.75,
        near,
        far,
        s * t * t * -0.75,
    )


def _taps(program: OpProgram, n: int, places: Places) -> Taps:
    pixels, weights = _pixels(program, n, places)
    offsets = [pixel * program.index(("stride", n), places.dtype) for pixel in pixels]
    if program.signature.hoists:
        offsets = [offset + program.index(("channel", n), places.dtype) for offset in offsets]
    return offsets, weights


def _columns(program: OpProgram, n: int, places: Places) -> dict[tuple[str, int, int], np.dtype]:
    """The names and types of the columns of a table: the offsets, and then the weights."""
    count = {"nearest": 1, "bicubic": 4}.get(program.step.attr("mode"), 2)
    weights = {("weight", n, tap): program.accumulator for tap in range(count * (count > 1))}
    return {("offset", n, tap): places.dtype for tap in range(count)} | weights


@memoised
def _table_program(signature: Signature, n: int, places: Places) -> Program:
    program = OpProgram(signature)
    columns = _columns(program, n, places)
    program.slot(("offset", n, 0), places.dtype, "store")
    offsets, weights = _taps(program, n, places)
    for name, value in zip(columns, (*offsets, *weights), strict=True):
        program.store(name, value)
    return program


def _from_table(program: OpProgram, n: int, places: Places) -> Taps:
    columns = [program.load(*column) for column in _columns(program, n, places).items()]
    return columns[: (len(columns) + 1) // 2], columns[(len(columns) + 1) // 2 :]


def _blended(read: Callable[[Expr], Expr], axes: Sequence[Taps], *chosen: Expr) -> Expr:
    """`chosen` has an offset along each of the first few axes."""
    if len(chosen) == len(axes):
        return read(reduce(add, chosen))
    offsets, weights = axes[len(chosen)]
    total, *others = [_blended(read, axes, *chosen, offset) for offset in offsets]
    total = total * weights[0] if weights else total
    for value, weight in zip(others, weights[1:], strict=True):
        total = mad(value, weight, total)
    return total


@memoised
def _program(signature: Signature, count: int, places: Places, is_first: bool, is_last: bool) -> Program:
    """Resizes `count` axes. Between launches the values have the accumulator's type."""
    program = OpProgram(signature)
    dtype = signature.dtypes[0] if is_first else program.accumulator
    program.gathers_near = True
    program.slot("result", signature.dtypes[-1] if is_last else program.accumulator, "store")
    axes = [(_from_table if signature.hoists else _taps)(program, n, places) for n in range(count)]
    if program.step.exact:
        return moved(program, _blended(lambda offset: program.gather(0, dtype, offset), axes))
    value = _blended(lambda offset: cast(program.gather(0, dtype, offset), program.accumulator), axes)
    if is_last:
        return program.finish(value)
    program.store("result", value)
    return program


def _simplest(factor: float, count: int) -> Fraction:
    """The fraction that a scale factor stands for, such as 3/10 for 0.3, with parts that leave room in int64."""
    bounds = (1 << 10, 1 << 20, int(2**60 / (count + factor) / max(factor, 1)))
    fractions = [Fraction(factor).limit_denominator(max(min(bound, bounds[-1]), 1)) for bound in bounds]
    return next((own for own in fractions if float(own) == factor), fractions[-1])


class Scale(NamedTuple):
    """Along one axis, output `i` lies at `(i * step + start) / denominator` among the pixels."""

    step: int
    start: int
    denominator: int
    #: The step in float32, as its bits.
    rounded: int


def _scale(lowered: Lowered, axis: int) -> Scale:
    attrs, size, count = lowered.attrs, lowered.descs[0].shape[axis], lowered.problem.result.shape[axis]
    factor = attrs["scale_factor"] and attrs["scale_factor"][axis - (2 if attrs["channel_axis"] == 1 else 1)]
    step = 1 / _simplest(factor, count) if factor else Fraction(size, count)
    start = Fraction(0) if attrs["mode"] == "nearest" or attrs["align_corners"] else (step - 1) / 2
    step = Fraction(size - 1, max(count - 1, 1)) if attrs["align_corners"] else step
    bottom, rounded = math.lcm(step.denominator, start.denominator), np.float32(1 / factor if factor else size / count)
    return Scale(int(step * bottom), int(start * bottom), bottom, int(rounded.view(I32)))


def _few_channels(lowered: Lowered, axis: int) -> int | None:
    """The channels' axis, if they are too few for a vector and lie within `axis`. Its table then has a row for each."""
    x, channels = lowered.descs[0], lowered.attrs["channel_axis"] % lowered.descs[0].ndim
    is_within = x.order[-2:] == [axis, channels]
    return channels if lowered.target.hoists and is_within and 1 < x.shape[channels] < FEW_CHANNELS else None


def _tap_views(lowered: Lowered, n: int, axis: int, scale: Scale, source: View, places: Places) -> Views:
    """What a program reads to find the taps along `axis`, the `n`-th that it resizes."""
    rank, count = len(source.strides), lowered.problem.result.shape[axis]
    sizes = {"size": lowered.descs[0].shape[axis], "stride": source.strides[axis]}
    sizes |= {"denominator": scale.denominator, "step": scale.rounded}
    views: Views = {(name, n): constant_view(value, rank) for name, value in sizes.items()}
    views |= ramp_views(("numerator", n), places.dtype, axis, rank, scale.step, scale.start)
    views["output", n] = position_view(axis, rank)
    if not lowered.target.hoists:
        return views
    program, sizes_of = _table_program(lowered.signature, n, places), {axis: count}
    views["channel", n] = constant_view(0, rank)
    if (channels := _few_channels(lowered, axis)) is not None:
        sizes_of[channels] = lowered.descs[0].shape[channels]
        views["channel", n] = position_view(channels, rank, source.strides[channels])
    shape, order = tuple([sizes_of.get(own, 1) for own in range(rank)]), lowered.descs[0].order
    table: Views = {
        program.slots[slot].name: lowered.scratch(shape, value.dtype, order) for slot, value in program.stores
    }
    lowered.launch(program, shape, views | table)
    return table


def _passes(lowered: Lowered, axes: list[int]) -> list[list[int]]:
    """The axes of each launch. Along the innermost the taps are not whole vectors, so it comes when there is least."""
    if not lowered.target.hoists or lowered.step.exact:
        return [axes]
    x, shape, innermost = lowered.descs[0], lowered.problem.result.shape, axes[-1]
    return [[axis] for axis in sorted(axes, key=lambda a: 1 if a == innermost else shape[a] / x.shape[a])]


def _repeat(lowered: Lowered, times: dict[int, int]) -> None:
    """Each pixel so many times along these axes: a copy, with one more axis for each along which the source stays."""
    shape, views, source = [*lowered.descs[0].shape], step_views(lowered, 1), lowered.operand(0)
    for axis in sorted(times, reverse=True):
        shape.insert(axis + 1, times[axis])
        views = {name: view.split(axis, times[axis]) for name, view in views.items()}
        source = source.split(axis, 1).pinned(axis + 1)
    lowered.launch(copy_program(lowered.signature, 0), tuple(shape), views | {0: source})


def lower(lowered: Lowered) -> None:
    x, result = lowered.descs[0], lowered.problem.result
    if not (scales := {axis: _scale(lowered, axis) for axis in x.order if result.shape[axis] != x.shape[axis]}):
        reorder(lowered)
        return
    # With other whole factors, float32 does not always find the pixel that integers do.
    times = {axis: own.denominator for axis, own in scales.items() if own.step == own.denominator.bit_count() == 1}
    if lowered.step.exact and all([result.shape[axis] == x.shape[axis] * times.get(axis, 0) for axis in scales]):
        _repeat(lowered, times)
        return
    is_long = max([max(x.shape[axis], result.shape[axis]) for axis in scales]) >= FLOAT32_PIXELS
    in_float32 = lowered.step.exact and not is_long
    is_wide = not in_float32 and any([(x.shape[axis] + 2) * own.denominator >= 2**31 for axis, own in scales.items()])
    places = Places(I64 if is_long or is_wide or result.size >= 2**30 else offset_dtype(x), in_float32)
    source, passes = lowered.operand(0), _passes(lowered, [*scales])
    shape: Shape = x.shape
    for axes in passes:
        shape = tuple([result.shape[axis] if axis in axes else size for axis, size in enumerate(shape)])
        within = [channels for axis in axes if (channels := _few_channels(lowered, axis)) is not None]
        views: Views = {0: source.pinned(*axes, *within)}
        for n, axis in enumerate(axes):
            views |= _tap_views(lowered, n, axis, scales[axis], source, places)
        if axes is passes[-1]:
            views |= step_views(lowered, 1)
        else:
            source = views["result"] = lowered.scratch(shape, lowered.step.accumulator, x.order)
        lowered.launch(
            _program(lowered.signature, len(axes), places, axes is passes[0], axes is passes[-1]), shape, views
        )


LOWERINGS = {"interpolate": Lowering(lower)}
