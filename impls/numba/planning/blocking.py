"""How a contraction divides into register tiles, cache blocks and tasks. codegen/tile.py runs what is laid out here."""

import platform
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core import host
from dispatch.core.desc import Shape
from dispatch.core.schedule import NO_MEMORY
from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.contractions import Contraction
from dispatch.impls.lowering.lowered import Launch, Views
from dispatch.impls.lowering.products import TERMS_PER_ACCUMULATOR, Types, sides_of
from dispatch.impls.lowering.views import Axis, Nest, constant_view, merged, nests, volume
from dispatch.impls.numba.planning import arrange
from dispatch.impls.numba.planning.arrange import TRANSPOSE_COLUMNS, Arrangement
from dispatch.impls.numba.tables import BlockTable, EpilogueTable, TileState

#: The bytes of each row of A that a tile takes at a time. All its rows then fill about half of an L1 cache.
STRETCH_BYTES = 2048
#: The terms that a block adds up before it is carried into totals that keep their rounding error. With the steps of
#: `products.TERMS_PER_ACCUMULATOR`, that is 160 roundings of 2**-24 at most, so a sum of any length stays within 1e-5.
TERMS_IN_BLOCK = 4096
#: Up to this many rows are too few to pay for reading B, so that a block takes several such lines.
SHORT_LINE = 64


