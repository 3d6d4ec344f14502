"""Matrix products and convolutions on the register tile. A convolution is an implicit product: no patch is copied."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core import host
from dispatch.core.desc import Shape, TensorDesc, dense_strides
from dispatch.core.problem import Problem
from dispatch.core.schedule import CpuLaunch
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import contractions, elementwise, images, products
from dispatch.impls.lowering.contractions import Contraction
from dispatch.impls.lowering.lowered import Launches, Lowered, Packing, Views
from dispatch.impls.lowering.products import Types
from dispatch.impls.lowering.views import Axis, Nest, View, merged, volume
from dispatch.impls.numba.planning import blocking
from dispatch.impls.numba.planning.arrange import CPU
from dispatch.impls.numba.planning.blocking import Axes, Epilogue, Registers
from dispatch.impls.numba.planning.work import LaunchWork, epilogue_amounts
from dispatch.impls.numba.tables import PRODUCT_AT, FactorAxis, ProductTable


def readable_image(lowered: Lowered, margins: Sequence[tuple[int, int]], types: Types) -> View:
    """Operand 0 in the order of `in_nchw`: in the factors' type, with channels last, and zeros in these margins."""
    shape, dtype = images.in_nchw(lowered, lowered.descs[0].shape), types.factor
    image = images.view_in_nchw(lowered, lowered.operand(0))
    if types.storage[0] == dtype and not any(map(any, margins)) and (image.strides[1] == 1 or shape[1] == 1):
        return image
    sizes = [*shape[:2], *[size + sum(sides) for size, sides in zip(shape[2:], margins, strict=True)]]
    copy = lowered.scratch(tuple(sizes), dtype, (0, *range(2, len(shape)), 1))
    for axis, (low, high) in enumerate(margins, 2):
        # Where they are alike, a last axis goes from one border to the other.
        borders = [(0, low, 2)] if low == high else [(0, low, 1), (low + shape[axis], high, 1)]
        both = replace(copy, strides=(*copy.strides, (low + shape[axis]) * copy.strides[axis]))
        for start, sizes[axis], count in borders:
            if sizes[axis]:
                elementwise.zero(lowered, (*sizes, count), both.starting_at(axis, start), dtype)
        copy, sizes[axis] = copy.starting_at(axis, low), shape[axis]
    elementwise.copy(lowered, shape, image, types.storage[0], copy, dtype)
    return copy


def _with_readable_rows(lowered: Lowered, types: Types) -> list[Contraction]:
    """The tile reads A in the factors' type, contiguous along the inner axes, with no padding to guard against."""
    if lowered.step.family == "conv":
        image = readable_image(lowered, contractions.margins(lowered), types)
        return products.without_empty_sums(lowered, contractions.of_conv(lowered, image))
    x, axes, rank = lowered.descs[0], contractions.factor_axes(lowered.problem)[0], lowered.problem.result.ndim
    inner = [(stride, size) for axis, size, stride in zip(axes, x.shape, x.strides, strict=True) if axis >= rank]
    runs = merged([Axis(size, (stride,)) for stride, size in sorted(inner, reverse=True) if size > 1])
    if x.dtype == types.factor and [run.strides for run in runs] in ([], [(1,)]):
        return [contractions.of_matmul(lowered)]
    order = tuple(sorted(range(x.ndim), key=axes.__getitem__))
    return [contractions.of_matmul(lowered, elementwise.packed_in_order(lowered, 0, types.factor, order))]


def zero_last_panel(launches: Launches, shape: Shape, target: View, dtype: np.dtype) -> None:
    """Whatever lies beside the last column is multiplied too, and subnormal garbage would be slow."""
    if spare := -shape[target.axis] % target.block:
        strides = tuple(1 if axis == target.axis else stride for axis, stride in enumerate(target.strides))
        lanes = View(target.buffer, target.starting_at(target.axis, shape[target.axis]).offset, strides)
        sizes = tuple(spare if axis == target.axis else size for axis, size in enumerate(shape))
        elementwise.zero(launches, sizes, lanes, dtype)


def _pack_panels(launches: Launches, source: View, start: View, packing: Packing) -> None:
    shape, strides, panels, offset = packing.options
    target = replace(panels, buffer=start.buffer, offset=start.offset)
    elementwise.copy(launches, shape, View(source.buffer, offset, strides), packing.source.dtype, target, packing.dtype)
    zero_last_panel(launches, shape, target, packing.dtype)


