"""The matrix tile: rows of A, read where they lie, times packed panels of B, summed in registers.

A task fills a block of the product in its workspace, and then runs an ordinary map kernel on that block while it is
still in the cache. So the tile is compiled once, whatever the bias, post-ops, dtype and layout of the result.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from dispatch.impls.expr import finite_or_zero
from dispatch.impls.lowering.products import TERMS_IN_TURN
from dispatch.impls.numba import blocking as at
from dispatch.impls.numba.blocking import Registers
from dispatch.impls.numba.compiler import WORD, declared, hook, inline
from dispatch.impls.numba.memory import advanced, prefetch, read, write
from dispatch.impls.numba.skeletons import entry, lesser, quotient, run_kernel
from dispatch.impls.numba.vectors import Evaluator, element_type, mangled, tile

#: Steps between two prefetches, which is also how far the loop is unrolled.
STEPS = 4

fetch = hook(lambda builder, address: prefetch(builder, address, locality=2))
digit = hook(lambda builder, number, step, count: builder.urem(builder.udiv(number, step), count))
poke = hook(lambda builder, base, index, value: write(builder, advanced(builder, base, index, 8), value) and None)


class Sums:
    """The bodies of the tile's loops."""

    def __init__(self, dtype: np.dtype, registers: Registers) -> None:
        self.size, self.registers = dtype.itemsize, registers
        self.kind = ir.VectorType(element_type(dtype), registers.lanes)
        self.places = [(row, column) for row in range(registers.rows) for column in range(registers.vectors)]
        self.cells: dict[object, ir.Value] = {}

    def cell(self, builder: ir.IRBuilder, name: object, kind: ir.Type) -> ir.Value:
        if name not in self.cells:
            self.cells[name] = cgutils.alloca_once(builder, kind)
        return self.cells[name]

    def clear(self, builder: ir.IRBuilder) -> None:
        builder.function.attributes.add("optsize")
        for place in self.places:
            builder.store(ir.Constant(self.kind, None), self.cell(builder, place, self.kind))

    def aim(self, builder: ir.IRBuilder, starts: ir.Value, shift: ir.Value) -> None:
        for row in range(self.registers.rows):
            start = read(builder, advanced(builder, starts, row, 8), WORD)
            builder.store(builder.add(start, shift), self.cell(builder, row, WORD))

    def step(self, builder: ir.IRBuilder, k: ir.Value, panel: ir.Value) -> None:
        lanes, vectors = self.registers.lanes, range(self.registers.vectors)
        b = [read(builder, advanced(builder, panel, column, lanes * self.size), self.kind) for column in vectors]
        for row in range(self.registers.rows):
            address = advanced(builder, builder.load(self.cell(builder, row, WORD)), k, self.size)
            a = tile(builder, read(builder, address, self.kind.element), lanes)
            for column in vectors:
                cell = self.cell(builder, (row, column), self.kind)
                builder.store(
                    declared(
                        builder, f"llvm.fmuladd.{mangled(self.kind)}", self.kind, a, b[column], builder.load(cell)
                    ),
                    cell,
                )

    def steps(self, builder: ir.IRBuilder, k: ir.Value, panel: ir.Value, ahead: ir.Value) -> None:
        prefetch(builder, ahead, locality=2)
        for n in range(STEPS):
            self.step(builder, builder.add(k, WORD(n)), advanced(builder, panel, n, self.registers.width * self.size))

    def spill(self, builder: ir.IRBuilder, corner: ir.Value, pitch: ir.Value, adds: ir.Value) -> None:
        addresses = [
            advanced(builder, advanced(builder, corner, row, pitch), column, self.registers.lanes * self.size)
            for row, column in self.places
        ]
        with builder.if_else(builder.icmp_signed("!=", adds, WORD(0))) as branches:
            for fresh, branch in enumerate(branches):
                with branch:
                    for place, address in zip(self.places, addresses, strict=True):
                        value = builder.load(self.cell(builder, place, self.kind))
                        write(
                            builder, address, value if fresh else builder.fadd(value, read(builder, address, self.kind))
                        )


