"""3x3 convolutions by Winograd's minimal filtering: 2.25 or 4 times fewer multiplications.

Patches of the image and the weights are transformed, multiplied by a batch of matrix products, and transformed back.
winograd_tasks.py runs what is laid out here.

With 2x2 outputs to a patch, each is made of its own window alone. With 4x4, the rest of the patch only cancels out, and
leaves its rounding errors, so that form needs precision "fast". In both, an infinity turns into NaN and sums overflow
sooner. So a call in which any output is not finite is done again as a direct product.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import dtypes, host
from dispatch.core.dtypes import F32
from dispatch.core.implementation import Kernel, Terms
from dispatch.core.problem import Problem
from dispatch.impls.expr import Expr, mad
from dispatch.impls.lowering import products
from dispatch.impls.lowering.movement import plain_copy_program
from dispatch.impls.lowering.plan import Plan, Views
from dispatch.impls.lowering.views import SCRATCH, Axis, Nest, View, constant_view, view_of
from dispatch.impls.numba import arrange, blocking, matrix, native, threads
from dispatch.impls.numba.arrange import Arrangement
from dispatch.impls.numba.blocking import BLOCK_WORDS, Registers
from dispatch.impls.numba.matrix import Recipe, Tiled
from dispatch.impls.numba.streaming import Load, job_of, load_of
from dispatch.impls.program import Program, Tap

# The words of the table after those of blocking.py. Strides and steps are in bytes. ZEROS and MAP_TABLE are offsets
# into the table, and those from SOURCES on into the workspace.
(
    SPREAD, GATHER, MAP, ARGUMENTS, IMAGE_BUFFER, IMAGE_OFFSET, BATCH_STRIDE, ROW_STRIDE, COLUMN_STRIDE,
    IMAGE_HEIGHT, IMAGE_WIDTH, TOP, LEFT, SIDE, HEIGHT, OUTPUTS, DOWN, ACROSS, STRIP, STRIPS, PARTS, SHARES,
    GROUPS, GROUP_PANELS, TURNED, SPREAD_PITCH, SPREAD_STEP, SUMS_STEP, LINE_STEP,
    RESULT_BUFFER, RESULT_BATCH_STRIDE, RESULT_ROW_STRIDE, RESULT_PIXEL, IMAGE_PIXEL,
    ZEROS, MAP_TABLE, SOURCES, STARTS, WANTED, SPREAD_AREA, SUMS_AREA, LINES_AREA, MAP_WORKSPACE, TABLE_WORDS,
) = range(BLOCK_WORDS, BLOCK_WORDS + 44)  # fmt: skip

#: For each side of a patch's outputs, where the polynomials are evaluated. Points near 1 in size lose the fewest bits.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
IMAGE, WEIGHTS, BACK = range(3)
#: Fewer channels than this leave the products too small to pay for the transforms.
LEAST_CHANNELS = 8
#: The output channels that are multiplied and finished together, as a group of whole panels.
GROUP_COLUMNS = 64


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


def transformed(side: int, which: int, square: Sequence[Expr]) -> list[Expr]:
    """A square of values, row by row, after one of the three transforms along both of its axes."""
    rows = matrices(side)[which].tolist()
    count = len(rows[0])
    half = [[_combined(row, square[column::count]) for column in range(count)] for row in rows]
    return [_combined(row, line) for line in half for row in rows]


@cache
def _weights_program(side: int) -> Program:
    program = Program()
    program.slot(Tap("target", 0), F32, "store")
    for n, value in enumerate(transformed(side, WEIGHTS, [program.load(Tap("source", n), F32) for n in range(9)])):
        program.store(Tap("target", n), value)
    return program


class Patches(NamedTuple):
    """How a convolution divides into tasks.

    A strip is some neighbouring patches in one row of them. A task takes one of `parts` ranges of strips, and one of
    `shares` ranges of the groups of output channels.
    """

    side: int
    #: The image and the result, over (batch, channels, height, width).
    image: View
    target: View
    #: Their sizes.
    shape: tuple[int, ...]
    result: tuple[int, ...]
    padding: tuple[int, ...]
    registers: Registers
    group_panels: int
    #: The patches of a strip, all strips, and the most patches in a task.
    strip: int
    strips: int
    tall: int
    parts: int
    shares: int
    epilogue: Arrangement
    turned: bool

    @property
    def wide(self) -> int:
        return self.group_panels * self.registers.width


@lru_cache(maxsize=256)
def _division(
    lines: int, across: int, inputs: int, groups: int, wide: int, side: int, registers: Registers, threads: int
) -> tuple[int, int, int, int, int]:
    """The fields of `Patches` from `strip` to `shares` that let the busiest thread end soonest."""
    room, points, options = host.facts().l2_bytes, (side + 2) ** 2, []
    for strip in {blocking.even_parts(across, most, 1) for most in (6, 7, 12, 18, 30)}:
        strips = lines * -(-across // strip)
        for parts in {-(-strips // max(most // strip, 1)) for most in (12, 18, 24, 30, 36, 42, 48, 60, 72, 96)}:
            tall = -(-strips // parts) * strip
            rows = -(-tall // (height := blocking.for_rows(registers, tall).rows)) * height
            for shares in {min(1 << power, groups) for power in range(threads.bit_length() + 1)}:
                columns = -(-groups // shares) * wide
                own, weights = 4 * points * tall * (inputs + wide), 4 * points * inputs * columns
                # In cycles: two vector products in each, and what does not stay in L2 arrives at 32 bytes in each.
                cycles = points * inputs * (rows * columns / 2 + 4 * tall) / registers.lanes + tall / strip * columns
                cycles += (weights * (own + weights > room * 3 / 4) + own * columns / wide * (own > room / 2)) / 32
                # Half a task more for threads that do not start or run evenly.
                turns = -(-parts * shares // threads) + (threads > 1) / 2
                options.append((turns * cycles, strip, strips, tall, parts, shares))
    return min(options)[1:]


def _packing(problem: Problem, side: int, panel: int, groups: int, group_panels: int) -> tuple[Plan, int]:
    """The weights in the order of their use: by group, point of the transform, panel, input and column."""
    packing, weight, points = Plan(problem, arrange.Cpu()), problem.operands[1], (side + 2) ** 2
    each = group_panels * panel * weight.shape[1]
    size = groups * each
    # They are put in panels first, so that the transform reads and writes whole vectors.
    offset, strides = packing.reserve(4 * 9 * size) // 4, (panel * weight.shape[1], panel, 3 * size, size)
    panels = View(SCRATCH, offset, strides, panel, 0)
    packing.launch(
        plain_copy_program(weight.dtype, F32), weight.shape, {"source": view_of(0, weight), "target": panels}
    )
    matrix.zero_last_panel(packing, weight.shape, panels, F32)
    views: Views = {Tap("source", n): View(SCRATCH, offset + n * size, (each, 1)) for n in range(9)}
    views |= {Tap("target", n): View(1, n * each, (points * each, 1)) for n in range(points)}
    packing.launch(_weights_program(side), (groups, each), views)
    return packing, points * size


def recipe(problem: Problem, side: int, thread_count: int) -> Recipe:
    plan = Plan(problem, arrange.Cpu())
    shape, result = (products.in_nchw(plan, desc.shape) for desc in (problem.operands[0], problem.result))
    (batch, outputs, height, width), registers = result, blocking.registers_for(result[1], F32)
    panels = -(-outputs // registers.width)
    group_panels = blocking.even_parts(panels, GROUP_COLUMNS // registers.width, 1)
    groups, wide = -(-panels // group_panels), group_panels * registers.width
    if ("winograd", side) not in problem.memo:
        image, views = matrix.readable_image(plan, (0, 0)), products.conv_outputs(plan)
        packing = _packing(problem, side, registers.width, groups, group_panels)
        problem.memo["winograd", side] = plan, image, views, packing
    plan, image, views, packing = problem.memo["winograd", side]
    lines, across = batch * -(-height // side), -(-width // side)
    division = _division(lines, across, shape[1], groups, wide, side, registers, thread_count)

    epilogue = products.epilogue(plan.signature)
    slots = [views.get(slot.name, constant_view(0, 4)) for slot in epilogue.slots]
    axes = [Axis(result[axis], tuple(view.strides[axis] for view in slots)) for axis in matrix.NHWC]
    nest, block = Nest(tuple(view.offset for view in slots), axes, []), (division[0] * side, wide)
    finish = blocking.finishing(epilogue, views, nest, block, F32, len(problem.operands) + 4)
    registers, padding = blocking.for_rows(registers, division[2]), problem.attrs["padding"]
    patches = Patches(side, image, views["result"], shape, result, padding, registers, group_panels, *division, *finish)
    return Recipe(packing[0], packing[1], plan, patches)


def _compiled(name: str, *args: int) -> int:
    def define() -> Callable[..., int]:
        from dispatch.impls.numba import winograd_tasks

        return getattr(winograd_tasks, name)(*args) if args else getattr(winograd_tasks, name)

    return native.address(f"winograd {name} {args}", define)


def _job(patches: Patches, arguments: int) -> threads.Job:
    """The last two arguments are the packed weights, and a word that is set if an output is not finite."""
    side, image, registers, wide = patches.side, patches.image, patches.registers, patches.wide
    (_, inputs, *sizes), (_, outputs, height, width) = patches.shape, patches.result
    epilogue, points = job_of(patches.epilogue, arguments), (side + 2) ** 2
    rows = -(-patches.tall // registers.rows) * registers.rows
    pitch, spread_pitch = 4 * blocking.pitch_of(wide, F32), 4 * blocking.pitch_of(-(-inputs // 16) * 16, F32)
    # An odd number of cache lines from point to point, so that the values of one patch fall in different sets.
    spread_step, sums_step = (64 * (-(-rows * nbytes // 64) | 1) for nbytes in (spread_pitch, pitch))
    line_step = patches.strip * side * pitch

    kernels = matrix.block_kernels(F32, registers, inputs)
    words = blocking.block_words(kernels, F32, registers, inputs, inputs, patches.tall, wide)
    # The zeros that stand for the padding also serve as the offset of the one segment.
    words += (points * sums_step, 8 * TABLE_WORDS, 0, 0)
    words += (_compiled("spread_kernel", side, min(registers.lanes, 8) if inputs < 16 else registers.lanes),)
    words += (_compiled("gather_kernel", side, registers.lanes), epilogue.kernel, arguments)
    words += (image.buffer if image.buffer >= 0 else arguments, 4 * image.offset)
    words += (*(4 * image.strides[axis] for axis in (0, 2, 3)), *sizes, *patches.padding, side, height, outputs)
    words += (-(-height // side), -(-width // side), patches.strip, patches.strips, patches.parts, patches.shares)
    words += (-(-outputs // wide), patches.group_panels, patches.turned)
    words += (spread_pitch, spread_step, sums_step, line_step)
    # Pixels are prefetched if they are unlikely to be in the cache, and lie one after the other. Else their size is 0.
    result, size = patches.target, patches.epilogue.launch.program.itemsizes[0]
    far = 4 * math.prod(patches.shape) + size * math.prod(patches.result) > host.facts().l3_bytes // 8
    words += (result.buffer, size * result.strides[0], size * result.strides[2])
    words += (size * outputs * (far and result.strides[3] == outputs and patches.shares == 1),)
    words += (4 * inputs * (far and image.strides[3] == inputs),)
    zeros = [0] * -(-inputs // 2)
    words += (8 * TABLE_WORDS, 8 * (TABLE_WORDS + len(zeros)))
    ends = blocking.ends_of(
        [
            8 * (blocking.STATE_WORDS + arguments + 2),
            8 * points,
            8 * (rows + registers.rows),
            16 * 2 * side * -(-patches.strips // patches.parts),
            points * spread_step,
            points * sums_step * (1 + (inputs > blocking.TERMS_IN_BLOCK)),
            side * line_step,
            patches.epilogue.workspace_bytes,
        ]
    )
    table = [*words, *ends[:-1], *zeros, *epilogue.table]
    return threads.Job(_compiled("run_tasks"), patches.parts * patches.shares, table, ends[-1])


class Winograd(Tiled):
    ops = frozenset({"conv2d"})
    # The direct product that may follow needs the operands of the post-ops as they were.
    in_place = False
    side: int

    def declines(self, problem: Problem) -> str | None:
        attrs, weight = problem.attrs, problem.operands[1]
        if (weight.shape[2:], attrs["stride"], attrs["dilation"], attrs["groups"]) != ((3, 3), (1, 1), (1, 1), 1):
            return "it takes a 3x3 window with stride, dilation and groups of 1"
        if min(weight.shape[:2]) < LEAST_CHANNELS:
            return f"it takes {LEAST_CHANNELS} or more channels in and out"
        if dtypes.carrier(problem.steps[0].compute) != F32:
            return "it is accurate enough only for float32 and the half types"
        if self.side > 2 and problem.precision != "fast":
            return 'a large value spoils outputs whose window lacks it, so it needs dp.precision("fast")'
        return super().declines(problem)

    def recipe(self, problem: Problem) -> Recipe:
        return recipe(problem, self.side, self.threads)

    def product_load(self, patches: Patches) -> Load:
        (batch, outputs, height, width), inputs, registers = patches.result, patches.shape[1], patches.registers
        points, count = (self.side + 2) ** 2, batch * -(-height // self.side) * -(-width // self.side)
        panels, groups = -(-outputs // registers.width), -(-outputs // patches.wide)
        tiles = points * panels * patches.parts * -(-count // (patches.parts * registers.rows))
        amounts = load_of(patches.epilogue).amounts | matrix.sums_amounts(tiles, inputs, registers)
        amounts["bytes of block edges"] = 4 * points * inputs * (count * groups + outputs * patches.parts)
        amounts["elements transformed"] = points * count * (inputs * patches.shares + panels * registers.width)
        amounts["patch points"] = points * count * (patches.shares + groups)
        footprint = 4 * (points * inputs * outputs + batch * height * width * (inputs + outputs))
        return Load(patches.parts * patches.shares, footprint, amounts)

    def priced_as(self, problem: Problem) -> str:
        """Its work is that of the direct product, and the transforms."""
        return super().priced_as(problem).replace(self.algorithm, Tiled.algorithm)

    def terms(self, problem: Problem) -> Terms:
        return {**super().terms(problem), "checks": 1}

    def build(self, problem: Problem) -> Kernel:
        direct, own, arguments = super().build(problem), self.recipe(problem), len(problem.operands) + 3
        name = f"winograd {self.side}"
        pack, run = matrix.bind_recipe(own, _job(own.product, arguments), arguments, self.threads, name)

        def kernel(*tensors: Any) -> None:
            not_finite = np.zeros(1, np.int64)
            run(*tensors, pack(tensors[1]), not_finite)
            if not_finite[0]:
                direct(*tensors)

        return kernel


class Winograd2(Winograd):
    algorithm, side = "winograd2-", 2


class Winograd4(Winograd):
    algorithm, side = "winograd4-", 4
