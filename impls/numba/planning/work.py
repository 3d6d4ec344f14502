"""The terms of launches on a CPU."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from dispatch.core import host
from dispatch.impls.ir.program import Program, operations
from dispatch.impls.lowering.views import volume
from dispatch.impls.numba.planning.arrange import DENSE, EACH_ELEMENT, FIXED, STRIDED, TRANSPOSED, Arrangement, Variant


class LaunchWork(Struct, frozen=True):
    tasks: int
    nbytes: int
    #: Amounts that divide among the threads.
    amounts: dict[str, float]


@lru_cache(maxsize=4096)
def _per_element(program: Program, variant: Variant) -> tuple[int, int, int, int, int]:
    """The operations for each element and row. Then an element's bytes, and its strided and shuffled accesses."""
    nbytes = strided = shuffled = 0
    for slot, mode, size, changes in zip(program.slots, variant.modes, program.itemsizes, variant.changes, strict=True):
        if slot.use != "index" and changes == EACH_ELEMENT and mode != FIXED:
            nbytes += size
            strided += mode == STRIDED
            shuffled += mode not in (DENSE, STRIDED)
    varying = tuple([changes == EACH_ELEMENT for changes in variant.changes])
    return *operations(program, varying), nbytes, strided, shuffled


def work_of(arranged: Arrangement) -> LaunchWork:
    program, variant = arranged.launch.program, arranged.variant
    each, per_row, nbytes, strided, shuffled = _per_element(program, variant)
    rows, runs_in_row = volume(arranged.outer) * arranged.rows.size, volume(arranged.runs)
    elements = rows * runs_in_row * arranged.run.size * variant.period
    pieces = -(-runs_in_row * arranged.run.size // arranged.piece)
    if variant.columns:
        visits, row_work = elements / (8 * variant.lanes), rows * pieces / variant.lanes
    else:
        visits, row_work = rows * max(runs_in_row, pieces), rows * pieces
    amounts = {
        "vector operations": elements * each / variant.lanes,
        "bytes": elements * nbytes,
        "column visits" if variant.columns else "runs": visits * (len(program.stages) + program.stores_elements),
        "row operations": row_work * per_row,
    }
    if strided or shuffled:
        amounts["strided elements"] = elements * strided
        amounts["transposed elements" if TRANSPOSED in variant.modes else "shuffled elements"] = elements * shuffled
    return LaunchWork(arranged.tasks, arranged.launch.footprint, amounts)


def threaded_terms(launches: Sequence[LaunchWork], threads: int) -> dict[str, float]:
    """What the busiest thread does, and what they all share."""
    facts = host.facts()
    terms: defaultdict[str, float] = defaultdict(float, calls=1, launches=len(launches))
    for work in launches:
        used = min(threads, work.tasks)
        share = -(-work.tasks // used) / work.tasks
        for name, amount in work.amounts.items():
            terms[name] += amount * share
        if used > 1:
            terms["parallel launches"] += 1
            terms["threads woken"] += used - 1
        # A cache that holds part of the data serves about that part.
        if (beyond := work.nbytes * share - facts.l2_bytes / 2) > 0:
            terms["bytes beyond L2"] += beyond
            if (beyond := work.nbytes - facts.l3_bytes / 2) > 0:
                terms["bytes beyond L3"] += beyond * share
                terms["bytes beyond L3, all threads"] += beyond
    return terms
