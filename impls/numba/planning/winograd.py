"""3x3 convolutions by Winograd's minimal filtering: 2.25 or 4 times fewer multiplications.

Patches of the image and the weights are transformed, multiplied by a batch of matrix products, and transformed back.
codegen/winograd_tasks.py runs what is laid out here.

With 2x2 outputs to a patch, each is made of its own window alone. With 4x4, the rest of the patch only cancels out, and
leaves its rounding errors, so that form needs precision "fast". In both, an infinity turns into NaN and sums overflow
sooner. So a call in which any output is not finite is done again as a direct product.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core import host
from dispatch.core.desc import Shape
from dispatch.core.dtypes import F32
from dispatch.core.problem import Problem
from dispatch.core.schedule import SCRATCH, CpuLaunch
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.ir.expr import Expr, mad
from dispatch.impls.ir.program import Program, Tap
from dispatch.impls.lowering import elementwise, images, products
from dispatch.impls.lowering.lowered import Launches, Lowered, Packing, Views, memoised
from dispatch.impls.lowering.products import Types
from dispatch.impls.lowering.views import Axis, Nest, View, constant_view
from dispatch.impls.numba.planning import blocking, matrix
from dispatch.impls.numba.planning.arrange import CPU
from dispatch.impls.numba.planning.blocking import Epilogue, Registers
from dispatch.impls.numba.planning.work import LaunchWork, epilogue_amounts
from dispatch.impls.numba.tables import PRODUCT_AT, WantedLine, WinogradTable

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


@memoised
def _weights_program(side: int) -> Program:
    program = Program()
    program.slot(Tap("target", 0), F32, "store")
    for n, value in enumerate(transformed(side, WEIGHTS, [program.load(Tap("source", n), F32) for n in range(9)])):
        program.store(Tap("target", n), value)
    return program


class Convolution(Struct, frozen=True):
    """What is the same for any number of threads."""

    #: It has the launches that come before the patches.
    lowered: Lowered
    types: Types
    side: int
    #: The image and the epilogue's operands over (batch, channels, height, width), and the transformed weights.
    image: View
    views: Views
    weights: View
    #: The sizes of the image and of the result.
    shape: Shape
    result: Shape
    registers: Registers
    #: The output channels are `groups` of `group_panels` panels each, which is `wide` channels.
    groups: int
    group_panels: int
    wide: int
    epilogue: Epilogue
    #: The work of the epilogue.
    amounts: dict[str, float]


class Patches(Struct, frozen=True):
    """How a convolution divides into tasks.

    A strip is some neighbouring patches in one row of them. A task takes one of `parts` ranges of strips, and one of
    `shares` ranges of the groups of output channels.
    """

    convolution: Convolution
    registers: Registers
    #: The patches of a strip, all strips, and the most patches in a task.
    strip: int
    strips: int
    tall: int
    parts: int
    shares: int


@lru_cache(maxsize=1024)
def _task_cycles(strip: int, strips: int, share: int, channels: tuple[int, int, int], registers: Registers) -> float:
    """For a task of some strips, and `share` groups of output channels. `channels` has the side of a patch's outputs,
    the input channels and the channels of a group.
    """
    (side, inputs, wide), room, tall = channels, host.facts().l2_bytes, strips * strip
    points, columns, height = (side + 2) ** 2, share * wide, blocking.for_rows(registers, tall).rows
    own, weights = 4 * points * tall * (inputs + wide), 4 * points * inputs * columns
    # Two vector products in each cycle, and what does not stay in L2 arrives at 32 bytes in each.
    cycles = (
        points * inputs * (-(-tall // height) * height * columns / 2 + 4 * tall) / registers.lanes + strips * columns
    )
    return cycles + (weights * (own + weights > room * 3 / 4) + own * share * (own > room / 2)) / 32


@lru_cache(maxsize=1024)
def _strips(across: int) -> list[tuple[int, int, set[int]]]:
    """The patches that a strip may have, each with the strips in a line, and the strips that a task may have."""
    lengths = {blocking.even_parts(across, most, 1) for most in (6, 7, 12, 18, 30)}
    most_patches = (12, 18, 24, 30, 36, 42, 48, 60, 72, 96)
    return [(strip, -(-across // strip), {max(most // strip, 1) for most in most_patches}) for strip in lengths]


def _divisions(own: Convolution, threads: int) -> list[tuple[Any, ...]]:
    """The tasks and the cycles of each way to divide it, and then the fields of `Patches` from `strip` to `shares`."""
    side, (batch, _, height, width), groups = own.side, own.result, own.groups
    lines, channels, options = batch * -(-height // side), (side, own.shape[1], own.wide), []
    all_shares = {min(1 << power, groups) for power in range(threads.bit_length() + 1)}
    for strip, in_line, in_task in _strips(-(-width // side)):
        strips = lines * in_line
        for parts in {-(-strips // most) for most in in_task}:
            each = -(-strips // parts)
            for shares in all_shares:
                cycles = _task_cycles(strip, each, -(-groups // shares), channels, own.registers)
                options.append((parts * shares, cycles, strip, strips, each * strip, parts, shares))
    return options


def _pack_weights(launches: Launches, source: View, start: View, packing: Packing) -> None:
    """In the order of their use: by group, point of the transform, panel, input and column."""
    weight, (side, panel, groups) = packing.source, packing.options
    points = (side + 2) ** 2
    size = packing.size // points
    each = size // groups
    # They are put in panels first, so that the transform reads and writes whole vectors.
    offset = launches.scratch((9, size), F32).offset
    panels = View(SCRATCH, offset, (panel * weight.shape[1], panel, 3 * size, size), panel, 0)
    elementwise.copy(launches, weight.shape, source, weight.dtype, panels, F32)
    matrix.zero_last_panel(launches, weight.shape, panels, F32)
    views: Views = {Tap("source", n): View(SCRATCH, offset + n * size, (each, 1)) for n in range(9)}
    views |= {Tap("target", n): View(start.buffer, start.offset + n * each, (points * each, 1)) for n in range(points)}
    launches.launch(_weights_program(side), (groups, each), views)


def unsupported(problem: Problem, side: int) -> str | None:
    attrs, weight = problem.attrs, problem.operands[1]
    if (weight.shape[2:], attrs["stride"], attrs["dilation"], attrs["groups"]) != ((3, 3), (1, 1), (1, 1), 1):
        return "it takes a 3x3 window with stride, dilation and groups of 1"
    if min(weight.shape[:2]) < LEAST_CHANNELS:
        return f"it takes {LEAST_CHANNELS} or more channels in and out"
    if problem.steps[0].accumulator != F32:
        return "it is accurate enough only for float32 and the half types"
    if side > 2 and problem.precision != "fast":
        return 'a large value spoils outputs whose window lacks it, so it needs dp.precision("fast")'
    return None


def convolution_of(problem: Problem, side: int) -> Convolution:
    lowered, types = Lowered(problem, CPU), products.types_of(problem)
    shape, result = (images.in_nchw(lowered, desc.shape) for desc in (problem.operands[0], problem.result))
    registers = blocking.registers_for(result[1], F32)
    panels = -(-result[1] // registers.width)
    group_panels = blocking.even_parts(panels, GROUP_COLUMNS // registers.width, 1)
    groups, wide = -(-panels // group_panels), group_panels * registers.width
    size = (side + 2) ** 2 * groups * wide * shape[1]
    weights = lowered.packed(1, Packing(_pack_weights, problem.operands[1], F32, size, (side, registers.width, groups)))
    image, views = matrix.readable_image(lowered, [(0, 0)] * 2, types), images.outputs(lowered)
    program = products.epilogue(lowered.signature)
    slots = [views.get(name) or constant_view(0, 4) for name in program.names]
    strides = list(zip(*[view.strides for view in slots], strict=True))
    nest = Nest(tuple([view.offset for view in slots]), [Axis(result[n], strides[n]) for n in (0, 2, 3, 1)], [])
    epilogue = blocking.finishing(program, views, nest, F32)
    division = registers, groups, group_panels, wide
    return Convolution(
        lowered,
        types,
        side,
        image,
        views,
        weights,
        shape,
        result,
        *division,
        epilogue,
        epilogue_amounts(epilogue.arranged),
    )


def patches_of(own: Convolution, threads: int) -> tuple[Patches, list[LaunchWork]]:
    division = blocking.soonest(_divisions(own, threads), threads)[2:]
    patches = Patches(own, blocking.for_rows(own.registers, division[2]), *division)
    return patches, [_work(patches)]


def _work(patches: Patches) -> LaunchWork:
    own, registers = patches.convolution, patches.registers
    (batch, outputs, height, width), inputs = own.result, own.shape[1]
    points, count = (own.side + 2) ** 2, batch * -(-height // own.side) * -(-width // own.side)
    panels = -(-outputs // registers.width)
    tiles = points * panels * patches.parts * -(-count // (patches.parts * registers.rows))
    amounts = own.amounts | blocking.sums_amounts(tiles, inputs, registers)
    amounts["bytes of block edges"] = 4 * points * inputs * (count * own.groups + outputs * patches.parts)
    amounts["elements transformed"] = points * count * (inputs * patches.shares + panels * registers.width)
    amounts["patch points"] = points * count * (patches.shares + own.groups)
    footprint = 4 * (points * inputs * outputs + batch * height * width * (inputs + outputs))
    return LaunchWork(patches.parts * patches.shares, footprint, amounts)


def table(
    patches: Patches, kernels: tuple[int, int], transforms: tuple[int, int], finish: CpuLaunch
) -> tuple[list[int], int]:
    """The table of `winograd_tasks.run_tasks`, and the bytes of its workspace. `finish` is the epilogue's launch."""
    own, registers = patches.convolution, patches.registers
    side, image, result, points = own.side, own.image, own.views["result"], (own.side + 2) ** 2
    (_, inputs, *sizes), (_, outputs, height, width) = own.shape, own.result
    block = blocking.block_table(kernels, own.types, registers, inputs, inputs, patches.tall, own.wide)
    rows = -(-patches.tall // registers.rows) * registers.rows
    patch_pitch = 4 * blocking.pitch_of(-(-inputs // 16) * 16, F32)
    # An odd number of cache lines from point to point, so that the values of one patch fall in different sets.
    point_step, sums_step = (64 * (-(-rows * nbytes // 64) | 1) for nbytes in (patch_pitch, block.pitch))
    line_step, zeros = patches.strip * side * block.pitch, [0] * -(-inputs // 2)
    # The zeros that stand for the padding also serve as the offset of the one segment.
    block.totals, block.segments = points * sums_step, PRODUCT_AT + WinogradTable.nbytes()
    sources, starts, wanted, transformed_at, sums, lines, finish_at, end = blocking.workspace_areas(
        len(finish.buffers),
        WORD_BYTES * points,
        WORD_BYTES * (rows + registers.rows),
        WantedLine.nbytes() * 2 * side * -(-patches.strips // patches.parts),
        points * point_step,
        block.totals * (1 + (inputs > blocking.TERMS_IN_BLOCK)),
        side * line_step,
        finish.workspace_bytes,
    )
    # Pixels are prefetched if they are unlikely to be in the cache, and lie one after the other.
    size, ((top, _), (left, _)) = own.types.result.itemsize, images.sides(own.lowered.attrs["padding"])
    far = 4 * math.prod(own.shape) + size * math.prod(own.result) > host.facts().l3_bytes // 8
    numbers = WinogradTable(
        input_transform=transforms[0],
        output_transform=transforms[1],
        image_offset=4 * image.offset,
        weights_offset=4 * own.weights.offset,
        batch_stride=4 * image.strides[0],
        row_stride=4 * image.strides[2],
        column_stride=4 * image.strides[3],
        image_height=sizes[0],
        image_width=sizes[1],
        top=top,
        left=left,
        side=side,
        height=height,
        panels=-(-outputs // registers.width),
        down=-(-height // side),
        across=-(-width // side),
        strip=patches.strip,
        strips=patches.strips,
        parts=patches.parts,
        shares=patches.shares,
        groups=own.groups,
        group_panels=own.group_panels,
        patch_pitch=patch_pitch,
        point_step=point_step,
        sums_step=sums_step,
        line_step=line_step,
        result_batch_stride=size * result.strides[0],
        result_row_stride=size * result.strides[2],
        result_pixel=size * outputs * (far and result.strides[3] == outputs and patches.shares == 1),
        image_pixel=4 * inputs * (far and image.strides[3] == inputs),
        zeros=block.segments,
        sources=sources,
        starts=starts,
        wanted=wanted,
        transformed=transformed_at,
        sums=sums,
        lines=lines,
    )
    epilogue = own.epilogue.table(finish.kernel, block.segments + WORD_BYTES * len(zeros), finish_at)
    return [*words(block), *words(epilogue), *words(numbers), *zeros, *finish.table], end
