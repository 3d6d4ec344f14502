"""The matrix tile: rows of A, read where they lie, times packed panels of B, summed in registers.

A task fills a block of the product in its workspace, and then runs an ordinary map kernel on that block while it is
still in the cache. So the tile is compiled once, whatever the bias, post-ops, dtype and layout of the result.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir.expr import finite_or_zero
from dispatch.impls.lowering.products import TERMS_PER_ACCUMULATOR
from dispatch.impls.numba.codegen.hooks import WORD, Emit, call, declared, entry, hook, lesser, poke, quotient, reader
from dispatch.impls.numba.codegen.memory import advanced, prefetch, read, write
from dispatch.impls.numba.codegen.vectors import Evaluator, element_type, mangled, splat
from dispatch.impls.numba.internals import inline
from dispatch.impls.numba.planning.blocking import TERMS_IN_BLOCK, Registers
from dispatch.impls.numba.tables import (
    EPILOGUE_AT,
    PRODUCT_AT,
    BlockTable,
    EpilogueTable,
    FactorAxis,
    ProductTable,
    TileState,
)

#: Steps between two prefetches, which is also how far the loop is unrolled.
STEPS = 4

fetch = hook(lambda builder, address: prefetch(builder, address, locality=2))
digit = hook(lambda builder, number, step, count: builder.urem(builder.udiv(number, step), count))
block_table, tile_state, epilogue_table = reader(BlockTable), reader(TileState), reader(EpilogueTable)
product_table, factor_axis = reader(ProductTable), reader(FactorAxis)
AXIS_BYTES, STATE_BYTES = FactorAxis.nbytes(), TileState.nbytes()


class Sums:
    """The bodies of the tile's loops."""

    def __init__(self, dtype: np.dtype, registers: Registers) -> None:
        self.size, self.registers = dtype.itemsize, registers
        self.kind = ir.VectorType(element_type(dtype), registers.lanes)
        self.places = [(row, column) for row in range(registers.rows) for column in range(registers.vectors)]
        self.cells: dict[object, ir.Value] = {}

    def cell(self, builder: ir.IRBuilder, name: object, kind: ir.Type) -> ir.Value:
        if name not in self.cells:
            with builder.goto_entry_block():
                self.cells[name] = builder.alloca(kind)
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
            a = splat(builder, read(builder, address, self.kind.element), lanes)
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
    sums, step_bytes = Sums(dtype, registers), registers.width * dtype.itemsize
    bodies: list[Emit] = [sums.clear, sums.aim, sums.step, sums.steps, sums.spill]
    clear, aim, step, steps, spill = (hook(emit) for emit in bodies)

    def run(address: int, starts: int, first_panel: int, first_corner: int, workspace: int) -> int:
        table, state, column = block_table(address), tile_state(workspace), 0
        while column < state.panels:
            panel = first_panel + column * table.inner * step_bytes
            segment, k, left = state.segment, state.segment_start, state.stretch
            ahead, pace, adds = panel + state.ahead, state.pace, state.adds
            while left > 0:
                clear()
                later = left - lesser(left, TERMS_PER_ACCUMULATOR)
                while left > later:
                    aim(starts, entry(address + table.segments, segment))
                    end = lesser(table.run, k + left - later)
                    left -= end - k
                    while k + STEPS <= end:
                        steps(k, panel, ahead)
                        k, panel, ahead = k + STEPS, panel + STEPS * step_bytes, ahead + pace
                    while k < end:
                        step(k, panel)
                        k, panel = k + 1, panel + step_bytes
                    if k == table.run:
                        segment, k = segment + 1, 0
                spill(first_corner + column * table.width_bytes, table.pitch, adds)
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
def offsets_of(axes: int, rank: int, position: int) -> tuple[int, int]:
    """Of A and of B, at a position among some axes, which are innermost first."""
    a, b, left = 0, 0, position
    for number in range(rank):
        axis = factor_axis(axes + number * AXIS_BYTES)
        outer = quotient(left, axis.size) if left >= axis.size else 0
        own, left = left - outer * axis.size, outer
        a, b = a + own * axis.a_stride, b + own * axis.b_stride
    return a, b


