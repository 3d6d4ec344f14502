"""Matrix products and convolutions as one kind of thing: sums of products over some axes of an iteration space.

Here they become folds, which suit a matrix times a vector and take any dtype. The back ends' matrix tiles start from
the same `Contraction`.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import Shape
from dispatch.core.dtypes import I32, I64, is_float
from dispatch.core.problem import Problem
from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, cast, const, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import Axis, Nest, View, constant_view, merged

#: The products that a matrix tile adds to one register, before it adds that to the sum so far and starts again. Each
#: addition may lose 2**-24 of the total, and with equal terms they all err the same way: 8,192 in turn lose 1e-4.
TERMS_PER_ACCUMULATOR = 128


class Types(Struct, frozen=True):
    """The types that a product passes through."""

    #: In which its two factors are stored, and multiplied.
    storage: tuple[np.dtype, np.dtype]
    factor: np.dtype
    #: In which the products are summed, and the epilogue starts.
    accumulator: np.dtype
    result: np.dtype


def types_of(problem: Problem) -> Types:
    """The tiles multiply with the ordinary multiply-add, whose factors have the accumulator's type."""
    accumulator = problem.steps[0].accumulator
    return Types((problem.operands[0].dtype, problem.operands[1].dtype), accumulator, accumulator, problem.result.dtype)


class Sides(NamedTuple):
    """The axes of a contraction by their part in a matrix product, each kind from outermost to innermost."""

    #: The second factor stays in place along these.
    rows: list[Axis]
    #: Only the second factor moves along these.
    columns: list[Axis]
    batch: list[Axis]
    #: In the order of the first factor's memory.
    inner: list[Axis]


def sides_of(nest: Nest, first: int) -> Sides:
    """The factors are the slots `first` and the next. Any slots after them are positions, and move with the first."""
    sides = Sides([], [], [], merged(sorted(nest.reduced, key=lambda axis: -abs(axis.strides[first]))))
    for axis in nest.kept:
        if not axis.strides[first + 1]:
            sides.rows.append(axis)
        else:
            (sides.batch if axis.strides[first] or any(axis.strides[first + 2 :]) else sides.columns).append(axis)
    return sides


class Contraction(NamedTuple):
    shape: Shape
    reduced: Shape
    #: The two factors (0 and 1), the result, and the operands of the bias and the post-ops. With padding, also those
    #: of `window_views`, and factor 0 then reaches outside its tensor.
    views: Views

    @property
    def padded(self) -> bool:
        return "row" in self.views


def window_views(
    lowered: Lowered, image: View, axes: Shape, stride: Shape, padding: Shape, dilation: Shape, positions: bool
) -> Views:
    """`image` has strides along the first two of `axes`, the output's height and width; the window's are the others.

    Gives it as operand 0 seen through windows. With `positions`, also each position's "row" and "column" in an image of
    some "height" and "width", and its "place" from the image's corner.
    """
    rank, shape = len(image.strides), lowered.problem.operands[0].shape
    first = 2 if lowered.attrs["channel_axis"] == 1 else 1

    def through_windows(view: View, steps: Shape) -> View:
        strides = list(view.strides)
        for n in range(2):
            strides[axes[n]], strides[axes[n + 2]] = steps[n] * stride[n], steps[n] * dilation[n]
        return replace(view, offset=view.offset - steps[0] * padding[0] - steps[1] * padding[1], strides=tuple(strides))

    steps = image.strides[axes[0]], image.strides[axes[1]]
    if not positions:
        return {0: through_windows(image, steps)}
    nowhere = constant_view(0, rank)
    return {
        0: through_windows(image, steps),
        "place": through_windows(nowhere, steps),
        "row": through_windows(nowhere, (1, 0)),
        "column": through_windows(nowhere, (0, 1)),
        "height": constant_view(shape[first], rank),
        "width": constant_view(shape[first + 1], rank),
    }


def windowed(program: OpProgram, index_dtype: np.dtype, outside: Expr) -> Expr:
    """The element of operand 0, or `outside` in the padding."""
    program.slot(0, program.signature.dtypes[0], "gather")
    row, column, height, width, place = (
        program.index(n, index_dtype) for n in ("row", "column", "height", "width", "place")
    )
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    value = program.gather(0, program.signature.dtypes[0], cast(select(inside, 0, -place), I64))
    return select(inside, cast(value, program.accumulator), outside)


def index_dtype(lowered: Lowered) -> np.dtype:
    x, attrs = lowered.problem.operands[0], lowered.attrs
    reach = sum(
        abs(stride) * (size + 4 * max(*attrs["padding"], *attrs["stride"]))
        for size, stride in zip(x.shape, x.strides, strict=True)
    )
    return I32 if reach < 2**30 else I64


def matmul_outputs(lowered: Lowered) -> Views:
    """The result and the operands of the bias and the post-ops."""
    views = step_views(lowered, 1)
    if (bias := dict(lowered.step.args).get("bias")) is not None:
        views[bias] = lowered.operand(bias).broadcast(lowered.problem.result.ndim)
    return views


def of_matmul(lowered: Lowered, copy: View | None = None) -> Contraction:
    """Over the result's axes and the inner one. `copy` stands for operand 0."""
    (a, b), result = lowered.problem.operands[:2], lowered.problem.result
    rank, batch = result.ndim, result.ndim - (a.ndim > 1) - (b.ndim > 1)
    views = {name: view.placed(range(rank), rank + 1) for name, view in matmul_outputs(lowered).items()}
    views[0] = (copy or lowered.operand(0)).placed(
        [*range(batch + 2 - a.ndim, batch + 1)] * (a.ndim > 1) + [rank], rank + 1
    )
    views[1] = lowered.operand(1).placed(
        [*range(batch + 2 - b.ndim, batch), rank] + [rank - 1] * (b.ndim > 1), rank + 1
    )
    return Contraction((*result.shape, a.shape[-1]), (rank,), views)


