"""The bodies of a kernel that selects the best keys of each row.

Vectors of keys are compared with a bar, below which no key can be among the best. The few that pass are offered one by
one, and raise the bar.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import I32
from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir.expr import Expr, const
from dispatch.impls.ir.program import NO_POSITION, Program, Stage
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.emitter import KERNEL
from dispatch.impls.numba.codegen.hooks import WORD, counting, declared, entry, hook, lesser, poke, reader
from dispatch.impls.numba.codegen.linker import body
from dispatch.impls.numba.codegen.memory import advanced, read, write
from dispatch.impls.numba.codegen.rows import RowEmitter
from dispatch.impls.numba.codegen.vectors import BIT, LANE, Evaluator, element_type, in_step, shuffle, splat
from dispatch.impls.numba.planning.arrange import DIGITS, OFFERS_BYTES, Variant
from dispatch.impls.numba.tables import SortState

offer, digits = body("offer"), body("digits")
trailing_zeros = hook(lambda builder, word: declared(builder, "llvm.cttz.i64", WORD, word, BIT(1)))
sort_state, STATE_BYTES = reader(SortState), SortState.nbytes()


def each_passed(frame: Any, passed: int) -> int:
    while passed != 0:
        offer(frame, trailing_zeros(passed))
        passed &= passed - 1
    return 0


def sort_and_cut(frame: Any, address: int) -> int:
    """A radix sort of the entries, the largest first. It is stable, so equal keys stay in the order of the row."""
    state, counts = sort_state(address), address + STATE_BYTES
    for digit in range(digits(frame)):
        # The sign bit orders the other way.
        source, shift, flip = state.entries, 8 * digit, 127 if digit == digits(frame) - 1 else 255
        for value in range(DIGITS):
            poke(counts, value, 0)
        for n in range(state.count):
            value = (entry(source, 2 * n) >> shift & 255) ^ flip
            poke(counts, value, entry(counts, value) + 1)
        start, target = 0, state.spare
        for value in range(DIGITS):
            count = entry(counts, value)
            poke(counts, value, start)
            start += count
        for n in range(state.count):
            key = entry(source, 2 * n)
            value = (key >> shift & 255) ^ flip
            place = entry(counts, value)
            poke(counts, value, place + 1)
            poke(target, 2 * place, key)
            poke(target, 2 * place + 1, entry(source, 2 * n + 1))
        state.entries, state.spare = target, source
    state.count = lesser(state.count, state.k)
    return entry(state.entries, 2 * (state.count - 1))


class Selecting(RowEmitter):
    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        self.key, self.position = program.stages[0].folds[0].args
        self.key_type, self.limits = element_type(self.key.dtype), np.iinfo(self.key.dtype)
        self._offer_all = self.linker.nest(each_passed, offer=self._offer_lane)

    def offer(self, builder: ir.IRBuilder, key: ir.Value, position: ir.Value) -> None:
        raise NotImplementedError

    def after_offers(self, builder: ir.IRBuilder) -> None:
        raise NotImplementedError

    def k(self, builder: ir.IRBuilder) -> ir.Value:
        return self.pointer(builder, "row", self.program.names.index("k"))

    def target(self, builder: ir.IRBuilder) -> ir.Value:
        return self.pointer(builder, "row", self.program.stores[0][0])

    def raise_bar(self, builder: ir.IRBuilder, worst: ir.Value) -> None:
        """Above the worst key that is kept, as an equal one comes later in the row."""
        is_top = builder.icmp_signed("==", worst, self.key_type(self.limits.max))
        self.put(builder, builder.select(is_top, worst, builder.add(worst, self.key_type(1))), "bar")

    def roots(self, stage: Stage | None) -> Sequence[Expr]:
        return self.key, self.position

    def folds(self, stage: Stage | None) -> Sequence[Expr]:
        return ()

    def _offered(self, builder: ir.IRBuilder, node: Expr, lane: ir.Value | int) -> ir.Value:
        start = builder.add(self.get(builder, "workspace"), WORD(OFFERS_BYTES // 2 * (node is self.position)))
        return advanced(builder, start, lane, node.dtype.itemsize)

    def _offer_lane(self, builder: ir.IRBuilder, lane: ir.Value) -> None:
        key, position = (
            read(builder, self._offered(builder, n, lane), element_type(n.dtype)) for n in self.roots(None)
        )
        self.offer(builder, key, position)

    def elements(
        self, builder: ir.IRBuilder, steps: Sequence[ir.Value], count: ir.Value | None, stage: Stage | None
    ) -> None:
        lanes = self.lanes
        evaluators = [self.evaluator(builder, "run", lanes, step, count, stage) for step in steps]
        bar = splat(builder, self.get(builder, "bar", kind=self.key_type), lanes)
        masks = [builder.icmp_signed(">=", keys, bar) for keys in in_step(evaluators, self.key)]
        if count is not None:
            masks[0] = builder.and_(masks[0], memory.first_lanes(builder, count, lanes))
        words = [builder.zext(builder.bitcast(mask, ir.IntType(lanes)), WORD) for mask in masks]
        with builder.if_then(builder.icmp_unsigned("!=", reduce(builder.or_, words), WORD(0)), likely=False):
            for node in self.roots(stage):
                for part, values in enumerate(in_step(evaluators, node)):
                    write(builder, self._offered(builder, node, part * lanes), values)
            shifted = [builder.shl(word, WORD(part * lanes)) for part, word in enumerate(words)]
            self._offer_all(builder, reduce(builder.or_, shifted))
            self.after_offers(builder)


class Inserting(Selecting):
    """For a small k. The best so far stay in order in vectors, where an insertion needs no branch.

    They take the last k lanes, behind entries that nothing beats. So the worst is always in the last lane.
    """

    def _best(self, builder: ir.IRBuilder) -> list[ir.Value]:
        kinds = [ir.VectorType(element_type(node.dtype), self.variant.places) for node in self.roots(None)]
        return [self.get(builder, "best", n, kind=kind) for n, kind in enumerate(kinds)]

    def _unused(self, builder: ir.IRBuilder) -> ir.Value:
        return builder.sub(WORD(self.variant.places), self.k(builder))

    def reset_totals(self, builder: ir.IRBuilder, *, stage: Stage | None) -> None:
        evaluate = Evaluator(builder, self.variant.places)
        unused = memory.first_lanes(builder, self._unused(builder), evaluate.lanes)
        ends = (self.key.dtype, self.limits.max, self.limits.min), (I32, -1, NO_POSITION)
        for n, (dtype, *both) in enumerate(ends):
            self.put(builder, builder.select(unused, *(evaluate(const(end, dtype)) for end in both)), "best", n)
        self.put(builder, self.key_type(self.limits.min), "bar")

    def offer(self, builder: ir.IRBuilder, key: ir.Value, position: ir.Value) -> None:
        places, best = self.variant.places, self._best(builder)
        new = [splat(builder, value, places) for value in (key, position)]
        behind = [
            shuffle(builder, own, [places, *range(places - 1)], first) for own, first in zip(best, new, strict=True)
        ]

        def beats(keys: ir.Value, positions: ir.Value) -> ir.Value:
            tie = builder.and_(builder.icmp_signed("==", keys, new[0]), builder.icmp_signed("<", positions, new[1]))
            return builder.or_(builder.icmp_signed(">", keys, new[0]), tie)

        stays, follows = beats(*best), beats(*behind)
        for n in range(2):
            self.put(builder, builder.select(stays, best[n], builder.select(follows, new[n], behind[n])), "best", n)

    def after_offers(self, builder: ir.IRBuilder) -> None:
        key, position = (builder.extract_element(own, LANE(self.variant.places - 1)) for own in self._best(builder))
        with builder.if_then(builder.icmp_signed("!=", position, LANE(NO_POSITION))):
            self.raise_bar(builder, key)

    def store_row(self, builder: ir.IRBuilder) -> None:
        unused, places = self._unused(builder), self.variant.places
        used = builder.not_(memory.first_lanes(builder, unused, places))
        start = advanced(builder, self.target(builder), unused, -I32.itemsize)
        memory.masked_store(builder, start, self._best(builder)[1], used)


class Sorting(Selecting):
    """For a large k. Entries are appended, and sorted and cut to k whenever there are twice as many."""

    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        self._sort = self.linker.nest(sort_and_cut, digits=lambda builder: WORD(self.key.dtype.itemsize))

    def _at(self, builder: ir.IRBuilder, offset: int) -> ir.Value:
        return builder.add(self.get(builder, "workspace"), WORD(OFFERS_BYTES + offset))

    def _state(self, builder: ir.IRBuilder, name: str) -> ir.Value:
        return read(builder, self._at(builder, getattr(SortState.offsets(), name)), WORD)

    def _set(self, builder: ir.IRBuilder, **values: ir.Value) -> None:
        for name, value in values.items():
            write(builder, self._at(builder, getattr(SortState.offsets(), name)), value)

    def _entry(self, builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
        return advanced(builder, self._state(builder, "entries"), number, 2 * WORD_BYTES)

    def reset_totals(self, builder: ir.IRBuilder, *, stage: Stage | None) -> None:
        k, entries = self.k(builder), self._at(builder, STATE_BYTES + WORD_BYTES * DIGITS)
        most, piece = builder.mul(k, WORD(2)), self.in_table(builder, KERNEL.piece)
        most = builder.select(builder.icmp_signed("<", most, piece), most, piece)
        spare = advanced(builder, builder.add(entries, WORD(OFFERS_BYTES)), most, 2 * WORD_BYTES)
        self._set(builder, k=k, count=WORD(0), entries=entries, spare=spare)
        self.put(builder, self.key_type(self.limits.min), "bar")

    def offer(self, builder: ir.IRBuilder, key: ir.Value, position: ir.Value) -> None:
        count = self._state(builder, "count")
        for word, value in enumerate((key, position)):
            write(builder, advanced(builder, self._entry(builder, count), word, WORD_BYTES), builder.sext(value, WORD))
        self._set(builder, count=builder.add(count, WORD(1)))

    def after_offers(self, builder: ir.IRBuilder) -> None:
        is_full = builder.icmp_signed(">=", self._state(builder, "count"), builder.mul(self.k(builder), WORD(2)))
        with builder.if_then(is_full, likely=False):
            self.raise_bar(builder, builder.trunc(self._sort(builder, self._at(builder, 0)), self.key_type))

    def store_row(self, builder: ir.IRBuilder) -> None:
        self._sort(builder, self._at(builder, 0))
        with counting(builder, self.k(builder)) as number:
            exists = builder.icmp_signed("<", number, self._state(builder, "count"))
            position = read(builder, builder.add(self._entry(builder, number), WORD(WORD_BYTES)), WORD)
            position = builder.select(exists, builder.trunc(position, LANE), LANE(NO_POSITION))
            write(builder, advanced(builder, self.target(builder), number, I32.itemsize), position)
