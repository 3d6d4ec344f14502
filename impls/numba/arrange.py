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
TURNED = "turned"  # contiguous from row to row, so that tiles are transposed in registers
STRIDED = "strided"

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
#: The longest row whose kept values are stashed.
MAX_STASH = 1 << 18
#: The rows and columns of a transposed tile. 16 rows use whole cache lines of float32.
TURN_ROWS, TURN_COLUMNS = 16, 256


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
    #: For each slot, whether it changes along a run. What does not is computed before the run.
    varies: tuple[bool, ...]
    stashes: bool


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
            return length <= 256 or (rows >= 16 * MAX_COLUMNS and not sweeps) or (sweeps and length <= 1024 and rows >= 256)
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


def arrange(launch: Launch) -> Arrangement:
    program, nest, piece = launch.program, launch.nest, launch.piece
    lanes, unit = lanes_of(program), Axis(1, (0,) * len(launch.buffers))
    columns, turned, short = False, False, unit
    runs: list[Axis] = []
    if not program.stages:
        kept, run, short, turned = _map_axes(launch, unit)
        piece = _even(run.size, TURN_COLUMNS if turned else TASK // short.size, 16 if turned else 64)
    else:
        kept, runs = list(nest.kept), list(nest.reduced)
        run = runs.pop() if runs else unit
        if kept and nest.rows * nest.length >= SMALL:
            if not nest.across_rows:
                columns = run.size < min(lanes, 8) and kept[-1].size > 2 * run.size
            elif kept[-1].size in PERIODS and run.size >= lanes:
                short = kept.pop()
            else:
                columns = True
    rows = kept.pop() if kept else unit
    if turned:
        return in_blocks(launch, kept, rows, run, 4 * TURN_ROWS, piece, True)
    period, along = short.size, rows if columns else run
    modes = [_mode(stride, lane, period) for stride, lane in zip(along.strides, short.strides, strict=True)]
    if along is unit:
        # One element is at any stride, so this need not be a kernel of its own.
        modes = [DENSE] * len(modes)
    varies = tuple([stride != 0 for stride in run.strides] if columns else [mode != FIXED for mode in modes])
    length, workspace = volume(runs) * run.size, 0
    if columns:
        passes_twice = program.sweeps or len(program.stages) > 1
        wanted = min(CACHED // piece if passes_twice else MAX_COLUMNS, max(TASK // piece, nest.rows * launch.pieces // 32))
        block = _even(rows.size, max(64, min(wanted, MAX_COLUMNS - 64)) if wanted < MAX_COLUMNS else MAX_COLUMNS, 32)
        workspace = 8 * MAX_COLUMNS * sum([len(stage.folds) + len(stage.first) for stage in program.stages])
    else:
        block = max(1, TASK // (piece * period))
    stash = piece * (-(-block // 32) * 32 if columns else period)
    stashes = "keep" in program.ops and stash <= MAX_STASH
    workspace += 8 * (stash + 16 * math.lcm(lanes, period)) if stashes else 0
    tasks = volume(kept) * -(-rows.size // block) * -(-length // piece)
    variant = Variant(columns, lanes, period, tuple(modes), varies, stashes)
    return Arrangement(launch, variant, kept, rows, runs, run, short, piece, block, tasks, workspace)


def in_blocks(launch: Launch, outer: list[Axis], rows: Axis, run: Axis, block: int, piece: int, turned: bool) -> Arrangement:
    """A map whose tasks are `block` rows by `piece` elements."""
    program, modes, workspace = launch.program, [_mode(stride, 0, 1) for stride in run.strides], 0
    for slot, mode in enumerate(modes):
        if turned and mode == STRIDED and rows.strides[slot] == 1 and program.slots[slot].use == "load":
            modes[slot] = TURNED
            workspace += TURN_ROWS * turn_pitch(program.itemsizes[slot])
    variant = Variant(False, lanes_of(program), 1, tuple(modes), tuple([mode != FIXED for mode in modes]), False)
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
    fields = (launch.program.distances(launch.nest.offsets), launch.piece_strides, rows.strides, run.strides, short.strides)
    for buffer, size, offset, a, b, c, d in zip(launch.buffers, sizes, *fields, strict=True):
        numbers += (buffer if buffer >= 0 else arguments, offset * size, a * size, b * size, c * size, d * size)
    for axis in (*reversed(outer), *reversed(runs)):
        numbers += (axis.size, *[stride * size for stride, size in zip(axis.strides, sizes, strict=True)])
    return numbers
