"""Pooling and depthwise convolution: each channel of an image by itself, through a window.

In general that is a fold whose loads are guarded against the padding. Where launches are cheap, a small window becomes
a map with one load for each tap, launched once for the inside of the image and once for each part of its border.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.dtypes import I32, I64
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, apply, cast, const, mad
from dispatch.impls.ir.program import COMBINE, Program, Tap, identity
from dispatch.impls.lowering import contractions, images, products
from dispatch.impls.lowering.elementwise import packed_in_order
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.images import Guards, Reach
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.views import View, constant_view, offset_dtype, position_view

#: Beyond these, an unrolled window takes longer to compile, and its borders longer to plan, than they save.
MAX_TAPS, MAX_PADDING = 25, 2


def _kind(program: OpProgram) -> str:
    return "max" if program.step.op.startswith("max") else "sum"


def _mean(program: OpProgram, total: Expr, count: Expr) -> Program:
    return program.finish(apply("div", total, cast(count, total.dtype)))


@memoised
def _guarded_program(signature: Signature, guards: Guards) -> Program:
    program = OpProgram(signature)
    program.stores_elements = False
    kind, stage = _kind(program), program.stage()
    value = stage.fold(kind, guards.read(program, identity(kind, program.accumulator)))
    if kind == "max":
        return program.finish(value)
    if not guards.axes:
        return _mean(program, value, Expr("count", (), value.dtype))
    if program.step.attr("count_include_pad"):
        ends = [at < program.index(("end", n), at.dtype) for n, (at, _) in enumerate(guards.positions(program))]
        counts = reduce(and_, ends)
    else:
        counts = guards.inside(program)
    return _mean(program, value, stage.fold("sum", cast(counts, value.dtype)))


@memoised
def _unrolled_program(signature: Signature, taps: int, padding_taps: int) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    dtype = program.accumulator
    values = [cast(program.load(Tap("image", n), signature.dtypes[0]), dtype) for n in range(taps)]
    if program.step.family == "pool":
        total = reduce(COMBINE[_kind(program)], values)
        return program.finish(total) if _kind(program) == "max" else _mean(program, total, program.index("count", I32))
    # The zeros of the padding are multiplied too, as an infinite weight has to make a NaN of them.
    values += [const(0, dtype)] * padding_taps
    weights = [program.load(Tap("weights", n), dtype) for n in range(len(values))]
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = mad(value, weight, total)
    return products.with_bias(program, total)


class Stretch(NamedTuple):
    """Outputs along one axis that see the same taps."""

    first: int
    outputs: int
    #: The taps in the image, each with the pixel that it has for the first output.
    taps: dict[int, int]
    #: The number of those that do not lie beyond the padding.
    padded_taps: int


def _stretches(
    size: int, outputs: int, window: int, stride: int, sides: tuple[int, int], dilation: int
) -> Iterator[Stretch]:
    start = 0
    while start < outputs:
        places = [start * stride - sides[0] + tap * dilation for tap in range(window)]
        taps = {tap: place for tap, place in enumerate(places) if 0 <= place < size}
        count = min((size - 1 - places[-1]) // stride + 1, outputs - start) if len(taps) == window else 1
        yield Stretch(start, count, taps, sum(place < size + sides[1] for place in places))
        start += count


def _starting_at(view: View, corner: Sequence[int]) -> int:
    return view.offset + sum([stride * place for stride, place in zip(view.strides[2:], corner, strict=True)])


def _unrolled(lowered: Lowered, window: Shape, dilation: Shape, weights: Views) -> None:
    attrs, outputs, stride = lowered.attrs, images.outputs(lowered), lowered.attrs["stride"]
    sizes, shape = (images.in_nchw(lowered, desc.shape) for desc in (lowered.descs[0], lowered.problem.result))
    image = images.view_in_nchw(lowered, lowered.operand(0))
    strides = (*image.strides[:2], *[own * step for own, step in zip(image.strides[2:], stride, strict=True)])
    axes = zip(sizes[2:], shape[2:], window, stride, images.sides(attrs["padding"]), dilation, strict=True)
    for stretches in itertools.product(*itertools.starmap(_stretches, axes)):
        corner, counts, inside, padded = zip(*stretches, strict=True)
        views = {name: replace(view, offset=_starting_at(view, corner)) for name, view in outputs.items()}
        taps = list(itertools.product(*inside))
        views["count"] = constant_view(math.prod(padded) if attrs.get("count_include_pad") else len(taps), len(shape))
        for n, pixel in enumerate(itertools.product(*[own.values() for own in inside])):
            views[Tap("image", n)] = replace(image, offset=_starting_at(image, pixel), strides=strides)
        others = [tap for tap in weights if tap not in taps]
        views |= {Tap("weights", n): weights[tap] for n, tap in enumerate([*taps, *others] if weights else ())}
        lowered.launch(_unrolled_program(lowered.signature, len(taps), len(others)), (*shape[:2], *counts), views)


def _unrolls(lowered: Lowered, window: Shape) -> bool:
    padding = max(map(max, images.sides(lowered.attrs["padding"])))
    return lowered.target.hoists and math.prod(window) <= MAX_TAPS and padding <= MAX_PADDING


def _windows(lowered: Lowered, window: Shape, stride: Shape, starts: Sequence[int]) -> tuple[Shape, list[Reach], Views]:
    """The space of the result's axes and then the window's, where it reads, and the views over it."""
    sizes, shape = (images.in_nchw(lowered, desc.shape) for desc in (lowered.descs[0], lowered.problem.result))
    image, rank = images.view_in_nchw(lowered, lowered.operand(0)), len(shape) + len(window)
    axes = enumerate(zip(sizes[2:], starts, stride, strict=True))
    reaches = [Reach(size, start, (2 + n, len(shape) + n), (step, 1)) for n, (size, start, step) in axes]
    views = {name: view.placed(range(len(shape)), rank) for name, view in images.outputs(lowered).items()}
    planes = replace(image, strides=image.strides[:2]).placed((0, 1), rank)
    return (*shape, *window), reaches, views | {0: images.through_windows(planes, image.strides[2:], reaches)}


def pool(lowered: Lowered) -> None:
    window, sides = lowered.attrs["kernel_size"], images.sides(lowered.attrs["padding"])
    if _unrolls(lowered, window):
        _unrolled(lowered, window, (1,) * len(window), {})
        return
    shape, reaches, views = _windows(lowered, window, lowered.attrs["stride"], [-low for low, _ in sides])
    guards, positions = images.guard_views(guarded := images.guarded(reaches, shape), shape)
    for n, reach in enumerate(guarded):
        views["end", n] = constant_view(reach.size + sides[reaches.index(reach)][1], len(shape))
    reduced = range(len(shape) - len(window), len(shape))
    lowered.launch(_guarded_program(lowered.signature, guards), shape, views | positions, reduced)


@memoised
def _adaptive_program(signature: Signature, uneven: int, dtype: np.dtype) -> Program:
    """Along `uneven` axes the windows differ in length, and where each starts has to be worked out."""
    program = OpProgram(signature)
    program.stores_elements = False
    program.slot(0, signature.dtypes[0], "gather")
    offset, inside, count = const(0, dtype), [], program.index("even taps", dtype)
    for n in range(uneven):
        scaled = images.ramp(program, ("scaled", n), dtype)
        size, outputs, stride, tap = (program.index((name, n), dtype) for name in ("size", "outputs", "stride", "tap"))
        start = apply("quot", scaled, outputs)
        length = apply("quot", scaled + size + outputs - 1, outputs) - start
        offset, count = offset + start * stride, count * length
        inside.append(tap < length)
    value = program.gather(0, signature.dtypes[0], offset, reduce(and_, inside) if inside else None)
    return _mean(program, program.stage().fold("sum", cast(value, program.accumulator)), count)


def adaptive_pool(lowered: Lowered) -> None:
    x, counts = lowered.descs[0], lowered.attrs["output_size"]
    axes = [*zip(images.in_nchw(lowered, x.shape)[2:], counts, strict=True)]
    # The longest window. Windows start at multiples of gcd / count of a pixel.
    window = tuple([-(-(size + count - math.gcd(size, count)) // count) for size, count in axes])
    stride = tuple([0 if size % count else size // count for size, count in axes])
    shape, reaches, views = _windows(lowered, window, stride, [0] * len(axes))
    rank, uneven = len(shape), [n for n, step in enumerate(stride) if not step]
    views["even taps"] = constant_view(math.prod(filter(None, stride)), rank)
    dtype = offset_dtype(x) if max([(size + 1) * (count + 1) for size, count in axes]) < 2**31 else I64
    for number, n in enumerate(uneven):
        (size, count), (output, tap) = axes[n], reaches[n].axes
        views |= images.ramp_views(("scaled", number), dtype, output, rank, size)
        views["tap", number] = position_view(tap, rank)
        for name, value in (("size", size), ("outputs", count), ("stride", views[0].strides[tap])):
            views[name, number] = constant_view(value, rank)
    lowered.launch(
        _adaptive_program(lowered.signature, len(uneven), dtype), shape, views, range(rank - len(axes), rank)
    )


def conv(lowered: Lowered) -> None:
    x, window = lowered.descs[0], lowered.descs[1].shape[2:]
    is_plain = x.size and products.is_depthwise(lowered.problem) and not contractions.is_transposed(lowered)
    if not (is_plain and _unrolls(lowered, window)):
        products.lower(lowered)
        return
    by_tap = packed_in_order(lowered, 1, lowered.step.accumulator, (*range(1, x.ndim), 0))
    each = replace(by_tap, strides=by_tap.strides[:1]).placed((1,), x.ndim)
    weights: Views = {tap: replace(each, offset=_starting_at(by_tap, tap)) for tap in np.ndindex(*window)}
    _unrolled(lowered, window, lowered.attrs["dilation"], weights)


def _keeps_channels(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    """Whether all that is blocked is so along the op's own channel axis."""
    own = problem.result.ndim, problem.attrs["channel_axis"]
    return all((desc.ndim, desc.channel_axis) == own for desc in blocked)


LOWERINGS = {
    **{f"{kind}_pool{count}d": Lowering(pool, _keeps_channels) for kind in ("max", "avg") for count in (1, 2, 3)},
    "adaptive_avg_pool2d": Lowering(adaptive_pool, _keeps_channels),
    **dict.fromkeys(products.CONVOLUTIONS, Lowering(conv)),
}
