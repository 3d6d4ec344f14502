"""The bodies of a kernel that selects the best keys of each row.

Vectors of keys are compared with a bar, below which no key can be among the best. The few that pass are offered one by
one, and raise the bar.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import I32
from dispatch.core.table import WORD_BYTES
from dispatch.impls.ir.expr import Expr, at_least, at_most, const
from dispatch.impls.ir.program import NO_POSITION, Program, Stage
from dispatch.impls.numba.codegen import memory
from dispatch.impls.numba.codegen.emitter import KERNEL
from dispatch.impls.numba.codegen.hooks import WORD, counting, declared, entry, hook, least, lesser, poke, reader
from dispatch.impls.numba.codegen.linker import body
from dispatch.impls.numba.codegen.memory import advanced, read, write
from dispatch.impls.numba.codegen.rows import RowEmitter
from dispatch.impls.numba.codegen.vectors import BIT, LANE, Evaluator, any_lane, element_type, in_step, shuffle, splat
from dispatch.impls.numba.internals import inline
from dispatch.impls.numba.planning.arrange import DIGITS, OFFERS_BYTES, Variant
from dispatch.impls.numba.tables import SortState

offer, above = body("offer"), body("above")
leading_zeros = hook(lambda builder, word: declared(builder, "llvm.ctlz.i64", WORD, word, BIT(0)))
digit_of = hook(lambda builder, word, shift: builder.and_(builder.lshr(word, shift), WORD(DIGITS - 1)))
trailing_zeros = hook(lambda builder, word: declared(builder, "llvm.cttz.i64", WORD, word, BIT(1)))
sort_state, STATE_BYTES = reader(SortState), SortState.nbytes()


def each_passed(frame: Any, passed: int) -> int:
    while passed != 0:
        offer(frame, trailing_zeros(passed))
        passed &= passed - 1
    return 0


@inline
def _range_of(state: Any) -> tuple[int, int]:
    """The lowest key, and the bits that the distances from it have."""
    low = high = entry(state.entries, 0)
    for n in range(state.count):
        low, high = min(low, entry(state.entries, 2 * n)), max(high, entry(state.entries, 2 * n))
    return low, 64 - leading_zeros(high - low)


@inline
def _count_digits(state: Any, counts: int, low: int, shift: int) -> None:
    for value in range(DIGITS):
        poke(counts, value, 0)
    for n in range(state.count):
        value = digit_of(entry(state.entries, 2 * n) - low, shift)
        poke(counts, value, entry(counts, value) + 1)


def cut(frame: Any, address: int, exactly: int) -> int:
    """Drop entries that k others beat, and give the bar for new ones. With `exactly`, sort them and leave k at most.

    As a rule the leading digit of the keys tells enough of them apart. Equal keys stay in the order of the row.
    """
    state, counts = sort_state(address), address + STATE_BYTES
    entries, count, k = state.entries, state.count, state.k
    low, bits = _range_of(state)
    if count > k:
        shift, value, better = max(bits - 8, 0), DIGITS, 0
        _count_digits(state, counts, low, shift)
        while better < k:
            value -= 1
            better += entry(counts, value)
        bar, kept = low + (value << shift), 0
        for n in range(count):
            key = entry(entries, 2 * n)
            poke(entries, 2 * kept, key)
            poke(entries, 2 * kept + 1, entry(entries, 2 * n + 1))
            kept += key >= bar
        state.count = count = kept
        if not exactly and 2 * kept <= 3 * k:
            return bar
        low, bits = _range_of(state)
    # A radix sort, the largest first.
    for shift in range(0, bits, 8):
        _count_digits(state, counts, low, shift)
        start, source, target = count, state.entries, state.spare
        for value in range(DIGITS):
            start -= entry(counts, value)
            poke(counts, value, start)
        for n in range(count):
            key = entry(source, 2 * n)
            value = digit_of(key - low, shift)
            place = entry(counts, value)
            poke(counts, value, place + 1)
            poke(target, 2 * place, key)
            poke(target, 2 * place + 1, entry(source, 2 * n + 1))
        state.entries, state.spare = target, source
    state.count = lesser(count, k)
    return above(frame, entry(state.entries, 2 * (state.count - 1)))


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

    def above(self, builder: ir.IRBuilder, worst: ir.Value) -> ir.Value:
        """The bar for the worst key that is kept. An equal one loses, as it comes later in the row."""
        is_top = builder.icmp_signed("==", worst, worst.type(self.limits.max))
        return builder.select(is_top, worst, builder.add(worst, worst.type(1)))

    def first_bar(self, builder: ir.IRBuilder, keys: Sequence[ir.Value]) -> ir.Value | None:
        """One that at least k of these keys pass, if that is cheap to find."""
        return None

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
        keys, lowest = in_step(evaluators, self.key), self.key_type(self.limits.min)

        def passed() -> list[ir.Value]:
            bar = splat(builder, self.get(builder, "bar", kind=self.key_type), lanes)
            masks = [builder.icmp_signed(">=", own, bar) for own in keys]
            return masks if count is None else [builder.and_(masks[0], memory.first_lanes(builder, count, lanes))]

        with builder.if_then(any_lane(builder, reduce(builder.or_, passed())), likely=False):
            if count is None:
                with builder.if_then(builder.icmp_signed("==", self.get(builder, "bar", kind=self.key_type), lowest)):
                    self.put(builder, self.first_bar(builder, keys) or lowest, "bar")
            words = [builder.zext(builder.bitcast(mask, ir.IntType(lanes)), WORD) for mask in passed()]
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
        self.put(builder, unused := self._unused(builder), "filled")
        ends = (evaluate(const(end, self.key.dtype)) for end in (self.limits.max, self.limits.min))
        self.put(builder, builder.select(memory.first_lanes(builder, unused, evaluate.lanes), *ends), "best", 0)
        self.put(builder, evaluate(const(NO_POSITION, I32)), "best", 1)
        self.put(builder, self.key_type(self.limits.min), "bar")

    def _of(self, builder: ir.IRBuilder, formula: Callable[..., Expr], *keys: ir.Value) -> ir.Value:
        return Evaluator(builder, keys[0].type.count).of(formula, self.key.dtype, *keys)

    def first_bar(self, builder: ir.IRBuilder, keys: Sequence[ir.Value]) -> ir.Value | None:
        """The least of the largest keys of k groups or more."""
        if self.variant.places > self.lanes:
            return None
        value = reduce(partial(self._of, builder, at_least), keys)
        while (size := value.type.count) > 1:
            halves = (shuffle(builder, value, range(start, start + size // 2)) for start in (0, size // 2))
            value = self._of(builder, at_least if size > self.variant.places else at_most, *halves)
        return builder.extract_element(value, LANE(0))

    def offer(self, builder: ir.IRBuilder, key: ir.Value, position: ir.Value) -> None:
        places, best, filled = self.variant.places, self._best(builder), self.get(builder, "filled")
        new = [splat(builder, value, places) for value in (key, position)]
        top = Evaluator(builder, places)(const(self.limits.max, self.key.dtype))
        keys, positions = (
            shuffle(builder, own, [places, *range(places - 1)], first)
            for own, first in zip(best, (top, new[1]), strict=True)
        )
        self.put(builder, more := builder.add(filled, WORD(1)), "filled")
        # Whether each entry, and the one before it, stays ahead of the new one. An empty lane has the lowest key too.
        stays, follows = (
            builder.and_(builder.icmp_signed(">=", own, new[0]), memory.first_lanes(builder, count, places))
            for own, count in ((best[0], filled), (keys, more))
        )
        self.put(
            builder, self._of(builder, lambda a, b, c: at_least(a, at_most(b, c)), best[0], keys, new[0]), "best", 0
        )
        self.put(builder, builder.select(stays, best[1], builder.select(follows, new[1], positions)), "best", 1)

    def after_offers(self, builder: ir.IRBuilder) -> None:
        places = self.variant.places
        with builder.if_then(builder.icmp_signed(">=", self.get(builder, "filled"), WORD(places))):
            self.put(builder, WORD(places), "filled")
            self.put(
                builder, self.above(builder, builder.extract_element(self._best(builder)[0], LANE(places - 1))), "bar"
            )

    def store_row(self, builder: ir.IRBuilder) -> None:
        unused, places = self._unused(builder), self.variant.places
        used = builder.not_(memory.first_lanes(builder, unused, places))
        start = advanced(builder, self.target(builder), unused, -I32.itemsize)
        memory.masked_store(builder, start, self._best(builder)[1], used)


class Sorting(Selecting):
    """For a large k. Entries are appended, and cut whenever there are twice as many."""

    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        self._cut = self.linker.nest(cut, above=self.above)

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
        most = least(builder, builder.mul(k, WORD(2)), self.in_table(builder, KERNEL.piece))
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
            self.put(builder, builder.trunc(self._cut(builder, self._at(builder, 0), WORD(0)), self.key_type), "bar")

    def store_row(self, builder: ir.IRBuilder) -> None:
        self._cut(builder, self._at(builder, 0), WORD(1))
        with counting(builder, self.k(builder)) as number:
            exists = builder.icmp_signed("<", number, self._state(builder, "count"))
            position = read(builder, builder.add(self._entry(builder, number), WORD(WORD_BYTES)), WORD)
            position = builder.select(exists, builder.trunc(position, LANE), LANE(NO_POSITION))
            write(builder, advanced(builder, self.target(builder), number, I32.itemsize), position)
