"""Every table that the CPU's native code reads. Strides, steps and offsets are in bytes, unless a comment says not."""

from dispatch.core.table import WORD_BYTES, Table

# The runner's table is a `ScheduleTable`, and then each step: a `StepTable`, and what its kind has.

CPU_LAUNCH, DEVICE_LAUNCH, GUARD, CHECK = range(4)


class ScheduleTable(Table):
    #: The address of the thread pool, and that of Python's None.
    pool: int
    none: int
    #: Whether the last of the call's buffers is the scratch memory. If not, the runner allocates `own_bytes` for it.
    is_given_scratch: int
    own_bytes: int
    #: The threads' workspaces follow the scratch memory.
    scratch_bytes: int
    workspace_bytes: int
    #: The most buffers that a launch has.
    most_buffers: int
    #: The offset of the table's end.
    end: int


class StepTable(Table):
    kind: int
    #: The offset of the next step from this one. For a guard, that of the step after those that it skips.
    next: int


class CpuLaunchTable(Table):
    """The numbers of the buffers follow, their offsets, and then the kernel's own table."""

    kernel: int
    tasks: int
    threads: int
    releases_gil: int
    buffers: int


class DeviceLaunchTable(Table):
    """A `DeviceSlotTable` for each slot follows, and then the bytes of the sizes."""

    #: The address of `backlog.enqueue`, which is compiled apart so that a program with no device need not wait for it.
    enqueue: int
    backlog: int
    kernel: int
    slots: int
    #: The slot of its first store.
    base: int
    sizes_bytes: int
    checks: int
    #: Whether the queue is flushed after it.
    flushes: int
    #: Whether a call may return before the driver has it. None does before the driver has once taken it, as a launch
    #: that the driver always refuses would block the backlog for ever.
    may_wait: int
    has_run: int
    #: Python's strings for the attributes: of a tensor, its memory and offset; of the memory, its handle and buffer.
    data_name: int
    offset_name: int
    handle_name: int
    buffer_name: int
    #: The global and the local work size, as arrays of `rank` words.
    rank: int
    items: int
    items_down: int
    group: int
    group_down: int = 1


class DeviceSlotTable(Table):
    #: Negative for a slot with no memory.
    buffer: int
    #: In elements.
    offset: int
    #: For a number on the host, its bytes. Else 0.
    number_bytes: int


# The thread pool is lines of `LINE_BYTES`: a `PoolTable`, a `JobTable`, and then a `ThreadTable` for each thread.

#: So that no two threads write to one cache line, or to the twin that is prefetched with it.
LINE_BYTES = 128
JOB_AT, THREADS_AT, SHARE_AT = LINE_BYTES, 2 * LINE_BYTES, LINE_BYTES // 2


class PoolTable(Table):
    busy: int
    workers: int


class JobTable(Table):
    """The launch that the threads are sharing."""

    kernel: int
    table: int
    pointers: int
    workspace: int
    workspace_bytes: int
    threads: int
    #: The tasks that a thread takes at a time.
    grain: int
    #: The caller's floating-point mode, which may go on for three more words.
    mode: int


class ThreadTable(Table):
    """The second half of its line holds a `ShareTable`."""

    state: int
    #: The lock that it sleeps on.
    alarm: int
    number: int


class ShareTable(Table):
    next_task: int
    end_task: int


# A device's backlog is a line each for a `BacklogTable`, a `CallerTable` and a `SubmitterTable`, and then a ring of
# `PENDING` launches. The counts of launches only grow.

CALLER_AT, SUBMITTER_AT, PENDING_AT = LINE_BYTES, 2 * LINE_BYTES, 3 * LINE_BYTES
#: A power of two. So many launches keep the driver busy through a pause of a hundred microseconds in the caller.
PENDING = 32


class BacklogTable(Table):
    #: The addresses of the device's `DriverTable`, and of `backlog.catch_up`.
    driver: int
    catch_up: int
    #: The lock that the device's thread sleeps on, and one that is never released, for a caller to nap on.
    alarm: int
    pillow: int
    state: int = 0
    #: Whether the driver refused the oldest launch. Only a caller tries it again.
    failed: int = 0


class CallerTable(Table):
    written: int
    #: The launches that hold no Python object any more.
    released: int
    #: Those that callers have submitted themselves since the queue's last other use.
    in_a_row: int


class SubmitterTable(Table):
    claim: int
    submitted: int


class PendingTable(Table):
    """A word for each slot follows, and a handle for each memory. The objects that it holds are at its room's end."""

    #: The address of its `DeviceLaunchTable`.
    launch: int
    memories: int
    #: As they were in the `DriverTable`.
    event: int
    faults: int
    own_fault: int


#: Each slot takes a word of the 1,024 bytes of arguments that OpenCL promises.
MOST_SLOTS = 128
PENDING_BYTES = LINE_BYTES + 3 * WORD_BYTES * MOST_SLOTS


# The table of a program's kernel is a `KernelTable`, a `SlotTable` for each slot, and then the outer kept and reduced
# axes, innermost first: each is its size, and a stride for each slot.


class KernelTable(Table):
    """Its sizes count rows and elements."""

    pieces: int
    piece: int
    length: int
    run: int
    blocks: int
    block: int
    rows: int
    kept_rank: int
    reduced_rank: int
    #: Whether its stores may bypass the cache.
    streams: int


class SlotTable(Table):
    offset: int
    piece_stride: int
    row_stride: int
    stride: int
    lane_stride: int


class JointTable(Table):
    """Of launches that run as one. For each, a `PartTable` and its own table follow."""

    parts: int
    tasks: int


class PartTable(Table):
    kernel: int
    tasks: int
    #: The offset of its buffers' addresses among the launch's, and that of the next part from this one.
    pointers: int
    next: int


