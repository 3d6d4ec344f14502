"""Attention's loops over tasks and blocks of keys, and what the two ways of filling a vector share."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import F64, I64
from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir import approximations
from dispatch.impls.ir.expr import Expr, apply, cast, const, mad
from dispatch.impls.ir.program import COMBINE, identity
from dispatch.impls.lowering.attention import masking
from dispatch.impls.numba.codegen.hooks import WORD, entry, lesser, quotient, reader
from dispatch.impls.numba.codegen.linker import Linker, body
from dispatch.impls.numba.codegen.memory import Access, advanced, first_lanes, read, write
from dispatch.impls.numba.codegen.tile import prepare_epilogue, run_epilogue
from dispatch.impls.numba.codegen.vectors import LANE, Evaluator, any_lane, element_type, splat
from dispatch.impls.numba.planning.arrange import DENSE
from dispatch.impls.numba.planning.attention import LEAST_PIECE, OPERANDS, Kernel
from dispatch.impls.numba.tables import AttentionTable, HeadAxis

attention_table, head_axis = reader(AttentionTable), reader(HeadAxis)
TABLE, TABLE_BYTES, AXIS_BYTES = AttentionTable.offsets(), AttentionTable.nbytes(), HeadAxis.nbytes()
BODIES = ("begin", "valid_keys", "enter", "reset", "add_mask", "score", "weigh", "add_values", "finish")
begin, valid_keys, enter, reset, add_mask, score, weigh, add_values, finish = map(body, BODIES)


def attention_tasks(frame: Any, address: int, pointers: int, workspace: int, first: int, last: int) -> int:
    table = attention_table(address)
    tensors = prepare_epilogue(address + table.epilogue, pointers, workspace) if table.epilogue else pointers
    begin(frame, address, tensors, workspace)
    for task in range(first, last):
        block = quotient(task, table.pieces)
        head, piece = quotient(block, table.blocks), task - block * table.pieces
        row = (block - head * table.blocks) * table.tall
        q, k, v, mask, at = (
            entry(tensors, 0),
            entry(tensors, 1),
            entry(tensors, 2),
            entry(tensors, 3),
            entry(tensors, 5),
        )
        left = head
        for number in range(table.head_rank):
            axis = head_axis(address + TABLE_BYTES + number * AXIS_BYTES)
            outer = quotient(left, axis.size)
            own, left = left - outer * axis.size, outer
            q, k, v = q + own * axis.q, k + own * axis.k, v + own * axis.v
            mask, at = mask + own * axis.mask, at + own * axis.length
        # The pieces divide the valid keys, and not the room for them.
        length = valid_keys(frame, at)
        share = max(quotient(length + 16 * table.pieces - 1, 16 * table.pieces) * 16, LEAST_PIECE // 2)
        rows = lesser(table.tall, table.rows - row)
        end = lesser(enter(frame, q, mask, row, rows, length), (piece + 1) * share)
        # A hidden key has the weight 0, which still makes NaN of a value that is not finite. So where there is a mask
        # and a result is not finite, the task is done again with care.
        for careful in range(2):
            reset(frame)
            key = piece * share
            while key < end:
                count = lesser(table.step, end - key)
                if add_mask(frame, key, count):
                    keys, values = k + key * table.k_row, v + key * table.v_row
                    score(frame, keys, values, count)
                    weigh(frame, key, count, keys, values, careful)
                    add_values(frame, keys, values, count, careful)
                key += count
            if not finish(frame, (head * table.rows + row) * table.pieces + piece):
                break
        if table.epilogue:
            run_epilogue(address, table.epilogue, workspace, workspace + table.block - row * table.pitch, block)
    return 0


class Flash:
    """The bodies. `enter` gives the end of the keys that a task's queries see, `add_mask` whether they see any of a
    block, and `finish` whether to try again.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.linker, self.dtype = kernel, Linker(), kernel.accumulator
        self.lanes, self.size = kernel.registers.lanes, self.dtype.itemsize
        self.kind = ir.VectorType(element_type(self.dtype), self.lanes)
        self.operands = {name: own for name, own in zip(OPERANDS, kernel.operands, strict=True) if own}
        self.hides = kernel.causal or ("mask" in self.operands and not kernel.as_written)
        #: Of the totals and the weighted sums.
        self.sum_dtype = F64 if kernel.is_long else self.dtype
        self.sum_kind = ir.VectorType(element_type(self.sum_dtype), self.lanes)

    def module(self) -> Any:
        return self.linker.module(attention_tasks, **{name: getattr(self, name) for name in BODIES})

    def get(self, builder: ir.IRBuilder, *name: Hashable, kind: ir.Type = WORD) -> ir.Value:
        return builder.load(self.linker.variable(builder, name, kind))

    def put(self, builder: ir.IRBuilder, value: ir.Value, *name: Hashable) -> None:
        builder.store(value, self.linker.variable(builder, name, value.type))

    def field(self, builder: ir.IRBuilder, name: str) -> ir.Value:
        return read(builder, builder.add(self.get(builder, "table"), WORD(getattr(TABLE, name))), WORD)

    def area(self, builder: ir.IRBuilder, name: str) -> ir.Value:
        return builder.add(self.get(builder, "workspace"), self.field(builder, name))

    def of(self, builder: ir.IRBuilder, formula: Callable[..., Expr], *args: ir.Value) -> ir.Value:
        """A formula of vectors in the accumulator's type."""
        return Evaluator(builder, self.lanes).of(formula, self.dtype, *args)

    def filled(self, builder: ir.IRBuilder, value: float) -> ir.Value:
        return Evaluator(builder, self.lanes)(const(value, self.dtype))

    def _number(self, builder: ir.IRBuilder, name: str, address: ir.Value, dtype: np.dtype) -> ir.Value:
        own = self.operands[name]
        value = Access(builder, own.dtype, own.mode, address, WORD(0), WORD(0), 1).load()
        return Evaluator(builder, 1).of(lambda x: cast(x, dtype), own.dtype, value)

    def load(
        self,
        builder: ir.IRBuilder,
        name: str,
        row: ir.Value,
        start: ir.Value,
        count: ir.Value | None = None,
        convert: Callable[[Expr, np.dtype], Expr] = cast,
    ) -> ir.Value:
        """A vector of an operand's row from element `start`, in the accumulator's type. From `count` on it is zero."""
        own = self.operands[name]
        stride = WORD(own.dtype.itemsize) if own.mode == DENSE else self.field(builder, f"{name}_along")
        access = Access(
            builder, own.dtype, own.mode, advanced(builder, row, start, stride), stride, WORD(0), self.lanes
        )
        access.count, access.short = count, access.can_mask()
        value = Evaluator(builder, self.lanes).of(lambda x: convert(x, self.dtype), own.dtype, access.load())
        if count is None or (access.short and convert is cast):
            return value
        return builder.select(first_lanes(builder, count, self.lanes), value, ir.Constant(self.kind, None))

    def begin(self, builder: ir.IRBuilder, table: ir.Value, tensors: ir.Value, workspace: ir.Value) -> None:
        for name, value in (("table", table), ("tensors", tensors), ("workspace", workspace)):
            self.put(builder, value, name)
        if "scale" in self.operands:
            address = read(builder, advanced(builder, tensors, OPERANDS.index("scale"), WORD_BYTES), WORD)
            scale = self._number(builder, "scale", address, self.dtype)
        else:
            features = splat(builder, self.field(builder, "features"), 1)
            scale = Evaluator(builder, 1).of(lambda n: cast(apply("rsqrt", cast(n, F64)), self.dtype), I64, features)
        self.put(builder, splat(builder, scale, self.lanes), "scale")

    def valid_keys(self, builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        keys = self.field(builder, "keys")
        if "length" not in self.operands:
            return keys
        # It has been checked, but another thread could have changed it since.
        length = builder.extract_element(self._number(builder, "length", address, I64), LANE(0))
        return builder.select(builder.icmp_unsigned("<", length, keys), length, keys)

    def masked(self, builder: ir.IRBuilder, scores: ir.Value, added: ir.Value) -> ir.Value:
        return self.of(builder, masking(self.operands["mask"].dtype, self.kernel.as_written), scores, added)

    def scaled(self, builder: ir.IRBuilder, queries: ir.Value) -> ir.Value:
        return builder.fmul(queries, self.get(builder, "scale", kind=self.kind))

    def clear(self, builder: ir.IRBuilder, part: int) -> None:
        """The statistics of one vector of queries, or of one query."""
        self.put(builder, self.of(builder, lambda: identity("peak", self.dtype)), "peak", part)
        self.put(builder, ir.Constant(self.sum_kind, None), "total", part)

    def higher(self, builder: ir.IRBuilder, peak: ir.Value, scores: ir.Value) -> ir.Value:
        return self.of(builder, COMBINE["peak"], peak, scores)

    def weights(self, builder: ir.IRBuilder, scores: ir.Value, peak: ir.Value) -> ir.Value:
        return self.of(builder, lambda x, top: approximations.weight(x - top), scores, peak)

    def carried(self, builder: ir.IRBuilder, earlier: ir.Value, more: ir.Value, part: int) -> ir.Value:
        """A sum so far, scaled to the new peak, and that of a block."""
        evaluate = Evaluator(builder, self.lanes)
        shrink = self.get(builder, "shrink", part, kind=self.kind)
        shrink, more = (evaluate.of(lambda x: cast(x, self.sum_dtype), self.dtype, own) for own in (shrink, more))
        return evaluate.of(mad, self.sum_dtype, earlier, shrink, more)

    def rise(self, builder: ir.IRBuilder, peak: ir.Value, total: ir.Value, part: int) -> None:
        """To a new peak, with the total of a block's weights."""
        self.put(builder, self.weights(builder, self.get(builder, "peak", part, kind=self.kind), peak), "shrink", part)
        self.put(builder, peak, "peak", part)
        earlier = self.get(builder, "total", part, kind=self.sum_kind)
        self.put(builder, self.carried(builder, earlier, total, part), "total", part)

    def add_to_sums(self, builder: ir.IRBuilder, address: ir.Value, more: ir.Value, part: int) -> None:
        write(builder, address, self.carried(builder, read(builder, address, self.sum_kind), more, part))

    def narrowed(self, builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return Evaluator(builder, self.lanes).of(lambda x: cast(x, self.dtype), self.sum_dtype, sums)

    def product(
        self, builder: ir.IRBuilder, total: ir.Value, weights: ir.Value, values: ir.Value, scores: ir.Value | None
    ) -> ir.Value:
        """A step of a weighted sum. With the `scores`, it leaves out hidden keys."""
        more = self.of(builder, mad, weights, values, total)
        if scores is None:
            return more
        return builder.select(builder.fcmp_ordered("==", scores, self.filled(builder, -math.inf)), total, more)

    def note_finite(self, builder: ir.IRBuilder, sums: ir.Value) -> None:
        """The variable "spoilt" stays 0 while all sums are finite."""
        if self.hides:
            spoilt = self.get(builder, "spoilt", kind=self.kind)
            self.put(builder, self.of(builder, lambda x, total: mad(x, 0, total), sums, spoilt), "spoilt")

    def is_spoilt(self, builder: ir.IRBuilder) -> ir.Value:
        spoilt = self.get(builder, "spoilt", kind=self.kind)
        return any_lane(builder, builder.fcmp_unordered("!=", spoilt, spoilt))

    def weights_area(self, builder: ir.IRBuilder, careful: ir.Value) -> ir.Value:
        """The weights take the place of the scores, unless those are needed again."""
        is_careful = builder.icmp_signed("!=", careful, WORD(0))
        return builder.select(is_careful, self.area(builder, "added"), self.area(builder, "scores"))
