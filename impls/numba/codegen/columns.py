"""The bodies of the skeleton in which each lane is a row of its own."""

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import BOOL, F32
from dispatch.impls.ir.expr import Expr, walk
from dispatch.impls.ir.program import Program, Stage
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.emitter import KERNEL, SLOT, Emitter
from dispatch.impls.numba.codegen.hooks import WORD
from dispatch.impls.numba.codegen.memory import Access, advanced, read, write
from dispatch.impls.numba.codegen.vectors import element_type, join, shuffle
from dispatch.impls.numba.planning import arrange
from dispatch.impls.numba.planning.arrange import CHUNKS, DENSE, INTERLEAVED, SQUARE, STRIDED, TRANSPOSED, Variant


class ColumnEmitter(Emitter):
    """The values of a tile of rows are kept in the workspace."""

    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        # Two registers at once halve the cost of visiting a column, but LLVM packs the masks of such vectors.
        terms = walk([*(term for stage in program.stages for term in stage.folds), *program.stored])
        masks = any(node.dtype == BOOL for node in terms)
        self.lanes = self.row_lanes = variant.lanes * (
            1 if masks or STRIDED in variant.modes or not program.has_rows else 2
        )
        self.transposed = [slot for slot, mode in enumerate(variant.modes) if mode in (TRANSPOSED, INTERLEAVED)]
        self._kept = [node for stage in program.stages for node in (*stage.first, *stage.folds)]
        self._kept += program.scans

    def access(
        self, builder: ir.IRBuilder, slot: int, base: str, step: ir.Value | None, lanes: int, count: ir.Value
    ) -> Access:
        stride = self.field(builder, slot, SLOT.row_stride)
        if slot in self.transposed:
            return Access(
                builder,
                self.program.slots[slot].dtype,
                DENSE,
                self._in_tile(builder, slot, step),
                stride,
                WORD(0),
                lanes,
            )
        address = advanced(builder, self.pointer(builder, base, slot), self.get(builder, "column"), stride)
        if step is not None:
            address = advanced(builder, address, step, self.field(builder, slot, SLOT.stride))
        dtype, mode = self.program.slots[slot].dtype, self.variant.modes[slot]
        return Access(builder, dtype, mode, address, stride, WORD(0), lanes, count=self.get(builder, "columns left"))

    def row_value(self, builder: ir.IRBuilder, node: Expr, dtype: np.dtype) -> ir.Value:
        start = advanced(builder, self.get(builder, "workspace"), self._kept.index(node), 8 * arrange.MAX_COLUMNS)
        address = advanced(builder, start, self.get(builder, "column"), dtype.itemsize)
        return builder.inttoptr(address, ir.VectorType(element_type(dtype), self.row_lanes).as_pointer())

    def stash(self, builder: ir.IRBuilder, node: Expr, step: ir.Value) -> ir.Value:
        start = advanced(builder, self.get(builder, "workspace"), len(self._kept), 8 * arrange.MAX_COLUMNS)
        start = advanced(builder, start, len(self.transposed), arrange.TILE_BYTES)
        place = builder.mul(builder.add(self.get(builder, "shift"), step), WORD(self.row_lanes))
        place = advanced(builder, place, self.get(builder, "column"), self.get(builder, "count"))
        return advanced(builder, start, place, node.dtype.itemsize)

    def existing(self, builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
        return builder.and_(mask, memory.first_lanes(builder, self.get(builder, "columns left"), self.row_lanes))

    def enter_column(self, builder: ir.IRBuilder, column: ir.Value, left: ir.Value) -> None:
        self.put(builder, column, "column")
        self.put(builder, left, "columns left")

    def element(self, builder: ir.IRBuilder, step: ir.Value, *, stage: Stage | None) -> None:
        self.elements(builder, [step], None, stage)

    def _in_tile(self, builder: ir.IRBuilder, slot: int, step: ir.Value) -> ir.Value:
        """Short contiguous rows are transposed into a tile, so that each of their elements becomes a line of it."""
        start = advanced(builder, self.get(builder, "workspace"), len(self._kept), 8 * arrange.MAX_COLUMNS)
        start = advanced(builder, start, self.transposed.index(slot), arrange.TILE_BYTES)
        block = self.in_table(builder, KERNEL.block)
        pitch = builder.add(builder.and_(builder.add(block, WORD(31)), WORD(-32)), WORD(arrange.TILE_PADDING))
        place = advanced(builder, self.get(builder, "column"), builder.add(self.get(builder, "shift"), step), pitch)
        return advanced(builder, start, place, self.program.itemsizes[slot])

    def transpose(self, builder: ir.IRBuilder, step: ir.Value, *, use: str) -> None:
        """Move a square between memory and the tile: `SQUARE` rows, by as many steps or by all of a shorter run."""
        short = self.variant.short_run
        for slot in (slot for slot in self.transposed if self.program.slots[slot].use == use):
            size, stride = self.program.itemsizes[slot], self.field(builder, slot, SLOT.row_stride)
            dtype, count = F32 if size == 4 else np.dtype(f"u{size}"), self.get(builder, "columns left")
            corner = advanced(
                builder,
                advanced(builder, self.pointer(builder, "run", slot), self.get(builder, "column"), stride),
                step,
                size,
            )
            mode = DENSE if self.variant.modes[slot] == INTERLEAVED else CHUNKS
            rows = Access(builder, dtype, mode, corner, stride, WORD(size), SQUARE, short or 1, count)
            lines = [self._in_tile(builder, slot, builder.add(step, WORD(n))) for n in range(short or SQUARE)]
            kind = ir.VectorType(element_type(dtype), SQUARE)
            if use == "load" and short:
                block = rows.load()
                for n, line in enumerate(lines):
                    write(builder, line, shuffle(builder, block, range(n, short * SQUARE, short)))
            elif short:
                block = join(builder, [read(builder, line, kind) for line in lines])
                rows.store(
                    shuffle(builder, block, [lane % short * SQUARE + lane // short for lane in range(short * SQUARE)])
                )
            else:
                sources, targets = (rows.lane_addresses(partial=True), lines)[:: 1 if use == "load" else -1]
                square = memory.transposed(builder, [read(builder, source, kind) for source in sources])
                for target, value in reversed(list(zip(targets, square, strict=True))):
                    write(builder, target, value)
