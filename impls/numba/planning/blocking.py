"""How a contraction divides into register tiles, cache blocks and tasks. codegen/tile.py runs what is laid out here."""

import platform
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dispatch.core import host
from dispatch.core.schedule import NO_MEMORY
from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.lowered import Launch, Views
from dispatch.impls.lowering.products import TERMS_PER_ACCUMULATOR, Contraction, Types, sides_of
from dispatch.impls.lowering.views import Axis, Nest, constant_view, merged, nests
from dispatch.impls.numba.planning import arrange
from dispatch.impls.numba.planning.arrange import TRANSPOSE_COLUMNS, Arrangement
from dispatch.impls.numba.tables import BlockTable, EpilogueTable, TileState

#: The bytes of each row of A that a tile takes at a time. All its rows then fill about half of an L1 cache.
STRETCH_BYTES = 2048
#: The terms that a block adds up before it is carried into totals that keep their rounding error. With the steps of
#: `products.TERMS_PER_ACCUMULATOR`, that is 160 roundings of 2**-24 at most, so a sum of any length stays within 1e-5.
TERMS_IN_BLOCK = 4096


class Registers(NamedTuple):
    """The shape of a tile."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@lru_cache(maxsize=1024)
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


def sorted_axes(space: Contraction, epilogue: Program) -> Axes:
    views, nowhere = space.views, constant_view(0, len(space.shape))
    slots = [nowhere if name == "product" else views[name] for name in epilogue.names]
    (nest,) = nests(space.shape, space.reduced, [*slots, views[0], views[1]])
    unit = Axis(1, (0,) * len(nest.offsets))
    rows, columns, _, inner = sides_of(nest, len(slots))
    # To the epilogue the rows have to be one axis, as the columns have to the panels. The others join the batch.
    while len(rows) > 1 and len(merged([Axis(axis.size, axis.strides[:-2]) for axis in rows])) > 1:
        rows.pop(0)
    taken = [*map(id, rows + columns[-1:])]
    batch = [axis for axis in nest.kept if id(axis) not in taken]
    return Axes(nest.offsets, batch or [unit], rows or [unit], columns[-1] if columns else unit, inner or [unit])


def even_parts(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total` that are a multiple of `multiple`, and at most about `most`."""
    return -(-total // (-(-total // max(most // multiple * multiple, multiple)) * multiple)) * multiple


@lru_cache(maxsize=256)
def block_of(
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
            even_parts(rows, min(area // wide, TRANSPOSE_COLUMNS - registers.rows) >> shift, registers.rows)
            for shift in range(4)
        }:
            tasks = batches * -(-rows // tall) * -(-columns // wide)
            # Half a task more for threads that do not start or run evenly.
            options.append(
                ((-(-tasks // threads) + (threads > 1) / 2) * (tall * wide + 6 * tall + 8 * wide), tall, wide)
            )
    return min(options)[1:]


def pitch_of(wide: int, dtype: np.dtype) -> int:
    """A line more than a row needs, so that the rows of a block fall in different cache sets."""
    return wide + 64 // dtype.itemsize


def for_rows(registers: Registers, rows: int) -> Registers:
    """A few rows need no more than themselves, and a lower tile may leave fewer rows over."""
    heights = (
        [registers.rows, registers.rows - 1] if (registers.rows - 1) * registers.vectors >= 10 else [registers.rows]
    )
    return registers._replace(rows=min(min(heights, key=lambda n: -(-rows // n) * (n + 0.1)), rows))


class Epilogue(Struct, frozen=True):
    """The map that finishes one block of a product in each task."""

    arranged: Arrangement
    #: Whether it transposes the block.
    transposed: bool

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


def finishing(program: Program, views: Views, nest: Nest, block: tuple[int, int], dtype: np.dtype) -> Epilogue:
    """For blocks of the last two axes of `nest`."""
    (tall, wide), product, slots = block, program.names.index("product"), len(program.slots)

    def for_map(axis: Axis, in_block: int) -> Axis:
        return Axis(axis.size, (*axis.strides[:product], in_block, *axis.strides[product + 1 : slots]))

    outer = [for_map(axis, 0) for axis in nest.kept[:-2] if axis.size > 1]
    down, across = for_map(nest.kept[-2], pitch_of(wide, dtype)), for_map(nest.kept[-1], 1)
    transposed = down.strides[0] == 1 and across.strides[0] != 1
    buffers = tuple([NO_MEMORY if name == "product" else views[name].buffer for name in program.names])
    launch = Launch(program, buffers, Nest(nest.offsets, [*outer, down, across], []), 1, (0,) * slots)
    shape = (across, down, wide, tall) if transposed else (down, across, tall, wide)
    return Epilogue(arrange.in_blocks(launch, outer, *shape, transposed), transposed)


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
