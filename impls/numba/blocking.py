"""How a contraction divides into register tiles, cache blocks and tasks. tile.py runs what is laid out here."""

import itertools
import math
import platform
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import host
from dispatch.core.desc import dense_strides
from dispatch.impls.lowering.plan import Launch, Views
from dispatch.impls.lowering.views import SCRATCH, Axis, Nest, View, merged, nests, volume
from dispatch.impls.numba import arrange
from dispatch.impls.numba.arrange import TURN_COLUMNS, Arrangement
from dispatch.impls.program import Program

# The words that tile.fill_block reads, with which the table of any product starts. SEGMENTS is an offset in bytes into
# the table, and TOTALS one from the block.
(
    SUMS, CARRY, ITEMSIZE, INNER, RUN, HEIGHT, STEP_BYTES, MOST_STRETCH, PITCH, TOTALS, SEGMENTS, RESULT_STRIDE,
    RESULT_BYTES, BLOCK_WORDS,
) = range(14)  # fmt: skip
# The words of tile.run_tasks. Those from BATCH_AXES on are offsets: into the table, and from STARTS on the workspace.
(
    MAP, ARGUMENTS, A_BUFFER, A_OFFSET, B_BUFFER, ROWS, COLUMNS, TALL, WIDE, BATCHES, ROW_BLOCKS, COLUMN_BLOCKS,
    BATCH_STEP, ROW_STEP, COLUMN_STEP, TURNED, BATCH_RANK, ROW_RANK, RESULT_BUFFER,
    BATCH_AXES, ROW_AXES, MAP_TABLE, STARTS, BLOCK, MAP_WORKSPACE, TABLE_WORDS,
) = range(BLOCK_WORDS, BLOCK_WORDS + 26)  # fmt: skip
# The words at the start of the workspace, through which a task tells a tile what to do.
PANELS, SEGMENT, SEGMENT_START, STRETCH, ADDS, AHEAD, PACE, STATE_WORDS = range(8)

#: The bytes of each row of A that a tile takes at a time. All its rows then fill about half of an L1 cache.
STRETCH_BYTES = 2048
#: The terms that a block adds up before it is carried into totals that keep their rounding error. With the steps of
#: `products.TERMS_IN_TURN`, that is 160 roundings of 2**-24 at most, so a sum of any length stays within 1e-5.
TERMS_IN_BLOCK = 4096


