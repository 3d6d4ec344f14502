"""How a launch runs on a device: the vector width, and how work-items and groups divide the rows."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import HOST, Shape, TensorDesc
from dispatch.core.device import DeviceFacts
from dispatch.impls.lowering.lowered import Launch
from dispatch.impls.lowering.views import Axis, Nest, View, volume
from dispatch.impls.opencl.planning import sizes

# How a tensor lies along the lanes of a vector.
DENSE = "dense"  # contiguous and aligned
FIXED = "fixed"  # the same in every lane
STRIDED = "strided"
TRANSPOSED = "transposed"  # contiguous and aligned along the axis of a work-item's DEPTH
NUMBER = "number"  # one value from the host, or a size, passed as an argument

VECTOR_BYTES = 16
#: The vectors that a work-item has in flight, which is what hides the memory's latency.
DEPTH = 4
#: The work-items that keep one compute unit of a GPU busy.
BUSY_ITEMS = 1024
#: The entries of a selection that a work-item has while its team can still grow.
MOST_ENTRIES = 4
#: The smallest team that finds the first bar of a selection by counting. A smaller one sorts sooner.
COUNTING_TEAM = 32
#: The operations for an element beyond which a map is not bound by the memory.
COSTLY = 70
#: In a stacked map, the elements that a work-item gathers at a time, and the most vectors that it takes in all.
GATHERED, MOST_STACKED = 16, 16
#: Every device takes this many bytes of kernel arguments.
ARGUMENT_BYTES = 1024


class Gpu(NamedTuple):
    """The lowering's target, for one variant on one device."""

    facts: DeviceFacts
    #: The largest work-group to use.
    group: int
    splits: bool
    hoists: bool = False
    keeps_order: bool = False

    @property
    def fp64(self) -> bool:
        return self.facts.fp64

    def fuses(self, shape: Shape, reduced: Collection[int], lead: View, stores_elements: bool) -> bool:
        return not self.splits

    def walks_whole(self, nest: Nest) -> bool:
        return not self.splits

    def piece_length(self, nest: Nest) -> int:
        """Enough pieces to fill the device twice, of whole trips, and no more: each is a partial value to merge."""
        across = min(power_above(-(-nest.kept[-1].size // 4)), 32) if nest.across_rows and nest.kept else 0
        groups = -(-nest.rows // (4 * across)) if across else nest.rows
        trip = max(self.group * DEPTH // across, 8) if across else self.group * DEPTH * 8
        pieces = max(2 * self.facts.units * BUSY_ITEMS // (self.group * groups), 1)
        return min(-(-nest.length // (pieces * trip)) * trip, nest.length)


class Factor(Struct, frozen=True):
    """How a matrix tile fetches one of its factors."""

    slot: int
    #: Whether neighbours fetch along the inner index, and how many elements each takes at once.
    along: bool
    width: int
    #: Whether it is an image with padding.
    guarded: bool


class Tile(Struct, frozen=True):
    """The macros of tile.cl."""

    side: int
    item: int
    step: int
    column_axes: int
    row_axes: int
    a: Factor
    b: Factor


class Flash(Struct, frozen=True):
    """The macros of attention.cl and query.cl."""

    down: int
    across: int
    own_rows: int
    own_keys: int
    chunk: int
    run: int
    slices: int
    #: The elements of q, k and v that are fetched at once.
    widths: tuple[int, ...] = ()
    causal: bool = False
    is_long: bool = False


class Variant(Struct, frozen=True):
    """With a program, all that a kernel is compiled for."""

    skeleton: str
    group: int
    lanes: int
    depth: int
    modes: tuple[str, ...]
    kept: int
    reduced: int
    columns: bool = False
    held: bool = False
    #: Whether the sizes are too many for the kernel's arguments, and come in a buffer.
    large: bool = False
    tile: Tile | None = None
    flash: Flash | None = None
    #: For a map, whether the vectors of a work-item follow each other along the outermost axis.
    stacked: bool = False
    #: For a selection, the entries in local memory for each work-item.
    entries: int = 0


class Arrangement(Struct, frozen=True):
    launch: Launch
    variant: Variant
    groups: int
    #: Innermost first. The axis of the lanes counts vectors.
    kept: list[Axis]
    reduced: list[Axis]
    lane_strides: tuple[int, ...]
    piece: int
    team: int
    blocks: int = 1
    tiles: int = 1
    #: For a kernel that takes the number of a piece from the second axis of its groups, how many there are.
    layers: int = 0


def other_argument_bytes(slots: int) -> int:
    """Besides the sizes: a word and a pointer for each slot, the two arguments for faults, and padding between them."""
    return 8 * (2 * slots + 3)


def power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def power_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


class Arranger:
    def __init__(self, launch: Launch, descs: Sequence[TensorDesc], target: Gpu) -> None:
        self.launch, self.program, self.target = launch, launch.program, target
        self.numbers = [n >= 0 and descs[n].device == HOST for n in launch.buffers]
        for n in self.program.indices:
            moves = [axis.strides[n] for axis in (*launch.nest.kept, *launch.nest.reduced)]
            self.numbers[n] = not (any(moves) or launch.piece_strides[n])
        self.aligned = [n < 0 or descs[n].aligned for n in launch.buffers]
        self.unit = Axis(1, (0,) * len(launch.buffers))
        self.kept, self.reduced = launch.nest.kept[::-1] or [self.unit], launch.nest.reduced[::-1] or [self.unit]
        self.group = power_below(min(target.group, target.facts.max_group))
        #: The axis that was last asked about, and for each slot what every start of a run along it is a multiple of.
        self._measured: Axis | None = None
        self._starts: Sequence[int] = ()

    def is_dense(self, slot: int, axis: Axis, count: int) -> bool:
        """Whether `count` elements along `axis` are contiguous, and start on a boundary of their size."""
        if axis.strides[slot] != 1 or axis.size % count or not self.aligned[slot]:
            return False
        if axis is not self._measured:
            others = [other.strides for other in (*self.kept, *self.reduced) if other is not axis]
            starts = map(math.gcd, self.launch.nest.offsets, self.launch.piece_strides, *others)
            self._measured, self._starts = axis, [*starts]
        size = self.program.itemsizes[slot]
        return self._starts[slot] * size % min(count * size, VECTOR_BYTES) == 0

    def widest(self, slot: int, axis: Axis, multiple_of: int = 0) -> int:
        """The longest vector along `axis` that suits this slot and the others that are contiguous there."""
        slots = zip(self.program.slots, axis.strides, strict=True)
        smallest = min(
            [slot.dtype.itemsize for slot, stride in slots if stride == 1 and slot.use != "index"], default=4
        )
        count = min(VECTOR_BYTES // smallest, 8)
        while count > 1 and (multiple_of % count or not self.is_dense(slot, axis, count)):
            count //= 2
        return count

    def vectorised(self, axes: list[Axis], lanes: int) -> tuple[list[Axis], tuple[int, ...], list[str]]:
        """The axes with the first counting vectors, the strides of the lanes, and each slot's mode."""
        along = axes[0]
        modes = [
            NUMBER
            if number
            else DENSE
            if lanes == 1 or self.is_dense(n, along, lanes)
            else STRIDED
            if stride
            else FIXED
            for n, (number, stride) in enumerate(zip(self.numbers, along.strides, strict=True))
        ]
        vectors = Axis(along.size // lanes, tuple([stride * lanes for stride in along.strides]))
        return [vectors, *axes[1:]], along.strides, modes

    def variant(self, skeleton: str, lanes: int, depth: int, modes: Sequence[str], kept: int, **more: bool) -> Variant:
        slots, reduced = len(modes), len(self.reduced)
        large = (
            sizes.size_of("Shape", SLOTS=slots, KEPT=kept, REDUCED=reduced) + other_argument_bytes(slots)
            > ARGUMENT_BYTES
        )
        return Variant(skeleton, self.group, lanes, depth, tuple(modes), kept, reduced, large=large, **more)  # type: ignore[arg-type]

    def map(self) -> Arrangement:
        self.group = min(self.group, 256)
        lanes = self.widest(0, self.kept[0])
        if found := self.launch.transposed_load():
            return self.transpose(lanes, found[0], len(self.kept) - 1 - found[1])
        if stacked := self.stacked(lanes):
            return stacked
        if self.program.operations[0] > COSTLY and self.launch.nest.rows <= self.target.facts.units * self.group:
            # The lanes of a long formula take their turns, while most of the device idles.
            lanes = 1
        kept, lane_strides, modes = self.vectorised(self.kept, lanes)
        # A small map is over soonest when it is spread over the whole device.
        vectors = volume(kept)
        loaded = sum(
            [size * lanes for size, mode in zip(self.program.itemsizes[1:], modes[1:], strict=True) if mode == DENSE]
        )
        # Many operands have enough in flight with fewer vectors, whose registers would leave room for fewer work-items.
        depth = 2 if loaded > 3 * VECTOR_BYTES else DEPTH
        piece = self.group * min(depth, -(-vectors // (self.target.facts.units * BUSY_ITEMS)))
        variant = self.variant("map", lanes, depth, modes, len(kept))
        return Arrangement(self.launch, variant, -(-vectors // piece), kept, self.reduced, lane_strides, piece, 1)

    def stacked(self, lanes: int) -> Arrangement | None:
        """For a gather whose offsets take long to work out, and are the same all along the outermost axis."""
        program, (*inner, stack) = self.program, self.kept
        if "gather" not in program.ops or program.operations[0] < COSTLY or not inner or stack.size < DEPTH:
            return None
        if any([stack.strides[n] for n in program.indices]):
            return None
        if volume(self.kept) < lanes * DEPTH * self.target.facts.units * BUSY_ITEMS:
            return None
        gathers = sum([node.op == "gather" for node in program.nodes])
        # A resize that reads more than it writes is bound by its loads, and wants those of neighbours close together.
        shrinks = max(map(abs, stack.strides)) > abs(stack.strides[0])
        if any([inner[0].strides[n] for n in program.indices]):
            # Each lane gathers by itself, so the more lanes, the further apart are the loads of neighbours.
            lanes = min(lanes, power_below(2 * GATHERED // gathers), 2 if shrinks else lanes)
        elif shrinks:
            return None
        depth = max(min(GATHERED // (lanes * gathers), stack.size // 2), 1)
        inner, lane_strides, modes = self.vectorised(inner, lanes)
        # As high as still leaves eight waves of work-items.
        height = max(min(stack.size * volume(inner) // (8 * self.target.facts.units * BUSY_ITEMS), MOST_STACKED), DEPTH)
        height = -(-stack.size // (-(-stack.size // height) * depth)) * depth
        kept = [*inner, Axis(-(-stack.size // height), tuple([stride * height for stride in stack.strides]))]
        variant = replace(self.variant("map", lanes, depth, modes, len(kept)), stacked=True)
        groups, piece = -(-volume(kept) // self.group), self.group
        return Arrangement(self.launch, variant, groups, kept, [stack], lane_strides, piece, 1, volume(inner), height)

    def transpose(self, lanes: int, slot: int, place: int) -> Arrangement:
        down = self.kept.pop(place)
        self.kept.insert(1, down)
        self.kept += [self.unit] * (len(self.kept) < 3)
        run = self.widest(slot, down)
        run = min(run, 4) if lanes == 1 else run
        depth = run if run > 1 else DEPTH
        kept, lane_strides, modes = self.vectorised(self.kept, lanes)
        for n, mode in enumerate(modes):
            if mode != NUMBER and self.program.slots[n].use == "load" and self.is_dense(n, down, depth):
                modes[n] = TRANSPOSED
        across, rows = kept[0].size, -(-down.size // depth)
        width = min(power_above(across), max(4 if lanes > 2 else 32, self.group // power_above(rows)), self.group)
        blocks, tiles = -(-across // width), -(-rows // (self.group // width))
        variant = self.variant("transpose", lanes, depth, modes, len(kept))
        groups = blocks * tiles * volume(kept[2:])
        return Arrangement(self.launch, variant, groups, kept, self.reduced, lane_strides, 0, width, blocks, tiles)

    def fold(self) -> Arrangement:
        launch, facts = self.launch, self.target.facts
        columns = launch.nest.across_rows
        lanes = self.widest(0, self.kept[0]) if columns else self.widest(0, self.reduced[0], launch.piece)
        shared = sum([fold.dtype.itemsize for stage in self.program.stages for fold in stage.folds])
        # A scan has two buffers, for each of its lanes or vectors.
        shared += sum([2 * scan.dtype.itemsize * (1 if columns else DEPTH) for scan in self.program.scans])
        if columns:
            # Each lane has registers of its own for each fold.
            lanes = min(lanes, 4) if shared > 4 else lanes
            shared *= lanes
        self.group = min(self.group, power_below((facts.local_bytes - 256) // shared))
        kept, reduced, piece = self.kept, self.reduced, launch.piece
        if columns:
            kept, lane_strides, modes = self.vectorised(kept, lanes)
        else:
            reduced, lane_strides, modes = self.vectorised(reduced, lanes)
            piece //= lanes
        rows, pieces = volume(kept), launch.pieces
        team = min(power_above(-(-piece // DEPTH)), self.group)
        if rows * pieces * team < facts.units * BUSY_ITEMS // 4:
            team = min(power_above(piece), self.group)
        if columns:
            # Neighbouring work-items read a stretch of memory together, a shorter one if groups would be too few.
            across = min(power_above(kept[0].size), 32)
            while across * lanes > 8 and -(-rows // across) * pieces < facts.units:
                across //= 2
            team = min(team, max(self.group // across, 1))
        blocks = -(-rows // (self.group // team))
        held = piece <= team * DEPTH and len(self.program.stages) + self.program.stores_elements > 1
        variant = self.variant("fold", lanes, DEPTH, modes, len(kept), columns=columns, held=held)
        return Arrangement(launch, variant, blocks * pieces, kept, reduced, lane_strides, piece, team, blocks)

    def select(self) -> Arrangement:
        launch, facts = self.launch, self.target.facts
        lanes = min(self.widest(0, self.reduced[0], launch.piece), 4)
        reduced, lane_strides, modes = self.vectorised(self.reduced, lanes)
        # Each entry is a key and a position, aligned like the key.
        room = power_below(
            (facts.local_bytes - 8 * self.group - 256) // (2 * self.program.stages[0].terms[0].dtype.itemsize)
        )
        self.group = min(self.group, room // 2)
        piece, rows = launch.piece // lanes, volume(self.kept)
        capacity = min(power_above(min(3 * launch.k, launch.piece + 1)), room)
        team = min(
            max(power_above(-(-piece // DEPTH)), capacity // MOST_ENTRIES, capacity * self.group // room), self.group
        )
        blocks = -(-rows // (self.group // team))
        variant = replace(self.variant("select", lanes, DEPTH, modes, len(self.kept)), entries=max(capacity // team, 2))
        return Arrangement(
            launch, variant, blocks * launch.pieces, self.kept, reduced, lane_strides, piece, team, blocks
        )


def arrange(launch: Launch, descs: Sequence[TensorDesc], target: Gpu) -> list[Arrangement]:
    if launch.program.selects:
        return [Arranger(launch, descs, target).select()]
    if launch.program.has_rows:
        return [Arranger(launch, descs, target).fold()]
    nest = launch.nest
    if len(nest.kept) == 1 and (odd := nest.rows % 8) and nest.rows > 16 * target.facts.units * BUSY_ITEMS:
        # A second launch for the last few elements costs less than all the others do without vectors.
        size, strides, bulk = nest.rows, nest.kept[0].strides, nest.rows - odd
        rest = tuple(offset + bulk * stride for offset, stride in zip(nest.offsets, strides, strict=True))
        nests = [Nest(nest.offsets, [Axis(bulk, strides)], []), Nest(rest, [Axis(size - bulk, strides)], [])]
        return [Arranger(replace(launch, nest=part), descs, target).map() for part in nests]
    return [Arranger(launch, descs, target).map()]


def arrange_all(launches: Sequence[Launch], descs: Sequence[TensorDesc], target: Gpu) -> list[Arrangement]:
    return [arranged for launch in launches for arranged in arrange(launch, descs, target)]


def shape_bytes(arranged: Arrangement) -> bytes:
    def axes(given: Sequence[Axis]) -> list[int]:
        return [
            n for axis in given for n in sizes.packed("Axis", divisor=sizes.divisor(axis.size), stride=axis.strides)
        ]

    numbers = sizes.packed(
        "Shape",
        rows=volume(arranged.kept),
        length=volume(arranged.reduced),
        piece=arranged.piece,
        team_bits=arranged.team.bit_length() - 1,
        blocks=sizes.divisor(arranged.blocks),
        tiles=sizes.divisor(arranged.tiles),
        lane_stride=arranged.lane_strides,
        piece_stride=arranged.launch.piece_strides,
        kept=axes(arranged.kept),
        reduced=axes(arranged.reduced),
    )
    return sizes.as_bytes(numbers)
