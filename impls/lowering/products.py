"""Matrix products and convolutions as one kind of thing: sums of products over some axes of an iteration space.

Here they become folds, which suit a matrix times a vector and take any dtype. The back ends' matrix tiles start from
the same `Contraction`.
"""

import math
from typing import NamedTuple

import numpy as np

from dispatch.core.desc import Shape
from dispatch.core.dtypes import I32, I64, is_float
from dispatch.core.problem import Problem
from dispatch.impls import formulas
from dispatch.impls.expr import Expr, cast, const, select
from dispatch.impls.lowering.chain import Builder, memoised, step_views
from dispatch.impls.lowering.plan import Plan, Signature, Views
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import NO_MEMORY, View, constant_view, nests
from dispatch.impls.program import Program

#: The products that a matrix tile adds to one register, before it adds that to the sum so far and starts again. Each
#: addition may lose 2**-24 of the total, and with equal terms they all err the same way: 8,192 in turn lose 1e-4.
TERMS_IN_TURN = 128


class Contraction(NamedTuple):
    shape: Shape
    reduced: Shape
    #: The two factors (0 and 1), the result, and the operands of the bias and the post-ops. With padding, also those
    #: of `window_views`, and factor 0 then reaches outside its tensor.
    views: Views

    @property
    def padded(self) -> bool:
        return "row" in self.views