@inline
def fill_block(
    address: int, workspace: int, starts: int, b: int, block: int, result: int, rows: int, panels: int
) -> None:
    """A tile's rows of A stay in the L1 cache across the panels, and a stretch of the panels in L2 across the rows."""
    table, state = block_table(address), tile_state(workspace)
    inner, height, step_bytes, pitch = table.inner, table.height, table.step_bytes, table.pitch
    tiles, k, carried = quotient(rows + height - 1, height), 0, 0
    state.panels = panels
    while k < inner:
        stretch, segment = lesser(table.most_stretch, inner - k), quotient(k, table.run)
        state.segment, state.segment_start, state.stretch, state.adds = segment, k - segment * table.run, stretch, k
        # Between them the tiles prefetch the stretch that comes next: of these panels, or after the last, of the next.
        state.pace = lesser(quotient(STEPS * step_bytes + tiles - 1, tiles), 64)
        following = stretch * step_bytes if k + stretch < inner else (panels * inner - k) * step_bytes
        for row in range(tiles):
            state.ahead = following + row * state.pace * quotient(stretch, STEPS)
            if k + stretch == inner:
                # With a short K, the stores of the map would otherwise wait for memory while no sums are under way.
                for line in range(row * height, row * height + height):
                    for offset in range(0, table.result_bytes, 64):
                        fetch(result + line * table.result_stride + offset)
            own = starts + WORD_BYTES * row * height
            call(table.sums, address, own, b + k * step_bytes, block + row * height * pitch, workspace)
        k += stretch
        if inner > TERMS_IN_BLOCK and (k == inner or k - carried + stretch > TERMS_IN_BLOCK):
            for start in range(block, block + tiles * height * pitch, pitch):
                call(table.carry, start, start + table.totals, panels * table.width_bytes, carried == 0, k == inner)
            carried = k


@inline
def prepare_epilogue(epilogue: int, pointers: int, workspace: int) -> int:
    """Each thread needs its own copy of the epilogue's pointers. Gives the address of the pointers after those."""
    slots = epilogue_table(epilogue).slots
    for slot in range(slots):
        poke(workspace + STATE_BYTES, slot, entry(pointers, slot))
    return pointers + WORD_BYTES * slots


@inline
def run_epilogue(address: int, at: int, workspace: int, product: int, task: int) -> None:
    """The map sees a whole product at the address `product`, of which only this task's part exists."""
    epilogue, pointers = epilogue_table(address + at), workspace + STATE_BYTES
    poke(pointers, epilogue.product_slot, product)
    call(epilogue.kernel, address + epilogue.table, pointers, workspace + epilogue.workspace, task, task + 1)


def run_tasks(address: int, pointers: int, workspace: int, first: int, last: int) -> int:
    table, tile = product_table(address + PRODUCT_AT), block_table(address)
    factors = prepare_epilogue(address + EPILOGUE_AT, pointers, workspace)
    starts, block = workspace + table.starts, workspace + table.block
    for task in range(first, last):
        batch = digit(task, table.batch_step, table.batches)
        row_block = digit(task, table.row_step, table.row_blocks)
        column_block = digit(task, table.column_step, table.column_blocks)
        row, column = row_block * table.tall, column_block * table.wide
        rows = lesser(table.tall, table.rows - row)
        a, b = offsets_of(address + table.batch_axes, table.batch_rank, batch)
        a += entry(factors, 0) + table.a_offset
        b += entry(factors, 1) + table.b_offset + column * table.column_stride
        # A tile that sticks out past the last row repeats it.
        for n in range(rows + tile.height):
            poke(starts, n, a + offsets_of(address + table.row_axes, table.row_rank, row + lesser(n, rows - 1))[0])
        panels = quotient(lesser(table.wide, table.columns - column) + table.width - 1, table.width)
        result = entry(pointers, 0) + row * tile.result_stride + column_block * tile.result_bytes
        fill_block(address, workspace, starts, b, block, result, rows, panels)
        if table.line:
            for n in range(0, rows, table.line):
                own = quotient(batch * table.rows + row + n, table.line) * table.column_blocks + column_block
                run_epilogue(address, EPILOGUE_AT, workspace, block + n * tile.pitch - column * table.itemsize, own)
            continue
        if epilogue_table(address + EPILOGUE_AT).transposed:
            own = (batch * table.column_blocks + column_block) * table.row_blocks + row_block
        else:
            own = (batch * table.row_blocks + row_block) * table.column_blocks + column_block
        run_epilogue(address, EPILOGUE_AT, workspace, block - row * tile.pitch - column * table.itemsize, own)
    return 0
