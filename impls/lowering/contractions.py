"""Matrix products and convolutions as one kind of thing: sums of products over some axes of an iteration space."""

import itertools
import math
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from msgspec.structs import replace

from dispatch.core.desc import Shape
from dispatch.core.problem import Problem
from dispatch.impls.lowering import images
from dispatch.impls.lowering.epilogue import step_views
from dispatch.impls.lowering.images import Guards, Reach
from dispatch.impls.lowering.lowered import Lowered, Views
from dispatch.impls.lowering.views import View

#: Half of the widest vector.
FEW_OUTPUTS = 8
#: A GPU then takes twice as long for a sum as to store and load it.
MANY_INPUTS = 128
#: The longest sum that every tile takes in one piece.
MOST_INPUTS = 1 << 13


class Contraction(NamedTuple):
    shape: Shape
    reduced: Shape
    #: The factors (0 and 1), the result, and the operands of the bias and the post-ops. With guards, also theirs, and
    #: factor 0 then reaches outside its tensor.
    views: Views
    guards: Guards = Guards()

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape


def factor_axes(problem: Problem) -> list[Sequence[int]]:
    """For each factor of a matrix product, the axis of the space that each of its own is. The result's come first."""
    rank = problem.result.ndim
    if problem.op == "einsum":
        terms, result = problem.attrs["subscripts"].split("->")
        labels = [*dict.fromkeys(result + terms.replace(",", ""))]
        return [[*map(labels.index, term)] for term in terms.split(",")]
    a, b = problem.operands[:2]
    if problem.op == "linear":
        return [[*range(a.ndim - 1), rank], [rank - 1, rank][-b.ndim :]]
    batch = rank - (a.ndim > 1) - (b.ndim > 1)
    return [
        [*range(batch + 2 - a.ndim, batch + 1)] * (a.ndim > 1) + [rank],
        [*range(batch + 2 - b.ndim, batch), rank] + [rank - 1] * (b.ndim > 1),
    ]


def of_matmul(lowered: Lowered, copy: View | None = None) -> Contraction:
    """Over the result's axes and the inner ones. `copy` stands for operand 0."""
    problem, factors = lowered.problem, factor_axes(lowered.problem)
    rank, sizes = problem.result.ndim, dict(enumerate(problem.result.shape))
    for desc, axes in zip(problem.operands, factors, strict=False):
        sizes |= {axis: size for axis, size in zip(axes, desc.shape, strict=True) if sizes.get(axis, 1) == 1}
    views = step_views(lowered, 1)
    if (bias := dict(lowered.step.args).get("bias")) is not None:
        views[bias] = lowered.operand(bias).broadcast(rank)
    views = {name: view.placed(range(rank), len(sizes)) for name, view in views.items()}
    for index, axes in enumerate(factors):
        views[index] = ((not index and copy) or lowered.operand(index)).placed(axes, len(sizes))
    return Contraction(tuple([sizes[axis] for axis in range(len(sizes))]), tuple(range(rank, len(sizes))), views)


class Phases(NamedTuple):
    """The outputs along one axis that meet equally many taps, at places that move evenly from each phase to the next.

    In a transposed convolution the outputs `stride` apart meet the same taps: they are one phase, and an ordinary
    convolution with just those. An ordinary convolution has a single phase.
    """

    #: The first output, how many phases there are, and the outputs and the taps of each.
    first: int
    phases: int
    outputs: int
    taps: int
    #: In the weights: the first tap, and the steps from phase to phase and from tap to tap.
    tap: Shape
    #: In the image: the first pixel, and the steps from phase to phase, output to output and tap to tap.
    pixel: Shape