class SortState(Table):
    """In the workspace of a kernel that selects by sorting. The counts of the digits follow, and then the entries."""

    k: int
    count: int
    #: The addresses of the entries, each a key and a position, and of as much room for the next pass.
    entries: int
    spare: int


# A product's table starts with a `BlockTable` and an `EpilogueTable`. A `ProductTable` or a `WinogradTable` follows.


class BlockTable(Table):
    """How the register tile fills one block of a product."""

    #: The addresses of two kernels. A short inner axis needs no carry.
    sums: int
    carry: int
    #: The elements of the inner axis, of each contiguous segment of it, and the most in one stretch.
    inner: int
    run: int
    most_stretch: int
    #: The rows of a tile, the bytes of one step of a panel of B, and of one row of a tile's sums.
    height: int
    step_bytes: int
    width_bytes: int
    pitch: int
    #: From a block to its totals, and from the table to the offsets of the segments.
    totals: int
    segments: int
    #: For prefetching the result: its stride, and the bytes of a block's row, or 0.
    result_stride: int = 0
    result_bytes: int = 0


class TileState(Table):
    """At the start of a thread's workspace: what the task tells the tile."""

    panels: int
    segment: int
    segment_start: int
    stretch: int
    #: Whether the sums add to what the block holds.
    adds: int
    #: From a panel to what is prefetched, and how far that moves on with each prefetch.
    ahead: int
    pace: int


class EpilogueTable(Table):
    """The map that finishes a block. A launch's buffers are the map's slots, and then the two factors."""

    kernel: int
    slots: int
    #: The slot that reads the block.
    product_slot: int
    transposed: int
    #: Offsets into the product's table, and into the workspace.
    table: int
    workspace: int


class ProductTable(Table):
    a_offset: int
    b_offset: int
    #: In elements: the product, a block of it, and the width of a panel.
    rows: int
    columns: int
    tall: int
    wide: int
    width: int
    #: The rows that the epilogue takes at a time, or 0 for all of a block.
    line: int
    #: From a column to the next: in the packed B, and in a block.
    column_stride: int
    itemsize: int
    #: The counts of the three digits of a task's number, and what a step of each adds to that number.
    batches: int
    row_blocks: int
    column_blocks: int
    batch_step: int
    row_step: int
    column_step: int
    batch_rank: int
    row_rank: int
    #: Offsets into the table, of a `FactorAxis` for each axis.
    batch_axes: int
    row_axes: int
    #: Offsets into the workspace: of the addresses of A's rows, and of the block.
    starts: int
    block: int


class FactorAxis(Table):
    size: int
    a_stride: int
    b_stride: int


class WinogradTable(Table):
    """A launch has one more buffer than a direct product's: the flag."""

    #: The addresses of two kernels.
    input_transform: int
    output_transform: int
    image_offset: int
    weights_offset: int
    batch_stride: int
    row_stride: int
    column_stride: int
    #: In pixels: the image, its padding, the outputs of a patch along a side, and the result's height.
    image_height: int
    image_width: int
    top: int
    left: int
    side: int
    height: int
    #: The panels of output channels, and the patches down and across an image.
    panels: int
    down: int
    across: int
    #: As in `winograd.Patches`.
    strip: int
    strips: int
    parts: int
    shares: int
    groups: int
    group_panels: int
    #: In the workspace: from patch to patch and point to point of the transformed image, from point to point of the
    #: sums, and from line to line of the outputs.
    patch_pitch: int
    point_step: int
    sums_step: int
    line_step: int
    #: For prefetching. A pixel's bytes are 0 where that is not wanted.
    result_batch_stride: int
    result_row_stride: int
    result_pixel: int
    image_pixel: int
    #: The offset into the table of the zeros that stand for the padding.
    zeros: int
    #: Offsets into the workspace: of the addresses of a patch's pixels and of the tile's rows, of the `WantedLine`s,
    #: and of the three areas above.
    sources: int
    starts: int
    wanted: int
    transformed: int
    sums: int
    lines: int


class WantedLine(Table):
    """Pixels to prefetch."""

    start: int
    length: int


class AttentionTable(Table):
    """A `HeadAxis` for each axis that numbers the heads follows, innermost first.

    A launch's buffers are the slots of any epilogue, and then q, k, v, the mask, the scale, the length and the scratch.
    """

    #: In elements. A head has `rows` queries: `queries` for each of the query heads that it stands for.
    rows: int
    queries: int
    keys: int
    features: int
    width: int
    #: The rows of a task, and the tasks for the rows of a head and for its keys.
    tall: int
    blocks: int
    pieces: int
    #: The keys that are taken at a time.
    step: int
    #: A task prefetches keys and values if it starts before this row. Later ones find them in the L2 cache.
    fetching_rows: int
    head_rank: int
    #: Each tensor's stride from row to row, and along its rows. For q and the mask, also from query head to query head.
    q_head: int
    q_row: int
    q_along: int
    k_row: int
    k_along: int
    v_row: int
    v_along: int
    mask_head: int
    mask_row: int
    mask_along: int
    #: The offset into the table of the `EpilogueTable`, or 0. Without one, the offsets into the scratch memory.
    epilogue: int
    weighted_at: int
    total_at: int
    peak_at: int
    #: From a row of the finished block to the next.
    pitch: int
    #: Offsets into the workspace: of the queries, the scores, the mask, the weighted sums, the finished block, and
    #: copies of keys and values.
    panel: int
    scores: int
    added: int
    sums: int
    block: int
    copy: int


class HeadAxis(Table):
    size: int
    q: int
    k: int
    v: int
    mask: int
    length: int


EPILOGUE_AT = BlockTable.nbytes()
PRODUCT_AT = EPILOGUE_AT + EpilogueTable.nbytes()
