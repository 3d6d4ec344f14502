"""One implementation's answer to a problem: its route, its terms and their price, or why it is unimplemented."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dispatch.core import host
from dispatch.core.desc import HOST
from dispatch.core.device import DeviceFacts
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import BaseImplementation
from dispatch.core.problem import Problem
from dispatch.core.schedule import Schedule
from dispatch.heuristics.model import store
from dispatch.heuristics.model.costs import TRANSFER, Work
from dispatch.heuristics.model.pricing import Pricer
from dispatch.selection import adapter, forcing, registry
from dispatch.tensor import devices, transfers

#: The place of an implementation that is priced for a device which is not open.
_UNOPENED = "unopened"


@dataclass(slots=True)
class Candidate:
    """One implementation's answer to a problem."""

    implementation: BaseImplementation
    #: The predicted time: None if unimplemented, and infinite if no model prices it or one of its terms.
    seconds: float | None = None
    #: Why it is unimplemented, or None.
    reason: str | None = None
    #: Why automatic choice passes it over whatever its time, or None.
    only_if_forced: str | None = None
    #: The terms of the kernel, and of each step that the adapter adds.
    work: Sequence[Work] = ()
    route: adapter.Route | None = None

    @property
    def impl(self) -> str:
        return self.implementation.name

    def __repr__(self) -> str:
        return f"Candidate(impl={self.impl!r}, seconds={self.seconds!r}, reason={self.reason!r})"

    def schedule(self, problem: Problem) -> Schedule:
        assert self.route is not None
        return adapter.schedule(self.implementation, problem, self.route, self._of_helper)

    def _of_helper(self, problem: Problem) -> Schedule:
        return helper(problem, self.implementation).schedule(problem)


def consider(impl: BaseImplementation, problem: Problem, pricer: Pricer, facts: DeviceFacts | None) -> Candidate:
    """`facts` are those of the device that the implementation or the operands are on."""
    place = impl.device.name if impl.device else _UNOPENED if impl.device_facts else HOST
    if problem.prologue and not impl.takes_prologues:
        return Candidate(impl, reason="it cannot compute an operand as it loads it")
    # With a route, its sharers also share all that they work out about its problem.
    key = place, impl.route_group or impl.name
    if (route := problem.memo.get(key)) is None:
        route = problem.memo[key] = adapter.find_route(impl, problem, place)
    if isinstance(route, str):
        return Candidate(impl, reason=route)
    own = route.problem
    reason = impl.unsupported(own)
    if reason is None and impl.dtypes is not None:
        strays = {desc.dtype for desc in own.tensors if not desc.scalar}
        if strays := strays - set(adapter.taken_dtypes(impl)):
            reason = f"it takes {', '.join(map(str, impl.dtypes))}, not {', '.join(sorted(map(str, strays)))}"
    if reason is not None:
        return Candidate(impl, reason=reason)
    try:
        terms = impl.terms(own) if problem.working_set is None else impl.terms_in_graph(own, problem.working_set)
    except Unimplemented as error:
        return Candidate(impl, reason=min(error.reasons.values()))
    hardware = facts if facts and place != HOST else host.facts()
    work = [Work(hardware, *group) for group in impl.split_terms(own, terms)]
    seconds = sum(map(pricer.seconds, work))
    for leg in route.legs:
        if leg.problem is None:
            assert facts is not None
            source, target = (route.descs[index] for index in leg.tensors)
            given = leg.tensors[source.device != HOST] <= len(problem.operands)
            terms = {} if route.runs_once(leg) else transfers.terms(source, target, facts, given)
            work.append(Work(facts, TRANSFER, 1, terms))
            seconds += pricer.seconds(work[-1])
        elif leg.problem is not own:
            try:
                best = helper(leg.problem, impl, facts)
            except Unimplemented as error:
                return Candidate(impl, reason=f"a step around it cannot run: {min(error.reasons.values())}")
            if not route.runs_once(leg):
                work += best.work
                seconds += best.seconds or 0.0
    # With only a term missing it comes last, and still runs where nothing else can.
    unpriced = seconds == math.inf and any(pricer.rates(each) is None for each in work)
    return Candidate(impl, seconds, None, "no model prices it" if unpriced else None, work, route)


def helper(problem: Problem, around: BaseImplementation | None = None, facts: DeviceFacts | None = None) -> Candidate:
    """The cheapest of our implementations for a step `around` another's kernel, where the step's tensors live."""
    place, pricer = problem.result.device, store.pricer()
    if place == HOST:
        ours = [impl for impl in registry.on_host_for(problem.op, pricer.threads) if not registry.is_registered(impl)]
        allowed = [impl for impl in ours if not forcing.policy(problem.op, None).objection(impl.name)]
        # The first is the reference, which as the oracle uses no other.
        impls: Sequence[BaseImplementation] = ours[:1] if around is ours[0] or not allowed else allowed
    else:
        device = None if place == _UNOPENED else devices.find(place)
        facts = device.facts if device else facts
        assert facts is not None
        impls = registry.on_device(facts, device)
    candidates = [consider(impl, problem, pricer, facts) for impl in impls if problem.op in impl.ops]
    if supported := [candidate for candidate in candidates if candidate.reason is None]:
        return min(supported, key=seconds_of)
    raise Unimplemented(problem.op, {candidate.impl: str(candidate.reason) for candidate in candidates})


def seconds_of(candidate: Candidate) -> float:
    return math.inf if candidate.seconds is None else candidate.seconds