def _phases(outputs: int, window: int, stride: int, pad: int, dilation: int) -> list[Phases]:
    """Of a transposed convolution, where tap t of pixel i adds to output `i * stride + t * dilation - pad`."""
    common = math.gcd(stride, dilation)
    apart, step = stride // common, dilation // common
    found: list[Phases] = []
    for first in range(min(stride, outputs)):
        start = (first + pad) // common * pow(step, -1, apart) % apart
        taps = range(start, 0 if (first + pad) % common else window, apart)
        # Backwards through the taps, which is forwards through the image.
        tap, pixel = (taps[-1], (first + pad - taps[-1] * dilation) // stride) if taps else (0, 0)
        own = Phases(first, 1, len(range(first, outputs, stride)), len(taps), (tap, 0, -apart), (pixel, 0, 1, step))
        if found and (last := found[-1])[2:4] == own[2:4]:
            moves = tap - last.tap[0], pixel - last.pixel[0]
            if last.phases == 1:
                last = last._replace(tap=(last.tap[0], moves[0], -apart), pixel=(last.pixel[0], moves[1], 1, step))
            if moves == (last.phases * last.tap[1], last.phases * last.pixel[1]):
                found[-1] = last._replace(phases=last.phases + 1)
                continue
        found.append(own)
    return found


def is_transposed(lowered: Lowered) -> bool:
    return "output_padding" in lowered.attrs


def _parts(lowered: Lowered) -> list[list[Phases]]:
    """For each spatial axis."""
    attrs, sizes = lowered.attrs, images.in_nchw(lowered, lowered.problem.result.shape)[2:]
    pads = [low for low, _ in images.sides(attrs["padding"])]
    axes = zip(sizes, lowered.descs[1].shape[2:], attrs["stride"], pads, attrs["dilation"], strict=True)
    if is_transposed(lowered):
        return [_phases(*axis) for axis in axes]
    return [[Phases(0, 1, n, taps, (0, 0, 1), (-pad, 0, stride, step))] for n, taps, stride, pad, step in axes]


def margins(lowered: Lowered) -> list[tuple[int, int]]:
    """For each spatial axis of a convolution, how far its windows go beyond each end of the image."""
    found = []
    for size, parts in zip(images.in_nchw(lowered, lowered.descs[0].shape)[2:], _parts(lowered), strict=True):
        own = [Reach(size, part.pixel[0], (1, 2, 3), part.pixel[1:]).margins(part[:4]) for part in parts if part.taps]
        low, high = map(max, zip((0, 0), *own, strict=True)) if own else (0, 0)
        found.append((low, high))
    return found


def _factors(lowered: Lowered, image: View | None, weights: View | None) -> tuple[View, View, int]:
    """Over (batch, group, input, *pixels) and (group, input, output, *taps). And the inputs of a group."""
    groups, shape = lowered.attrs["groups"], lowered.descs[1].shape
    inputs = shape[0] // groups if is_transposed(lowered) else shape[1]
    x = (image or images.view_in_nchw(lowered, lowered.operand(0))).split(1, inputs)
    w = (weights or lowered.operand(1)).split(0, shape[0] // groups)
    return x, w if is_transposed(lowered) else w.placed((0, 2, 1, *range(3, len(shape) + 1)), len(shape) + 1), inputs


def of_conv(lowered: Lowered, image: View | None = None, weights: View | None = None) -> list[Contraction]:
    """Each is over the batch, group and output channel, the outputs and the phases along each axis, and then the input
    channel and the taps along each axis. `image` stands for operand 0, in the order of `in_nchw` and with zeros in its
    `margins`, and `weights` for operand 1.
    """
    return _windowed(lowered, *_factors(lowered, image, weights), is_padded=image is not None)


def has_few_outputs(lowered: Lowered) -> bool:
    """Whether a transposed convolution has too few output channels for a tile, and `by_taps` needs little memory."""
    if not is_transposed(lowered):
        return False
    inputs, outputs, *window = lowered.descs[1].shape
    return (
        outputs <= FEW_OUTPUTS
        and outputs < outputs * math.prod(window) <= 4 * inputs // lowered.attrs["groups"] <= 4 * MOST_INPUTS
    )


def has_many_inputs(lowered: Lowered) -> bool:
    """Whether a transposed convolution's sums are so long that the memory of `by_taps` costs little beside them."""
    if not is_transposed(lowered):
        return False
    inputs, _, *window = lowered.descs[1].shape
    overlap = math.prod(window) / math.prod(lowered.attrs["stride"])
    return MANY_INPUTS <= inputs // lowered.attrs["groups"] <= MOST_INPUTS and 1 < overlap <= 4


def by_taps(lowered: Lowered, image: View | None = None) -> tuple[Contraction, list[Contraction]]:
    """A transposed convolution in two steps: a product whose columns are all taps of all output channels, stored in
    the view "partial", and sums of its elements, as their one factor.
    """
    x, w, inputs = _factors(lowered, image, None)
    (batch, _, *sizes), (_, outputs, *window) = images.in_nchw(lowered, lowered.descs[0].shape), lowered.descs[1].shape
    shape, count = (batch, lowered.attrs["groups"], outputs, *window, *sizes), len(sizes)
    partial, rank = lowered.scratch(shape, lowered.step.accumulator), len(shape) + 1
    views: Views = {
        0: x.placed((0, 1, -1, *range(3 + count, rank - 1)), rank),
        1: w.placed((1, -1, *range(2, 3 + count)), rank),
        "partial": partial.placed(range(rank - 1), rank),
    }
    pixels = replace(partial, strides=(*partial.strides[:2], 0, *partial.strides[-count:]))
    sums = _windowed(lowered, pixels, View(partial.buffer, 0, (0, 0, *partial.strides[2:-count])), 1, is_padded=False)
    for space in sums:
        at, tap = space.views[0], space.views[1]
        space.views[0] = View(at.buffer, at.offset + tap.offset, tuple(map(add, at.strides, tap.strides)))
    return Contraction((*shape, inputs), (rank - 1,), views), sums


def _windowed(lowered: Lowered, x: View, w: View, inputs: int, is_padded: bool) -> list[Contraction]:
    groups, (batch, channels, *_) = lowered.attrs["groups"], images.in_nchw(lowered, lowered.problem.result.shape)
    sizes, transposed = images.in_nchw(lowered, lowered.descs[0].shape)[2:], is_transposed(lowered)
    count, channels = len(sizes), channels // groups
    inner, rank = 3 + 2 * count, 4 + 3 * count
    axes = [(3 + count + n, 3 + n, inner + 1 + n) for n in range(count)]
    pixels = replace(x, strides=x.strides[:3]).placed((0, 1, inner), rank)
    taps = replace(w, strides=w.strides[:3]).placed((1, inner, 2), rank)
    outputs = {name: view.split(1, channels) for name, view in images.outputs(lowered).items()}

    spaces = []
    for parts in itertools.product(*_parts(lowered)):
        firsts, phases, counts, windows, _, _ = zip(*parts, strict=True)
        shape = (batch, groups, channels, *counts, *phases, inputs, *windows)
        if transposed:
            steps = zip(firsts, axes, lowered.attrs["stride"], strict=True)
            places = [Reach(0, first, own[:2], (1, stride)) for first, own, stride in steps]
            views = {
                name: images.through_windows(
                    replace(view, strides=view.strides[:3]).placed(range(3), rank), view.strides[3:], places
                )
                for name, view in outputs.items()
            }
        else:
            views = {name: view.placed(range(3 + count), rank) for name, view in outputs.items()}
        each = [*zip(sizes, axes, parts, strict=True)]
        reaches = [Reach(size, part.pixel[0], own, part.pixel[1:]) for size, own, part in each]
        views[0] = images.through_windows(pixels, x.strides[3:], reaches)
        views[1] = images.through_windows(
            taps, w.strides[3:], [Reach(0, part.tap[0], own[::2], part.tap[1:]) for _, own, part in each]
        )
        guards, positions = images.guard_views([] if is_padded else images.guarded(reaches, shape), shape)
        spaces.append(Contraction(shape, tuple(range(inner, rank)), views | positions, guards))
    return spaces


def of(lowered: Lowered) -> list[Contraction]:
    """Each gives a part of the result."""
    return of_conv(lowered) if lowered.step.family == "conv" else [of_matmul(lowered)]
