"""The terms of launches on a CPU."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from dispatch.core import host
from dispatch.core.dtypes import F64
from dispatch.impls.ir.approximations import IN_THE_LIBRARY
from dispatch.impls.ir.program import Program, operations
from dispatch.impls.lowering.views import volume
from dispatch.impls.numba.planning.arrange import DENSE, EACH_ELEMENT, FIXED, STRIDED, TRANSPOSED, Arrangement, Variant

#: The terms of a product's epilogue that a map has too, and their names there.
MAP_TERMS = {"epilogue operations": "vector operations", "library calls": "library calls"}


class LaunchWork(Struct, frozen=True):
    tasks: int
    nbytes: int
    #: Amounts that divide among the threads.
    amounts: dict[str, float]


@lru_cache(maxsize=4096)
def _per_element(program: Program, variant: Variant) -> tuple[int, int, int, int, int, int]:
    """The operations for each element and row. Then an element's bytes, strided and shuffled accesses, and calls."""
    nbytes = strided = shuffled = 0
    for slot, mode, size, changes in zip(program.slots, variant.modes, program.itemsizes, variant.changes, strict=True):
        if slot.use != "index" and changes == EACH_ELEMENT and mode != FIXED:
            nbytes += size
            strided += mode == STRIDED
            shuffled += mode not in (DENSE, STRIDED)
    varying = tuple([changes == EACH_ELEMENT for changes in variant.changes])
    calls = sum([node.op in IN_THE_LIBRARY and node.dtype == F64 for node in program.nodes])
    return *operations(program, varying), nbytes, strided, shuffled, calls


def work_of(arranged: Arrangement) -> LaunchWork:
    return LaunchWork(arranged.tasks, arranged.launch.footprint, amounts_of(arranged))


def joined(parts: Sequence[LaunchWork]) -> LaunchWork:
    """The work of launches that run as one."""
    if len(parts) == 1:
        return parts[0]
    amounts: dict[str, float] = {}
    for part in parts:
        amounts |= {name: amounts.get(name, 0) + amount for name, amount in part.amounts.items()}
    return LaunchWork(max([part.tasks for part in parts]), sum([part.nbytes for part in parts]), amounts)


def amounts_of(arranged: Arrangement) -> dict[str, float]:
    program, variant = arranged.launch.program, arranged.variant
    each, per_row, nbytes, strided, shuffled, calls = _per_element(program, variant)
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
    if calls:
        amounts["library calls"] = calls * (elements if program.stores_elements else rows)
    if program.selects:
        offers = rows * pieces * arranged.launch.offers
        amounts["entries inserted" if variant.places else "entries sorted"] = offers
        amounts["vectors of entries"] = offers * variant.places / variant.lanes
    if strided or shuffled:
        amounts["strided elements"] = elements * strided
        amounts["transposed elements" if TRANSPOSED in variant.modes else "shuffled elements"] = elements * shuffled
    return amounts


def epilogue_amounts(arranged: Arrangement) -> dict[str, float]:
    """Storing a sum comes with every product. What the bias and the post-ops add to that is a term of its own."""
    amounts, each = amounts_of(arranged), _per_element(arranged.launch.program, arranged.variant)[0]
    if each > 1:
        amounts["epilogue operations"] = amounts["vector operations"] * (1 - 1 / each)
        amounts["vector operations"] /= each
    return amounts


def cold_terms(nbytes: int, working_set: int, threads: int) -> dict[str, float]:
    """For reading so many bytes, which are read again only after `working_set` others."""
    facts, terms = host.facts(), {}
    if nbytes and working_set > threads * facts.l2_bytes / 2:
        terms["bytes beyond L2"] = nbytes / threads
    if nbytes and working_set > facts.l3_bytes / 2:
        terms["bytes beyond L3"], terms["bytes beyond L3, all threads"] = nbytes / threads, nbytes
    return terms


def threaded_terms(launches: Sequence[LaunchWork], threads: int) -> dict[str, float]:
    """What the busiest thread does, and what they all share."""
    facts = host.facts()
    terms: dict[str, float] = {}
    for work in launches:
        if (used := min(threads, work.tasks)) == 1:
            share, own = 1.0, work.amounts.copy()
        else:
            share = -(-work.tasks // used) / work.tasks
            own = dict(zip(work.amounts, map(share.__mul__, work.amounts.values()), strict=True))
            own["parallel launches"], own["threads woken"] = 1, used - 1
        # A cache that holds part of the data serves about that part.
        if (beyond := work.nbytes * share - facts.l2_bytes / 2) > 0:
            own["bytes beyond L2"] = beyond
            if (beyond := work.nbytes - facts.l3_bytes / 2) > 0:
                own["bytes beyond L3"], own["bytes beyond L3, all threads"] = beyond * share, beyond
        for name in terms.keys() & own.keys() if terms else ():
            own[name] += terms[name]
        terms |= own
    terms["calls"], terms["launches"] = 1, len(launches)
    return terms