class Registers(NamedTuple):
    """The shape of a tile."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def registers_for(columns: int, dtype: np.dtype) -> Registers:
    """The tile that wastes least on this many columns. Each leaves registers for one step of A and B."""
    lanes = arrange.vector_bytes() // dtype.itemsize
    many = arrange.vector_bytes() == 64 or platform.machine() in ("aarch64", "arm64")
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if many else [(6, 2), (4, 3), (8, 1)]

    def cycles(shape: tuple[int, int]) -> float:
        """For one row. A processor does two loads and two multiply-adds in a cycle."""
        rows, vectors = shape
        return -(-columns // (vectors * lanes)) * max(rows * vectors, 1.25 * (rows + vectors)) / rows

    return Registers(*min(shapes, key=cycles), lanes)


class Axes(NamedTuple):
    """A contraction's axes by their part in a matrix product. Strides are of the epilogue's slots, then of A and B."""

    offsets: tuple[int, ...]
    batch: list[Axis]
    rows: list[Axis]
    columns: Axis
    inner: list[Axis]


def sorted_axes(shape: tuple[int, ...], reduced: Sequence[int], views: Views, epilogue: Program) -> Axes:
    nowhere = View(SCRATCH, 0, (0,) * len(shape))
    slots = [nowhere if slot.name == "product" else views[slot.name] for slot in epilogue.slots]
    (nest,) = nests(shape, reduced, [*slots, views[0], views[1]])
    unit = Axis(1, (0,) * len(nest.offsets))
    columns = next((axis for axis in reversed(nest.kept) if axis.strides[-1] and not axis.strides[-2]), unit)
    rows = [axis for axis in nest.kept if not axis.strides[-1]]
    # To the epilogue the rows have to be one axis.
    while len(merged([Axis(axis.size, axis.strides[:-2]) for axis in rows])) > 1:
        rows.pop(0)
    batch = [axis for axis in nest.kept if axis is not columns and not any(axis is row for row in rows)]
    inner = sorted(nest.reduced, key=lambda axis: -abs(axis.strides[-2]))
    return Axes(nest.offsets, batch or [unit], rows or [unit], columns, inner or [unit])


def panels_of(axes: Axes, width: int) -> tuple[tuple[int, ...], View, View, int]:
    """For packing B from buffer 0 into buffer 1: the space, the two views, and the packed elements."""
    own = [
        *(Axis(axis.size if axis.strides[-1] else 1, axis.strides) for axis in axes.batch),
        axes.columns,
        *axes.inner,
    ]
    place, step, strides = len(axes.batch), width, []
    for n, axis in reversed(list(enumerate(own))):
        strides.append(step if axis.size > 1 or n == place else 0)
        step *= -(-axis.size // width) if n == place else axis.size
    source = View(0, axes.offsets[-1], tuple(axis.strides[-1] for axis in own))
    return tuple(axis.size for axis in own), source, View(1, 0, tuple(reversed(strides)), width, place), step


def even_parts(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total` that are a multiple of `multiple`, and at most about `most`."""
    return -(-total // (-(-total // max(most // multiple * multiple, multiple)) * multiple)) * multiple


@lru_cache(maxsize=256)
def _block(
    rows: int, columns: int, inner: int, batches: int, size: int, registers: Registers, threads: int
) -> tuple[int, int]:
    """The block of a task that lets the busiest thread end soonest. Each block reads its edges of A and B anew."""
    room, stretch = host.facts().l2_bytes // size, min(inner, STRETCH_BYTES // size)
    # A stretch of the panels and the block itself share the L2 cache. When all of B stays there, L1 is the place.
    widest = min(room // (3 * stretch), 1024)
    area = 6144 if inner * columns <= room // 2 else room // 4
    options = []
    for wide in {even_parts(columns, widest >> shift, registers.width) for shift in range(5)}:
        for tall in {
            even_parts(rows, min(area // wide, TURN_COLUMNS - registers.rows) >> shift, registers.rows)
            for shift in range(4)
        }:
            tasks = batches * -(-rows // tall) * -(-columns // wide)
            # Half a task more for threads that do not start or run evenly.
            options.append(
                ((-(-tasks // threads) + (threads > 1) / 2) * (tall * wide + 6 * tall + 8 * wide), tall, wide)
            )
    return min(options)[1:]


class Tiling(NamedTuple):
    axes: Axes
    registers: Registers
    dtype: np.dtype
    a_buffer: int
    tall: int
    wide: int
    epilogue: Arrangement
    turned: bool

    @property
    def tasks(self) -> int:
        return self.epilogue.tasks

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batches, rows, columns and inner size."""
        return volume(self.axes.batch), volume(self.axes.rows), self.axes.columns.size, volume(self.axes.inner)


def pitch_of(wide: int, dtype: np.dtype) -> int:
    """A line more than a row needs, so that the rows of a block fall in different cache sets."""
    return wide + 64 // dtype.itemsize


def for_rows(registers: Registers, rows: int) -> Registers:
    """A few rows need no more than themselves, and a lower tile may leave fewer rows over."""
    heights = (
        [registers.rows, registers.rows - 1] if (registers.rows - 1) * registers.vectors >= 10 else [registers.rows]
    )
    return registers._replace(rows=min(min(heights, key=lambda n: -(-rows // n) * (n + 0.1)), rows))


def finishing(
    epilogue: Program, views: Views, nest: Nest, block: tuple[int, int], dtype: np.dtype, block_buffer: int
) -> tuple[Arrangement, bool]:
    """The map that finishes a `block` of the last two axes of `nest` in each task, and whether it transposes it."""
    names, (tall, wide) = [slot.name for slot in epilogue.slots], block

    def for_map(size: int, strides: Sequence[int], in_block: int) -> Axis:
        return Axis(
            size, tuple(in_block if name == "product" else stride for name, stride in zip(names, strides, strict=False))
        )

    outer = [for_map(*axis, 0) for axis in nest.kept[:-2] if axis.size > 1]
    down, across = for_map(*nest.kept[-2], pitch_of(wide, dtype)), for_map(*nest.kept[-1], 1)
    turned = down.strides[0] == 1 and across.strides[0] != 1
    buffers = tuple(block_buffer if name == "product" else views[name].buffer for name in names)
    launch = Launch(epilogue, buffers, Nest(nest.offsets, [*outer, down, across], []), 1, (0,) * len(names))
    shape = (across, down, wide, tall) if turned else (down, across, tall, wide)
    return arrange.in_blocks(launch, outer, *shape, turned), turned


def tiling(axes: Axes, views: Views, epilogue: Program, dtype: np.dtype, threads: int, block_buffer: int) -> Tiling:
    rows = volume(axes.rows)
    registers = for_rows(registers_for(axes.columns.size, dtype), rows)
    block = _block(rows, axes.columns.size, volume(axes.inner), volume(axes.batch), dtype.itemsize, registers, threads)
    nest = Nest(axes.offsets[:-2], [*axes.batch, Axis(rows, axes.rows[-1].strides), axes.columns], [])
    finish = finishing(epilogue, views, nest, block, dtype, block_buffer)
    return Tiling(axes, registers, dtype, views[0].buffer, *block, *finish)


def stretch_of(rows: int, registers: Registers, dtype: np.dtype) -> int:
    """With one row of tiles nothing of B is used twice, and it is best read in long pieces."""
    return STRETCH_BYTES // dtype.itemsize * (8 if rows <= registers.rows else 1)


def block_words(
    kernels: Sequence[int], dtype: np.dtype, registers: Registers, inner: int, run: int, rows: int, wide: int
) -> list[int]:
    """The words of a table from SUMS to PITCH."""
    stretch, size = even_parts(inner, stretch_of(rows, registers, dtype), 4), dtype.itemsize
    return [*kernels, size, inner, run, registers.rows, registers.width * size, stretch, pitch_of(wide, dtype)]


def ends_of(areas: Sequence[int]) -> list[int]:
    """Where areas of these sizes end, if each starts on a cache line."""
    return list(itertools.accumulate(64 * math.ceil(area / 64) for area in areas))


def table(
    tiled: Tiling, kernels: Sequence[int], map_table: Sequence[int], b_buffer: int, arguments: int
) -> tuple[list[int], int]:
    """The table of tile.run_tasks, and the bytes of its workspace. `kernels` are the sums, the carry and the map."""
    axes, registers, size = tiled.axes, tiled.registers, tiled.dtype.itemsize
    batches, rows, columns, inner = tiled.sizes
    *outer, run = merged([Axis(axis.size, axis.strides[-2:-1]) for axis in axes.inner])
    if run.strides[0] != 1:
        outer, run = [*outer, run], Axis(1, (1,))
    segments: Any = np.zeros(1, np.int64)
    for count, (stride,) in outer:
        segments = np.add.outer(segments, np.arange(count) * stride * size).ravel()
    packed = panels_of(axes, registers.width)[2].strides
    lists = [
        segments.tolist(),
        [
            n
            for axis, b in zip(axes.batch[::-1], packed[len(axes.batch) - 1 :: -1], strict=True)
            for n in (axis.size, axis.strides[-2] * size, b * size)
        ],
        [n for axis in reversed(axes.rows) for n in (axis.size, axis.strides[-2] * size, 0)],
        map_table,
    ]
    starts = [8 * (TABLE_WORDS + sum(map(len, lists[:n]))) for n in range(len(lists))]
    block_bytes, launch = tiled.tall * pitch_of(tiled.wide, tiled.dtype) * size, tiled.epilogue.launch
    result_size, prefetches = launch.program.itemsizes[0], launch.buffers[0] >= 0 and batches == 1 and not tiled.turned
    words = block_words(kernels[:2], tiled.dtype, registers, inner, run.size, rows, tiled.wide)
    words += (block_bytes, starts[0], axes.rows[-1].strides[0] * result_size, tiled.wide * result_size * prefetches)
    words += (kernels[2], arguments, tiled.a_buffer if tiled.a_buffer >= 0 else arguments, axes.offsets[-2] * size)
    words += (b_buffer, rows, columns, tiled.tall, tiled.wide)
    counts = (batches, -(-rows // tiled.tall), -(-columns // tiled.wide))
    # Each thread gets a range of tasks, so the outermost count is the one that divides the data among their caches.
    order = (0, 1, 2) if inner * columns * size <= host.facts().l2_bytes // 2 or rows > columns else (0, 2, 1)
    order = (1, 0, 2) if rows > columns and axes.rows[-1].strides[-2] > axes.batch[0].strides[-2] else order
    words += (*counts, *dense_strides(counts, order), tiled.turned, len(axes.batch), len(axes.rows))
    words += (max(launch.buffers[0], 0), *starts[1:])
    ends = ends_of(
        [
            8 * (STATE_WORDS + arguments + 2),
            8 * (tiled.tall + registers.rows),
            block_bytes * (1 + (inner > TERMS_IN_BLOCK)),
            tiled.epilogue.workspace_bytes,
        ]
    )
    return [*words, *ends[:-1], *(n for part in lists for n in part)], ends[-1]