def sums_kernel(dtype: np.dtype, registers: Registers) -> Callable[..., int]:
    """A row of tiles over one stretch of K. It is a function of its own so that all registers are its own."""
    sums, size, step_bytes = Sums(dtype, registers), dtype.itemsize, registers.width * dtype.itemsize
    clear, aim, step, steps, spill = map(hook, (sums.clear, sums.aim, sums.step, sums.steps, sums.spill))

    def run(table: int, starts: int, first_panel: int, first_corner: int, state: int) -> int:
        column = 0
        while column < entry(state, at.PANELS):
            panel = first_panel + column * entry(table, at.INNER) * step_bytes
            segment, k, left = entry(state, at.SEGMENT), entry(state, at.SEGMENT_START), entry(state, at.STRETCH)
            ahead, pace, adds = panel + entry(state, at.AHEAD), entry(state, at.PACE), entry(state, at.ADDS)
            while left > 0:
                clear()
                later = left - lesser(left, TERMS_IN_TURN)
                while left > later:
                    aim(starts, entry(table + entry(table, at.SEGMENTS), segment))
                    end = lesser(entry(table, at.RUN), k + left - later)
                    left -= end - k
                    while k + STEPS <= end:
                        steps(k, panel, ahead)
                        k, panel, ahead = k + STEPS, panel + STEPS * step_bytes, ahead + pace
                    while k < end:
                        step(k, panel)
                        k, panel = k + 1, panel + step_bytes
                    if k == entry(table, at.RUN):
                        segment, k = segment + 1, 0
                spill(first_corner + column * step_bytes, entry(table, at.PITCH) * size, adds)
                adds = 1
            column += 1
        return 0

    return run


def carry_kernel(dtype: np.dtype, lanes: int) -> Callable[..., int]:
    """Adds a row of a block to its totals, and leaves the rounding error in the block: Kahan's summation.

    The first call for a row sets its totals, and the last leaves the whole sums in the block.
    """
    kind, nbytes = ir.VectorType(element_type(dtype), lanes), lanes * dtype.itemsize

    @hook
    def carry(builder: ir.IRBuilder, block: ir.Value, totals: ir.Value, first: ir.Value, last: ir.Value) -> None:
        is_first, is_last = (builder.icmp_signed("!=", flag, WORD(0)) for flag in (first, last))
        part = read(builder, block, kind)
        before = builder.select(is_first, ir.Constant(kind, None), read(builder, totals, kind))
        total = builder.fadd(before, part)
        # An infinite sum has no error to carry.
        lost = Evaluator(builder, lanes).of(finite_or_zero, dtype, builder.fadd(builder.fsub(before, total), part))
        write(builder, totals, total)
        write(builder, block, builder.select(is_last, total, lost))

    def run(block: int, totals: int, row_bytes: int, first: int, last: int) -> int:
        for offset in range(0, row_bytes, nbytes):
            carry(block + offset, totals + offset, first, last)
        return 0

    return run


@inline
def offset_of(axes: int, rank: int, position: int, field: int) -> int:
    """Each axis is its size and two strides, innermost first."""
    total, left, axis = 0, position, axes
    for _ in range(rank - 1):
        outer = quotient(left, entry(axis, 0))
        total, left, axis = total + (left - outer * entry(axis, 0)) * entry(axis, field), outer, axis + 24
    return total + left * entry(axis, field)