class Registers(NamedTuple):
    """The shape of a tile."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def has_many_registers() -> bool:
    """32 vectors, and not 16."""
    return arrange.vector_bytes() == 64 or platform.machine() in ("aarch64", "arm64")


@lru_cache(maxsize=1024)
def registers_for(columns: int, dtype: np.dtype) -> Registers:
    """The tile that wastes least on this many columns. Each leaves registers for one step of A and B."""
    lanes = arrange.vector_bytes() // dtype.itemsize
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if has_many_registers() else [(6, 2), (4, 3), (8, 1)]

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
    #: If the epilogue takes the rows in lines: how many of their axes number the lines, and the rows of one.
    line_axes: int
    line: int


def sorted_axes(space: Contraction, epilogue: Program) -> Axes:
    views, nowhere = space.views, constant_view(0, len(space.shape))
    slots = [nowhere if name == "product" else views[name] for name in epilogue.names]
    (nest,) = nests(space.shape, space.reduced, [*slots, views[0], views[1]])
    unit = Axis(1, (0,) * len(nest.offsets))
    rows, columns, _, inner = sides_of(nest, len(slots))
    # To the epilogue the rows have to be one axis, as the columns have to the panels. The others join the batch.
    outer = 0
    while len(rows) > outer + 1 and len(merged([Axis(axis.size, axis.strides[:-2]) for axis in rows[outer:]])) > 1:
        outer += 1
    if not outer or (line := volume(rows[outer:])) > SHORT_LINE:
        rows, outer, line = rows[outer:], 0, 0
    across = max(reversed(columns), key=lambda axis: min(axis.size, 64), default=unit)
    taken = [*map(id, (*rows, across))]
    batch = [axis for axis in nest.kept if id(axis) not in taken]
    return Axes(nest.offsets, batch or [unit], rows or [unit], across, inner or [unit], outer, line)


def even_parts(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total` that are a multiple of `multiple`, and at most about `most`."""
    return -(-total // (-(-total // max(most // multiple * multiple, multiple)) * multiple)) * multiple


@lru_cache(maxsize=1024)
def _widths(columns: int, inner: int, size: int, registers: Registers) -> list[tuple[int, int, int]]:
    """The widths that a block may have, each with the blocks across, and the most rows that fit the cache."""
    room, stretch = host.facts().l2_bytes // size, min(inner, STRETCH_BYTES // size)
    # A stretch of the panels and the block itself share the L2 cache. When all of B stays there, L1 is the place.
    widest = min(room // (3 * stretch), 1024)
    area = 6144 if inner * columns <= room // 2 else room // 4
    widths = {even_parts(columns, widest >> shift, registers.width) for shift in range(5)}
    return [(wide, -(-columns // wide), min(area // wide, TRANSPOSE_COLUMNS - registers.rows)) for wide in widths]


def blocks_of(sizes: Shape, size: int, registers: Registers, line: int) -> list[tuple[int, int, int, int]]:
    """For (batches, rows, columns, inner): the tasks, cost, height and width of each block that a task may have.

    Each block reads its edges of A and B anew, so a small one costs more than its area.
    """
    batches, rows, columns, inner = sizes
    return [
        (batches * -(-rows // tall) * across, (tall + -tall % registers.rows) * wide + 6 * tall + 8 * wide, tall, wide)
        for wide, across, most in _widths(columns, inner, size, registers)
        for tall in {even_parts(rows, most >> shift, line or registers.rows) for shift in range(4)}
    ]


def soonest(options: Sequence[tuple[Any, ...]], threads: int) -> tuple[Any, ...]:
    """Of options that start with their tasks and the cost of one, that which lets the busiest thread end soonest."""
    # Half a task more for threads that do not start or run evenly.
    uneven = (threads > 1) / 2
    return min([((uneven - (-option[0] // threads)) * option[1], option[2:], option) for option in options])[2]


def pitch_of(wide: int, dtype: np.dtype) -> int:
    """A line more than a row needs, so that the rows of a block fall in different cache sets."""
    return wide + 64 // dtype.itemsize


def for_rows(registers: Registers, rows: int) -> Registers:
    """A few rows need no more than themselves, and a lower tile may leave fewer rows over."""
    height, vectors, lanes = registers
    if (height - 1) * vectors >= 10 and -(-rows // (height - 1)) * (height - 0.9) < -(-rows // height) * (height + 0.1):
        height -= 1
    return Registers(min(height, rows), vectors, lanes)


def _in_block(axis: Axis, program: Program, stride: int) -> Axis:
    """With the strides of the program's slots alone, and `stride` for the one that reads the block."""
    product = program.names.index("product")
    return Axis(axis.size, (*axis.strides[:product], stride, *axis.strides[product + 1 : len(program.slots)]))


class Epilogue(Struct, frozen=True):
    """The map that finishes a product, block by block."""

    arranged: Arrangement
    #: Whether it transposes the block.
    transposed: bool

    def in_blocks(self, tall: int, wide: int, dtype: np.dtype) -> Arrangement:
        whole = self.arranged
        down, across = whole.launch.nest.kept[-2:]
        down = _in_block(down, whole.launch.program, pitch_of(wide, dtype))
        rows, run, block, piece = (across, down, wide, tall) if self.transposed else (down, across, tall, wide)
        tasks = whole.tasks * -(-rows.size // block) * -(-run.size // piece)
        return replace(whole, rows=rows, run=run, block=block, piece=piece, tasks=tasks)

    def table(self, kernel: int, table: int, workspace: int) -> EpilogueTable:
        names = self.arranged.launch.program.names
        return EpilogueTable(
            kernel=kernel,
            slots=len(names),
            product_slot=names.index("product"),
            transposed=self.transposed,
            table=table,
            workspace=workspace,
        )


def finishing(program: Program, views: Views, nest: Nest, dtype: np.dtype) -> Epilogue:
    """For the last two axes of `nest` as one block. `Epilogue.in_blocks` divides them."""
    slots, buffers = (
        len(program.slots),
        [NO_MEMORY if name == "product" else views[name].buffer for name in program.names],
    )
    down, across = nest.kept[-2:]
    kept = [Axis(axis.size, axis.strides[:slots]) for axis in nest.kept[:-2] if axis.size > 1]
    kept += _in_block(down, program, pitch_of(across.size, dtype)), _in_block(across, program, 1)
    launch = Launch(program, tuple(buffers), Nest(nest.offsets, kept, []), 1, (0,) * slots)
    transposed = 0 < abs(down.strides[0]) < (abs(across.strides[0]) or 2)
    rows, run = kept[-2:][:: -1 if transposed else 1]
    return Epilogue(arrange.in_blocks(launch, kept[:-2], rows, run, rows.size, run.size, transposed), transposed)


def block_table(
    kernels: tuple[int, int], types: Types, registers: Registers, inner: int, run: int, rows: int, wide: int
) -> BlockTable:
    """The caller fills in the offsets."""
    size = types.accumulator.itemsize
    # With one row of tiles nothing of B is used twice, and it is best read in long pieces.
    stretch = STRETCH_BYTES // types.factor.itemsize * (8 if rows <= registers.rows else 1)
    return BlockTable(
        sums=kernels[0],
        carry=kernels[1],
        inner=inner,
        run=run,
        most_stretch=even_parts(inner, stretch, 4),
        height=registers.rows,
        step_bytes=registers.width * types.factor.itemsize,
        width_bytes=registers.width * size,
        pitch=pitch_of(wide, types.accumulator) * size,
        totals=0,
        segments=0,
    )


def workspace_areas(slots: int, *areas: int) -> list[int]:
    """Where areas of these sizes start, each on a cache line, and where the last ends.

    They follow the tile's state and the task's own addresses of the epilogue's slots.
    """
    ends, end = [], 0
    for area in (TileState.nbytes() + WORD_BYTES * slots, *areas):
        end += area + -area % 64
        ends.append(end)
    return ends


def sums_amounts(tiles: float, inner: int, registers: Registers) -> dict[str, float]:
    """The work of so many register tiles."""
    return {
        "vector products": tiles * inner * registers.rows * registers.vectors,
        "tile loads": tiles * inner * (registers.rows + registers.vectors),
        "tiles": tiles * -(-inner // TERMS_PER_ACCUMULATOR),
    }
