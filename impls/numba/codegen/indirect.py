"""Loads and stores at places that a program computes, or only where it says so."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from llvmlite import ir

from dispatch.impls.numba.codegen.hooks import WORD, declared, least, variable
from dispatch.impls.numba.codegen.memory import Access, advanced, either, first_lanes, masked_load, write
from dispatch.impls.numba.codegen.vectors import BIT, LANE, any_lane, constant, mangled, splat
from dispatch.impls.numba.internals import features
from dispatch.impls.numba.planning.arrange import FIXED


def moved(access: Access, offsets: ir.Value) -> Access:
    """By an offset that is the same in every lane."""
    offset = access.builder.sext(access.builder.extract_element(offsets, LANE(0)), WORD)
    return replace(access, address=advanced(access.builder, access.address, offset, access.dtype.itemsize))


def _all_lanes(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return builder.not_(any_lane(builder, builder.not_(mask)))


def _existing(access: Access, valid: ir.Value) -> ir.Value:
    if access.count is None:
        return valid
    return access.builder.and_(valid, first_lanes(access.builder, access.count, access.groups, access.period))


def _addresses(access: Access, offsets: ir.Value | None, valid: ir.Value | None) -> list[ir.Value]:
    """One for each lane. A lane that is not valid gets that of a zero on the stack."""
    builder, addresses = access.builder, access.lane_addresses(access.count is not None)
    if offsets is not None:
        moves = [builder.sext(builder.extract_element(offsets, LANE(lane)), WORD) for lane in range(len(addresses))]
        addresses = [advanced(builder, *each, access.dtype.itemsize) for each in zip(addresses, moves, strict=True)]
    if valid is None:
        return addresses
    spare = builder.ptrtoint(variable(builder, WORD(0)), WORD)
    return [builder.select(builder.extract_element(valid, LANE(n)), own, spare) for n, own in enumerate(addresses)]


def _permuter(access: Access) -> Callable[[ir.Value, ir.Value, ir.Value], ir.Value] | None:
    """What picks lanes from two vectors of integers by numbers' low bits, if the processor has it for this width."""
    builder, size, has = access.builder, access.dtype.itemsize, features()
    bits = 8 * size * access.groups
    if "avx512bw" in has and bits in (128, 256, 512) and (size > 1 or "avx512vbmi" in has):
        name = f"llvm.x86.avx512.vpermi2var.{ {1: 'qi', 2: 'hi', 4: 'd', 8: 'q'}[size] }.{bits}"
        return lambda low, high, picks: declared(builder, name, low.type, low, picks, high)

    def by_halves(low: ir.Value, high: ir.Value, picks: ir.Value) -> ir.Value:
        low, high = (declared(builder, "llvm.x86.avx2.permd", half.type, half, picks) for half in (low, high))
        return builder.select(
            builder.trunc(builder.lshr(picks, constant(LANE, [3] * 8)), ir.VectorType(BIT, 8)), high, low
        )

    return by_halves if "avx2" in has and (size, bits) == (4, 256) else None


def _one_by_one(access: Access, offsets: ir.Value | None, valid: ir.Value | None = None) -> ir.Value:
    return access.as_value(access.from_scalars(_addresses(access, offsets, valid)))


def _picked(access: Access, offsets: ir.Value, low: ir.Value, high: ir.Value, pairs: Sequence[int]) -> ir.Value:
    """Where the offsets lie from `low` to `high`, load that stretch as vectors, and pick the lanes from those.

    `pairs` are the numbers of pairs of vectors to try, the fewest first.
    """
    builder, lanes, permute = access.builder, access.groups, _permuter(access)
    if not pairs or permute is None or access.mode != FIXED or access.period > 1 or offsets.type.element != LANE:
        return _one_by_one(access, offsets)
    low, span, reach = splat(builder, low, lanes), splat(builder, builder.sub(high, low), lanes), 2 * lanes * pairs[0]
    picks = builder.sub(offsets, low)
    near = builder.and_(
        builder.icmp_unsigned("<=", picks, span), builder.icmp_unsigned("<", span, constant(LANE, [reach] * lanes))
    )

    def from_vectors() -> ir.Value:
        word, start, value = ir.IntType(8 * access.dtype.itemsize), moved(access, low).address, None
        numbers = (builder.trunc if word.width < 32 else builder.zext)(picks, ir.VectorType(word, lanes))
        for first in range(0, reach, 2 * lanes):
            halves = [
                masked_load(
                    builder,
                    advanced(builder, start, at, access.dtype.itemsize),
                    numbers.type,
                    builder.icmp_signed("<=", constant(LANE, range(at, at + lanes)), span),
                )
                for at in (first, first + lanes)
            ]
            own = permute(halves[0], halves[1], numbers)
            is_here = builder.icmp_signed(">=", picks, constant(LANE, [first] * lanes))
            value = builder.select(is_here, own, value) if first else own
        return access.as_value(builder.bitcast(value, access.kind))

    low_lane = builder.extract_element(low, LANE(0))
    return either(
        builder, _all_lanes(builder, near), from_vectors, lambda: _picked(access, offsets, low_lane, high, pairs[1:])
    )


def _without_missing_lanes(access: Access, offsets: ir.Value) -> ir.Value:
    """They take the offset of the last lane that exists."""
    builder, lanes = access.builder, offsets.type.count
    if access.count is None or access.period > 1:
        return offsets
    last = builder.extract_element(offsets, builder.sub(least(builder, access.count, WORD(lanes)), WORD(1)))
    return builder.select(first_lanes(builder, access.count, lanes), offsets, splat(builder, last, lanes))


def gather(access: Access, offsets: ir.Value | None, valid: ir.Value | None) -> ir.Value:
    """`offsets` is None where all lanes have the same one, and `access` has been moved by it."""
    builder = access.builder
    if valid is None:
        if offsets is None:
            return access.load()
        # A cheap guess, which is right for offsets that rise slowly.
        offsets = _without_missing_lanes(access, offsets)
        low, high = (builder.extract_element(offsets, LANE(lane)) for lane in (0, offsets.type.count - 1))
        return _picked(access, offsets, low, high, (1,))
    if offsets is not None:
        return _one_by_one(access, offsets, valid)
    if access.can_mask():
        return access.as_value(access.masked(_existing(access, valid)))
    return either(builder, _all_lanes(builder, valid), access.load, lambda: _one_by_one(access, None, valid))


def gather_near(access: Access, offsets: ir.Value) -> ir.Value:
    """For offsets that a loop does not change, so that it pays to look at them closely."""
    builder, offsets = access.builder, _without_missing_lanes(access, offsets)
    low, high = (
        declared(builder, f"llvm.vector.reduce.{end}.{mangled(offsets.type)}", offsets.type.element, offsets)
        for end in ("smin", "smax")
    )
    return _picked(access, offsets, low, high, (1, 2))


def scatter(access: Access, value: ir.Value, offsets: ir.Value | None, valid: ir.Value) -> None:
    """Of lanes with the same place, the last wins. Without `offsets`, all lanes are valid or none is."""
    builder = access.builder
    if offsets is None and access.mode != FIXED:
        with builder.if_then(builder.extract_element(valid, LANE(0)), likely=True):
            access.store(value)
        return
    stored = access.as_stored(value)
    for lane, address in enumerate(_addresses(access, offsets, _existing(access, valid))):
        write(builder, address, builder.extract_element(stored, LANE(lane)))