def window_views(plan: Plan, image: View, axes: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Views:
    """`image` has strides along the first two of `axes`, the output's height and width; the window's are the others.

    Gives it as operand 0 seen through windows, with each position's "row" and "column" in an image of some "height" and
    "width", and its "place" from the image's corner.
    """
    rank, shape = len(image.strides), plan.problem.operands[0].shape
    first = 2 if plan.step.attr("channel_axis") == 1 else 1

    def through_windows(view: View, steps: Shape) -> View:
        strides = list(view.strides)
        for n in range(2):
            strides[axes[n]], strides[axes[n + 2]] = steps[n] * stride[n], steps[n] * dilation[n]
        return view._replace(offset=view.offset - steps[0] * padding[0] - steps[1] * padding[1], strides=tuple(strides))

    steps, nowhere = (image.strides[axes[0]], image.strides[axes[1]]), View(NO_MEMORY, 0, (0,) * rank)
    return {
        0: through_windows(image, steps),
        "place": through_windows(nowhere, steps),
        "row": through_windows(nowhere, (1, 0)),
        "column": through_windows(nowhere, (0, 1)),
        "height": constant_view(shape[first], rank),
        "width": constant_view(shape[first + 1], rank),
    }


def windowed(program: Builder, index_dtype: np.dtype, outside: Expr) -> Expr:
    """The element of operand 0, or `outside` in the padding."""
    program.slot(0, program.signature.dtypes[0], "gather")
    row, column, height, width, place = (
        program.index(n, index_dtype) for n in ("row", "column", "height", "width", "place")
    )
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    value = program.gather(0, program.signature.dtypes[0], cast(select(inside, 0, -place), I64))
    return select(inside, cast(value, program.working), outside)


def index_dtype(plan: Plan) -> np.dtype:
    x, attrs = plan.problem.operands[0], plan.problem.attrs
    reach = sum(
        abs(stride) * (size + 4 * max(*attrs["padding"], *attrs["stride"]))
        for size, stride in zip(x.shape, x.strides, strict=True)
    )
    return I32 if reach < 2**30 else I64


def matmul_outputs(plan: Plan) -> Views:
    """The result and the operands of the bias and the post-ops."""
    views = step_views(plan, 1)
    if (bias := dict(plan.step.args).get("bias")) is not None:
        views[bias] = plan.operand(bias).broadcast(plan.problem.result.ndim)
    return views


def of_matmul(plan: Plan, copy: View | None = None) -> Contraction:
    """Over the result's axes and the inner one. `copy` stands for operand 0."""
    (a, b), result = plan.problem.operands[:2], plan.problem.result
    rank, batch = result.ndim, result.ndim - (a.ndim > 1) - (b.ndim > 1)
    views = {name: view.placed(range(rank), rank + 1) for name, view in matmul_outputs(plan).items()}
    views[0] = (copy or plan.operand(0)).placed(
        [*range(batch + 2 - a.ndim, batch + 1)] * (a.ndim > 1) + [rank], rank + 1
    )
    views[1] = plan.operand(1).placed([*range(batch + 2 - b.ndim, batch), rank] + [rank - 1] * (b.ndim > 1), rank + 1)
    return Contraction((*result.shape, a.shape[-1]), (rank,), views)


def image_axes(plan: Plan) -> Shape:
    """For each axis of an image, its place in the order batch, channels, height, width."""
    return (0, 1, 2, 3) if plan.step.attr("channel_axis") == 1 else (0, 2, 3, 1)


def in_nchw(plan: Plan, shape: Shape) -> Shape:
    return tuple(shape[image_axes(plan).index(axis)] for axis in range(4))


def conv_outputs(plan: Plan) -> Views:
    """The result and the operands of the bias and the post-ops, over (batch, channels, height, width)."""
    views = {name: view.placed(image_axes(plan), 4) for name, view in step_views(plan, 1).items()}
    if (bias := dict(plan.step.args).get("bias")) is not None:
        views[bias] = plan.operand(bias).placed((1,), 4)
    return views


def of_conv(plan: Plan, padded_image: View | None = None) -> Contraction:
    """Over (batch, group, output, height, width, input, window row, window column).

    `padded_image`, over (batch, channels, height, width), stands for operand 0 with its padding in place.
    """
    attrs, weight = plan.problem.attrs, plan.problem.operands[1]
    groups, (batch, channels, *sizes) = attrs["groups"], in_nchw(plan, plan.problem.result.shape)
    views = {name: view.split(1, channels // groups).placed(range(5), 8) for name, view in conv_outputs(plan).items()}
    views[1] = plan.operand(1).split(0, channels // groups).placed((1, 2, 5, 6, 7), 8)
    image = (
        (padded_image or plan.operand(0).placed(image_axes(plan), 4))
        .split(1, weight.shape[1])
        .placed((0, 1, 5, 3, 4), 8)
    )
    padding = (0, 0) if padded_image else attrs["padding"]
    windows = window_views(plan, image, (3, 4, 6, 7), attrs["stride"], padding, attrs["dilation"])
    views |= windows if any(padding) else {0: windows[0]}
    return Contraction((batch, groups, channels // groups, *sizes, *weight.shape[1:]), (5, 6, 7), views)


def contraction(plan: Plan) -> Contraction:
    return of_matmul(plan) if plan.step.op == "matmul" else of_conv(plan)


def unsupported_by_tiles(problem: Problem) -> str | None:
    (a, b), step = problem.operands[:2], problem.steps[0]
    if not is_float(step.compute):
        return f"it multiplies floats, not {step.compute}"
    if not (a.size and b.size and problem.result.size):
        return "a factor is empty"
    if step.op == "conv2d" and step.attr("groups") > 1 and b.shape[:2] == (step.attr("groups"), 1):
        return "a depthwise convolution has no matrix product in it"
    return None


def with_bias(program: Builder, total: Expr) -> Builder:
    bias = program.given("bias")
    return program.finish(total if bias is None else formulas.add(total, bias))


@memoised
def epilogue(signature: Signature) -> Program:
    """From the slot "product" to the result."""
    program = Builder(signature)
    program.lead_with_result()
    return with_bias(program, program.load("product", program.working))


@memoised
def _program(signature: Signature, role: str, lead: int, padded: np.dtype | None) -> Program:
    """`role` is "whole", "pieces", "merge" or "empty". With padding, `padded` is the dtype of positions."""
    program = Builder(signature)
    zero = const(0, program.working)
    if role == "empty":
        program.lead_with_result()
        return with_bias(program, zero)
    program.sweeps = False
    if role == "merge":
        return with_bias(program, program.stage().fold("sum", program.load("partial", program.working)))
    first = cast(program.raw(lead), program.working) if padded is None else windowed(program, padded, zero)
    total = program.stage().fold("sum", formulas.multiply(first, cast(program.raw(1 - lead), program.working)))
    if role == "pieces":
        program.store("partial", total)
        return program
    return with_bias(program, total)


def merge(plan: Plan, shape: Shape, views: Views) -> None:
    """Add up the view "partial" along the last axis of `shape`, which the other views lack, and finish."""
    rank = len(shape)
    wider = {name: view.placed(range(len(view.strides)), rank) for name, view in views.items()}
    plan.launch(_program(plan.signature, "merge", 0, None), shape, wider, (rank - 1,))


def lower(plan: Plan) -> None:
    shape, reduced, views = space = contraction(plan)
    a, b = plan.problem.operands[:2]
    if not (a.size and b.size):
        rows = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
        plan.launch(_program(plan.signature, "empty", 0, None), rows, views)
        return
    # The larger factor is the one to read in order.
    lead, padded = int(b.size > a.size and not space.padded), index_dtype(plan) if space.padded else None
    short = math.prod(shape[axis] for axis in reduced) <= 256
    if short or plan.target.fuses(nests(shape, reduced, [views[lead]])[0], sweeps=False):
        plan.launch(_program(plan.signature, "whole", lead, padded), shape, views, reduced)
        return
    pieces, partials = fold_pieces(plan, _program(plan.signature, "pieces", lead, padded), shape, views, reduced)
    merge(plan, pieces, views | partials)
