"""The CPU's implementations: three algorithms, each on several numbers of threads."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from dispatch.core import host
from dispatch.core.desc import TensorDesc
from dispatch.core.implementation import BaseImplementation, Floor, Terms
from dispatch.core.problem import Problem
from dispatch.core.rules import Range
from dispatch.core.schedule import Check, Guard, Schedule, concatenated, keeping_nothing
from dispatch.impls.lowering import checks, products, table
from dispatch.impls.lowering.lowered import Lowered
from dispatch.impls.numba import scheduling
from dispatch.impls.numba.planning import arrange, attention, matrix, winograd
from dispatch.impls.numba.planning.arrange import CPU, Arrangement
from dispatch.impls.numba.planning.work import MAP_TERMS, LaunchWork, cold_terms, joined, threaded_terms, work_of


class Planned(Struct, frozen=True):
    """An algorithm's launches for a problem."""

    #: What the algorithm made of the problem.
    own: Any
    #: Of the launches that run a program. A product's come before its own.
    arrangements: Sequence[Arrangement]
    work: Sequence[LaunchWork]
    lowered: Lowered


def _planned(own: Any, lowered: Lowered) -> Planned:
    arrangements = arrange.arrange_all(lowered.launches)
    return Planned(
        own, arrangements, [joined([*map(work_of, group)]) for group in arrange.in_groups(arrangements)], lowered
    )


def _divided(
    problem: Problem, threads: int, divide: Callable[..., Any], prepare: Callable[..., Any], *args: Any
) -> Planned:
    """A product in tasks for so many threads. All counts of threads share what `prepare` makes of it."""
    memo, key = problem.memo, (prepare, *args)
    if (divided := memo.get((key, threads))) is None:
        if (whole := memo.get(key)) is None:
            own = prepare(problem, *args)
            whole = memo[key] = _planned(own, own.lowered)
        tasks, work = divide(whole.own, threads)
        divided = memo[key, threads] = Planned(tasks, whole.arrangements, [*whole.work, *work], whole.lowered)
    return divided


class Threaded(BaseImplementation):
    """The same kernels on one thread, on all usable ones, or on a power of two in between."""

    layouts = None
    post_ops = None
    in_place = takes_graphs = absorbs_views = True
    route_group = "numba"
    #: What its name, and the name of its coefficients, have before the threading.
    algorithm = priced_like = ""
    #: Terms that no call stays under.
    least_per_call: ClassVar[Terms] = {"calls": 1}

    def __init__(self, count: int, usable: int) -> None:
        """A `count` of 0 stands for all usable threads."""
        self.threads = count or usable
        threading = "serial" if count == 1 else f"parallel{count or ''}"
        self.name = f"numba:{self.algorithm}{threading}"
        self._serial, self._parallel = (f"numba:{self.priced_like}{kind}" for kind in ("serial", "parallel"))

    @abstractmethod
    def planned(self, problem: Problem) -> Planned: ...

    def work(self, problem: Problem) -> Sequence[LaunchWork]:
        """The work of each launch."""
        return self.planned(problem).work

    def priced_as(self, problem: Problem) -> str:
        """With nothing to share out, a parallel variant runs just as the serial one does."""
        shares = self.threads > 1 and any([work.tasks > 1 for work in self.work(problem)])
        return self._parallel if shares else self._serial

    def terms(self, problem: Problem) -> Terms:
        return threaded_terms(self.work(problem), self.threads)

    def terms_in_graph(self, problem: Problem, working_set: int) -> Terms:
        """No Python runs for it, and the other steps' weights have pushed its own out of the caches."""
        terms, planned = {**self.terms(problem), "calls": 0}, self.planned(problem)
        threads = min(self.threads, max([work.tasks for work in planned.work], default=1))
        # Of a table it may read only some rows.
        nbytes = min(planned.lowered.constant_bytes, sum([work.nbytes for work in planned.work]))
        for name, amount in cold_terms(nbytes, working_set, threads).items():
            terms[name] = max(terms.get(name, 0), amount)
        return terms

    @abstractmethod
    def least_per_operation(self, op: str) -> Terms:
        """Terms that each of the op's operations adds at least, on one thread with vectors of one lane."""

    def floors(self, op: str, itemsize: int) -> Sequence[Floor]:
        each = {name: amount / arrange.lanes_for(itemsize) for name, amount in self.least_per_operation(op).items()}
        shared = {name: amount / self.threads for name, amount in each.items()}
        woken = {**self.least_per_call, "launches": 1, "parallel launches": 1, "threads woken": 1}
        alone = Floor(self._serial, self.least_per_call, each, only_ties=self.threads > 1)
        return [alone, Floor(self._parallel, woken, shared)][: self.threads]

    def layouts_for(self, problem: Problem) -> Collection[str] | None:
        return table.layouts_for(problem)

    def unsupported(self, problem: Problem) -> str | None:
        if (key := (self.algorithm, "reason")) not in problem.memo:
            problem.memo[key] = table.unsupported(problem, CPU) or self.declines(problem)
        return problem.memo[key]

    def declines(self, problem: Problem) -> str | None:
        """Why the algorithm does not suit the problem, or None."""
        return None

    def check(self, desc: TensorDesc, allowed: Range) -> Schedule:
        if (launches := checks.range_check(desc, allowed)) is None:
            return super().check(desc, allowed)
        looking = scheduling.schedule_of(launches, 1)
        return replace(looking, steps=[*looking.steps, Check((0,), allowed, flagged=True)])


