"""Vector loads and stores, for each way in which a tensor can lie along the lanes.

A vector holds `groups` steps along one axis. Where the innermost axis is short, each step takes all `period` of its
elements, so that three channels or a block of four still fill a register.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import BOOL
from dispatch.impls.numba.codegen.hooks import WORD, declared
from dispatch.impls.numba.codegen.vectors import LANE, constant, element_type, join, mangled, shuffle, splat
from dispatch.impls.numba.internals import features
from dispatch.impls.numba.planning.arrange import CHUNKS, DENSE, FIXED, MIRRORED, PLANES, REVERSED

#: Streaming stores need this alignment, which is also all that NumPy's own allocations have.
STREAM_ALIGNMENT = 16


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, align: int = 1) -> ir.Instruction:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def advanced(builder: ir.IRBuilder, address: ir.Value, steps: ir.Value | int, stride: ir.Value | int) -> ir.Value:
    steps, stride = (WORD(n) if isinstance(n, int) else n for n in (steps, stride))
    return builder.add(address, builder.mul(steps, stride))


def prefetch(builder: ir.IRBuilder, address: ir.Value, locality: int = 3) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    declared(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, LANE(0), LANE(locality), LANE(1))


def first_lanes(builder: ir.IRBuilder, count: ir.Value, groups: int, period: int = 1) -> ir.Value:
    """The mask of the first `count` groups."""
    numbers = constant(LANE, [lane // period for lane in range(groups * period)])
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, LANE), groups * period))


def masked_load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, mask: ir.Value) -> ir.Value:
    """The other lanes are zero, and their memory need not exist."""
    pointer, zeros = builder.inttoptr(address, kind.as_pointer()), ir.Constant(kind, None)
    return declared(builder, f"llvm.masked.load.{mangled(kind)}.p0", kind, pointer, LANE(1), mask, zeros)


def masked_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, mask: ir.Value) -> None:
    pointer = builder.inttoptr(address, value.type.as_pointer())
    declared(builder, f"llvm.masked.store.{mangled(value.type)}.p0", ir.VoidType(), value, pointer, LANE(1), mask)


def either(builder: ir.IRBuilder, condition: ir.Value, *ways: Callable[[], ir.Value]) -> ir.Value:
    """The first way if the condition holds, as it mostly does, and else the second."""
    incoming = []
    with builder.if_else(condition, likely=True) as branches:
        for way, branch in zip(ways, branches, strict=True):
            with branch:
                incoming.append((way(), builder.block))
    merged = builder.phi(incoming[0][0].type)
    for value, block in incoming:
        merged.add_incoming(value, block)
    return merged


def transposed(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """A square of vectors, flipped over its diagonal: each round swaps one bit of the row's number and the lane's."""
    size, bit, rows = len(rows), 1, list(rows)
    while bit < size:
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for row in (row for row in range(size) if not row & bit):
            a, b = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = shuffle(builder, a, low, b), shuffle(builder, a, high, b)
        bit *= 2
    return rows


@dataclass
class Access:
    """One vector's worth of a tensor."""

    builder: ir.IRBuilder
    dtype: np.dtype
    mode: str
    address: ir.Value
    #: The bytes from one group to the next, and from one lane of a group to the next.
    stride: ir.Value
    lane_stride: ir.Value
    groups: int
    period: int = 1
    #: How many of the groups exist, if perhaps not all. The others are neither read nor written.
    count: ir.Value | None = None
    #: Whether a `count` is known to be short of the groups.
    short: bool = False

    @property
    def kind(self) -> ir.VectorType:
        return self._vector(self.groups * self.period)

    def _vector(self, lanes: int) -> ir.VectorType:
        return ir.VectorType(element_type(self.dtype, in_memory=True), lanes)

    def _group_address(self, group: int, partial: bool) -> ir.Value:
        """A missing group stands on the last one that exists."""
        builder, step = self.builder, WORD(group)
        if partial and group:
            step = builder.select(builder.icmp_signed("<", step, self.count), step, builder.sub(self.count, WORD(1)))
        return advanced(builder, self.address, step, self.stride)

    def lane_addresses(self, partial: bool) -> list[ir.Value]:
        starts = [self._group_address(group, partial) for group in range(self.groups)]
        return [
            advanced(self.builder, start, lane, self.lane_stride) for start in starts for lane in range(self.period)
        ]

    def can_mask(self) -> bool:
        return self.mode in (DENSE, REVERSED) and ("avx512bw" if self.dtype.itemsize < 4 else "avx") in features()

    def _mask(self) -> ir.Value:
        return first_lanes(self.builder, self.count, self.groups, self.period)

    def masked(self, mask: ir.Value | None) -> ir.Value:
        """The lanes of a dense or reversed vector that `mask` has, or all."""
        builder, lanes = self.builder, self.kind.count
        order = range(lanes)[:: -1 if self.mode == REVERSED else 1]
        start = advanced(builder, self.address, -order[0], self.dtype.itemsize)
        if mask is None:
            return shuffle(builder, read(builder, start, self.kind), order)
        return shuffle(builder, masked_load(builder, start, self.kind, shuffle(builder, mask, order)), order)

    def from_scalars(self, addresses: list[ir.Value]) -> ir.Value:
        value = ir.Constant(self._vector(len(addresses)), ir.Undefined)
        for lane, address in enumerate(addresses):
            value = self.builder.insert_element(value, read(self.builder, address, self.kind.element), LANE(lane))
        return value

    def _load(self, partial: bool) -> ir.Value:
        builder, groups, period = self.builder, self.groups, self.period
        if partial and self.can_mask():
            return self.masked(self._mask())
        if not partial and self.mode in (DENSE, REVERSED):
            return self.masked(None)
        if self.mode == MIRRORED:
            start = advanced(builder, self.address, 1 - period, self.dtype.itemsize)
            forwards = replace(self, mode=DENSE, address=start, lane_stride=WORD(self.dtype.itemsize))._load(partial)
            return shuffle(builder, forwards, [n + period - 1 - 2 * (n % period) for n in range(groups * period)])
        if self.mode == CHUNKS:
            return join(
                builder, [read(builder, self._group_address(g, partial), self._vector(period)) for g in range(groups)]
            )
        plane = Access(builder, self.dtype, DENSE, self.address, self.stride, WORD(0), groups, 1, self.count)
        if self.mode != PLANES or (partial and not plane.can_mask()):
            return self.from_scalars(self.lane_addresses(partial))
        starts = [advanced(builder, self.address, lane, self.lane_stride) for lane in range(period)]
        planes = join(builder, [replace(plane, address=start)._load(partial) for start in starts])
        return shuffle(builder, planes, [lane % period * groups + lane // period for lane in range(groups * period)])

    def _is_whole(self) -> ir.Value:
        return self.builder.icmp_signed(">=", self.count, WORD(self.groups))

    def as_value(self, raw: ir.Value) -> ir.Value:
        return self.builder.icmp_unsigned("!=", raw, ir.Constant(raw.type, None)) if self.dtype == BOOL else raw

    def load(self) -> ir.Value:
        builder = self.builder
        if self.mode == FIXED:
            lanes = [advanced(builder, self.address, lane, self.lane_stride) for lane in range(self.period)]
            return self.as_value(splat(builder, self.from_scalars(lanes), self.kind.count))
        if self.count is None or self.short:
            return self.as_value(self._load(self.count is not None))
        return self.as_value(either(builder, self._is_whole(), lambda: self._load(False), lambda: self._load(True)))

    def _store(self, value: ir.Value, partial: bool) -> None:
        builder, groups, period = self.builder, self.groups, self.period
        if partial and self.mode == DENSE and self.can_mask():
            masked_store(builder, self.address, value, self._mask())
        elif self.mode == DENSE and not partial:
            write(builder, self.address, value)
        elif self.mode == PLANES and not partial:
            for lane in range(period):
                plane = shuffle(builder, value, range(lane, groups * period, period))
                write(builder, advanced(builder, self.address, lane, self.lane_stride), plane)
        # Backwards, so that the last group that exists overwrites the missing ones that stand on it.
        elif self.mode == CHUNKS:
            for group in reversed(range(groups)):
                chunk = shuffle(builder, value, range(group * period, (group + 1) * period))
                write(builder, self._group_address(group, partial), chunk)
        else:
            for lane, address in reversed(list(enumerate(self.lane_addresses(partial)))):
                write(builder, address, builder.extract_element(value, LANE(lane)))

    def as_stored(self, value: ir.Value) -> ir.Value:
        return self.builder.zext(value, self.kind) if self.dtype == BOOL else value

    def store(self, value: ir.Value) -> None:
        value = self.as_stored(value)
        if self.count is None or self.short:
            self._store(value, self.count is not None)
            return
        with self.builder.if_else(self._is_whole(), likely=True) as branches:
            for partial, branch in enumerate(branches):
                with branch:
                    self._store(value, bool(partial))


def store_all(accesses: Sequence[Access], values: Sequence[ir.Value], streams: ir.Value | None) -> None:
    """Store vectors that follow each other. `streams` says whether to bypass the cache where that is possible."""
    first, builder = accesses[0], accesses[0].builder
    if streams is None or first.count is not None or first.kind.count * first.dtype.itemsize % STREAM_ALIGNMENT:
        for access, value in zip(accesses, values, strict=True):
            access.store(value)
        return
    aligned = builder.icmp_unsigned("==", builder.and_(first.address, WORD(STREAM_ALIGNMENT - 1)), WORD(0))
    with builder.if_else(builder.and_(streams, aligned)) as (bypass, usual):
        with bypass:
            for access, value in zip(accesses, values, strict=True):
                instruction = write(builder, access.address, access.as_stored(value), STREAM_ALIGNMENT)
                instruction.set_metadata("nontemporal", builder.module.add_metadata([LANE(1)]))
        with usual:
            store_all(accesses, values, None)
