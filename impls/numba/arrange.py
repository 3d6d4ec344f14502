"""How a launch runs on a CPU: which axis the vectors lie along, and how the work divides into tasks.

Nothing here depends on the number of threads, so neither do the bits of a result.
"""

import math
import os
from functools import cache, lru_cache
from typing import NamedTuple

from dispatch.core import host
from dispatch.impls.lowering.plan import Launch
from dispatch.impls.lowering.views import Axis, Nest, volume
from dispatch.impls.program import Program

# How a tensor lies along the lanes of a vector.
DENSE = "dense"
FIXED = "fixed"  # the same in every group
PLANES = "planes"  # each lane of a group is contiguous by itself
CHUNKS = "chunks"  # each group is contiguous by itself
TURNED = "turned"  # contiguous across the lanes, so that tiles are transposed in registers
INTERLEAVED = "interleaved"  # the same, for short rows with nothing between them
STRIDED = "strided"

# How often a tensor's element changes. What changes seldom is computed outside the inner loops.
EACH_ROW, EACH_RUN, EACH_ELEMENT = range(3)

# A kernel's table starts with these. Then come, for each slot, the fields below, and then the outer axes.
PIECES, PIECE, LENGTH, RUN, BLOCKS, BLOCK, ROWS, KEPT_RANK, REDUCED_RANK, STREAMS, HEADER = range(11)
BUFFER, OFFSET, PIECE_STRIDE, ROW_STRIDE, STRIDE, LANE_STRIDE, FIELDS = range(7)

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
TURN_ROWS, TURN_COLUMNS = 64, 256
#: The side of a square that is transposed in registers.
SQUARE = 8
#: The longest row that is transposed for a fold, and the room for a tile of such rows with its lines padded.
MAX_TURNED, TILE_PADDING = 64, 16
TILE_BYTES = 8 * (TASK // 2 + MAX_TURNED * TILE_PADDING)


@cache
def vector_bytes() -> int:
    asked = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
    if asked is None:
        return host.facts().vector_bytes
    return 64 if "+avx512f" in asked else 32 if "+avx" in asked else 16


@lru_cache(maxsize=1024)
def lanes_of(program: Program) -> int:
    return min(16, max(4, vector_bytes() // max(dtype.itemsize for dtype in program.dtypes)))


class Variant(NamedTuple):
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


class Arrangement(NamedTuple):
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


class Cpu:
    """The lowering's target."""

    hoists = fp64 = True

    def fuses(self, nest: Nest, sweeps: bool) -> bool:
        rows, length = nest.rows, nest.length
        if rows * length <= 8 * TASK:
            return True
        if nest.across_rows and nest.kept[-1].size not in PERIODS:
            # A tile of columns is walked down for each pass, and only wide ones are walked at the memory's speed.
            return (
                length <= 256
                or (rows >= 16 * MAX_COLUMNS and not sweeps)
                or (sweeps and length <= 1024 and rows >= 256)
            )
        if nest.across_rows:
            rows //= nest.kept[-1].size
        elif len(nest.reduced) > 1 and nest.reduced[-1].size < 128 and _is_interleaved(nest):
            return False
        return length <= 4 * TASK or rows >= 32 or (sweeps and rows >= 4 and length <= MAX_STASH)

    def piece_length(self, nest: Nest) -> int:
        if not nest.across_rows:
            return _even(nest.length, 4 * TASK)
        width = min(nest.kept[-1].size, MAX_COLUMNS)
        return _even(nest.length, max(128, min(CACHED, max(TASK, nest.rows * nest.length // 32)) // width))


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
        return DENSE if stride == 1 else STRIDED
    if lane_stride == 1:
        return DENSE if stride == period else CHUNKS
    return PLANES if stride == 1 else STRIDED


def _map_axes(launch: Launch, unit: Axis) -> tuple[list[Axis], Axis, Axis, bool]:
    """For a program with no stages: the kept axes, the run, the short axis, and whether tiles are transposed."""
    axes = list(launch.nest.kept)
    run = axes.pop() if axes else unit
    if not axes or launch.nest.rows < SMALL:
        return axes, run, unit, False
    if run.size in PERIODS and axes[-1].size >= 4:
        return axes[:-1], axes[-1], run, False
    for slot, stride in enumerate(run.strides):
        if stride not in (0, 1) and launch.program.slots[slot].use == "load":
            for place, axis in enumerate(axes):
                if axis.strides[slot] == 1:
                    del axes[place]
                    return (axes, run, axis, False) if axis.size in PERIODS[:7] else ([*axes, axis], run, unit, True)
    return axes, run, unit, False


def _changes(run: Axis, runs: list[Axis]) -> tuple[int, ...]:
    others = [any(strides) for strides in zip(*[axis.strides for axis in runs], strict=True)] or [False] * len(
        run.strides
    )
    return tuple(
        [
            EACH_ELEMENT if stride else EACH_RUN if other else EACH_ROW
            for stride, other in zip(run.strides, others, strict=True)
        ]
    )


def _along_rows(launch: Launch, kept: list[Axis], runs: list[Axis], run: Axis, short: Axis, piece: int) -> Arrangement:
    program, period, rows = launch.program, short.size, kept.pop() if kept else _unit(launch)
    lanes, changes = lanes_of(program), _changes(run, runs)
    modes = [_mode(stride, lane, period) for stride, lane in zip(run.strides, short.strides, strict=True)]
    if run.size == 1:
        # One element is at any stride, so this need not be a kernel of its own.
        modes, changes = [DENSE] * len(modes), (EACH_ELEMENT,) * len(modes) if not program.stages else changes
    stashes = "keep" in program.ops and piece * period <= MAX_STASH
    workspace = 8 * (piece * period + 16 * math.lcm(lanes, period)) if stashes else 0
    block = max(1, TASK // (piece * period))
    tasks = volume(kept) * -(-rows.size // block) * -(-volume(runs) * run.size // piece)
    variant = Variant(
        False, lanes, period, tuple(modes), changes, stashes, not runs, bool(program.stages) and piece * period <= BRIEF
    )
    return Arrangement(launch, variant, kept, rows, runs, run, short, piece, block, tasks, workspace)


def _down_columns(launch: Launch, kept: list[Axis], runs: list[Axis], run: Axis) -> Arrangement:
    program, piece, rows = launch.program, launch.piece, kept.pop()
    modes = [_mode(stride, 0, 1) for stride in rows.strides]
    if launch.nest.length == piece <= MAX_TURNED:
        for slot, mode in enumerate(modes):
            if mode == STRIDED and run.strides[slot] == 1 and program.slots[slot].use in ("load", "store"):
                modes[slot] = INTERLEAVED if rows.strides[slot] == run.size < SQUARE else TURNED
    turned = modes.count(TURNED) + modes.count(INTERLEAVED)
    wanted = CACHED // piece if program.sweeps or len(program.stages) > 1 else MAX_COLUMNS
    wanted = (
        TASK // (2 * piece)
        if turned
        else max(64, min(wanted, max(TASK // piece, launch.nest.rows * launch.pieces // 32)))
    )
    block = _even(rows.size, min(wanted, MAX_COLUMNS) // 32 * 32, 32)
    stash = piece * -(-block // 32) * 32
    stashes = "keep" in program.ops and stash <= MAX_STASH
    workspace = 8 * MAX_COLUMNS * sum([len(stage.folds) + len(stage.first) for stage in program.stages])
    workspace += turned * TILE_BYTES + 8 * stash * stashes
    short_run = run.size if turned and run.size < SQUARE else 0
    variant = Variant(
        True, lanes_of(program), 1, tuple(modes), _changes(run, runs), stashes, not runs, piece <= MAX_TURNED, short_run
    )
    tasks = volume(kept) * -(-rows.size // block) * launch.pieces
    return Arrangement(launch, variant, kept, rows, runs, run, _unit(launch), piece, block, tasks, workspace)


def _unit(launch: Launch) -> Axis:
    return Axis(1, (0,) * len(launch.buffers))


def arrange(launch: Launch) -> Arrangement:
    program, nest, unit = launch.program, launch.nest, _unit(launch)
    if not program.stages:
        kept, run, short, turned = _map_axes(launch, unit)
        if turned:
            return in_blocks(launch, kept[:-1], kept[-1], run, 4 * TURN_ROWS, _even(run.size, TURN_ROWS, 16), True)
        return _along_rows(launch, kept, [], run, short, _even(run.size, TASK // short.size))
    kept, runs = list(nest.kept), list(nest.reduced)
    run = runs.pop() if runs else unit
    if kept and nest.rows * nest.length >= SMALL:
        if nest.across_rows:
            if kept[-1].size in PERIODS and run.size >= lanes_of(program):
                return _along_rows(launch, kept[:-1], runs, run, kept[-1], launch.piece)
            return _down_columns(launch, kept, runs, run)
        # The ends of a short row cost more than turning it on its side does.
        longest = 3 * MAX_TURNED // 4 if program.sweeps else MAX_TURNED
        if (nest.length <= longest or run.size < 4) and kept[-1].size >= 16:
            return _down_columns(launch, kept, runs, run)
    return _along_rows(launch, kept, runs, run, unit, launch.piece)


def in_blocks(
    launch: Launch, outer: list[Axis], rows: Axis, run: Axis, block: int, piece: int, turned: bool
) -> Arrangement:
    """A map whose tasks are `block` rows by `piece` elements."""
    program, modes, workspace = launch.program, [_mode(stride, 0, 1) for stride in run.strides], 0
    for slot, mode in enumerate(modes):
        if turned and mode == STRIDED and rows.strides[slot] == 1 and program.slots[slot].use == "load":
            modes[slot] = TURNED
            workspace += TURN_ROWS * turn_pitch(program.itemsizes[slot])
    variant = Variant(False, lanes_of(program), 1, tuple(modes), _changes(run, []), False)
    tasks, unit = volume(outer) * -(-rows.size // block) * -(-run.size // piece), Axis(1, (0,) * len(modes))
    return Arrangement(launch, variant, outer, rows, [], run, unit, piece, block, tasks, workspace)


def turn_pitch(itemsize: int) -> int:
    """The bytes of a row of a transposed tile: an odd number of cache lines, so that rows fall in different sets."""
    return TURN_COLUMNS * itemsize + 64


def table(arranged: Arrangement, arguments: int, streams: bool) -> list[int]:
    """The numbers that a kernel reads at run time. Scratch memory follows the call's `arguments`."""
    launch, _, outer, rows, runs, run, short, piece, block, _, _ = arranged
    length = volume(runs) * run.size
    numbers = [-(-length // piece), piece, length, run.size, -(-rows.size // block), block, rows.size]
    numbers += (len(outer), len(runs), streams)
    sizes = launch.program.itemsizes
    fields = (
        launch.program.distances(launch.nest.offsets),
        launch.piece_strides,
        rows.strides,
        run.strides,
        short.strides,
    )
    for buffer, size, offset, a, b, c, d in zip(launch.buffers, sizes, *fields, strict=True):
        numbers += (buffer if buffer >= 0 else arguments, offset * size, a * size, b * size, c * size, d * size)
    for axis in (*reversed(outer), *reversed(runs)):
        numbers += (axis.size, *[stride * size for stride, size in zip(axis.strides, sizes, strict=True)])
    return numbers
