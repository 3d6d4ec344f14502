"""From a traced graph to its plan."""

import math
import sys
from collections.abc import Collection, Hashable, Sequence

from dispatch.core.desc import HOST
from dispatch.core.device import Device
from dispatch.core.problem import Problem
from dispatch.graph import concatenation, fusing, memory
from dispatch.graph.assigning import Assignment, Unit, layout_options
from dispatch.graph.memory import Arenas, Block
from dispatch.graph.nodes import TEMPORARY, Buffer, Graph, buffer_of, with_homes
from dispatch.graph.plan import Plan, Step
from dispatch.graph.pricing import Prices
from dispatch.heuristics.model import store
from dispatch.selection import registry
from dispatch.tensor import devices


def _units(graph: Graph) -> list[Unit]:
    regions, homes = concatenation.in_place(fusing.regions_of(graph.nodes))
    if not homes:
        return [Unit([*region.ways()]) for region in regions]
    return [Unit([[with_homes(node, homes) for node in way] for way in region.ways()]) for region in regions]


def _working_set(graph: Graph) -> int:
    """The bytes of the weights and arguments that a call reads. An op that moves elements reads what it gives."""
    read: dict[Buffer, int] = {}
    for node in graph.nodes:
        moves = node.steps[0].family == "movement"
        for buffer in map(buffer_of, node.operands):
            if buffer.kind != TEMPORARY:
                whole = buffer.desc.nbytes
                read[buffer] = min(max(read.get(buffer, 0), node.result.desc.nbytes), whole) if moves else whole
    return sum(read.values())


def _is_trusted(device: Device) -> bool:
    """Whether work on host tensors may go there unasked."""
    return not device.flushes_subnormals and store.pricer().objection(device.facts) is None


class Planner:
    def __init__(self, graph: Graph, home: str | None) -> None:
        """`home` is where the results go. None leaves each where an eager call would."""
        self.graph, self.units = graph, _units(graph)
        self.layouts = layout_options(self.units)
        self.wanted = {
            ref.buffer: ref.buffer.place or home or ref.buffer.desc.device
            for ref in graph.results
            if ref.buffer.kind == TEMPORARY
        }
        buffers = {buffer for unit in self.units for buffer in unit.buffers}
        places = {buffer.desc.device for buffer in buffers} | {node.origin.place or HOST for node in graph.nodes}
        if len(places := (places | {*self.wanted.values()}) - {HOST}) > 1:
            raise ValueError(f"a compiled function works on one device, and this uses {' and '.join(sorted(places))}")
        self.prices = Prices(_working_set(graph), devices.find(places.pop()) if places else None)

    def _offer_places(self, may_move: bool) -> None:
        """A unit's first place is that of an eager call. Work that follows from a device's tensors stays there."""
        device, on_device = self.prices.device, set[Buffer]()
        for unit in self.units:
            if device is None:
                unit.places = (HOST,)
                continue
            node, there = unit.ways[-1][-1], device.name
            tensors = [own for own in unit.buffers if own.kind != TEMPORARY or own.place or own.is_mutable]
            is_there = not on_device.isdisjoint(unit.buffers) or any([own.desc.device != HOST for own in tensors])
            is_forced = node.origin.policy.forced and any(
                [node.origin.policy.wants(own.name) for own in registry.on_no_device()]
            )
            if not (is_there or is_forced) and not any([own.desc.shape or own.is_mutable for own in unit.buffers]):
                unit.places = (HOST,)
            elif node.origin.place is not None:
                unit.places = (node.origin.place,)
            else:
                unit.places = (there,) if is_there else (HOST, there) if may_move or is_forced else (HOST,)
            if unit.places[0] != HOST:
                on_device.update(unit.writes)
        self._settle_shared_buffers()

    def _settle_shared_buffers(self) -> None:
        """All units that touch a temporary with several writers run at one place, so they need one in common."""
        touching: dict[Buffer, list[Unit]] = {}
        writers: dict[Buffer, int] = {}
        for unit in self.units if self.prices.device else ():
            for buffer in unit.buffers:
                touching.setdefault(buffer, []).append(unit)
            for buffer in unit.writes:
                writers[buffer] = writers.get(buffer, 0) + 1
        shared = {own for own in touching if own.kind == TEMPORARY and (own.is_mutable or writers.get(own) != 1)}
        left = [unit for unit in self.units if unit.places[0] != HOST]
        while left:
            unit = left.pop()
            for buffer in shared.intersection(unit.buffers):
                shared.remove(buffer)
                for other in touching[buffer]:
                    other.places = unit.places
                    left.append(other)

    def assignment(self, may_move: bool) -> Assignment:
        self._offer_places(may_move)
        return Assignment(self.units, self.layouts, self.wanted, self.prices)

    def _best(self, may_move: bool) -> list[Step]:
        assignment = self.assignment(may_move)
        return assignment.steps(assignment.best())

    def _tempting_device(self, steps: Sequence[Step]) -> Device | None:
        """The device that a function of host tensors might gain from. Only then is its driver loaded."""
        if used := next((own for step in steps if (own := step.priced.candidate.implementation.device)), None):
            return used
        origins = {node.origin for node in self.graph.nodes if node.origin.place is None}
        names = [impl.name for impl in registry.on_no_device()]
        if not any([own.policy.wants(name) and not own.policy.objection(name) for own in origins for name in names]):
            return None
        # No step can gain more than what it takes beyond a launch, and something has to go there and back.
        pricer = store.pricer()
        gain = sum([max(step.seconds - pricer.least_on_a_device, 0) for step in steps])
        if not any([2 * pricer.least_transfer(facts)[0] < gain for facts in pricer.devices_under(math.inf, 0)]):
            return None
        return device if isinstance(device := devices.default(), Device) and _is_trusted(device) else None

    def steps(self, banned: Collection[Problem] = ()) -> list[Step]:
        self.prices.banned = {*banned}
        if self.prices.device is not None:
            return self._best(may_move=True)
        steps = self._best(may_move=False)
        if (device := self._tempting_device(steps)) is None:
            return steps
        self.prices.device = device
        try:
            return self._best(may_move=_is_trusted(device))
        finally:
            self.prices.device = None

    def _arenas(self, steps: Sequence[Step]) -> Arenas:
        blocks: dict[tuple[Hashable, str], Block] = {}
        for number, step in enumerate(steps):
            for ref in step.refs:
                if ref is not None:
                    buffer, place = ref.buffer, ref.desc.device
                    if place != (self.wanted.get(buffer) if buffer.kind == TEMPORARY else buffer.desc.device):
                        if (block := blocks.get((buffer, place))) is None:
                            block = blocks[buffer, place] = Block(buffer.desc.nbytes, number, number)
                        block.last = number
        return memory.arenas_of(
            blocks, len(steps), lambda place: sys.maxsize if place == HOST else devices.find(place).facts.max_allocation
        )

    def plan(self, name: str, banned: Collection[Problem] = ()) -> Plan:
        return Plan(name, steps := self.steps(banned), self._arenas(steps))
