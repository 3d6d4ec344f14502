"""How a launch runs on a CPU: which axis the vectors lie along, and how the work divides into tasks.

Nothing here depends on the number of threads, so neither do the bits of a result.
"""

import math
import os
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from dispatch.core import host
from dispatch.core.desc import Shape
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.lowered import Launch
from dispatch.impls.lowering.views import Axis, Nest, View, nests, volume
from dispatch.impls.numba.tables import KernelTable, SlotTable, SortState

# How a tensor lies along the lanes of a vector.
DENSE = "dense"
FIXED = "fixed"  # the same in every group
PLANES = "planes"  # each lane of a group is contiguous by itself
CHUNKS = "chunks"  # each group is contiguous by itself
TRANSPOSED = "transposed"  # contiguous across the lanes, so that tiles are transposed in registers
INTERLEAVED = "interleaved"  # the same, for short rows with nothing between them
MIRRORED = "mirrored"  # dense, but with each group backwards
REVERSED = "reversed"  # contiguous, but backwards
STRIDED = "strided"

# How often a tensor's element changes. What changes seldom is computed outside the inner loops.
EACH_ROW, EACH_RUN, EACH_ELEMENT = range(3)

#: The lanes of the widest vector: float32 in 512 bits.
MOST_LANES = 16
#: Sizes of a short innermost axis that share a vector with the next axis.
PERIODS = (2, 3, 4, 5, 6, 7, 8, 12, 16)
#: Below this many elements the masks of a plain kernel cost less than a call does, so no special one is compiled.
SMALL = 512
#: Elements in a task: a microsecond or two, beside which finding its place costs little.
TASK = 4096
#: Columns whose sums are kept at once: 8 KiB for each fold, which stays in the L1 cache.
MAX_COLUMNS = 1024
#: Elements of a row, or of a tile of columns, that are expected to stay in the L2 cache between passes.
CACHED = 1 << 16
#: The longest row that is summed in float32 alone: a few dozen additions to each lane.
BRIEF = 256
#: The longest row whose kept values are stashed.
MAX_STASH = 1 << 18
#: The rows of a transposed tile, and the most columns that it has room for. Square tiles of 64 were fastest.
TRANSPOSE_ROWS, TRANSPOSE_COLUMNS = 64, 256
#: The side of a square that is transposed in registers.
SQUARE = 8
#: The longest row that is transposed for a fold, and the room for a tile of such rows with its lines padded.
MAX_TRANSPOSED, TILE_PADDING = 64, 16
TILE_BYTES = 8 * (TASK // 2 + MAX_TRANSPOSED * TILE_PADDING)
#: The largest k for which a selection inserts into vectors. Beyond it, sorting is faster.
MOST_PLACES = 128
#: The room for the keys and positions of one trip of a selection, and the values of a digit when it sorts.
OFFERS_BYTES, DIGITS = 1024, 256


@cache
def vector_bytes() -> int:
    asked = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
    if asked is None:
        return host.facts().vector_bytes
    return host.vector_bytes([feature[1:] for feature in asked.split(",") if feature.startswith("+")])


def lanes_for(itemsize: int) -> int:
    return min(MOST_LANES, max(4, vector_bytes() // itemsize))


@lru_cache(maxsize=1024)
def lanes_of(program: Program) -> int:
    return lanes_for(max(dtype.itemsize for dtype in program.dtypes))


class Variant(Struct, frozen=True, gc=False):
    """With a program, all that a kernel is compiled for."""

    #: Whether lanes hold different rows. If not, they run along one.
    columns: bool
    lanes: int
    period: int
    #: For each slot.
    modes: tuple[str, ...]
    changes: tuple[int, ...]
    stashes: bool
    #: Whether each row is a single run.
    one_run: bool = True
    #: Whether rows are so short that their sums cannot drift.
    brief: bool = False
    #: The length of transposed runs, if it is under `SQUARE`.
    short_run: int = 0
    #: For a selection that inserts, the entries that it keeps.
    places: int = 0


class Arrangement(Struct, frozen=True, gc=False):
    launch: Launch
    variant: Variant
    #: The outer kept axes, the axis of rows, the outer reduced axes, the axis of a run, and the short axis.
    outer: list[Axis]
    rows: Axis
    runs: list[Axis]
    run: Axis
    short: Axis
    piece: int
    #: Rows in a task.
    block: int
    tasks: int
    workspace_bytes: int


class _Cpu:
    """The lowering's target."""

    hoists = fp64 = keeps_order = True

    def fuses(self, shape: Shape, reduced: Collection[int], lead: View, stores_elements: bool) -> bool:
        if math.prod(shape) <= 8 * TASK:
            return True
        nest = nests(shape, reduced, [lead])[0]
        rows, length = nest.rows, nest.length
        if nest.across_rows and nest.kept[-1].size not in PERIODS:
            # A tile of columns is walked down for each pass, and only wide ones are walked at the memory's speed.
            return (
                length <= 256
                or (rows >= 16 * MAX_COLUMNS and not stores_elements)
                or (stores_elements and length <= 1024 and rows >= 256)
            )
        if nest.across_rows:
            rows //= nest.kept[-1].size
        elif len(nest.reduced) > 1 and nest.reduced[-1].size < 128 and _is_interleaved(nest):
            return False
        return length <= 4 * TASK or rows >= 32 or (stores_elements and rows >= 4 and length <= MAX_STASH)

    def walks_whole(self, nest: Nest) -> bool:
        return nest.rows * nest.length <= 1 << 20 or nest.rows >= (MAX_COLUMNS if nest.across_rows else 4)

    def piece_length(self, nest: Nest) -> int:
        if not nest.across_rows:
            return _even(nest.length, 4 * TASK)
        width = min(nest.kept[-1].size, MAX_COLUMNS)
        return _even(nest.length, max(128, min(CACHED, max(TASK, nest.rows * nest.length // 32)) // width))


CPU = _Cpu()


def _is_interleaved(nest: Nest) -> bool:
    """Whether other rows lie between the runs of one, as groups do with channels last."""
    return bool(nest.kept) and 0 < abs(nest.kept[-1].strides[0]) < abs(nest.reduced[-2].strides[0])


def _even(total: int, most: int, multiple: int = 64) -> int:
    """The size of equal parts of `total`, none much above `most`."""
    return total if total <= most else -(-total // (-(-total // most) * multiple)) * multiple


def _mode(stride: int, lane_stride: int, period: int) -> str:
    if stride == 0:
        return FIXED
    if period == 1:
        return {1: DENSE, -1: REVERSED}.get(stride, STRIDED)
    if lane_stride == 1:
        return DENSE if stride == period else CHUNKS
    if (stride, lane_stride) == (period, -1):
        return MIRRORED
    return PLANES if stride == 1 else STRIDED


def _map_axes(launch: Launch, unit: Axis) -> tuple[list[Axis], Axis, Axis, bool]:
    """For a program with no stages: the kept axes, the run, the short axis, and whether tiles are transposed."""
    axes = list(launch.nest.kept)
    run = axes.pop() if axes else unit
    if not axes or launch.nest.rows < SMALL:
        return axes, run, unit, False
    longest = max(axes, key=lambda axis: axis.size)
    # A part keeps the order of the result's memory.
    if run.size in PERIODS and axes[-1].size < 4 and longest.size >= 16 and not launch.is_part:
        axes.append(axes.pop([axis is longest for axis in axes].index(True)))
    # A run by itself is gathered as one vector, and with others element by element.
    if run.size in PERIODS and axes[-1].size >= 4 and (run.size < 8 or "gather" not in launch.program.ops):
        return axes[:-1], axes[-1], run, False
    if found := launch.transposed_load():
        axis = axes.pop(found[1])
        return (axes, run, axis, False) if axis.size in PERIODS[:7] else ([*axes, axis], run, unit, True)
    return axes, run, unit, False


def _changes(run: Axis, runs: list[Axis]) -> tuple[int, ...]:
    changes = _changes_along(run.strides)
    for axis in runs:
        changes = tuple(
            [own or (EACH_RUN if step else EACH_ROW) for own, step in zip(changes, axis.strides, strict=True)]
        )
    return changes


# The strides along the lanes are mostly the same from one shape to the next.


@lru_cache(maxsize=1024)
def _changes_along(strides: Shape) -> tuple[int, ...]:
    return tuple([EACH_ELEMENT if stride else EACH_ROW for stride in strides])


@lru_cache(maxsize=1024)
def _modes(strides: Shape, lane_strides: Shape, period: int) -> tuple[str, ...]:
    return tuple([_mode(stride, lane, period) for stride, lane in zip(strides, lane_strides, strict=True)])


def _along_rows(launch: Launch, kept: list[Axis], runs: list[Axis], run: Axis, short: Axis, piece: int) -> Arrangement:
    program, period, rows = launch.program, short.size, kept.pop() if kept else _unit(launch)
    lanes, changes, modes = lanes_of(program), _changes(run, runs), _modes(run.strides, short.strides, period)
    if run.size == 1:
        # One element is at any stride, so this need not be a kernel of its own.
        modes, changes = (DENSE,) * len(modes), (EACH_ELEMENT,) * len(modes) if not program.has_rows else changes
    elements = piece * period
    stashes = "keep" in program.ops and elements <= MAX_STASH
    workspace = 8 * (elements + 16 * math.lcm(lanes, period)) if stashes else 0
    block = TASK // elements or 1
    tasks = volume(kept) * -(-rows.size // block) * -(-volume(runs) * run.size // piece)
    variant = Variant(False, lanes, period, modes, changes, stashes, not runs, program.has_rows and elements <= BRIEF)
    return Arrangement(launch, variant, kept, rows, runs, run, short, piece, block, tasks, workspace)


def _down_columns(launch: Launch, kept: list[Axis], runs: list[Axis], run: Axis) -> Arrangement:
    program, piece, rows = launch.program, launch.piece, kept.pop()
    modes = [*_modes(rows.strides, rows.strides, 1)]
    if launch.nest.length == piece <= MAX_TRANSPOSED:
        for slot, mode in enumerate(modes):
            if mode == STRIDED and run.strides[slot] == 1 and program.slots[slot].use in ("load", "store"):
                modes[slot] = INTERLEAVED if rows.strides[slot] == run.size < SQUARE else TRANSPOSED
    transposed = modes.count(TRANSPOSED) + modes.count(INTERLEAVED)
    wanted = CACHED // piece if len(program.stages) + program.stores_elements > 1 else MAX_COLUMNS
    wanted = (
        TASK // (2 * piece)
        if transposed
        else max(64, min(wanted, max(TASK // piece, launch.nest.rows * launch.pieces // 32)))
    )
    block = _even(rows.size, min(wanted, MAX_COLUMNS) // 32 * 32, 32)
    stash = piece * -(-block // 32) * 32
    stashes = "keep" in program.ops and stash <= MAX_STASH
    workspace = 8 * MAX_COLUMNS * sum([len(stage.folds) + len(stage.first) for stage in program.stages])
    workspace += 8 * MAX_COLUMNS * len(program.scans)
    workspace += transposed * TILE_BYTES + 8 * stash * stashes
    short_run = run.size if transposed and run.size < SQUARE else 0
    variant = Variant(
        True,
        lanes_of(program),
        1,
        tuple(modes),
        _changes(run, runs),
        stashes,
        not runs,
        piece <= MAX_TRANSPOSED,
        short_run,
    )
    tasks = volume(kept) * -(-rows.size // block) * launch.pieces
    return Arrangement(launch, variant, kept, rows, runs, run, _unit(launch), piece, block, tasks, workspace)


def _sharing_offsets(launch: Launch) -> Arrangement | None:
    """For a map whose rows all gather from the same places, such as a resize: down a few rows at a time, so that the
    lanes to pick are worked out once for them.
    """
    program, (*outer, down, across) = launch.program, launch.nest.kept
    slot = [slot.use for slot in program.slots].index("gather")
    if across.strides[slot] or across.strides[0] != 1 or across.size < SQUARE or down.size < 4:
        return None
    columns = [n for n, slot in enumerate(program.slots) if slot.use == "load" and slot.dtype.kind == "i"]
    if not any([across.strides[n] and not down.strides[n] for n in columns]):
        return None
    block = _even(across.size, MAX_COLUMNS, 32)
    piece = _even(down.size, max(TASK // block, 2 * SQUARE), SQUARE)
    variant = Variant(True, lanes_of(program), 1, _modes(across.strides, across.strides, 1), _changes(down, []), False)
    tasks = volume(outer) * -(-across.size // block) * -(-down.size // piece)
    return Arrangement(launch, variant, outer, across, [], down, _unit(launch), piece, block, tasks, 0)


def _selecting(arranged: Arrangement) -> Arrangement:
    if (k := arranged.launch.k) <= MOST_PLACES:
        variant = replace(arranged.variant, places=max(1 << (k - 1).bit_length(), 4), brief=False)
        return replace(arranged, variant=variant, workspace_bytes=OFFERS_BYTES)
    # Twice the entries, of two words each, that may be there after a trip.
    entries = 2 * (2 * WORD_BYTES * min(2 * k, arranged.piece) + OFFERS_BYTES)
    return replace(arranged, workspace_bytes=OFFERS_BYTES + SortState.nbytes() + WORD_BYTES * DIGITS + entries)


def _unit(launch: Launch) -> Axis:
    return Axis(1, (0,) * len(launch.buffers))


def arrange(launch: Launch) -> Arrangement:
    program, nest, unit = launch.program, launch.nest, _unit(launch)
    if not program.has_rows:
        if program.gathers_near and len(nest.kept) > 1 and nest.rows >= SMALL and (found := _sharing_offsets(launch)):
            return found
        kept, run, short, transposed = _map_axes(launch, unit)
        if transposed:
            return in_blocks(
                launch, kept[:-1], kept[-1], run, 4 * TRANSPOSE_ROWS, _even(run.size, TRANSPOSE_ROWS, 16), True
            )
        # A task has only rows of one axis, so with a few short ones it would mostly be finding its place.
        runs: list[Axis] = []
        while len(kept) > 1 and kept[-1].size <= min(4, TASK // (4 * volume(runs) * run.size * short.size)):
            runs.insert(0, kept.pop())
        return _along_rows(launch, kept, runs, run, short, _even(volume(runs) * run.size, TASK // short.size))
    kept, runs = list(nest.kept), list(nest.reduced)
    run = runs.pop() if runs else unit
    if program.selects:
        return _selecting(_along_rows(launch, kept, runs, run, unit, launch.piece))
    if kept and nest.rows * nest.length >= SMALL:
        if nest.across_rows:
            if kept[-1].size in PERIODS and run.size >= lanes_of(program):
                return _along_rows(launch, kept[:-1], runs, run, kept[-1], launch.piece)
            return _down_columns(launch, kept, runs, run)
        # The ends of a short row cost more than transposing it does.
        longest = 3 * MAX_TRANSPOSED // 4 if program.stores_elements else MAX_TRANSPOSED
        if (nest.length <= longest or run.size < 4) and kept[-1].size >= 16:
            return _down_columns(launch, kept, runs, run)
    return _along_rows(launch, kept, runs, run, unit, launch.piece)


def arrange_all(launches: Sequence[Launch]) -> list[Arrangement]:
    """Parts run as one launch, each in step with the largest, so each is divided about as finely as that."""
    arrangements = [arrange(launch) for launch in launches]
    most = max([own.tasks for own in arrangements if own.launch.is_part], default=0)
    for place, own in enumerate(arrangements if most else ()):
        if own.launch.is_part and TRANSPOSED not in own.variant.modes:
            blocks = -(-own.rows.size // own.block)
            block = min(own.block, -(-own.rows.size * own.tasks // (blocks * most)))
            arrangements[place] = replace(own, block=block, tasks=own.tasks // blocks * -(-own.rows.size // block))
    return arrangements


def in_groups(arrangements: Sequence[Arrangement]) -> list[list[Arrangement]]:
    """Those that run as one launch."""
    groups: list[list[Arrangement]] = []
    for own in arrangements:
        if not (groups and own.launch.is_part and groups[-1][0].launch.is_part):
            groups.append([])
        groups[-1].append(own)
    return groups


def in_blocks(
    launch: Launch, outer: list[Axis], rows: Axis, run: Axis, block: int, piece: int, transposed: bool
) -> Arrangement:
    """A map whose tasks are `block` rows by `piece` elements."""
    program, modes, workspace = launch.program, [*_modes(run.strides, run.strides, 1)], 0
    for slot, mode in enumerate(modes if transposed else ()):
        if mode == STRIDED and rows.strides[slot] == 1 and program.slots[slot].use == "load":
            modes[slot] = TRANSPOSED
            workspace += TRANSPOSE_ROWS * transpose_pitch(program.itemsizes[slot])
    variant = Variant(False, lanes_of(program), 1, tuple(modes), _changes(run, []), False)
    tasks, unit = volume(outer) * -(-rows.size // block) * -(-run.size // piece), Axis(1, (0,) * len(modes))
    return Arrangement(launch, variant, outer, rows, [], run, unit, piece, block, tasks, workspace)


def transpose_pitch(itemsize: int) -> int:
    """The bytes of a row of a transposed tile: an odd number of cache lines, so that rows fall in different sets."""
    return TRANSPOSE_COLUMNS * itemsize + 64


@lru_cache(maxsize=1024)
def _slot_words(sizes: Shape, *fields: Shape) -> list[int]:
    """Each of `fields` has a number of elements for each slot."""
    numbers: list[int] = []
    for size, offset, piece, row, run, lane in zip(sizes, *fields, strict=True):
        own = SlotTable(
            offset=size * offset,
            piece_stride=size * piece,
            row_stride=size * row,
            stride=size * run,
            lane_stride=size * lane,
        )
        numbers += words(own)
    return numbers


def table(arranged: Arrangement, streams: bool) -> list[int]:
    """The numbers that a kernel reads at run time."""
    launch, rows, run, piece, block = arranged.launch, arranged.rows, arranged.run, arranged.piece, arranged.block
    length, sizes = volume(arranged.runs) * run.size, launch.program.itemsizes
    head = KernelTable(
        pieces=-(-length // piece),
        piece=piece,
        length=length,
        run=run.size,
        blocks=-(-rows.size // block),
        block=block,
        rows=rows.size,
        kept_rank=len(arranged.outer),
        reduced_rank=len(arranged.runs),
        streams=streams,
    )
    offsets = launch.program.distances(launch.nest.offsets)
    slots = _slot_words(sizes, offsets, launch.piece_strides, rows.strides, run.strides, arranged.short.strides)
    numbers = [*words(head), *slots]
    for axis in arranged.outer[::-1] + arranged.runs[::-1]:
        numbers += (axis.size, *[stride * size for stride, size in zip(axis.strides, sizes, strict=True)])
    return numbers
