"""Attention with a query in each lane. Scores and sums lie transposed, so a softmax needs no work across lanes."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir

from dispatch.impls.lowering import attention
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.attention import Flash
from dispatch.impls.numba.codegen.hooks import WORD, counting, least, variable
from dispatch.impls.numba.codegen.memory import advanced, first_lanes, read, write
from dispatch.impls.numba.codegen.vectors import BIT, any_lane, splat
from dispatch.impls.numba.planning.arrange import DENSE
from dispatch.impls.numba.planning.attention import Kernel, Operand

#: The steps of a tile's loop that are unrolled.
STEPS = 2


class ManyQueries(Flash):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.parts = range(kernel.registers.vectors)

    def _at(self, builder: ir.IRBuilder, area: ir.Value, line: ir.Value, part: int, size: int = 0) -> ir.Value:
        """A vector in an area whose lines have an element for each query."""
        nbytes = self.lanes * (size or self.size)
        return advanced(builder, advanced(builder, area, line, nbytes * len(self.parts)), part, nbytes)

    def _sums_at(self, builder: ir.IRBuilder, feature: ir.Value, part: int) -> ir.Value:
        return self._at(builder, self.area(builder, "sums"), feature, part, self.sum_dtype.itemsize)

    def _transpose_in(
        self,
        builder: ir.IRBuilder,
        area: str,
        count: ir.Value,
        load: Callable[[ir.Value, ir.Value, ir.Value], ir.Value],
    ) -> None:
        """`count` elements of each query's row into the area. Lanes past the last query repeat it."""
        last = builder.sub(self.get(builder, "rows"), WORD(1))
        with counting(builder, WORD(self.kernel.registers.width), self.lanes) as first:
            target = advanced(builder, self.area(builder, area), first, self.size)
            with counting(builder, count, self.lanes) as start:
                rows = [least(builder, builder.add(first, WORD(n)), last) for n in range(self.lanes)]
                square = [load(row, start, builder.sub(count, start)) for row in rows]
                for n, line in enumerate(memory.transposed(builder, square)):
                    write(builder, self._at(builder, target, builder.add(start, WORD(n)), 0), line)

    def enter(self, builder: ir.IRBuilder, q: ir.Value, mask: ir.Value, *task: ir.Value) -> ir.Value:
        row, rows, length = task
        stride = self.field(builder, "q_row")
        self.put(builder, rows, "rows")
        self.put(builder, builder.icmp_signed("<", row, self.field(builder, "fetching_rows")), "fetches")
        self.put(builder, advanced(builder, q, builder.add(row, rows), stride), "next queries")
        self.put(builder, advanced(builder, mask, row, self.field(builder, "mask_row")), "mask")

        def load(own: ir.Value, start: ir.Value, count: ir.Value) -> ir.Value:
            address = advanced(builder, q, builder.add(row, own), stride)
            return self.scaled(builder, self.load(builder, "q", address, start, count))

        self._transpose_in(builder, "panel", self.field(builder, "features"), load)
        if not self.kernel.causal:
            return length
        # The last key that the first query sees.
        self.put(builder, diagonal := builder.add(row, builder.sub(length, self.field(builder, "queries"))), "diagonal")
        return builder.add(diagonal, rows)

    def reset(self, builder: ir.IRBuilder) -> None:
        for part in self.parts:
            self.clear(builder, part)
        whole_vectors = builder.and_(builder.add(self.field(builder, "width"), WORD(self.lanes - 1)), WORD(-self.lanes))
        with counting(builder, whole_vectors) as feature:
            for part in self.parts:
                write(builder, self._sums_at(builder, feature, part), ir.Constant(self.sum_kind, None))

    def add_mask(self, builder: ir.IRBuilder, key: ir.Value, count: ir.Value) -> ir.Value:
        if "mask" not in self.operands:
            return WORD(1)
        hidden = self.filled(builder, -math.inf)
        shown = variable(builder, builder.fcmp_ordered("!=", hidden, hidden))

        def load(own: ir.Value, start: ir.Value, left: ir.Value) -> ir.Value:
            address = advanced(builder, self.get(builder, "mask"), own, self.field(builder, "mask_row"))
            added = self.load(builder, "mask", address, builder.add(key, start), left, attention.addend)
            seen = builder.and_(builder.fcmp_unordered("!=", added, hidden), first_lanes(builder, left, self.lanes))
            builder.store(builder.or_(builder.load(shown), seen), shown)
            return added

        if self.kernel.shares_mask:
            with counting(builder, count, self.lanes) as start:
                added = load(WORD(0), start, builder.sub(count, start))
                write(builder, advanced(builder, self.area(builder, "added"), start, self.size), added)
        else:
            self._transpose_in(builder, "added", count, load)
        return any_lane(builder, builder.load(shown)) if self.hides else WORD(1)

    def _readable(self, builder: ir.IRBuilder, name: str, first: ir.Value, count: ir.Value) -> Sequence[ir.Value]:
        """The address and the stride of some keys or values, contiguous and in the accumulator's type."""
        stride, length = self.field(builder, f"{name}_row"), self.field(builder, "features" if name == "k" else "width")
        if self.operands[name] == Operand(self.dtype, DENSE):
            return first, stride
        copy, pitch = self.area(builder, "copy"), builder.mul(length, WORD(self.size))
        with counting(builder, count) as row, counting(builder, length, self.lanes) as start:
            values = self.load(builder, name, advanced(builder, first, row, stride), start, builder.sub(length, start))
            write(builder, advanced(builder, advanced(builder, copy, row, pitch), start, self.size), values)
        return copy, pitch

    def _tile(
        self,
        builder: ir.IRBuilder,
        rows: Sequence[ir.Value],
        stride: ir.Value,
        panel: ir.Value,
        count: ir.Value,
        scores: ir.Value | None = None,
    ) -> dict[tuple[int, int], ir.Value]:
        """For each row and vector of queries, the sum over `count` steps of an element times a line of the panel."""
        places = itertools.product(range(len(rows)), self.parts)
        cells = {place: variable(builder, ir.Constant(self.kind, None)) for place in places}

        def step(number: ir.Value) -> None:
            lines = [read(builder, self._at(builder, panel, number, part), self.kind) for part in self.parts]
            for n, row in enumerate(rows):
                element = splat(
                    builder, read(builder, advanced(builder, row, number, stride), self.kind.element), self.lanes
                )
                for part, line in enumerate(lines):
                    own = scores and read(builder, self._at(builder, scores, number, part), self.kind)
                    builder.store(
                        self.product(builder, builder.load(cells[n, part]), line, element, own), cells[n, part]
                    )

        unrolled = builder.and_(count, WORD(-STEPS))
        with counting(builder, unrolled, STEPS) as first:
            for n in range(STEPS):
                step(builder.add(first, WORD(n)))
        with counting(builder, builder.sub(count, unrolled)) as more:
            step(builder.add(unrolled, more))
        return {place: builder.load(cell) for place, cell in cells.items()}

    def _with_mask(self, builder: ir.IRBuilder, scores: ir.Value, key: ir.Value, part: int) -> ir.Value:
        if "mask" not in self.operands:
            return scores
        added = self.area(builder, "added")
        if not self.kernel.shares_mask:
            return self.masked(builder, scores, read(builder, self._at(builder, added, key, part), self.kind))
        shared = read(builder, advanced(builder, added, key, self.size), self.kind.element)
        return self.masked(builder, scores, splat(builder, shared, self.lanes))

    def _start_tops(self, builder: ir.IRBuilder) -> None:
        """A "top" becomes the peak once this block's scores are in it."""
        for part in self.parts:
            self.put(builder, self.get(builder, "peak", part, kind=self.kind), "top", part)

    def _keep_score(self, builder: ir.IRBuilder, address: ir.Value, scores: ir.Value, part: int) -> None:
        write(builder, address, scores)
        self.put(builder, self.higher(builder, self.get(builder, "top", part, kind=self.kind), scores), "top", part)

    def score(self, builder: ir.IRBuilder, keys: ir.Value, values: ir.Value, count: ir.Value) -> None:
        (first, stride), height = self._readable(builder, "k", keys, count), self.kernel.registers.rows
        panel, scores, last = self.area(builder, "panel"), self.area(builder, "scores"), builder.sub(count, WORD(1))
        features = self.field(builder, "features")
        self._start_tops(builder)
        with counting(builder, count, height) as key:
            # A tile that sticks out past the last key repeats it.
            numbers = [builder.add(key, WORD(n)) for n in range(height)]
            taken = [least(builder, number, last) for number in numbers]
            rows = [advanced(builder, first, own, stride) for own in taken]
            for (n, part), sums in self._tile(builder, rows, WORD(self.size), panel, features).items():
                address = self._at(builder, scores, numbers[n], part)
                self._keep_score(builder, address, self._with_mask(builder, sums, taken[n], part), part)

    def _hide_later_keys(self, builder: ir.IRBuilder, key: ir.Value, count: ir.Value) -> None:
        """Of a block that the diagonal of a causal mask crosses. Their scores must not count for the peaks."""
        scores, diagonal = self.area(builder, "scores"), self.get(builder, "diagonal")
        with builder.if_then(builder.icmp_signed(">", builder.add(key, count), diagonal)):
            self._start_tops(builder)
            with counting(builder, count) as own:
                for part in self.parts:
                    early = builder.sub(builder.add(key, own), builder.add(diagonal, WORD(part * self.lanes)))
                    address, is_later = self._at(builder, scores, own, part), first_lanes(builder, early, self.lanes)
                    seen = builder.select(is_later, self.filled(builder, -math.inf), read(builder, address, self.kind))
                    self._keep_score(builder, address, seen, part)

    def _prefetch(self, builder: ir.IRBuilder, name: str, first: ir.Value, row: ir.Value) -> None:
        address = advanced(builder, first, row, self.field(builder, f"{name}_row"))
        length = self.field(builder, "width" if name == "v" else "features")
        with counting(builder, builder.mul(length, WORD(self.operands[name].dtype.itemsize)), 64) as offset:
            memory.prefetch(builder, builder.add(address, offset), locality=2)

    def weigh(self, builder: ir.IRBuilder, key: ir.Value, count: ir.Value, *others: ir.Value) -> None:
        keys, values, careful = others
        if self.kernel.causal:
            self._hide_later_keys(builder, key, count)
        peaks = [self.get(builder, "top", part, kind=self.kind) for part in self.parts]
        totals = [variable(builder, self.filled(builder, 0)) for _ in self.parts]
        scores, target = self.area(builder, "scores"), self.weights_area(builder, careful)
        # One or two vectors would wait for their own latency. After an odd count the last trip has a hidden key.
        together = 2 if len(self.parts) <= 2 else 1
        for part in self.parts if together > 1 else ():
            write(builder, self._at(builder, scores, count, part), self.filled(builder, -math.inf))
        with counting(builder, count, together) as start:
            lines = [builder.add(start, WORD(n)) for n in range(together)]
            # This loop leaves the memory idle, so it fetches this block's values and the next one's keys.
            with builder.if_then(self.get(builder, "fetches", kind=BIT)):
                for own in lines:
                    self._prefetch(builder, "v", values, own)
                    self._prefetch(builder, "k", keys, builder.add(own, count))
            places = [*itertools.product(lines, self.parts)]
            loaded = [read(builder, self._at(builder, scores, own, part), self.kind) for own, part in places]
            for (own, part), line in zip(places, loaded, strict=True):
                weights = self.weights(builder, line, peaks[part])
                write(builder, self._at(builder, target, own, part), weights)
                builder.store(builder.fadd(builder.load(totals[part]), weights), totals[part])
        for part in self.parts:
            self.rise(builder, peaks[part], builder.load(totals[part]), part)

    def add_values(
        self, builder: ir.IRBuilder, keys: ir.Value, values: ir.Value, count: ir.Value, careful: ir.Value
    ) -> None:
        first, stride = self._readable(builder, "v", values, count)
        width, weights = self.field(builder, "width"), self.weights_area(builder, careful)

        def add(start: ir.Value, height: int, scores: ir.Value | None = None) -> None:
            features = [builder.add(start, WORD(n)) for n in range(height)]
            rows = [advanced(builder, first, feature, self.size) for feature in features]
            for (n, part), sums in self._tile(builder, rows, stride, weights, count, scores).items():
                self.add_to_sums(builder, self._sums_at(builder, features[n], part), sums, part)

        def plainly() -> None:
            whole = builder.sub(width, WORD(self.kernel.rest))
            with counting(builder, whole, self.kernel.registers.rows) as start:
                add(start, self.kernel.registers.rows)
            if self.kernel.rest:
                add(whole, self.kernel.rest)

        if not self.hides:
            plainly()
            return
        with builder.if_else(builder.icmp_signed("==", careful, WORD(0)), likely=True) as (usual, rare):
            with usual:
                plainly()
            with rare, counting(builder, width) as start:
                add(start, 1, self.area(builder, "scores"))

    def finish(self, builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
        """The means, transposed into the block that the epilogue reads."""
        width, pitch = self.field(builder, "width"), self.field(builder, "pitch")
        self.put(builder, self.filled(builder, 0), "spoilt")
        # In memory, so that one loop can serve all vectors of queries.
        for part in self.parts:
            total = self.narrowed(builder, self.get(builder, "total", part, kind=self.sum_kind))
            write(builder, self._at(builder, self.area(builder, "scores"), WORD(0), part), total)
        with counting(builder, self.get(builder, "rows"), self.lanes) as first:
            total = read(builder, advanced(builder, self.area(builder, "scores"), first, self.size), self.kind)
            with counting(builder, WORD(self.lanes)) as row:
                self._prefetch(builder, "q", self.get(builder, "next queries"), builder.add(first, row))
            with counting(builder, width, self.lanes) as start:
                square = []
                for n in range(self.lanes):
                    line = self._sums_at(builder, builder.add(start, WORD(n)), 0)
                    address = advanced(builder, line, first, self.sum_dtype.itemsize)
                    self.note_finite(builder, sums := self.narrowed(builder, read(builder, address, self.sum_kind)))
                    square.append(
                        self.of(builder, partial(attention.mean, as_written=self.kernel.as_written), sums, total)
                    )
                corner = advanced(
                    builder, advanced(builder, self.area(builder, "block"), first, pitch), start, self.size
                )
                for n, line in enumerate(memory.transposed(builder, square)):
                    write(builder, advanced(builder, corner, n, pitch), line)
        return self.is_spoilt(builder)
