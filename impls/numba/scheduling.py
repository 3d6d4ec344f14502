"""From what was planned to a schedule: each launch gets its machine code and its table."""

from collections.abc import Sequence
from functools import lru_cache

from dispatch.core.schedule import FLAG, Action, CpuLaunch, Once, Schedule
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.lowering.lowered import Launches, Packing
from dispatch.impls.numba.planning import arrange, attention, matrix, winograd
from dispatch.impls.numba.planning.arrange import Arrangement
from dispatch.impls.numba.planning.matrix import Products, Tiling
from dispatch.impls.numba.planning.winograd import Patches
from dispatch.impls.numba.runtime import kernels
from dispatch.impls.numba.tables import JointTable, PartTable

#: Below this many elements a kernel ends sooner than another thread could take the GIL and give it back.
HOLDS_GIL = 4096


def program_launch(arranged: Arrangement, threads: int, streams: bool = False) -> CpuLaunch:
    """`streams` says that the result will leave the caches before it is read."""
    launch, program = arranged.launch, arranged.launch.program
    if streams:
        # A cache line that is written partly past the cache and partly through it is slower than either.
        stored = program.stores[-1][0]
        stretch = min(arranged.piece, arranged.run.size) * arranged.variant.period * program.itemsizes[stored]
        pitch = arranged.rows.strides[stored] * program.itemsizes[stored]
        in_lines = stretch >= 4096 or (stretch % 128 == pitch % 64 == 0 and arranged.run.size % 32 == 0)
        streams = in_lines and launch.buffers[stored] >= 0 and program.operations[0] < 32
    return CpuLaunch(
        launch.buffers,
        kernels.of_program(program, arranged.variant),
        arrange.table(arranged, streams),
        arranged.tasks,
        min(threads, arranged.tasks),
        arranged.workspace_bytes,
        launch.nest.rows * launch.nest.length > HOLDS_GIL,
    )


def _joined(parts: Sequence[CpuLaunch]) -> CpuLaunch:
    """One launch, each task of which does its share of every part."""
    if len(parts) == 1:
        return parts[0]
    tasks = max([part.tasks for part in parts])
    table = [*words(JointTable(parts=len(parts), tasks=tasks))]
    buffers: list[int] = []
    for part in parts:
        own = PartTable(
            part.kernel, part.tasks, WORD_BYTES * len(buffers), PartTable.nbytes() + WORD_BYTES * len(part.table)
        )
        table += (*words(own), *part.table)
        buffers += part.buffers
    return CpuLaunch(
        buffers,
        kernels.named("joint", "run_tasks"),
        table,
        tasks,
        max([part.threads for part in parts]),
        max([part.workspace_bytes for part in parts]),
        any([part.releases_gil for part in parts]),
    )


@lru_cache(maxsize=1024)
def _packer(packing: Packing, threads: int) -> Schedule:
    return schedule_of(packing.alone(), threads)


def _with_steps(lowered: Launches, steps: Sequence[Action], threads: int) -> Schedule:
    once = [Once((source, target), _packer(packing, threads), packing) for source, target, packing in lowered.packings]
    return Schedule(lowered.descs, lowered.arguments, steps, once, lowered.scratch_bytes)


def schedule_of(
    lowered: Launches, threads: int, arrangements: Sequence[Arrangement] | None = None, streams: bool = False
) -> Schedule:
    """`arrangements` are those of its launches, if they are known."""
    groups = arrange.in_groups(arrangements or arrange.arrange_all(lowered.launches))
    steps = [_joined([program_launch(arranged, threads, streams) for arranged in group]) for group in groups]
    return _with_steps(lowered, steps, threads)


def _tile(tiling: Tiling, threads: int) -> CpuLaunch:
    product = tiling.product
    blocks = product.epilogue.in_blocks(product.axes.line or tiling.tall, tiling.wide, product.types.accumulator)
    finish = program_launch(blocks, threads)
    table, workspace = matrix.table(
        tiling, kernels.of_block(product.types, product.registers, product.sizes[3]), finish
    )
    buffers, tasks = (*finish.buffers, product.views[0].buffer, product.b.buffer), tiling.tasks
    return CpuLaunch(buffers, kernels.named("tile", "run_tasks"), table, tasks, min(threads, tasks), workspace)


def tiled(whole: Products, tilings: Sequence[Tiling], others: Sequence[Arrangement], threads: int) -> Schedule:
    steps = [program_launch(arranged, threads) for arranged in others]
    steps[whole.before : whole.before] = [_tile(tiling, threads) for tiling in tilings]
    return _with_steps(whole.lowered, steps, threads)


def by_winograd(patches: Patches, before: Sequence[Arrangement], threads: int) -> Schedule:
    """It sets the flag if an output is not finite."""
    own = patches.convolution
    finish = program_launch(own.epilogue.in_blocks(patches.strip * own.side, own.wide, own.types.accumulator), threads)
    inputs, lanes, tasks = own.shape[1], own.registers.lanes, patches.parts * patches.shares
    transforms = (
        kernels.named("winograd_tasks", "input_transform", own.side, min(lanes, 8) if inputs < 16 else lanes),
        kernels.named("winograd_tasks", "output_transform", own.side, lanes),
    )
    table, workspace = winograd.table(
        patches, kernels.of_block(own.types, patches.registers, inputs), transforms, finish
    )
    buffers = (*finish.buffers, own.image.buffer, own.weights.buffer, FLAG)
    main = CpuLaunch(
        buffers, kernels.named("winograd_tasks", "run_tasks"), table, tasks, min(threads, tasks), workspace
    )
    return _with_steps(own.lowered, [*[program_launch(arranged, threads) for arranged in before], main], threads)


def attending(plan: attention.Plan, others: Sequence[Arrangement], threads: int) -> Schedule:
    finish = None
    if plan.epilogue:
        blocks = plan.epilogue.in_blocks(plan.tall, plan.lowered.problem.result.shape[-1], plan.kernel.accumulator)
        finish = program_launch(blocks, threads)
    table, workspace = attention.table(plan, finish)
    buffers, tasks = (*(finish.buffers if finish else ()), *attention.buffers(plan)), plan.tasks
    main = CpuLaunch(buffers, kernels.of_attention(plan.kernel), table, tasks, min(threads, tasks), workspace)
    steps = [program_launch(arranged, threads) for arranged in others]
    # Only the merge comes after it.
    steps.insert(len(steps) - bool(plan.partials), main)
    return _with_steps(plan.lowered, steps, threads)
