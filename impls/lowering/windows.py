"""Pooling and depthwise convolution: each channel of an image by itself, through a window.

In general that is a fold whose loads are guarded against the padding. Where launches are cheap, a small window becomes
a map with one load for each tap, launched once for the inside of the image and once for each part of its border.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.dtypes import I32
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, apply, cast, const, mad
from dispatch.impls.ir.program import COMBINE, Program, Tap, identity
from dispatch.impls.lowering import products
from dispatch.impls.lowering.elementwise import packed_in_order
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.views import constant_view

#: Beyond these, an unrolled window takes longer to compile, and its borders longer to plan, than they save.
MAX_TAPS, MAX_PADDING = 25, 2


def _finish_pool(program: OpProgram, value: Expr, count: Expr) -> Program:
    return program.finish(value if program.step.op == "max_pool2d" else apply("div", value, cast(count, value.dtype)))


@memoised
def _guarded_program(signature: Signature, index_dtype: np.dtype) -> Program:
    program = OpProgram(signature)
    program.stores_elements = False
    kind, stage = "max" if program.step.op == "max_pool2d" else "sum", program.stage()
    value = stage.fold(kind, products.windowed(program, index_dtype, identity(kind, program.accumulator)))
    if kind == "max":
        return program.finish(value)
    row, column, bottom, right = (program.index(name, index_dtype) for name in ("row", "column", "bottom", "right"))
    return _finish_pool(program, value, stage.fold("sum", cast((row < bottom) & (column < right), value.dtype)))


@memoised
def _unrolled_program(signature: Signature, taps: int, padding_taps: int) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    dtype, op = program.accumulator, program.step.op
    values = [cast(program.load(Tap("image", n), signature.dtypes[0]), dtype) for n in range(taps)]
    if op != "conv2d":
        total = reduce(COMBINE["max" if op == "max_pool2d" else "sum"], values)
        return (
            program.finish(total) if op == "max_pool2d" else _finish_pool(program, total, program.index("count", I32))
        )
    # The zeros of the padding are multiplied too, as an infinite weight has to make a NaN of them.
    values += [const(0, dtype)] * padding_taps
    weights = [program.load(Tap("weights", n), dtype) for n in range(len(values))]
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = mad(value, weight, total)
    return products.with_bias(program, total)


def _stretches(
    size: int, outputs: int, window: int, stride: int, pad: int, dilation: int
) -> Iterator[tuple[int, int, Shape, int]]:
    """Outputs that see the same taps: the first, how many, the taps in the image, and the divisor of a mean."""
    start = 0
    while start < outputs:
        places = [start * stride - pad + tap * dilation for tap in range(window)]
        taps = tuple(tap for tap, place in enumerate(places) if 0 <= place < size)
        count = min((size - 1 - places[-1]) // stride + 1, outputs - start) if len(taps) == window else 1
        yield start, count, taps, sum(place < size + pad for place in places)
        start += count


def _unrolled(lowered: Lowered, window: Shape, dilation: Shape, weights: Views) -> None:
    attrs, outputs = lowered.attrs, products.conv_outputs(lowered)
    sizes, shape = (
        products.in_nchw(lowered, desc.shape) for desc in (lowered.problem.operands[0], lowered.problem.result)
    )
    image = lowered.operand(0).placed(products.image_axes(lowered), 4)
    stride, padding = attrs["stride"], attrs["padding"]
    moving = replace(image, strides=(*image.strides[:2], *(image.strides[2 + n] * stride[n] for n in range(2))))
    sides = [_stretches(sizes[2 + n], shape[2 + n], window[n], stride[n], padding[n], dilation[n]) for n in range(2)]
    for (top, height, rows, tall), (left, width, columns, wide) in itertools.product(*sides):
        views = {name: view.starting_at(2, top).starting_at(3, left) for name, view in outputs.items()}
        views["count"] = constant_view(tall * wide, 4)
        taps = list(itertools.product(rows, columns))
        for n, (row, column) in enumerate(taps):
            place = image.starting_at(2, top * stride[0] - padding[0] + row * dilation[0])
            views[Tap("image", n)] = replace(
                moving, offset=place.starting_at(3, left * stride[1] - padding[1] + column * dilation[1]).offset
            )
        others = [tap for tap in weights if tap not in taps]
        views |= {Tap("weights", n): weights[tap] for n, tap in enumerate([*taps, *others] if weights else ())}
        lowered.launch(_unrolled_program(lowered.signature, len(taps), len(others)), (*shape[:2], height, width), views)


def _unrolls(lowered: Lowered, window: Shape) -> bool:
    return lowered.target.hoists and math.prod(window) <= MAX_TAPS and max(lowered.attrs["padding"]) <= MAX_PADDING


def pool(lowered: Lowered) -> None:
    attrs = lowered.attrs
    if _unrolls(lowered, attrs["kernel_size"]):
        _unrolled(lowered, attrs["kernel_size"], (1, 1), {})
        return
    image, padding = lowered.operand(0).placed(products.image_axes(lowered), 6), attrs["padding"]
    views = products.window_views(lowered, image, (2, 3, 4, 5), attrs["stride"], padding, (1, 1), positions=True)
    views |= {name: view.placed(range(4), 6) for name, view in products.conv_outputs(lowered).items()}
    views["bottom"], views["right"] = (
        constant_view(views[n].offset + pad, 6) for n, pad in zip(("height", "width"), padding, strict=True)
    )
    shape = (*products.in_nchw(lowered, lowered.problem.result.shape), *attrs["kernel_size"])
    lowered.launch(_guarded_program(lowered.signature, products.index_dtype(lowered)), shape, views, (4, 5))


def conv(lowered: Lowered) -> None:
    x, weight = lowered.problem.operands[:2]
    channels, inputs, *window = weight.shape
    if not (x.size and inputs == 1 and channels == lowered.attrs["groups"] and _unrolls(lowered, tuple(window))):
        products.lower(lowered)
        return
    by_tap = packed_in_order(lowered, 1, lowered.step.accumulator, (1, 2, 3, 0))
    each = replace(by_tap, strides=(0, by_tap.strides[0], 0, 0))
    weights: Views = {
        (row, column): replace(each, offset=by_tap.starting_at(2, row).starting_at(3, column).offset)
        for row, column in np.ndindex(*window)
    }
    _unrolled(lowered, tuple(window), lowered.attrs["dilation"], weights)


def _pools_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    return all((desc.ndim, desc.channel_axis) == (4, problem.attrs["channel_axis"]) for desc in blocked)


LOWERINGS = {**dict.fromkeys(("max_pool2d", "avg_pool2d"), Lowering(pool, _pools_blocked)), "conv2d": Lowering(conv)}