@lru_cache(maxsize=1024)
def _panels(b: TensorDesc, offset: int, dtype: np.dtype, batch: tuple[Axis, ...], others: tuple[Axis, ...]) -> Packing:
    """B in panels of a tile's width. `others` are the columns and the inner axes. Each axis has only B's stride."""
    width = step = blocking.registers_for(others[0].size, dtype).width
    axes, strides = batch + others, []
    for place, axis in reversed(list(enumerate(axes))):
        strides.append(step if axis.size > 1 or place == len(batch) else 0)
        step *= -(-axis.size // width) if place == len(batch) else axis.size
    panels = View(0, 0, tuple(reversed(strides)), width, len(batch))
    options = tuple([axis.size for axis in axes]), tuple([axis.strides[0] for axis in axes]), panels, offset
    return Packing(_pack_panels, b, dtype, step, options)


class Product(Struct, frozen=True):
    """One contraction, as far as it is the same for any number of threads."""

    types: Types
    views: Views
    axes: Axes
    #: The batches, rows, columns and inner size.
    sizes: tuple[int, int, int, int]
    registers: Registers
    #: The packed B, along the batch axes that it moves along.
    b: View
    epilogue: Epilogue
    #: The work that does not depend on the blocks, and the blocks that a task may have.
    amounts: dict[str, float]
    blocks: Sequence[tuple[int, int, int, int]]


class Products(Struct, frozen=True):
    #: It has the launches around the tiles, of which so many come before them.
    lowered: Lowered
    before: int
    parts: Sequence[Product]


def products_of(problem: Problem) -> Products:
    lowered, types = Lowered(problem, CPU), products.types_of(problem)
    if contractions.has_few_outputs(lowered):
        space, sums = contractions.by_taps(
            lowered, readable_image(lowered, [(0, 0)] * (problem.result.ndim - 2), types)
        )
        part, before = (
            _product(lowered, types, space, products.partial_epilogue(lowered.signature)),
            len(lowered.launches),
        )
        products.add_up_taps(lowered, sums)
        return Products(lowered, before, [part])
    program = products.epilogue(lowered.signature)
    parts = [_product(lowered, types, space, program) for space in _with_readable_rows(lowered, types)]
    return Products(lowered, len(lowered.launches), parts)


def _product(lowered: Lowered, types: Types, space: Contraction, program: Program) -> Product:
    axes = blocking.sorted_axes(space, program)
    batch = tuple([Axis(axis.size, axis.strides[-1:]) for axis in axes.batch if axis.strides[-1]])
    others = tuple([Axis(axis.size, axis.strides[-1:]) for axis in (axes.columns, *axes.inner)])
    packing = _panels(lowered.descs[1], axes.offsets[-1], types.factor, batch, others)
    start = lowered.packed(1, packing)
    sizes = volume(axes.batch), volume(axes.rows), axes.columns.size, volume(axes.inner)
    registers = blocking.for_rows(blocking.registers_for(sizes[2], types.accumulator), sizes[1])
    b = View(start.buffer, start.offset, packing.options[2].strides[: len(batch)])
    batches, rows, columns, inner = sizes
    lines = axes.rows[: axes.line_axes]
    nest = Nest(
        axes.offsets[:-2], [*axes.batch, *lines, Axis(axes.line or rows, axes.rows[-1].strides), axes.columns], []
    )
    epilogue = blocking.finishing(program, space.views, nest, types.accumulator)
    tiles = batches * -(-rows // registers.rows) * -(-columns // registers.width)
    amounts = epilogue_amounts(epilogue.arranged) | blocking.sums_amounts(tiles, inner, registers)
    blocks = blocking.blocks_of(sizes, types.accumulator.itemsize, registers, axes.line)
    return Product(types, space.views, axes, sizes, registers, b, epilogue, amounts, blocks)


class Tiling(Struct, frozen=True):
    """A product in tasks of `tall` rows by `wide` columns."""

    product: Product
    tall: int
    wide: int
    tasks: int


def tilings(whole: Products, threads: int) -> tuple[tuple[Products, list[Tiling]], list[LaunchWork]]:
    parts = [_tiling(product, threads) for product in whole.parts]
    return (whole, [tiling for tiling, _ in parts]), [work for _, work in parts]


def _tiling(product: Product, threads: int) -> tuple[Tiling, LaunchWork]:
    (batches, rows, columns, inner), size = product.sizes, product.types.factor.itemsize
    tasks, _, tall, wide = blocking.soonest(product.blocks, threads)
    edges = batches * inner * size * (rows * -(-columns // wide) + columns * -(-rows // tall))
    footprint = batches * size * (inner * columns + rows * columns + rows * product.axes.inner[-1].size)
    return Tiling(product, tall, wide, tasks), LaunchWork(
        tasks, footprint, product.amounts | {"bytes of block edges": edges}
    )


def _segments(inner: Sequence[Axis], itemsize: int) -> tuple[int, list[int]]:
    """A row of A as contiguous segments: their length, and the offset of each."""
    *outer, run = merged([Axis(axis.size, axis.strides[-2:-1]) for axis in inner])
    if run.strides[0] != 1:
        outer, run = [*outer, run], Axis(1, (1,))
    offsets = [0]
    for axis in outer:
        offsets = [offset + n * axis.strides[0] * itemsize for offset in offsets for n in range(axis.size)]
    return run.size, offsets


def _task_order(product: Product) -> Shape:
    """Of batches, row blocks and column blocks. Each thread gets a range of tasks, so the outermost of them is the one
    that divides the data among their caches.
    """
    axes, (_, rows, columns, inner) = product.axes, product.sizes
    if rows > columns:
        # The phases of a transposed convolution read the same pixels.
        return (1, 0, 2) if axes.rows[0].strides[-2] >= axes.batch[0].strides[-2] else (0, 1, 2)
    return (0, 1, 2) if inner * columns * product.types.factor.itemsize <= host.facts().l2_bytes // 2 else (0, 2, 1)


def table(tiled: Tiling, kernels: tuple[int, int], finish: CpuLaunch) -> tuple[list[int], int]:
    """The table of `tile.run_tasks`, and the bytes of its workspace. `finish` is the epilogue's launch."""
    product, tall, wide = tiled.product, tiled.tall, tiled.wide
    axes, types, registers, (batches, rows, columns, inner) = (
        product.axes,
        product.types,
        product.registers,
        product.sizes,
    )
    size, b_strides = types.factor.itemsize, list(product.b.strides)
    run, lists = _segments(axes.inner, size)
    segments = PRODUCT_AT + ProductTable.nbytes()
    batch_axes = segments + WORD_BYTES * len(lists)
    for axis in axes.batch[::-1] + axes.rows[::-1]:
        b_stride = b_strides.pop() if axis.strides[-1] else 0
        lists += words(FactorAxis(size=axis.size, a_stride=size * axis.strides[-2], b_stride=size * b_stride))

    block = blocking.block_table(kernels, types, registers, inner, run, rows, wide)
    block.totals, block.segments = (tall + -tall % registers.rows) * block.pitch, segments
    if batches == 1 and not product.epilogue.transposed and not axes.line:
        stored = product.epilogue.arranged.launch.program.itemsizes[0]
        block.result_stride, block.result_bytes = axes.rows[-1].strides[0] * stored, wide * stored
    starts, block_at, finish_at, end = blocking.workspace_areas(
        len(finish.buffers),
        WORD_BYTES * (tall + registers.rows),
        block.totals * (1 + (inner > blocking.TERMS_IN_BLOCK)),
        finish.workspace_bytes,
    )
    counts = batches, -(-rows // tall), -(-columns // wide)
    steps = dense_strides(counts, _task_order(product))
    own = ProductTable(
        a_offset=size * axes.offsets[-2],
        b_offset=size * product.b.offset,
        rows=rows,
        columns=columns,
        tall=tall,
        line=axes.line,
        wide=wide,
        width=registers.width,
        column_stride=size * inner,
        itemsize=types.accumulator.itemsize,
        batches=batches,
        row_blocks=counts[1],
        column_blocks=counts[2],
        batch_step=steps[0],
        row_step=steps[1],
        column_step=steps[2],
        batch_rank=len(axes.batch),
        row_rank=len(axes.rows),
        batch_axes=batch_axes,
        row_axes=batch_axes + FactorAxis.nbytes() * len(axes.batch),
        starts=starts,
        block=block_at,
    )
    epilogue = product.epilogue.table(finish.kernel, segments + WORD_BYTES * len(lists), finish_at)
    return [*words(block), *words(epilogue), *words(own), *lists, *finish.table], end
