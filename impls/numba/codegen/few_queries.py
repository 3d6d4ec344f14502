"""Attention with features in the lanes, as decoding needs: each key and value is read once for a few queries."""

import itertools
import math
from collections.abc import Callable

from llvmlite import ir

from dispatch.core.table import WORD_BYTES
from dispatch.impls.lowering import attention
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.attention import Flash
from dispatch.impls.numba.codegen.hooks import WORD, counting, least, variable
from dispatch.impls.numba.codegen.memory import advanced, first_lanes, read, write
from dispatch.impls.numba.codegen.vectors import LANE, join, shuffle, splat
from dispatch.impls.numba.planning.attention import OPERANDS, STEP, Kernel
from dispatch.impls.numba.planning.blocking import has_many_registers


class FewQueries(Flash):
    """In each area the queries take turns vector by vector, but for the scores, where each has a line of `STEP`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.rows = range(kernel.registers.rows)

    def _at(self, builder: ir.IRBuilder, area: str, start: ir.Value, row: int) -> ir.Value:
        size = self.sum_dtype.itemsize if area == "sums" else self.size
        return advanced(
            builder, advanced(builder, self.area(builder, area), start, size * len(self.rows)), row, size * self.lanes
        )

    def _score_at(self, builder: ir.IRBuilder, area: ir.Value, key: ir.Value, row: int) -> ir.Value:
        return advanced(builder, area, builder.add(key, WORD(row * STEP)), self.size)

    def _across(self, builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
        """All lanes combined, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            value = combine(value, shuffle(builder, value, [lane ^ 1 << bit for lane in range(self.lanes)]))
        return value

    def enter(self, builder: ir.IRBuilder, q: ir.Value, mask: ir.Value, *task: ir.Value) -> ir.Value:
        first, count, length = task
        queries, features, end = self.field(builder, "queries"), self.field(builder, "features"), WORD(0)
        self.put(builder, count, "rows")
        for row in self.rows:
            # A task that sticks out past the last query repeats it.
            own = builder.add(first, least(builder, WORD(row), builder.sub(count, WORD(1))))
            head, query = builder.udiv(own, queries), builder.urem(own, queries)

            def located(name: str, start: ir.Value, head: ir.Value = head, query: ir.Value = query) -> ir.Value:
                start = advanced(builder, start, head, self.field(builder, f"{name}_head"))
                return advanced(builder, start, query, self.field(builder, f"{name}_row"))

            self.put(builder, located("mask", mask), "mask", row)
            with counting(builder, features, self.lanes) as start:
                values = self.load(builder, "q", located("q", q), start, builder.sub(features, start))
                write(builder, self._at(builder, "panel", start, row), self.scaled(builder, values))
            later = builder.sub(builder.sub(queries, WORD(1)), query) if self.kernel.causal else WORD(0)
            self.put(builder, own_end := builder.sub(length, later), "end", row)
            end = builder.select(builder.icmp_signed(">", own_end, end), own_end, end)
        return end

    def reset(self, builder: ir.IRBuilder) -> None:
        for row in self.rows:
            self.clear(builder, row)
            with counting(builder, self.field(builder, "width"), self.lanes) as start:
                write(builder, self._at(builder, "sums", start, row), ir.Constant(self.sum_kind, None))

    def add_mask(self, builder: ir.IRBuilder, key: ir.Value, count: ir.Value) -> ir.Value:
        """The mask lies as the scores do, so `weigh` reads it where it is."""
        return WORD(1)

    def score(self, builder: ir.IRBuilder, keys: ir.Value, values: ir.Value, count: ir.Value) -> None:
        together = (8 if len(self.rows) <= 2 else 4) // (1 if has_many_registers() else 2)
        features, last = self.field(builder, "features"), builder.sub(count, WORD(1))
        whole = builder.and_(features, WORD(-self.lanes))
        with counting(builder, count, together) as key:
            numbers = [least(builder, builder.add(key, WORD(n)), last) for n in range(together)]
            rows = [advanced(builder, keys, number, self.field(builder, "k_row")) for number in numbers]
            cells = [[variable(builder, self.filled(builder, 0)) for _ in rows] for _ in self.rows]

            def step(start: ir.Value, left: ir.Value | None) -> None:
                lines = [self.load(builder, "k", row, start, left) for row in rows]
                for row, own in enumerate(cells):
                    query = read(builder, self._at(builder, "panel", start, row), self.kind)
                    for line, cell in zip(lines, own, strict=True):
                        builder.store(self.product(builder, builder.load(cell), query, line, None), cell)

            with counting(builder, whole, self.lanes) as start:
                step(start, None)
                for number in numbers:
                    ahead = advanced(builder, values, number, self.field(builder, "v_row"))
                    memory.prefetch(builder, advanced(builder, ahead, start, self.operands["v"].dtype.itemsize), 2)
            with builder.if_then(builder.icmp_signed("<", whole, features)):
                step(whole, builder.sub(features, whole))
            for row, own in enumerate(cells):
                sums = join(builder, [*map(builder.load, own)])
                while (size := sums.type.count) > together:
                    sums = builder.fadd(*(shuffle(builder, sums, range(odd, size, 2)) for odd in range(2)))
                write(builder, self._score_at(builder, self.area(builder, "scores"), key, row), sums)

    def weigh(self, builder: ir.IRBuilder, key: ir.Value, count: ir.Value, *others: ir.Value) -> None:
        scores, target = self.area(builder, "scores"), self.weights_area(builder, others[-1])
        for row in self.rows:
            cell = variable(builder, self.get(builder, "peak", row, kind=self.kind))
            seen = least(builder, count, builder.sub(self.get(builder, "end", row), key))
            with counting(builder, count, self.lanes) as start:
                value = read(builder, self._score_at(builder, scores, start, row), self.kind)
                if "mask" in self.operands:
                    place, left = builder.add(key, start), builder.sub(count, start)
                    added = self.load(builder, "mask", self.get(builder, "mask", row), place, left, attention.addend)
                    value = self.masked(builder, value, added)
                is_seen = first_lanes(builder, builder.sub(seen, start), self.lanes)
                value = builder.select(is_seen, value, self.filled(builder, -math.inf))
                write(builder, self._score_at(builder, scores, start, row), value)
                builder.store(self.higher(builder, builder.load(cell), value), cell)
            peak = self._across(builder, builder.load(cell), lambda a, b: self.higher(builder, a, b))
            total = variable(builder, self.filled(builder, 0))
            with counting(builder, count, self.lanes) as start:
                weights = self.weights(
                    builder, read(builder, self._score_at(builder, scores, start, row), self.kind), peak
                )
                write(builder, self._score_at(builder, target, start, row), weights)
                builder.store(builder.fadd(builder.load(total), weights), total)
            self.rise(builder, peak, builder.load(total), row)

    def _add_values(
        self, builder: ir.IRBuilder, keys: ir.Value, values: ir.Value, count: ir.Value, careful: bool
    ) -> None:
        width, vectors = self.field(builder, "width"), 1 if careful else self.kernel.registers.vectors
        scores, weights = self.area(builder, "scores"), self.weights_area(builder, WORD(int(careful)))
        with counting(builder, width, vectors * self.lanes) as first:
            starts = [builder.add(first, WORD(n * self.lanes)) for n in range(vectors)]
            # Only the last vector can be short.
            lefts = [*[None] * (vectors - 1), builder.sub(width, starts[-1]) if self.kernel.rest else None]
            places = itertools.product(self.rows, range(vectors))
            cells = {place: variable(builder, self.filled(builder, 0)) for place in places}
            with counting(builder, count) as key:
                address = advanced(builder, values, key, self.field(builder, "v_row"))
                lines = [self.load(builder, "v", address, *each) for each in zip(starts, lefts, strict=True)]
                ahead = advanced(builder, keys, builder.add(key, count), self.field(builder, "k_row"))
                for start in starts:
                    memory.prefetch(builder, advanced(builder, ahead, start, self.operands["k"].dtype.itemsize), 2)
                for row in self.rows:
                    weight, own = (
                        splat(
                            builder,
                            read(builder, self._score_at(builder, area, key, row), self.kind.element),
                            self.lanes,
                        )
                        for area in (weights, scores)
                    )
                    for n, line in enumerate(lines):
                        more = self.product(
                            builder, builder.load(cells[row, n]), weight, line, own if careful else None
                        )
                        builder.store(more, cells[row, n])
            for (row, n), cell in cells.items():
                self.add_to_sums(builder, self._at(builder, "sums", starts[n], row), builder.load(cell), row)

    def add_values(
        self, builder: ir.IRBuilder, keys: ir.Value, values: ir.Value, count: ir.Value, careful: ir.Value
    ) -> None:
        if not self.hides:
            self._add_values(builder, keys, values, count, False)
            return
        with builder.if_else(builder.icmp_signed("==", careful, WORD(0)), likely=True) as branches:
            for is_careful, branch in enumerate(branches):
                with branch:
                    self._add_values(builder, keys, values, count, bool(is_careful))

    def finish(self, builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
        """Leaves the sums and the statistics for the merge. `place` numbers those of the first query."""
        width = self.field(builder, "width")
        scratch = read(builder, advanced(builder, self.get(builder, "tensors"), len(OPERANDS), WORD_BYTES), WORD)
        self.put(builder, self.filled(builder, 0), "spoilt")
        for row in self.rows:
            own = advanced(builder, place, row, self.field(builder, "pieces"))

            def at(name: str, number: ir.Value) -> ir.Value:
                return advanced(builder, builder.add(scratch, self.field(builder, f"{name}_at")), number, self.size)

            with builder.if_then(builder.icmp_signed("<", WORD(row), self.get(builder, "rows"))):
                total = self.narrowed(builder, self.get(builder, "total", row, kind=self.sum_kind))
                statistics = self._across(builder, total, builder.fadd), self.get(builder, "peak", row, kind=self.kind)
                for name, value in zip(("total", "peak"), statistics, strict=True):
                    write(builder, at(name, own), builder.extract_element(value, LANE(0)))
                with counting(builder, width, self.lanes) as start:
                    sums = self.narrowed(builder, read(builder, self._at(builder, "sums", start, row), self.sum_kind))
                    self.note_finite(builder, sums)
                    exists = first_lanes(builder, builder.sub(width, start), self.lanes)
                    memory.masked_store(builder, at("weighted", advanced(builder, start, own, width)), sums, exists)
        return self.is_spoilt(builder)
