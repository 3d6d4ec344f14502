"""The bodies of the skeleton whose lanes run along a row."""

import math
from dataclasses import replace

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import F32
from dispatch.impls.ir.expr import Expr, walk
from dispatch.impls.ir.program import Program, Stage
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.emitter import SLOT, Emitter
from dispatch.impls.numba.codegen.hooks import WORD, counting
from dispatch.impls.numba.codegen.memory import Access, advanced, read, write
from dispatch.impls.numba.codegen.vectors import element_type
from dispatch.impls.numba.planning import arrange
from dispatch.impls.numba.planning.arrange import DENSE, FIXED, SQUARE, STRIDED, TRANSPOSED, Variant

#: About what one core reads in the time that the memory takes to answer.
PREFETCH_BYTES = 2048


class RowEmitter(Emitter):
    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        period = self.row_lanes = variant.period
        self.lanes = math.lcm(variant.lanes, period)
        # Several registers at once hide the latency of a chain. Shuffles and very long formulas have enough to overlap.
        if not set(variant.modes) - {DENSE, FIXED, TRANSPOSED} and program.operations[0] <= 100:
            self.unroll = {1: 4, 2: 2}.get(self.lanes // variant.lanes, 1)
        self._transposed = [slot for slot, mode in enumerate(variant.modes) if mode == TRANSPOSED]

    def access(
        self, builder: ir.IRBuilder, slot: int, base: str, step: ir.Value | None, lanes: int, count: ir.Value
    ) -> Access:
        dtype, mode, period = self.program.slots[slot].dtype, self.variant.modes[slot], self.variant.period
        stride, lane_stride = (self.field(builder, slot, field) for field in (SLOT.stride, SLOT.lane_stride))
        address = self.pointer(builder, base, slot)
        if mode == TRANSPOSED:
            row = builder.and_(self.get(builder, "row number"), WORD(arrange.TRANSPOSE_ROWS - 1))
            address = advanced(builder, self._tile(builder, slot), row, arrange.transpose_pitch(dtype.itemsize))
            mode, stride, count = DENSE, WORD(dtype.itemsize), None
            step = builder.sub(step, self.get(builder, "first step"))
        address = address if step is None else advanced(builder, address, step, stride)
        mode = STRIDED if lanes == period else mode
        return Access(
            builder, dtype, mode, address, stride, lane_stride, lanes // period, period, count, self.unroll == 1
        )

    def row_value(self, builder: ir.IRBuilder, node: Expr, dtype: np.dtype) -> ir.Value:
        return self.linker.variable(builder, node, ir.VectorType(element_type(dtype), self.row_lanes))

    def stash(self, builder: ir.IRBuilder, node: Expr, step: ir.Value) -> ir.Value:
        place = builder.add(step, self.get(builder, "shift"))
        return advanced(builder, self.get(builder, "workspace"), place, node.dtype.itemsize * self.variant.period)

    def enter_row(self, builder: ir.IRBuilder, row: ir.Value, within_task: ir.Value) -> None:
        self.put(builder, within_task, "row number")
        self.seek_row(builder, row)

    def enter_run(self, builder: ir.IRBuilder, run: ir.Value, shift: ir.Value, *, stage: Stage | None) -> None:
        self.seek_run(builder, run, shift)
        self.hoist(builder, stage=stage, after_row=True)

    def whole(self, builder: ir.IRBuilder, step: ir.Value, *, stage: Stage | None) -> None:
        groups = self.lanes // self.row_lanes
        self.elements(builder, [builder.add(step, WORD(part * groups)) for part in range(self.unroll)], None, stage)
        if self.program.stages and stage is (None if self.program.stores_elements else self.program.stages[-1]):
            self._prefetch(builder, step)

    def _prefetch(self, builder: ir.IRBuilder, step: ir.Value) -> None:
        """While a later pass reads a row from the cache, fetch the next. In an only pass, run ahead of the hardware."""
        for node in walk(self.program.stages[0].terms):
            if node.op == "load" and self.variant.modes[node.value] == DENSE:
                here = self.access(builder, node.value, "run", step, self.lanes, None).address
                distance = self.field(builder, node.value, SLOT.row_stride)
                if len(self.program.stages) + self.program.stores_elements == 1:
                    distance = WORD(PREFETCH_BYTES)
                elif self.variant.stashes:
                    # A long row would push its own stash out of the cache.
                    fits = builder.icmp_signed("<", self.get(builder, "count"), WORD(arrange.CACHED // 2))
                    distance = builder.select(fits, distance, WORD(0))
                ahead = builder.add(here, distance)
                for offset in range(0, self.unroll * self.lanes * node.dtype.itemsize, 64):
                    memory.prefetch(builder, builder.add(ahead, WORD(offset)), locality=2)

    def part(self, builder: ir.IRBuilder, step: ir.Value, count: ir.Value, *, stage: Stage | None) -> None:
        self.elements(builder, [step], count, stage)

    def _tile(self, builder: ir.IRBuilder, slot: int) -> ir.Value:
        before = self._transposed[: self._transposed.index(slot)]
        offset = (
            sum(arrange.transpose_pitch(self.program.itemsizes[other]) for other in before) * arrange.TRANSPOSE_ROWS
        )
        return builder.add(self.get(builder, "workspace"), WORD(offset))

    def transpose(self, builder: ir.IRBuilder, row: ir.Value, rows: ir.Value, step: ir.Value, steps: ir.Value) -> None:
        """Transpose a square into each tile: from `row` of the current strip and `step` on, as far as they exist."""
        lanes = min(self.variant.lanes, SQUARE)
        for slot in self._transposed:
            size, stride = self.program.itemsizes[slot], self.field(builder, slot, SLOT.stride)
            corner = advanced(builder, advanced(builder, self.pointer(builder, "row", slot), row, size), step, stride)
            columns = Access(builder, np.dtype(f"u{size}"), DENSE, corner, stride, WORD(0), lanes, count=steps)
            target = advanced(builder, self._tile(builder, slot), row, arrange.transpose_pitch(size))
            target = advanced(builder, target, builder.sub(step, self.get(builder, "first step")), size)
            kind = ir.VectorType(element_type(F32 if size == 4 else columns.dtype), lanes)
            with builder.if_else(builder.icmp_signed(">=", rows, WORD(lanes)), likely=True) as (whole, edge):
                with whole:
                    addresses = columns.lane_addresses(partial=True)
                    square = [read(builder, address, kind) for address in addresses]
                    for address in addresses:
                        memory.prefetch(builder, advanced(builder, address, lanes, stride))
                    for place, value in enumerate(memory.transposed(builder, square)):
                        write(builder, advanced(builder, target, place, arrange.transpose_pitch(size)), value)
                with edge, counting(builder, rows) as index:
                    line = replace(columns, address=advanced(builder, corner, index, size))
                    value = line.from_scalars(line.lane_addresses(partial=True))
                    write(builder, advanced(builder, target, index, arrange.transpose_pitch(size)), value)