def image_axes(lowered: Lowered) -> Shape:
    """For each axis of an image, its place in the order batch, channels, height, width."""
    return (0, 1, 2, 3) if lowered.attrs["channel_axis"] == 1 else (0, 2, 3, 1)


def in_nchw(lowered: Lowered, shape: Shape) -> Shape:
    return shape if lowered.attrs["channel_axis"] == 1 else (shape[0], shape[3], shape[1], shape[2])


def conv_outputs(lowered: Lowered) -> Views:
    """The result and the operands of the bias and the post-ops, over (batch, channels, height, width)."""
    views = {name: view.placed(image_axes(lowered), 4) for name, view in step_views(lowered, 1).items()}
    if (bias := dict(lowered.step.args).get("bias")) is not None:
        views[bias] = lowered.operand(bias).placed((1,), 4)
    return views


def of_conv(lowered: Lowered, padded_image: View | None = None) -> Contraction:
    """Over (batch, group, output, height, width, input, window row, window column).

    `padded_image`, over (batch, channels, height, width), stands for operand 0 with its padding in place.
    """
    attrs, weight = lowered.attrs, lowered.problem.operands[1]
    groups, (batch, channels, *sizes) = attrs["groups"], in_nchw(lowered, lowered.problem.result.shape)
    views = {
        name: view.split(1, channels // groups).placed(range(5), 8) for name, view in conv_outputs(lowered).items()
    }
    views[1] = lowered.operand(1).split(0, channels // groups).placed((1, 2, 5, 6, 7), 8)
    image = (
        (padded_image or lowered.operand(0).placed(image_axes(lowered), 4))
        .split(1, weight.shape[1])
        .placed((0, 1, 5, 3, 4), 8)
    )
    padding = (0, 0) if padded_image else attrs["padding"]
    views |= window_views(lowered, image, (3, 4, 6, 7), attrs["stride"], padding, attrs["dilation"], any(padding))
    return Contraction((batch, groups, channels // groups, *sizes, *weight.shape[1:]), (5, 6, 7), views)


def contraction(lowered: Lowered) -> Contraction:
    return of_matmul(lowered) if lowered.step.op == "matmul" else of_conv(lowered)


def unsupported_by_tiles(problem: Problem) -> str | None:
    (a, b), step = problem.operands[:2], problem.steps[0]
    if not is_float(step.compute):
        return f"it multiplies floats, not {step.compute}"
    if not (a.size and b.size and problem.result.size):
        return "a factor is empty"
    if step.op == "conv2d" and step.attr("groups") > 1 and b.shape[:2] == (step.attr("groups"), 1):
        return "a depthwise convolution has no matrix product in it"
    return None


def with_bias(program: OpProgram, total: Expr) -> OpProgram:
    bias = program.given("bias")
    return program.finish(total if bias is None else formulas.add(total, bias))


@memoised
def epilogue(signature: Signature) -> Program:
    """From the slot "product" to the result."""
    program = OpProgram(signature)
    program.lead_with_result()
    return with_bias(program, program.load("product", program.accumulator))


@memoised
def _program(signature: Signature, role: str, lead: int, padded: np.dtype | None) -> Program:
    """`role` is "whole", "pieces", "merge" or "empty". With padding, `padded` is the dtype of positions."""
    program = OpProgram(signature)
    zero = const(0, program.accumulator)
    if role == "empty":
        program.lead_with_result()
        return with_bias(program, zero)
    program.stores_elements = False
    if role == "merge":
        return with_bias(program, program.stage().fold("sum", program.load("partial", program.accumulator)))
    first = cast(program.raw(lead), program.accumulator) if padded is None else windowed(program, padded, zero)
    total = program.stage().fold("sum", formulas.multiply(first, cast(program.raw(1 - lead), program.accumulator)))
    if role == "pieces":
        program.store("partial", total)
        return program
    return with_bias(program, total)


def merge(lowered: Lowered, shape: Shape, views: Views) -> None:
    """Add up the view "partial" along the last axis of `shape`, which the other views lack, and finish."""
    rank = len(shape)
    wider = {name: view.placed(range(len(view.strides)), rank) for name, view in views.items()}
    lowered.launch(_program(lowered.signature, "merge", 0, None), shape, wider, (rank - 1,))


def lower(lowered: Lowered) -> None:
    shape, reduced, views = space = contraction(lowered)
    a, b = lowered.problem.operands[:2]
    if not (a.size and b.size):
        rows = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
        lowered.launch(_program(lowered.signature, "empty", 0, None), rows, views)
        return
    # The larger factor is the one to read in order.
    lead, padded = int(b.size > a.size and not space.padded), index_dtype(lowered) if space.padded else None
    short = math.prod(shape[axis] for axis in reduced) <= 256
    if short or lowered.target.fuses(shape, reduced, views[lead], stores_elements=False):
        lowered.launch(_program(lowered.signature, "whole", lead, padded), shape, views, reduced)
        return
    pieces, partials = fold_pieces(lowered, _program(lowered.signature, "pieces", lead, padded), shape, views, reduced)
    merge(lowered, pieces, views | partials)


LOWERINGS = {"matmul": Lowering(lower, has_rows=always)}
