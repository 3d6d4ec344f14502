"""Padding and interpolation: maps that work out where each element comes from."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from operator import add

import numpy as np

from dispatch.core.dtypes import F32, I32, I64
from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, apply, at_least, at_most, bitcast, cast, mad, polynomial, rarely, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import images
from dispatch.impls.lowering.elementwise import moved, reorder
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.images import Guards, Reach
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.views import constant_view, offset_dtype, position_view

#: float32 finds the pixels of a shorter axis, exactly or to within one.
FLOAT32_PIXELS = 2**22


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
def _pad_program(signature: Signature, guards: Guards, is_far: bool) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    dtype, mode, inside = signature.dtypes[0], program.step.attr("mode"), guards.inside(program)

    def converted(value: Expr) -> Expr:
        return cast(cast(value, program.step.dtype), program.accumulator)

    if mode == "constant":
        return program.finish(select(inside, converted(program.load_if(0, dtype, inside)), converted(program.raw(1))))
    offsets = [
        _source(mode, position, size, is_far) * program.index(("stride", n), guards.dtype)
        for n, (position, size) in enumerate(guards.positions(program))
    ]
    value = converted(program.gather("corner", dtype, reduce(add, offsets)))
    # A CPU loads whole vectors from the inside.
    return program.finish(
        rarely(~inside, value, converted(program.load_if(0, dtype, inside))) if signature.hoists else value
    )


def pad(lowered: Lowered) -> None:
    x, shape, source = lowered.descs[0], lowered.problem.result.shape, lowered.operand(0)
    sides = {axis: pair for axis, pair in enumerate(lowered.attrs["pad_width"]) if any(pair)}
    if not sides:
        reorder(lowered)
        return
    reaches = [Reach(x.shape[axis], -low, (axis,), (1,)) for axis, (low, _) in sides.items()]
    guards, views = images.guard_views(reaches, shape)
    strides = tuple([source.strides[axis] for axis in sides])
    views["corner"], views[1] = source.pinned(*sides), lowered.operand(1).broadcast(x.ndim)
    views[0] = images.through_windows(views["corner"], strides, reaches)
    views |= {("stride", n): constant_view(stride, x.ndim) for n, stride in enumerate(strides)}
    guards = guards._replace(dtype=np.promote_types(guards.dtype, offset_dtype(x)))
    bounces = lowered.attrs["mode"] not in ("constant", "edge")
    is_far = bounces and any([max(pair) >= x.shape[axis] for axis, pair in sides.items()])
    lowered.launch(_pad_program(lowered.signature, guards, is_far), shape, step_views(lowered, 1) | views)


def _divided(program: OpProgram, n: int, dtype: np.dtype, clamps: bool) -> tuple[Expr, Expr]:
    """The pixel at or before an output's place, and how far the place is beyond it.

    The place is a fraction of integers. In float32 it would be off by 1e-4 at the end of a row of a thousand.
    """
    top, bottom, size = (program.index((name, n), dtype) for name in ("numerator", "denominator", "size"))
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


def _taps(program: OpProgram, n: int, dtype: np.dtype, is_exact: bool) -> tuple[list[Expr], Sequence[Expr]]:
    """Along resized axis `n`: the pixels that an output is made of, and their weights."""
    mode, last = program.step.attr("mode"), program.index(("size", n), dtype) - 1
    if mode == "nearest" and is_exact:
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


def _blended(
    read: Callable[[Sequence[Expr]], Expr], axes: Sequence[tuple[list[Expr], Sequence[Expr]]], *chosen: Expr
) -> Expr:
    """`axes` has the offsets and weights along each, and `chosen` an offset along the first few."""
    if len(chosen) == len(axes):
        return read(chosen)
    offsets, weights = axes[len(chosen)]
    total, *others = [_blended(read, axes, *chosen, offset) for offset in offsets]
    total = total * weights[0] if weights else total
    for value, weight in zip(others, weights[1:], strict=True):
        total = mad(value, weight, total)
    return total


@memoised
def _interpolation_program(signature: Signature, count: int, dtype: np.dtype, is_exact: bool) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    axes = []
    for n in range(count):
        pixels, weights = _taps(program, n, dtype, is_exact)
        axes.append(([pixel * program.index(("stride", n), dtype) for pixel in pixels], weights))
    if program.step.exact:
        return moved(program, _blended(lambda at: program.gather(0, signature.dtypes[0], reduce(add, at)), axes))
    return program.finish(
        _blended(lambda at: cast(program.gather(0, signature.dtypes[0], reduce(add, at)), program.accumulator), axes)
    )


def _simplest(factor: float, count: int) -> Fraction:
    """The fraction that a scale factor stands for, such as 3/10 for 0.3, with parts that leave room in int64."""
    bounds = (1 << 10, 1 << 20, int(2**60 / (count + factor) / max(factor, 1)))
    fractions = [Fraction(factor).limit_denominator(max(min(bound, bounds[-1]), 1)) for bound in bounds]
    return next((own for own in fractions if float(own) == factor), fractions[-1])


def interpolate(lowered: Lowered) -> None:
    x, shape, attrs, source = lowered.descs[0], lowered.problem.result.shape, lowered.attrs, lowered.operand(0)
    axes = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if not axes:
        reorder(lowered)
        return
    views: Views = {0: source.pinned(*axes)}
    largest, longest = 0, max([max(x.shape[axis], shape[axis]) for axis in axes])
    for n, axis in enumerate(axes):
        size, count = x.shape[axis], shape[axis]
        factor = attrs["scale_factor"] and attrs["scale_factor"][axis - (2 if attrs["channel_axis"] == 1 else 1)]
        step = 1 / _simplest(factor, count) if factor else Fraction(size, count)
        start = Fraction(0) if attrs["mode"] == "nearest" or attrs["align_corners"] else (step - 1) / 2
        step = Fraction(size - 1, max(count - 1, 1)) if attrs["align_corners"] else step
        bottom = math.lcm(step.denominator, start.denominator)
        rounded = np.float32(1 / factor if factor else size / count)
        sizes = {"denominator": bottom, "size": size, "stride": source.strides[axis], "step": int(rounded.view(I32))}
        views |= {(name, n): constant_view(value, x.ndim) for name, value in sizes.items()}
        views["numerator", n] = position_view(axis, x.ndim, int(step * bottom), int(start * bottom))
        views["output", n] = position_view(axis, x.ndim)
        largest = max(largest, (size + 2) * bottom)
    is_exact = attrs["mode"] != "nearest" or longest >= FLOAT32_PIXELS
    dtype = I64 if longest >= FLOAT32_PIXELS or (is_exact and largest >= 2**31) else offset_dtype(x)
    program = _interpolation_program(lowered.signature, len(axes), dtype, is_exact)
    lowered.launch(program, shape, step_views(lowered, 1) | views)


LOWERINGS = {"pad": Lowering(pad), "interpolate": Lowering(interpolate)}
