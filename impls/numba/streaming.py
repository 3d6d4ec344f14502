"""The numba implementations of the memory-bound ops."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from dispatch.core import host
from dispatch.core.implementation import Implementation, Kernel, Terms
from dispatch.core.problem import Problem
from dispatch.impls import lowering
from dispatch.impls.lowering.plan import Plan
from dispatch.impls.lowering.views import volume
from dispatch.impls.numba import arrange, native, threads
from dispatch.impls.numba.arrange import DENSE, EACH_ELEMENT, FIXED, STRIDED, TURNED, Arrangement, Variant
from dispatch.impls.program import Program, operations

#: Below this many elements a kernel ends sooner than another thread could take the GIL and give it back.
HOLDS_GIL = 4096

_TARGET = arrange.Cpu()


class Load(NamedTuple):
    """The work of one launch."""

    tasks: int
    nbytes: int
    #: Amounts that divide among the threads.
    amounts: dict[str, float]


def load_of(arranged: Arrangement) -> Load:
    program, variant = arranged.launch.program, arranged.variant
    each, per_row = operations(program, tuple([changes == EACH_ELEMENT for changes in variant.changes]))
    rows = volume(arranged.outer) * arranged.rows.size
    runs = rows * volume(arranged.runs)
    elements = runs * arranged.run.size * variant.period
    nbytes = shuffled = strided = 0
    for slot, mode, size, changes in zip(program.slots, variant.modes, program.itemsizes, variant.changes, strict=True):
        if slot.use != "index" and changes == EACH_ELEMENT and mode != FIXED:
            nbytes += size
            strided += mode == STRIDED
            shuffled += mode not in (DENSE, STRIDED)
    pieces = -(-volume(arranged.runs) * arranged.run.size // arranged.piece)
    passes = len(program.stages) + program.sweeps
    if variant.columns:
        visits, row_work = elements / (8 * variant.lanes), rows * pieces / variant.lanes
    else:
        visits, row_work = max(runs, rows * pieces), rows * pieces
    amounts = {
        "vector operations": elements * each / variant.lanes,
        "bytes": elements * nbytes,
        "column visits" if variant.columns else "runs": visits * passes,
        "row operations": row_work * per_row,
    }
    if strided or shuffled:
        amounts["strided elements"] = elements * strided
        amounts["transposed elements" if TURNED in variant.modes else "shuffled elements"] = elements * shuffled
    return Load(arranged.tasks, arranged.launch.footprint, amounts)


def threaded_terms(loads: Sequence[Load], count: int) -> Terms:
    """What the busiest thread does, and what they all share."""
    facts = host.facts()
    terms: defaultdict[str, float] = defaultdict(float, calls=1, launches=len(loads))
    for tasks, nbytes, amounts in loads:
        used = min(count, tasks)
        share = -(-tasks // used) / tasks
        for name, amount in amounts.items():
            terms[name] += amount * share
        if used > 1:
            terms["parallel launches"] += 1
            terms["threads woken"] += used - 1
        # A cache that holds part of the data serves about that part.
        if (beyond := nbytes * share - facts.l2_bytes / 2) > 0:
            terms["bytes beyond L2"] += beyond
            if (beyond := nbytes - facts.l3_bytes / 2) > 0:
                terms["bytes beyond L3"] += beyond * share
                terms["bytes beyond L3, all threads"] += beyond
    return terms


@lru_cache(maxsize=4096)
def _kernel(program: Program, variant: Variant) -> int:
    def define() -> Callable[..., int]:
        from dispatch.impls.numba import skeletons

        return skeletons.kernel(program, variant)

    return native.address(f"{program.digest}{tuple(variant)}", define)


def job_of(arranged: Arrangement, arguments: int, streams: bool = False) -> threads.Job:
    program, kernel = arranged.launch.program, _kernel(arranged.launch.program, arranged.variant)
    # A cache line that is written partly past the cache and partly through it is slower than either.
    stretch = (
        min(arranged.piece, arranged.run.size) * arranged.variant.period * program.itemsizes[program.stores[-1][0]]
    )
    in_lines = stretch >= 4096 or (stretch % 128 == 0 and arranged.run.size % 32 == 0)
    streams = (
        streams and in_lines and arranged.launch.buffers[program.stores[-1][0]] >= 0 and program.operations[0] < 32
    )
    return threads.Job(kernel, arranged.tasks, arrange.table(arranged, arguments, streams), arranged.workspace_bytes)


class Threaded(Implementation):
    """The same kernels on one thread, on all usable ones, or on a power of two in between."""

    layouts = None
    post_ops = None
    in_place = True
    #: What the name has before the threading, for families with several algorithms.
    algorithm = ""

    def __init__(self, count: int, usable: int) -> None:
        self.threads = count or usable
        threading = "serial" if count == 1 else f"parallel{count or ''}"
        self.name = f"numba:{self.algorithm}{threading}"

    @abstractmethod
    def loads(self, problem: Problem) -> Sequence[Load]:
        """The work of each launch."""

    def priced_as(self, problem: Problem) -> str:
        """With nothing to share out, a parallel variant runs just as the serial one does."""
        shares = self.threads > 1 and any([load.tasks > 1 for load in self.loads(problem)])
        return f"numba:{self.algorithm}{'parallel' if shares else 'serial'}"

    def terms(self, problem: Problem) -> Terms:
        return threaded_terms(self.loads(problem), self.threads)

    def layouts_for(self, problem: Problem) -> Collection[str] | None:
        return None if lowering.takes_blocked(problem) else lowering.PLAIN

    def unsupported(self, problem: Problem) -> str | None:
        if "dtype reason" not in problem.memo:
            problem.memo["dtype reason"] = lowering.unsupported_dtype(problem)
        return problem.memo["dtype reason"] or self.declines(problem)

    def declines(self, problem: Problem) -> str | None:
        """Why the algorithm does not suit the problem, or None."""
        return None


class Streaming(Threaded):
    ops = frozenset(lowering.LOWERINGS)

    def _planned(self, problem: Problem) -> tuple[Plan, list[Arrangement], list[Load]]:
        if Streaming not in problem.memo:
            plan = lowering.lower(problem, _TARGET)
            arrangements = [arrange.arrange(launch) for launch in plan.launches]
            problem.memo[Streaming] = plan, arrangements, [load_of(arranged) for arranged in arrangements]
        return problem.memo[Streaming]

    def loads(self, problem: Problem) -> Sequence[Load]:
        return self._planned(problem)[2]

    def build(self, problem: Problem) -> Kernel:
        plan, arrangements, _ = self._planned(problem)
        large = max(problem.result.size, problem.operands[0].size) > HOLDS_GIL
        # A result that cannot stay in the cache would only push out what could, and be read before it is overwritten.
        streams = problem.passes_through or problem.result.nbytes > host.facts().l3_bytes / 2
        arguments = len(problem.operands) + 1
        return threads.bind(
            [job_of(arranged, arguments, streams) for arranged in arrangements],
            arguments,
            plan.scratch_bytes,
            self.threads,
            large,
        )
