"""The primitive descriptor: which implementations support a problem, what each would cost, and which is chosen."""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec.structs import replace

from dispatch.core import changes, host
from dispatch.core.desc import HOST
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import BaseImplementation
from dispatch.core.problem import Problem
from dispatch.heuristics.model import store
from dispatch.heuristics.model.perflog import Record
from dispatch.heuristics.model.pricing import Pricer
from dispatch.selection import forcing, registry
from dispatch.selection.candidates import Candidate, consider, seconds_of
from dispatch.selection.forcing import Policy
from dispatch.tensor import devices

#: Of candidates with the same price the first wins, and those on a device come last.
_AFTER_THE_HOSTS = 1 << 30
#: In the queue of a ranking: a lower bound or a price, a place that breaks ties, and an implementation or a candidate.
Entry = tuple[float, int, Any]


def _listed(impls: Sequence[BaseImplementation], op: str, policy: Policy) -> list[BaseImplementation]:
    """One that is forced by name is listed even if it lacks the op, so that it can say so."""
    return [impl for impl in impls if op in impl.ops or (policy.forced and impl.name in policy.forced.names)]


@lru_cache(maxsize=512)
def _floors(
    op: str,
    itemsize: int,
    pricer: Pricer,
    policy: Policy,
    in_graph: bool,
    facts: DeviceFacts | None = None,
    device: Device | None = None,
) -> list[tuple[float, float, int, BaseImplementation]]:
    """For the host, or for a device: each wanted implementation's least seconds for a call and for an operation."""
    impls = registry.on_host(pricer.threads) if facts is None else registry.on_device(facts, device)
    found = []
    for place, impl in enumerate(_listed(impls, op, policy), 0 if facts is None else _AFTER_THE_HOSTS):
        if policy.wants(impl.name):
            floors = [own for own in impl.floors(op, itemsize) if policy is not forcing.FREE or not own.only_ties]
            if in_graph:
                floors = [replace(own, per_call={**own.per_call, "calls": 0}) for own in floors]
            priced = [pricer.floor(own, facts or host.facts(), impl.revision) for own in floors] or [(0.0, 0.0)]
            found.append((min(fixed for fixed, _ in priced), min(each for _, each in priced), place, impl))
    return found


changes.listeners.append(_floors.cache_clear)


