"""3x3 convolutions by Winograd's minimal filtering: 4 or 2.25 times fewer multiplications.

Tiles of the image and the weights are transformed by maps, multiplied by a batch of matrix products, and transformed
back. That would smear a NaN or an infinity over a whole tile, and its sums can overflow sooner, so each call first
looks at the largest magnitudes and takes the direct product where they are not safely finite.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from dispatch.core import arrays, dtypes, host
from dispatch.core.dtypes import F32
from dispatch.core.implementation import Kernel, Terms
from dispatch.core.problem import Problem
from dispatch.impls.expr import Expr, bitcast, bits, cast, mad
from dispatch.impls.lowering import products
from dispatch.impls.lowering.movement import plain_copy_program
from dispatch.impls.lowering.plan import Launch, Plan, Views
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import SCRATCH, View, view_of
from dispatch.impls.numba import arrange, blocking, matrix, threads
from dispatch.impls.numba.blocking import Tiling
from dispatch.impls.numba.matrix import NHWC, Recipe, Tiled
from dispatch.impls.numba.streaming import job_of
from dispatch.impls.program import Program, Tap

#: For each side of an output tile, where the polynomials are evaluated. Points near 1 in size lose the fewest bits.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
#: With both factors below this, no transform or sum of under 2**30 terms can overflow.
SAFE = 2.0**40
#: Fewer channels than this leave the products too small to pay for the transforms.
LEAST_CHANNELS = 8


@cache
def matrices(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook: the transforms of the image, of the weights, and back. The last point is at infinity."""
    points = np.array(POINTS[side])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([*([*np.poly(rest)[::-1], 0] for rest in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]
    return image, powers(3) / np.array(scales)[:, None], powers(side).T


def _combined(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(
        ((c, value) for c, value in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1
    )
    first = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    return reduce(
        lambda total, term: total + term[1] if term[0] == 1 else mad(term[1], term[0], total), terms[1:], first
    )


@cache
def _transform(side: int, which: int) -> Program:
    program, rows = Program(), matrices(side)[which].tolist()
    count = len(rows[0])
    program.slot(Tap("target", 0), F32, "store")
    values = [[program.load(Tap("source", i * count + j), F32) for i in range(count)] for j in range(count)]
    half = [[_combined(row, column) for row in rows] for column in values]
    for i in range(len(rows)):
        for j, row in enumerate(rows):
            program.store(Tap("target", i * len(rows) + j), _combined(row, [column[i] for column in half]))
    return program


def _launch_transform(plan: Plan, side: int, which: int, shape: tuple[int, ...], source: View, target: View) -> None:
    """The last two axes of both views are those of a tile."""
    outputs, inputs = matrices(side)[which].shape
    views: Views = {}
    for name, view, count in (("source", source, inputs), ("target", target, outputs)):
        for i, j in np.ndindex(count, count):
            views[Tap(name, i * count + j)] = view._replace(
                offset=view.offset + i * view.strides[-2] + j * view.strides[-1], strides=view.strides[:-2]
            )
    plan.launch(_transform(side, which), shape, views)


def _tiles(image: View, side: int) -> View:
    """From (batch, channels, height, width) to (batch, tile row, tile column, channels, row, column)."""
    batch, channel, row, column = image.strides
    return image._replace(strides=(batch, row * side, column * side, channel, row, column))


def recipe(problem: Problem, side: int, thread_count: int) -> Recipe:
    plan, packing = Plan(problem, arrange.Cpu()), Plan(problem, arrange.Cpu())
    x, weight = problem.operands[:2]
    shape, (batch, outputs, height, width) = (
        products.in_nchw(plan, x.shape),
        products.in_nchw(plan, problem.result.shape),
    )
    inputs, n, down, across = shape[1], side + 2, -(-height // side), -(-width // side)
    # Some images at a time, so that the transformed ones stay in the cache, but enough to reuse the weights.
    each = down * across * n * n * (inputs + outputs) * 4
    wanted = max(host.facts().l3_bytes // (4 * each), min(inputs, 192) // (down * across), 1)
    images = -(-batch // -(-batch // wanted))
    padded = plan.scratch((images, inputs, down * side + 2, across * side + 2), F32, NHWC)
    spread, summed = (plan.scratch((images, down, across, n, n, count), F32) for count in (inputs, outputs))
    result = plan.scratch((images, outputs, down * side, across * side), F32, NHWC)
    finished, image = products.conv_outputs(plan), plan.operand(0).placed(products.image_axes(plan), 4)
    copy = _copy_product()
    factors: Views = {
        "result": summed.placed((0, 1, 2, 3, 4, 5), 7),
        0: spread.placed((0, 1, 2, 3, 4, 6), 7),
        1: View(0, 0, (0, 0, 0, n * inputs * outputs, inputs * outputs, inputs, 1)),
    }
    steps: list[Launch | Tiling] = []
    for first in range(0, batch, images):
        count = min(images, batch - first)
        matrix.copy_padded(
            plan,
            image.starting_at(0, first),
            (count, *shape[1:]),
            padded,
            (count, inputs, down * side + 2, across * side + 2),
            problem.attrs["padding"],
        )
        _launch_transform(
            plan, side, 0, (count, down, across, inputs), _tiles(padded, side), spread.placed((0, 1, 2, 4, 5, 3), 6)
        )
        axes = blocking.sorted_axes((count, down, across, n, n, outputs, inputs), (6,), factors, copy)
        steps += (*plan.launches, blocking.tiling(axes, factors, copy, F32, thread_count, len(problem.operands) + 3))
        plan.launches = []
        _launch_transform(
            plan, side, 2, (count, down, across, outputs), summed.placed((0, 1, 2, 4, 5, 3), 6), _tiles(result, side)
        )
        views = {name: view.starting_at(0, first) for name, view in finished.items()}
        plan.launch(products.epilogue(plan.signature), (count, outputs, height, width), views | {"product": result})

    panel = blocking.registers_for(outputs, F32).width
    size = -(-outputs // panel) * panel * inputs
    # The weights are turned first, so that the transform reads and writes whole vectors.
    turned = View(SCRATCH, packing.reserve(4 * 9 * size) // 4, (panel * inputs, panel, 3 * size, size), panel, 0)
    packing.launch(
        plain_copy_program(weight.dtype, F32), weight.shape, {"source": view_of(0, weight), "target": turned}
    )
    matrix.zero_last_panel(packing, weight.shape, turned, F32)
    _launch_transform(
        packing, side, 1, (size,), View(SCRATCH, turned.offset, (1, 3 * size, size)), View(1, 0, (1, n * size, size))
    )
    return Recipe(packing, n * n * size, [*steps, *plan.launches], plan.scratch_bytes)


@cache
def _copy_product() -> Program:
    program = Program()
    program.slot("result", F32, "store")
    program.store("result", program.load("product", F32))
    return program


@cache
def _magnitude_program(dtype: np.dtype) -> Program:
    """As integers, the bits of magnitudes keep their order, and NaN comes after infinity."""
    program = Program()
    program.sweeps = False
    largest = program.stage().fold("max", bits(abs(cast(program.load(0, dtype), F32))))
    program.store("largest", bitcast(largest, F32))
    return program


def _safety_check(problem: Problem, index: int, thread_count: int) -> Callable[[np.ndarray], bool]:
    plan, desc = Plan(problem, arrange.Cpu()), problem.operands[index]
    pieces, _ = fold_pieces(plan, _magnitude_program(desc.dtype), desc.shape, {0: view_of(0, desc)}, range(4))
    # The call's second tensor stands where scratch memory would.
    run = threads.bind([job_of(arrange.arrange(launch), 1) for launch in plan.launches], 2, 0, thread_count, True)

    def is_safe(values: np.ndarray) -> bool:
        largest = np.empty(pieces[-1], F32)
        run(values, largest)
        return bool(largest.max() < SAFE)

    return arrays.form_keeper("is safely finite", is_safe) if desc.constant else is_safe


class Winograd(Tiled):
    ops = frozenset({"conv2d"})
    side: int

    def declines(self, problem: Problem) -> str | None:
        attrs, weight = problem.attrs, problem.operands[1]
        if (weight.shape[2:], attrs["stride"], attrs["dilation"], attrs["groups"]) != ((3, 3), (1, 1), (1, 1), 1):
            return "it takes a 3x3 window with stride, dilation and groups of 1"
        if min(weight.shape[:2]) < LEAST_CHANNELS:
            return f"it takes {LEAST_CHANNELS} or more channels in and out"
        if dtypes.carrier(problem.steps[0].compute) != F32:
            return "it is accurate enough only for float32 and the half types"
        return super().declines(problem)

    def recipe(self, problem: Problem) -> Recipe:
        return recipe(problem, self.side, self.threads)

    def priced_as(self, problem: Problem) -> str:
        """Its launches are those of the direct product, and of maps."""
        return super().priced_as(problem).replace(self.algorithm, Tiled.algorithm)

    def terms(self, problem: Problem) -> Terms:
        checked = sum(desc.size for desc in problem.operands[:2] if not desc.constant)
        tiles = math.prod(
            -(-size // self.side) if n > 1 else size for n, size in enumerate(self._result_shape(problem))
        )
        moved = tiles * (self.side + 2) ** 2 * (1 + problem.operands[1].shape[1] / problem.operands[1].shape[0])
        return {
            **super().terms(problem),
            "checks": 1,
            "elements checked": checked / self.threads,
            "elements transformed": moved / self.threads,
        }

    def _result_shape(self, problem: Problem) -> tuple[int, ...]:
        return products.in_nchw(Plan(problem, arrange.Cpu()), problem.result.shape)

    def build(self, problem: Problem) -> Kernel:
        direct = super().build(problem)
        pack, run = matrix.bind_recipe(self.recipe(problem), problem, self.threads, f"winograd {self.side}")
        image_is_safe, weight_is_safe = (_safety_check(problem, index, self.threads) for index in range(2))

        def kernel(*tensors: Any) -> None:
            if image_is_safe(tensors[0]) and weight_is_safe(tensors[1]):
                run(*tensors, pack(tensors[1]))
            else:
                direct(*tensors)

        return kernel


class Winograd2(Winograd):
    algorithm, side = "winograd2-", 2


class Winograd4(Winograd):
    algorithm, side = "winograd4-", 4
