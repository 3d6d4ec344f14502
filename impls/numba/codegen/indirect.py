"""Loads and stores at places that a program computes, or only where it says so."""

from collections.abc import Callable
from dataclasses import replace

from llvmlite import ir

from dispatch.impls.numba.codegen.hooks import WORD, declared, least, variable
from dispatch.impls.numba.codegen.memory import Access, advanced, either, first_lanes, masked_load, write
from dispatch.impls.numba.codegen.vectors import LANE, any_lane, constant, shuffle, splat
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
    """What picks lanes from two vectors of integers by number, if the processor has that for this width."""
    builder, size, has = access.builder, access.dtype.itemsize, features()
    bits = 8 * size * access.groups
    if "avx512bw" in has and bits in (128, 256, 512) and (size > 1 or "avx512vbmi" in has):
        name = f"llvm.x86.avx512.vpermi2var.{ {1: 'qi', 2: 'hi', 4: 'd', 8: 'q'}[size] }.{bits}"
        return lambda low, high, picks: declared(builder, name, low.type, low, picks, high)

    def by_halves(low: ir.Value, high: ir.Value, picks: ir.Value) -> ir.Value:
        low, high = (declared(builder, "llvm.x86.avx2.permd", half.type, half, picks) for half in (low, high))
        return builder.select(builder.icmp_signed(">", picks, constant(LANE, [7] * 8)), high, low)

    return by_halves if "avx2" in has and (size, bits) == (4, 256) else None


def gather(access: Access, offsets: ir.Value | None, valid: ir.Value | None) -> ir.Value:
    """`offsets` is None where all lanes have the same one, and `access` has been moved by it."""
    builder, lanes = access.builder, access.groups

    def one_by_one() -> ir.Value:
        return access.as_value(access.from_scalars(_addresses(access, offsets, valid)))

    if offsets is None:
        if valid is None:
            return access.load()
        if access.can_mask():
            return access.as_value(masked_load(builder, access.address, access.kind, _existing(access, valid)))
        return either(builder, _all_lanes(builder, valid), access.load, one_by_one)
    is_plain = valid is None and access.mode == FIXED and access.period == 1 and offsets.type.element == LANE
    if not is_plain or (permute := _permuter(access)) is None:
        return one_by_one()
    # In a resized row the offsets rise slowly, so that two vectors from the first hold all that the lanes want.
    picks = builder.sub(offsets, shuffle(builder, offsets, [0] * lanes))
    if access.count is None:
        last = shuffle(builder, picks, [lanes - 1] * lanes)
    else:
        final = builder.sub(least(builder, access.count, WORD(lanes)), WORD(1))
        last = splat(builder, builder.extract_element(picks, final), lanes)
        picks = builder.select(first_lanes(builder, access.count, lanes), picks, last)
    ordered = builder.icmp_unsigned("<=", picks, last)
    near = builder.and_(ordered, builder.icmp_unsigned("<", last, constant(LANE, [2 * lanes] * lanes)))

    def from_two_vectors() -> ir.Value:
        word = ir.IntType(8 * access.dtype.itemsize)
        wanted = builder.icmp_signed("<=", constant(LANE, range(2 * lanes)), splat(builder, last, 2 * lanes))
        both = masked_load(builder, moved(access, offsets).address, ir.VectorType(word, 2 * lanes), wanted)
        halves = [shuffle(builder, both, range(start, start + lanes)) for start in (0, lanes)]
        numbers = (builder.trunc if word.width < 32 else builder.zext)(picks, ir.VectorType(word, lanes))
        return access.as_value(builder.bitcast(permute(halves[0], halves[1], numbers), access.kind))

    return either(builder, _all_lanes(builder, near), from_two_vectors, one_by_one)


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