class BaseDescriptor:
    """A problem, its candidates, and the choice among them."""

    def __init__(self, problem: Problem, impl: str | None = None) -> None:
        self.problem = problem
        self.asked = impl
        self.policy = forcing.policy(problem.op, impl)
        self.pricer = store.pricer()
        self.threads = self.pricer.threads
        #: The device that some of the tensors are on, if any are.
        self._home: Device | None = None
        for desc in problem.tensors:
            if desc.device != HOST:
                self._home = devices.find(desc.device)
        self._considered: dict[str, Candidate] = {}

    def _ask(self, impl: BaseImplementation) -> Candidate:
        if (candidate := self._considered.get(impl.name)) is None:
            if self.problem.steps[0].op not in impl.ops:
                candidate = Candidate(impl, reason=self._lacks_the_op())
            elif self.policy.excluded and (objection := self.policy.objection(impl.name)):
                candidate = Candidate(impl, reason=objection)
            else:
                device = impl.device or self._home
                candidate = consider(impl, self.problem, self.pricer, device.facts if device else None)
                if device and self._home is None and candidate.reason is None:
                    note = "the device flushes subnormal numbers" if device.flushes_subnormals else None
                    candidate.only_if_forced = note or self.pricer.objection(device.facts) or candidate.only_if_forced
            self._considered[impl.name] = candidate
        return candidate

    def _lacks_the_op(self, condition: str = "") -> str:
        reason, rule = f"it has no kernel for {self.problem.op}{condition}", self.policy.forced
        if rule is None or rule.ops is not None or self.asked is not None:
            return reason
        return f"{reason}; {rule.origin} holds for every op, and dp.force(..., ops=[...]) only for some"

    def _on_host(self) -> list[Candidate]:
        return [self._ask(impl) for impl in _listed(registry.on_host(self.threads), self.problem.op, self.policy)]

    def _device_impls(self) -> list[BaseImplementation]:
        """For their names alone."""
        return _listed(registry.on_no_device(), self.problem.op, self.policy)

    def _wants_a_device(self) -> bool:
        return any(self.policy.wants(impl.name) for impl in registry.on_no_device())

    def _device(self) -> Device | str | None:
        """The device to ask, or why there is none. None, with no driver loaded, if all that runs there is ruled out."""
        if self.policy.excluded and all(self.policy.objection(impl.name) for impl in self._device_impls()):
            return None
        return self._home or devices.default()

    def _on_device(self) -> list[Candidate]:
        if isinstance(device := self._device(), Device):
            return list(map(self._ask, _listed(registry.on_device(device.facts, device), self.problem.op, self.policy)))
        return [Candidate(impl, reason=device or self.policy.objection(impl.name)) for impl in self._device_impls()]

    def _device_could_win(self, seconds: float) -> bool:
        """Whether any device that the model has measured would be faster, as priced without loading a driver."""
        if seconds <= self.pricer.least_on_a_device:
            return False
        nbytes = sum([desc.nbytes for desc in self.problem.tensors if not desc.constant])
        return any(
            self.problem.op in impl.ops and seconds_of(consider(impl, self.problem, self.pricer, facts)) < seconds
            for facts in self.pricer.devices_under(seconds, nbytes)
            for impl in registry.on_device(facts, None)
        )

    def _least_transfer(self, facts: DeviceFacts) -> float:
        """What an implementation on the host pays at least for the problem's tensors that are on the device."""
        fixed, per_byte = self.pricer.least_transfer(facts)
        return sum([fixed + per_byte * desc.nbytes for desc in self.problem.tensors if desc.device != HOST])

    def ranking(self, under: float = math.inf) -> Iterator[Candidate]:
        """The candidates that may run, cheapest first. It may end before those that cost more than `under`.

        A miss has to be cheap, so one is priced only once its floor is below the best so far, and devices are
        opened only once one of them could be next.
        """
        problem, policy, home = self.problem, self.policy, self._home
        step, forced, in_graph = problem.steps[0], policy.forced is not None, problem.working_set is not None
        # Along an axis that is broadcast, a kernel may do one operation for many.
        operations = problem.operations if 0 not in problem.operands[0].strides else 0
        least = 0.0 if home is None else self._least_transfer(home.facts)
        kind = step.op, step.accumulator.itemsize, self.pricer, policy, in_graph
        queue: list[Entry] = [
            (least + fixed + each * operations, place, impl) for fixed, each, place, impl in _floors(*kind)
        ]
        heapq.heapify(queue)
        devices_left = not forced or self._wants_a_device()
        while queue or devices_left:
            is_priced = not queue or type(queue[0][2]) is Candidate
            if devices_left and (home or (is_priced and (forced or not queue or self._device_could_win(queue[0][0])))):
                devices_left = False
                if isinstance(device := self._device(), Device):
                    for fixed, each, place, impl in _floors(*kind, device.facts, device):
                        heapq.heappush(queue, (fixed + each * operations, place, impl))
            elif queue[0][0] > under and not (devices_left and forced):
                return
            elif is_priced:
                yield heapq.heappop(queue)[2]
            else:
                _, place, impl = heapq.heappop(queue)
                candidate = self._ask(impl)
                if candidate.seconds is not None and (forced or candidate.only_if_forced is None):
                    heapq.heappush(queue, (candidate.seconds, place, candidate))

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
        on_device = self._on_device() if self._wants_a_device() else []
        return [candidate for candidate in (*self._on_host(), *on_device) if self.policy.wants(candidate.impl)]

    @property
    def impl(self) -> str:
        """The winner's name. Raises `Unimplemented` if there is none."""
        return self.choice.impl

    @property
    def candidates(self) -> list[Candidate]:
        """Every implementation of the op, whether it is forced or not."""
        return [*self._on_host(), *self._on_device()]

    def forget_all_but(self, chosen: Candidate) -> None:
        """Drop the other candidates, and the implementations' notes. They are large, and can be made again."""
        self._considered = {}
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
