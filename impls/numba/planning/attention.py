"""How attention divides into tasks on a CPU. codegen/attention.py runs what is laid out here.

With many queries the lanes of a vector are queries, and the keys and values are read an element at a time, as a matrix
tile reads A. With few, the lanes are features, and the keys are split among the tasks.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from dispatch.core import host
from dispatch.core.problem import Problem
from dispatch.core.schedule import NO_MEMORY, SCRATCH, CpuLaunch
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.lowering import attention, products
from dispatch.impls.lowering.attention import FEATURE, GROUP, KEY, QUERY, VALUE, Attention
from dispatch.impls.lowering.lowered import Lowered, Views
from dispatch.impls.lowering.views import Axis, Nest, constant_view
from dispatch.impls.numba.planning import arrange, blocking
from dispatch.impls.numba.planning.arrange import CPU, DENSE, FIXED, STRIDED
from dispatch.impls.numba.planning.blocking import Epilogue, Registers
from dispatch.impls.numba.planning.work import LaunchWork, epilogue_amounts
from dispatch.impls.numba.tables import AttentionTable, EpilogueTable, HeadAxis

#: In the order of a launch's buffers.
OPERANDS = ("q", "k", "v", "mask", "scale", "length")
#: The axes of the space that the table has each tensor's strides along.
_AXES = {
    "q": {"head": GROUP, "row": QUERY, "along": FEATURE},
    "k": {"row": KEY, "along": FEATURE},
    "v": {"row": KEY, "along": VALUE},
    "mask": {"head": GROUP, "row": QUERY, "along": KEY},
}
#: The most keys at a time. Their scores for 64 queries then stay in the L1 cache beside the queries and the sums.
STEP = 64
#: The most queries of a task that has features in its lanes.
FEW = 4
#: The keys are split until there are so many tasks, which is enough for 16 threads, or a piece has so few keys.
TASKS, LEAST_PIECE = 32, 256


class Operand(Struct, frozen=True):
    dtype: np.dtype
    #: How it lies along its last axis.
    mode: str


class Kernel(Struct, frozen=True):
    """All that a kernel is compiled for."""

    lanes_are_queries: bool
    accumulator: np.dtype
    #: For each of `OPERANDS`, if it is given.
    operands: tuple[Operand | None, ...]
    causal: bool
    as_written: bool
    #: With queries in the lanes, the tile. Else the queries of a task, and the vectors of values in registers.
    registers: Registers
    #: The features of the values beyond whole tiles, or beyond whole vectors.
    rest: int
    #: Whether all queries have the same mask, and whether the sums are so long that they need float64.
    shares_mask: bool
    is_long: bool


class Plan(Struct, frozen=True):
    #: It has the launch that merges pieces, if there is one.
    lowered: Lowered
    space: Attention
    kernel: Kernel
    #: How many axes of the space number the heads.
    head_rank: int
    #: The queries of a task, the pieces of the keys, and the keys at a time.
    tall: int
    pieces: int
    step: int
    epilogue: Epilogue | None
    partials: Views

    @property
    def heads(self) -> int:
        return math.prod(self.space.shape[: self.head_rank])

    @property
    def rows(self) -> int:
        return math.prod(self.space.shape[self.head_rank : VALUE])

    @property
    def tasks(self) -> int:
        return self.heads * -(-self.rows // self.tall) * self.pieces


def _kernel(lowered: Lowered, space: Attention, wide: bool, registers: Registers, rest: int, keys: int) -> Kernel:
    given, along = dict(lowered.step.args), {name: axes["along"] for name, axes in _AXES.items()}

    def operand(name: str) -> Operand:
        stride = space.views[name].strides[along[name]] if name in along else 0
        stride = 1 if name in along and space.shape[along[name]] == 1 else stride
        return Operand(lowered.descs[given[name]].dtype, {0: FIXED, 1: DENSE}.get(stride, STRIDED))

    operands = tuple([operand(name) if name in given else None for name in OPERANDS])
    shares_mask = wide and "mask" in given and not space.views["mask"].strides[QUERY]
    is_long = keys > attention.MOST_BLOCKS * STEP
    causal, as_written = lowered.attrs["causal"], lowered.attrs["as_written"]
    return Kernel(wide, lowered.step.accumulator, operands, causal, as_written, registers, rest, shares_mask, is_long)


def with_queries_in_lanes(problem: Problem) -> Plan:
    lowered = Lowered(problem, CPU)
    space, dtype, program = attention.of(lowered), lowered.step.accumulator, products.epilogue(lowered.signature)
    shape, nowhere = space.shape, constant_view(0, len(space.shape))
    registers = blocking.registers_for(shape[QUERY], dtype)
    kernel = _kernel(lowered, space, True, registers, shape[VALUE] % registers.rows, shape[KEY])
    slots = [nowhere if name == "product" else space.views[name] for name in program.names]
    axes = [Axis(size, tuple([view.strides[n] for view in slots])) for n, size in enumerate(shape[:KEY])]
    epilogue = blocking.finishing(program, space.views, Nest(tuple([view.offset for view in slots]), axes, []), dtype)
    step = blocking.even_parts(max(shape[KEY], 1), STEP + registers.rows, registers.rows)
    return Plan(lowered, space, kernel, len(shape) + QUERY, registers.width, 1, step, epilogue, {})


def with_features_in_lanes(problem: Problem) -> Plan:
    lowered = Lowered(problem, CPU)
    space, lanes = attention.of(lowered), arrange.vector_bytes() // lowered.step.accumulator.itemsize
    shape = space.shape
    rows, vectors = shape[GROUP] * shape[QUERY], -(-shape[VALUE] // lanes)
    tall = blocking.even_parts(rows, FEW, 1)
    pieces = max(min(-(-TASKS // (space.heads * -(-rows // tall))), shape[KEY] // LEAST_PIECE), 1)
    most = min((20 if blocking.has_many_registers() else 10) // tall, 8)
    registers = Registers(tall, max(count for count in range(1, most + 1) if vectors % count == 0), lanes)
    kernel = _kernel(lowered, space, False, registers, bool(shape[VALUE] % lanes), shape[KEY] // pieces)
    partials = attention.in_pieces(lowered, space, pieces, 1)
    return Plan(lowered, space, kernel, len(shape) + GROUP, tall, pieces, STEP, None, partials)


def tasks_of(plan: Plan, threads: int) -> tuple[Plan, list[LaunchWork]]:
    """They are the same for any number of threads."""
    kernel, (queries, width, keys, features) = plan.kernel, plan.space.shape[QUERY:]
    lanes, blocks = kernel.registers.lanes, plan.tasks // plan.pieces
    seen = attention.keys_seen(queries, keys, plan.tall, kernel.causal)
    if kernel.lanes_are_queries:
        scores, vectors = blocks * seen * kernel.registers.vectors, (features + width) * kernel.registers.vectors
        copied = any([own != Operand(kernel.accumulator, DENSE) for own in kernel.operands[1:3]])
        assert plan.epilogue is not None
        amounts = epilogue_amounts(plan.epilogue.arranged) | {
            "attention products": scores * (features + width),
            "keys copied": copied * blocks * seen * (features + width) / lanes,
        }
    else:
        scores, vectors = blocks * seen * plan.tall / lanes, -(-features // lanes) - (-width // lanes)
        amounts = {"attention products": scores * lanes * vectors, "key vectors": blocks * seen * vectors}
    amounts |= {
        "score vectors": scores,
        "mask vectors": scores * bool(kernel.operands[3] and not kernel.shares_mask),
        "query vectors": plan.tasks * vectors,
    }
    footprint = sum([desc.nbytes for desc in plan.lowered.descs])
    return plan, [LaunchWork(plan.tasks, footprint, amounts)]


def buffers(plan: Plan) -> Sequence[int]:
    views = plan.space.views
    return [
        *[views[name].buffer if name in views else NO_MEMORY for name in OPERANDS],
        SCRATCH if plan.partials else NO_MEMORY,
    ]


def table(plan: Plan, finish: CpuLaunch | None) -> tuple[list[int], int]:
    """The kernel's table, and the bytes of its workspace. `finish` is the epilogue's launch."""
    kernel, (shape, views), size = plan.kernel, plan.space, plan.kernel.accumulator.itemsize
    dtypes = {name: own.dtype for name, own in zip(OPERANDS, kernel.operands, strict=True) if own}

    def stride(name: str, axis: int) -> int:
        return views[name].strides[axis] * dtypes[name].itemsize if name in dtypes else 0

    lists: list[int] = []
    for axis in [axis for axis in reversed(range(plan.head_rank)) if shape[axis] > 1]:
        lists += words(HeadAxis(shape[axis], *[stride(name, axis) for name in HeadAxis.__struct_fields__[1:]]))
    # With room for whole vectors and tiles.
    features, width, step = (count + arrange.MOST_LANES for count in (shape[FEATURE], shape[VALUE], plan.step))
    pitch = blocking.pitch_of(shape[VALUE], kernel.accumulator) * size
    *areas, finish_at, end = blocking.workspace_areas(
        len(finish.buffers) if finish else 0,
        *[plan.tall * size * count for count in (features, step, step, 2 * width)],
        *[plan.tall * pitch + 64, step * max(features, width) * size, finish.workspace_bytes] if finish else [0, 0, 0],
    )
    epilogue = AttentionTable.nbytes() + WORD_BYTES * len(lists)
    stays_cached = shape[KEY] * (shape[FEATURE] + shape[VALUE]) * size <= host.facts().l2_bytes // 2
    own = AttentionTable(
        rows=plan.rows,
        queries=shape[QUERY],
        keys=shape[KEY],
        features=shape[FEATURE],
        width=shape[VALUE],
        tall=plan.tall,
        blocks=-(-plan.rows // plan.tall),
        pieces=plan.pieces,
        step=plan.step,
        fetching_rows=1 if stays_cached else plan.rows,
        head_rank=len(lists) // len(HeadAxis.__struct_fields__),
        **{f"{name}_{kind}": stride(name, axis) for name, own in _AXES.items() for kind, axis in own.items()},
        epilogue=epilogue if finish else 0,
        **{f"{n}_at": plan.partials[n].offset * size if plan.partials else 0 for n in ("weighted", "total", "peak")},
        pitch=pitch,
        **dict(zip(("panel", "scores", "added", "sums", "block", "copy"), areas, strict=True)),
    )
    if finish and plan.epilogue:
        lists += (
            *words(plan.epilogue.table(finish.kernel, epilogue + EpilogueTable.nbytes(), finish_at)),
            *finish.table,
        )
    return [*words(own), *lists], end