class Streaming(Threaded):
    """Each op as its lowering has it."""

    ops = frozenset(table.LOWERINGS)
    takes_prologues = True

    def least_per_operation(self, op: str) -> Terms:
        """A fold loads two factors, multiplies and adds. An unrolled window has only a load and one instruction."""
        if op == "attention":
            return {"attention products": 1}
        return {"vector operations": 4 if op in products.MATRIX_PRODUCTS else 2}

    def planned(self, problem: Problem) -> Planned:
        if table.has_own_skeleton(problem):
            return _divided(problem, self.threads, attention.tasks_of, attention.with_features_in_lanes)
        if Streaming not in problem.memo:
            lowered = table.lower(problem, CPU)
            problem.memo[Streaming] = _planned(lowered, lowered)
        return problem.memo[Streaming]

    def schedule(self, problem: Problem) -> Schedule:
        planned = self.planned(problem)
        if table.has_own_skeleton(problem):
            return scheduling.attending(planned.own, planned.arrangements, self.threads)
        # A result that cannot stay in the cache would only push out what could, and be read before it is overwritten.
        streams = sum([desc.nbytes for desc in problem.tensors]) > 1.5 * host.facts().l3_bytes
        streams = streams and problem.result.nbytes > host.facts().l3_bytes / 2 and not problem.updates
        return scheduling.schedule_of(planned.own, self.threads, planned.arrangements, streams)


class Tiled(Threaded):
    ops = frozenset({*products.MATRIX_PRODUCTS, *products.CONVOLUTIONS, "attention"})
    algorithm = priced_like = "tiled-"
    revision = 2
    least_per_call: ClassVar[Terms] = {"calls": 1, "launches": 1}

    def declines(self, problem: Problem) -> str | None:
        return products.unsupported_by_tiles(problem)

    def split_terms(self, problem: Problem, terms: Terms) -> Sequence[tuple[str, int, Terms]]:
        """An epilogue is an ordinary map. Priced as one, it is not split off for an error in a seldom seen rate."""
        groups = super().split_terms(problem, {name: n for name, n in terms.items() if name not in MAP_TERMS})
        if of_map := {MAP_TERMS[name]: terms[name] for name in terms.keys() & MAP_TERMS.keys()}:
            return [
                *groups,
                (groups[0][0].replace(self.priced_like, ""), Streaming.revision, dict(sorted(of_map.items()))),
            ]
        return groups

    def least_per_operation(self, op: str) -> Terms:
        return {"attention products" if op == "attention" else "vector products": 1}

    def planned(self, problem: Problem) -> Planned:
        return self._tiling(problem)

    def _tiling(self, problem: Problem) -> Planned:
        if table.has_own_skeleton(problem):
            return _divided(problem, self.threads, attention.tasks_of, attention.with_queries_in_lanes)
        return _divided(problem, self.threads, matrix.tilings, matrix.products_of)

    def schedule(self, problem: Problem) -> Schedule:
        tiling = self._tiling(problem)
        if table.has_own_skeleton(problem):
            return scheduling.attending(tiling.own, tiling.arrangements, self.threads)
        return scheduling.tiled(tiling.own[0], tiling.own[1], tiling.arrangements, self.threads)


class Winograd(Tiled):
    """Its work is that of the direct product, and the transforms."""

    ops = frozenset({"conv2d"})
    # The direct product that may follow needs the operands of the post-ops as they were.
    in_place = False
    least_per_call: ClassVar[Terms] = {**Tiled.least_per_call, "checks": 1}
    side: int

    def declines(self, problem: Problem) -> str | None:
        return winograd.unsupported(problem, self.side) or super().declines(problem)

    def least_per_operation(self, op: str) -> Terms:
        return {"vector products": (self.side + 2) ** 2 / (3 * self.side) ** 2}

    def planned(self, problem: Problem) -> Planned:
        return _divided(problem, self.threads, winograd.patches_of, winograd.convolution_of, self.side)

    def terms(self, problem: Problem) -> Terms:
        return {**super().terms(problem), "checks": 1}

    def schedule(self, problem: Problem) -> Schedule:
        # The fallback is rare, so it packs its weights each time, and a constant keeps only the transformed ones.
        patches, direct = self.planned(problem), keeping_nothing(super().schedule(problem))
        parts = (
            scheduling.by_winograd(patches.own, patches.arrangements, self.threads),
            replace(direct, steps=[Guard(len(direct.steps)), *direct.steps]),
        )
        return concatenated(problem.tensors, direct.arguments, [(part, range(direct.arguments)) for part in parts])


class Winograd2(Winograd):
    algorithm, side = "winograd2-", 2


class Winograd4(Winograd):
    algorithm, side = "winograd4-", 4
