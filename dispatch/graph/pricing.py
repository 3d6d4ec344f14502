"""The steps of a node and their prices, once the places and layouts of its tensors are given."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from dispatch.core import arrays
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.device import Device
from dispatch.core.implementation import BaseImplementation, Terms
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.schedule import Schedule, Transfer
from dispatch.eager.primitive import Descriptor
from dispatch.graph.nodes import Buffer, Node, Ref, any_mutable, desc_of
from dispatch.graph.plan import Priced, Step
from dispatch.heuristics.model import store
from dispatch.heuristics.model.costs import TRANSFER, Work
from dispatch.selection import adapter, forcing
from dispatch.selection.candidates import Candidate
from dispatch.tensor import transfers

#: Stands for the time of a forced implementation that no model prices, so that sums can still be compared.
UNPRICED = 1e3
_ORIGIN = np.empty(16, np.uint8)
#: Gives a view as it finally is, at its place and in its layout.
Placer = Callable[[Ref], Ref]


class _Moving(BaseImplementation):
    """A transfer, in the form that perf logs know."""

    name, ops = TRANSFER, ()

    def __init__(self, device: Device) -> None:
        self.device = device

    def terms(self, problem: Problem) -> Terms:
        assert self.device is not None
        return transfers.terms(problem.operands[0], problem.result, self.device.facts, given=False)

    def schedule(self, problem: Problem) -> Schedule:
        return Schedule(problem.tensors, 2, [Transfer((0, 1))])


def ranking(priced: Priced, under: float = math.inf) -> Iterator[Candidate]:
    """The candidates that may run a step, the best first."""
    if priced.insists and (on_device := [own for own in priced.descriptor.ranking() if own.implementation.device]):
        return iter(on_device)
    return priced.descriptor.ranking(under)


def seconds_of(steps: Sequence[Step]) -> float:
    return sum([min(step.priced.candidate.seconds or 0.0, UNPRICED) for step in steps])


def _overlap(first: Ref, second: Ref) -> bool:
    if first.buffer is not second.buffer:
        return first.buffer.group is second.buffer.group
    # NumPy only compares the addresses, so these need not exist.
    return arrays.share_memory(
        *[arrays.shifted(_ORIGIN.view(own.desc.dtype), own.offset, own.desc) for own in (first, second)]
    )


def _clashes(node: Node, output: Ref, in_place: bool) -> bool:
    """Whether storing that output could spoil an operand that the kernel has yet to read."""
    if node.prologue and any([_overlap(ref, output) for ref in node.prologue[1].operands]):
        return True
    in_place = in_place and all([step.viewed is None for step in node.steps])
    for place, step in enumerate(node.steps):
        for name, index in step.args:
            if index >= 0 and index not in step.writes and not (node.updates and not index):
                is_safe = (
                    in_place
                    and (place or OPS[step.op].may_overwrite(step, name))
                    and output.is_same(node.operands[index])
                )
                if not is_safe and _overlap(node.operands[index], output):
                    return True
    return False


class Prices:
    def __init__(self, working_set: int, device: Device | None) -> None:
        self.working_set, self.device = working_set, device
        #: The fused problems that turned out not to build.
        self.banned: set[Problem] = set()
        self._known: dict[Hashable, Priced | None] = {}
        self._transfers: dict[tuple[TensorDesc, TensorDesc], Priced] = {}

    def _problem(self, node: Node, descs: Sequence[TensorDesc]) -> Problem:
        count, precision = len(node.operands), node.origin.scope[0]
        problem = Problem(
            node.steps,
            tuple(descs[:count]),
            descs[-1],
            node.asked_dtype,
            not node.updates,
            precision,
            node.further,
            node.updates,
        )
        problem.working_set = self.working_set
        if node.prologue is None:
            return problem
        index, before = node.prologue
        made = before.result.desc._replace(device=descs[-1].device)
        return problem.after(Problem(before.steps, tuple(descs[count:-1]), made), index)

    def descriptor(self, node: Node, descs: Sequence[TensorDesc]) -> Descriptor:
        descriptor = Descriptor(self._problem(node, descs))
        descriptor.policy = forcing.on_the_host(node.origin.policy) if node.origin.place == HOST else node.origin.policy
        return descriptor

    def _priced(self, node: Node, refs: Sequence[Ref], place: str, under: float) -> Priced | None:
        descs, before = tuple(map(desc_of, refs)), node.prologue and node.prologue[1]
        insists = place != HOST and node.origin.place is not None
        key = (
            node.steps,
            descs,
            node.origin,
            node.updates,
            insists,
            before and (before.steps, before.result.desc, node.prologue and node.prologue[0]),
        )
        try:
            found = self._known[key]
        except KeyError:
            priced = Priced(self.descriptor(node, descs), None, insists)  # type: ignore[arg-type]
            if (best := next(ranking(priced, under), None)) is None and under < math.inf:
                return None
            priced.candidate = best  # type: ignore[assignment]
            found = self._known[key] = priced if best else None
        return None if found and self.banned and found.descriptor.problem in self.banned else found

    def steps(self, node: Node, place: str, placed: Placer | None, under: float = math.inf) -> list[Step] | None:
        """None if nothing can run it, and perhaps if it costs more than `under`."""
        refs = [*node.operands, *(node.prologue[1].operands if node.prologue else ()), node.result]
        refs, names = [*map(placed, refs)] if placed else refs, node.names
        if node.prologue:
            # It is never stored, so it keeps the layout that it was traced with.
            index, own = node.prologue[0], node.operands[node.prologue[0]]
            refs[index], names = (
                replace(own, desc=own.desc._replace(device=refs[-1].desc.device)),
                node.prologue[1].names + names,
            )
        if (priced := self._priced(node, refs, place, under)) is None:
            return None
        copies: list[Step] = []
        in_place = priced.candidate.implementation.in_place
        for index in (*node.written, -1) if any_mutable(node.outputs) else ():
            output = node.result if index < 0 else node.operands[index]
            others = [ref for ref in node.outputs if ref is not output]
            if _clashes(node, output, in_place) or any([_overlap(ref, output) for ref in others]):
                # Into new memory, and from there to where it belongs.
                target, desc = refs[index], refs[index].desc
                refs[index] = Buffer(desc.like(desc.shape, desc.dtype, desc.device)).whole
                origin = node.origin if node.origin.is_free else replace(node.origin, policy=forcing.FREE, is_free=True)
                copy = Node((adapter.copy_step(desc.dtype),), [refs[index]], target, origin, ("copy",))
                if (own_price := self._priced(copy, [refs[index], target], place, math.inf)) is None:
                    return None
                copies.append(Step(own_price, [refs[index], target], copy.names))
        if copies and (priced := self._priced(replace(node, updates=False), refs, place, math.inf)) is None:
            return None
        used: list[Ref | None] = [*refs]
        if node.prologue:
            used[node.prologue[0]] = None
        return [Step(priced, used, names), *copies]

    def transfer(self, source: Ref, place: str) -> Step:
        """Of a whole buffer."""
        assert self.device is not None
        target = Ref(source.buffer, source.desc._replace(device=place, aligned=True))
        if (priced := self._transfers.get(key := (source.desc, target.desc))) is None:
            impl, problem = _Moving(self.device), adapter.conversion(*key)
            problem.given_out = True
            work = Work(self.device.facts, TRANSFER, 1, impl.terms(problem))
            candidate = Candidate(impl, store.pricer().seconds(work), work=[work], route=adapter.Route(problem))
            priced = self._transfers[key] = Priced(Descriptor(problem), candidate)
        return Step(priced, [source, target], ("download" if place == HOST else "upload",))
