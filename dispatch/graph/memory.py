"""Laying out intermediates in an arena, where those that are never needed at the same time share bytes."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec import Struct

#: A cache line, and a multiple of the widest access of a device.
ALIGNMENT = 64
#: Neighbours in time are looked up in stretches of this many steps.
STRETCH = 32
#: With more neighbours than this in one stretch, a block goes on top of them. Looking for gaps would be quadratic.
MOST_NEIGHBOURS = 256


class Block(Struct):
    nbytes: int
    #: The first and the last step that need it.
    first: int
    last: int
    offset: int = 0


class Arenas(Struct):
    #: The bytes of each, by its place and its number there. A device limits the size of one.
    sizes: dict[tuple[str, int], int]
    #: For each intermediate, its arena and the byte at which it starts.
    homes: dict[Hashable, tuple[tuple[str, int], int]]
    #: For each step, the bytes that are needed while it runs.
    alive: Sequence[int]


def _within_one(offset: int, nbytes: int, capacity: int) -> int:
    """The first offset from here on at which the block does not span two arenas."""
    return offset if offset % capacity + nbytes <= capacity else offset + -offset % capacity


def _lay_out(blocks: Sequence[Block], capacity: int) -> int:
    """Put each in turn into the tightest gap among those that it meets. Gives the end of the highest."""
    placed: dict[int, list[Block]] = {}
    tops: dict[int, int] = {}
    for block in blocks:
        stretches = range(block.first // STRETCH, block.last // STRETCH + 1)
        near = [placed.setdefault(n, []) for n in stretches]
        best, end = (math.inf, 0), 0
        if max(map(len, near)) > MOST_NEIGHBOURS:
            end = max([tops.get(n, 0) for n in stretches])
        else:
            met = {(b.offset, b.nbytes) for own in near for b in own if b.first <= block.last and block.first <= b.last}
            for offset, nbytes in sorted(met):
                start = _within_one(end, block.nbytes, capacity)
                if block.nbytes <= offset - start < best[0]:
                    best = offset - start, start
                end = max(end, offset + nbytes)
        block.offset = best[1] if best[0] < math.inf else _within_one(end, block.nbytes, capacity)
        for n, own in zip(stretches, near, strict=True):
            own.append(block)
            tops[n] = max(tops.get(n, 0), block.offset + block.nbytes)
    return max(tops.values(), default=0)


def _alive(blocks: Sequence[Block], steps: int) -> list[int]:
    changes = [0] * (steps + 1)
    for block in blocks:
        changes[block.first] += block.nbytes
        changes[block.last + 1] -= block.nbytes
    return [*itertools.accumulate(changes[:-1])]


def pack(blocks: Sequence[Block], steps: int, capacity: int) -> None:
    """The largest first is mostly as tight as can be. Where it is not, other orders are tried."""
    alive = _alive(blocks, steps)
    orders: list[Callable[[Block], tuple[int, ...]]] = [
        lambda block: (-block.nbytes, block.first),
        lambda block: (-max(alive[block.first], alive[block.last]), -block.nbytes, block.first),
        lambda block: (block.first - block.last, -block.nbytes),
        lambda block: (block.first, -block.nbytes),
        lambda block: (-block.last, -block.nbytes),
    ]
    found = []
    for order in orders:
        found.append((_lay_out(sorted(blocks, key=order), capacity), [block.offset for block in blocks]))
        if found[-1][0] <= 1.02 * max(alive, default=0):
            break
    for block, offset in zip(blocks, min(found)[1], strict=True):
        block.offset = offset


def arenas_of(blocks: Mapping[tuple[Hashable, str], Block], steps: int, capacity: Callable[[str], int]) -> Arenas:
    """The key of a block ends with its place. `capacity` gives the largest arena that a place can have."""
    arenas = Arenas({}, {}, ())
    for block in blocks.values():
        block.nbytes += -block.nbytes % ALIGNMENT
    for place in dict.fromkeys([key[1] for key in blocks]):
        own = {key: block for key, block in blocks.items() if key[1] == place}
        most = max(capacity(place) // ALIGNMENT * ALIGNMENT, *[block.nbytes for block in own.values()])
        pack([*own.values()], steps, most)
        for key, block in own.items():
            number, offset = divmod(block.offset, most)
            arenas.homes[key] = (place, number), offset
            arenas.sizes[place, number] = max(arenas.sizes.get((place, number), 0), offset + block.nbytes)
    arenas.alive = _alive([*blocks.values()], steps)
    return arenas
