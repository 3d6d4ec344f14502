"""The primitive descriptor: which implementations support a problem, what each would cost, and which is chosen."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from dispatch.core import changes, host
from dispatch.core.desc import HOST
from dispatch.core.device import DeviceFacts
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import BaseImplementation
from dispatch.core.locks import cached_property
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.schedule import Schedule
from dispatch.heuristics.model import store
from dispatch.heuristics.model.costs import TRANSFER, Work
from dispatch.heuristics.model.perflog import Record
from dispatch.heuristics.model.pricing import Pricer
from dispatch.selection import adapter, forcing, registry
from dispatch.tensor import devices, transfers

#: The place of an implementation that is priced for a device which is not open.
_UNOPENED = "unopened"
#: Of candidates with the same price the first wins, and those on a device come last.
_AFTER_THE_HOSTS = 1 << 30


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


def _consider(impl: BaseImplementation, problem: Problem, pricer: Pricer, facts: DeviceFacts | None) -> Candidate:
    """`facts` are those of the device that the implementation or the operands are on."""
    place = impl.device.name if impl.device else _UNOPENED if impl.device_facts else HOST
    # Variants that differ only in their threads share a route, and with it all that they work out about its problem.
    key = type(impl), place, impl.shares_routes or impl.name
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
    work = [
        Work(facts if facts and place != HOST else host.facts(), impl.priced_as(own), impl.revision, impl.terms(own))
    ]
    seconds = pricer.seconds(work[0])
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
    candidates = [_consider(impl, problem, pricer, facts) for impl in impls if problem.op in impl.ops]
    if supported := [candidate for candidate in candidates if candidate.reason is None]:
        return min(supported, key=_seconds)
    raise Unimplemented(problem.op, {candidate.impl: str(candidate.reason) for candidate in candidates})


def _seconds(candidate: Candidate) -> float:
    return math.inf if candidate.seconds is None else candidate.seconds


#: The seconds of an implementation's floor for a call, its place among those on the host, itself, and the seconds of
#: its floor for each operation.
Entrant = tuple[float, int, Any, float]


@lru_cache(maxsize=512)
def _entrants(op: str, pricer: Pricer, policy: forcing.Policy) -> list[Entrant]:
    entrants = []
    for place, impl in enumerate(_listed_on_host(op, pricer.threads, policy)):
        if policy.wants(impl.name):
            floors = [own for own in impl.floors(op) if policy is not forcing.FREE or not own.only_ties]
            fixed, each = zip(*[pricer.floor(own, impl.revision) for own in floors] or [(0.0, 0.0)], strict=True)
            entrants.append((min(fixed), place, impl, min(each)))
    return sorted(entrants)


changes.listeners.append(_entrants.cache_clear)


def _is_listed(impl: BaseImplementation, op: str, policy: forcing.Policy) -> bool:
    """One that is forced by name is listed even if it lacks the op, so that it can say so."""
    return op in impl.ops or bool(policy.forced and impl.name in policy.forced.names)


def _listed_on_host(op: str, threads: int, policy: forcing.Policy) -> Sequence[BaseImplementation]:
    return [impl for impl in registry.on_host(threads) if _is_listed(impl, op, policy)]


class BaseDescriptor:
    """A problem, its candidates, and the choice among them."""

    def __init__(self, problem: Problem, impl: str | None = None) -> None:
        self.problem = problem
        self.asked = impl
        self.policy = forcing.policy(problem.op, impl)
        self.pricer = store.pricer()
        self.threads = self.pricer.threads
        self._place, self._facts = HOST, None
        for desc in problem.tensors:
            if desc.device != HOST:
                self._place, self._facts = desc.device, devices.find(desc.device).facts
        self._considered: dict[str, Candidate] = {}

    def _ask(self, impl: BaseImplementation, facts: DeviceFacts | None) -> Candidate:
        if (candidate := self._considered.get(impl.name)) is None:
            if self.problem.steps[0].op not in impl.ops:
                candidate = Candidate(impl, reason=self._lacks_the_op())
            elif self.policy.excluded and (objection := self.policy.objection(impl.name)):
                candidate = Candidate(impl, reason=objection)
            else:
                candidate = _consider(impl, self.problem, self.pricer, impl.device.facts if impl.device else facts)
            self._considered[impl.name] = candidate
        return candidate

    def _lacks_the_op(self, condition: str = "") -> str:
        reason, rule = f"it has no kernel for {self.problem.op}{condition}", self.policy.forced
        if rule is None or rule.ops is not None or self.asked is not None:
            return reason
        return f"{reason}; {rule.origin} holds for every op, and dp.force(..., ops=[...]) only for some"

    def _is_listed(self, impl: BaseImplementation) -> bool:
        return _is_listed(impl, self.problem.op, self.policy)

    def _on_host(self) -> Sequence[BaseImplementation]:
        return _listed_on_host(self.problem.op, self.threads, self.policy)

    def _wants_a_device(self) -> bool:
        return any(self.policy.wants(impl.name) for impl in registry.on_no_device())

    @cached_property
    def _on_device(self) -> list[Candidate]:
        absent = [impl for impl in registry.on_no_device() if self._is_listed(impl)]
        if all(self.policy.objection(impl.name) for impl in absent):
            return [Candidate(impl, reason=self.policy.objection(impl.name)) for impl in absent]
        device = devices.default() if self._place == HOST else devices.find(self._place)
        if isinstance(device, str):
            return [Candidate(impl, reason=device) for impl in absent]
        impls = filter(self._is_listed, registry.on_device(device.facts, device))
        candidates = [self._ask(impl, device.facts) for impl in impls]
        note = "the device flushes subnormal numbers" if device.flushes_subnormals else None
        if self._place == HOST and (note := note or self.pricer.objection(device.facts)):
            return [c if c.reason else replace(c, only_if_forced=note) for c in candidates]
        return candidates

    def _device_could_win(self, seconds: float) -> bool:
        """Whether any device that the model has measured would be faster, as priced without loading a driver."""
        if seconds <= self.pricer.least_on_a_device:
            return False
        nbytes = sum([desc.nbytes for desc in (*self.problem.operands, self.problem.result) if not desc.constant])
        return any(
            self.problem.op in impl.ops and _seconds(_consider(impl, self.problem, self.pricer, facts)) < seconds
            for facts in self.pricer.devices_under(seconds, nbytes)
            for impl in registry.on_device(facts, None)
        )

    def _least_transfer(self, facts: DeviceFacts) -> float:
        """What an implementation on the host pays at least for the problem's tensors that are on the device."""
        total, outputs = 0.0, self.problem.outputs
        for index, desc in enumerate(self.problem.tensors):
            if desc.device != HOST:
                on_host = desc.like(desc.shape, desc.dtype, HOST)
                ends = (on_host, desc) if index in outputs else (desc, on_host)
                total += self.pricer.seconds(Work(facts, TRANSFER, 1, transfers.terms(*ends, facts, given=False)))
        return total

    def ranking(self) -> Iterator[Candidate]:
        """The candidates that may run, cheapest first.

        A miss has to be cheap, so one is priced only once its floor is below the best so far, and devices are
        opened only once one of them could be next.
        """
        problem, forced = self.problem, self.policy.forced is not None
        step = problem.steps[0]
        queue = _entrants(step.op, self.pricer, self.policy)
        # Along an axis that is broadcast, a kernel may do one operation for many.
        if (count := OPS[step.op].operations) and 0 not in problem.operands[0].strides:
            operations = count(step, problem.operands, problem.result)
            queue = sorted([(fixed + each * operations, place, impl, 0.0) for fixed, place, impl, each in queue])
        else:
            queue = queue.copy()
        on_host, devices_left = self._facts is None, not forced or self._wants_a_device()
        if self._facts is not None:
            transfer = self._least_transfer(self._facts)
            queue = [(floor + transfer, *rest) for floor, *rest in queue]  # type: ignore[misc]
        while queue or devices_left:
            if queue and type(queue[0][2]) is not Candidate and (on_host or not devices_left):
                _, first, impl, _ = heapq.heappop(queue)
                priced = [self._ask(impl, self._facts)]
            elif devices_left and (forced or not queue or not on_host or self._device_could_win(queue[0][0])):
                devices_left, first = False, _AFTER_THE_HOSTS
                priced = [candidate for candidate in self._on_device if self.policy.wants(candidate.impl)]
            else:
                yield heapq.heappop(queue)[2]
                continue
            for place, candidate in enumerate(priced, first):
                if candidate.seconds is not None and (forced or candidate.only_if_forced is None):
                    heapq.heappush(queue, (candidate.seconds, place, candidate, 0.0))

    @cached_property
    def choice(self) -> Candidate:
        for candidate in self.ranking():
            return candidate
        raise self.unimplemented({})

    def unimplemented(self, failures: dict[str, str]) -> Unimplemented:
        reasons = {
            candidate.impl: failures.get(candidate.impl) or candidate.reason or str(candidate.only_if_forced)
            for candidate in self._wanted()
        }
        if not reasons and self.policy.forced:
            reasons = dict.fromkeys(
                self.policy.forced.names, self._lacks_the_op(f" with {self.threads} usable threads")
            )
        return Unimplemented(str(self.problem), reasons)

    def _wanted(self) -> list[Candidate]:
        on_host = [self._ask(impl, self._facts) for impl in self._on_host()]
        on_device = self._on_device if self._wants_a_device() else []
        return [candidate for candidate in (*on_host, *on_device) if self.policy.wants(candidate.impl)]

    @property
    def impl(self) -> str:
        """The winner's name. Raises `Unimplemented` if there is none."""
        return self.choice.impl

    @property
    def candidates(self) -> list[Candidate]:
        """Every implementation of the op, whether it is forced or not."""
        return [*(self._ask(impl, self._facts) for impl in self._on_host()), *self._on_device]

    def forget_all_but(self, chosen: Candidate) -> None:
        """Drop the other candidates, and the implementations' notes. They are large, and can be made again."""
        self._considered = {}
        vars(self).pop("_on_device", None)
        assert chosen.route is not None
        self.problem.memo.clear()
        for leg in chosen.route.legs:
            if leg.problem is not None:
                leg.problem.memo.clear()
        chosen.route.problem.memo.clear()

    def record(self, candidate: Candidate) -> Record:
        """What a perf log says of a call on that candidate."""
        impl, seconds = candidate.implementation, candidate.seconds
        classes = " + ".join(dict.fromkeys([host.facts().hardware, *(work.facts.hardware for work in candidate.work)]))
        predicted = None if seconds == math.inf else seconds
        head = str(self.problem), impl.name, impl.revision, impl.threads, self.threads
        return Record(*head, classes, predicted, candidate.work)