@inline
def fill_block(table: int, state: int, starts: int, b: int, block: int, result: int, rows: int, panels: int) -> None:
    """A tile's rows of A stay in the L1 cache across the panels, and a stretch of the panels in L2 across the rows."""
    inner, run_length, height = entry(table, at.INNER), entry(table, at.RUN), entry(table, at.HEIGHT)
    step_bytes, row_bytes = entry(table, at.STEP_BYTES), entry(table, at.PITCH) * entry(table, at.ITEMSIZE)
    tiles, k, carried = quotient(rows + height - 1, height), 0, 0
    poke(state, at.PANELS, panels)
    while k < inner:
        stretch, segment = lesser(entry(table, at.MOST_STRETCH), inner - k), quotient(k, run_length)
        poke(state, at.SEGMENT, segment)
        poke(state, at.SEGMENT_START, k - segment * run_length)
        poke(state, at.STRETCH, stretch)
        poke(state, at.ADDS, k)
        # Between them the tiles prefetch the stretch that comes next: of these panels, or after the last, of the next.
        pace = lesser(quotient(STEPS * step_bytes + tiles - 1, tiles), 64)
        following = stretch * step_bytes if k + stretch < inner else (panels * inner - k) * step_bytes
        poke(state, at.PACE, pace)
        for row in range(tiles):
            poke(state, at.AHEAD, following + row * pace * quotient(stretch, STEPS))
            if k + stretch == inner:
                # With a short K, the stores of the map would otherwise wait for memory while no sums are under way.
                for line in range(row * height, row * height + height):
                    for offset in range(0, entry(table, at.RESULT_BYTES), 64):
                        fetch(result + line * entry(table, at.RESULT_STRIDE) + offset)
            own = starts + 8 * row * height
            run_kernel(entry(table, at.SUMS), table, own, b + k * step_bytes, block + row * height * row_bytes, state)
        k += stretch
        if inner > at.TERMS_IN_BLOCK and (k == inner or k - carried + stretch > at.TERMS_IN_BLOCK):
            for start in range(block, block + tiles * height * row_bytes, row_bytes):
                totals = start + entry(table, at.TOTALS)
                run_kernel(entry(table, at.CARRY), start, totals, panels * step_bytes, carried == 0, k == inner)
            carried = k


def run_tasks(table: int, pointers: int, workspace: int, first: int, last: int) -> int:
    arguments, size = entry(table, at.ARGUMENTS), entry(table, at.ITEMSIZE)
    state, own_pointers = workspace, workspace + 8 * at.STATE_WORDS
    starts, block = workspace + entry(table, at.STARTS), workspace + entry(table, at.BLOCK)
    for index in range(arguments + 1):
        poke(own_pointers, index, entry(pointers, index))
    tall, wide, row_blocks, column_blocks = (
        entry(table, at.TALL),
        entry(table, at.WIDE),
        entry(table, at.ROW_BLOCKS),
        entry(table, at.COLUMN_BLOCKS),
    )
    batch_axes, row_axes = table + entry(table, at.BATCH_AXES), table + entry(table, at.ROW_AXES)
    for task in range(first, last):
        batch = digit(task, entry(table, at.BATCH_STEP), entry(table, at.BATCHES))
        row_block = digit(task, entry(table, at.ROW_STEP), row_blocks)
        column_block = digit(task, entry(table, at.COLUMN_STEP), column_blocks)
        row, column = row_block * tall, column_block * wide
        rows, width = lesser(tall, entry(table, at.ROWS) - row), quotient(entry(table, at.STEP_BYTES), size)
        a = (
            entry(pointers, entry(table, at.A_BUFFER))
            + entry(table, at.A_OFFSET)
            + offset_of(batch_axes, entry(table, at.BATCH_RANK), batch, 1)
        )
        b = entry(pointers, entry(table, at.B_BUFFER)) + offset_of(batch_axes, entry(table, at.BATCH_RANK), batch, 2)
        # A tile that sticks out past the last row repeats it.
        for n in range(rows + entry(table, at.HEIGHT)):
            poke(starts, n, a + offset_of(row_axes, entry(table, at.ROW_RANK), row + lesser(n, rows - 1), 1))
        panels = quotient(lesser(wide, entry(table, at.COLUMNS) - column) + width - 1, width)
        result = (
            entry(pointers, entry(table, at.RESULT_BUFFER))
            + row * entry(table, at.RESULT_STRIDE)
            + column_block * entry(table, at.RESULT_BYTES)
        )
        fill_block(table, state, starts, b + column * entry(table, at.INNER) * size, block, result, rows, panels)

        # The map sees the whole product, placed so that this task's part of it falls on the block.
        poke(own_pointers, arguments + 1, block - (row * entry(table, at.PITCH) + column) * size)
        own = (
            row_block + column_block * row_blocks
            if entry(table, at.TURNED)
            else row_block * column_blocks + column_block
        )
        own += batch * row_blocks * column_blocks
        run_kernel(
            entry(table, at.MAP),
            table + entry(table, at.MAP_TABLE),
            own_pointers,
            workspace + entry(table, at.MAP_WORKSPACE),
            own,
            own + 1,
        )
    return 0
