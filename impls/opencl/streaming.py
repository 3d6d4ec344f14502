"""The OpenCL implementations of the memory-bound ops."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from dispatch.core.device import Device, DeviceFacts
from dispatch.core.dtypes import F64, is_float
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import Implementation, Kernel, Terms
from dispatch.core.locks import importing
from dispatch.core.problem import Problem
from dispatch.impls import lowering
from dispatch.impls.lowering.views import volume
from dispatch.impls.opencl import arrange
from dispatch.impls.opencl.arrange import ARGUMENT_BYTES, BUSY_ITEMS, DEPTH, NUMBER, Arrangement, Gpu

#: The unit in which a GPU reads memory.
SECTOR_BYTES = 32
#: The order of a GPU's last cache. OpenCL does not report it.
CACHE_BYTES = 32 << 20
#: Each factor of a float32 product may lose 2**-24 of it, and this many stay within 1e-5.
MOST_FACTORS = 160


class Recipe(NamedTuple):
    arrangements: Sequence[Arrangement]
    scratch_bytes: int


class OnDevice(Implementation):
    layouts = None
    post_ops = None
    in_place = True
    largest_group = 256

    def __init__(self, name: str, facts: DeviceFacts, device: Device | None) -> None:
        self.name, self.facts, self.device = name, facts, device

    def layouts_for(self, problem: Problem) -> Collection[str] | None:
        return None if lowering.takes_blocked(problem) else lowering.PLAIN

    def unsupported(self, problem: Problem) -> str | None:
        descs = (*problem.operands, problem.result)
        if reason := lowering.unsupported_dtype(problem):
            return reason
        if not self.facts.fp64 and F64 in (*(desc.dtype for desc in descs), *(step.compute for step in problem.steps)):
            return f"{self.facts.name} has no float64"
        if max([max(desc.size, desc.extent[1] - desc.extent[0]) for desc in descs]) >= 2**31 - 2**16:
            return "the kernels have 32-bit offsets, and a tensor spans 2**31 elements or more"
        if problem.op != "concatenate" and 16 * (len(descs) + 8) > ARGUMENT_BYTES:
            return f"{len(descs)} tensors are more than a kernel's arguments can hold"
        if problem.op == "prod" and not self.facts.fp64 and is_float(problem.steps[0].compute):
            factors = math.prod([problem.operands[0].shape[axis] for axis in problem.attrs["axis"]])
            if factors > MOST_FACTORS:
                return f"{self.facts.name} has no float64, which a product of over {MOST_FACTORS} factors needs"
        return None

    @abstractmethod
    def recipe(self, problem: Problem, group: int) -> Recipe:
        """With work-groups of at most `group`, for the launches that have a choice."""

    def build(self, problem: Problem) -> Kernel:
        """Only a kernel that is built tells how large its work-groups may be. If that is too small, it is made anew."""
        with importing:
            from dispatch.impls.opencl import launching

        device: Any = self.device
        group = self.largest_group
        while True:
            arrangements, scratch_bytes = self.recipe(problem, group)
            launches = [launching.Bound(device, arranged) for arranged in arrangements]
            too_large = [launch for launch in launches if not launch.fits(device)]
            if not too_large:
                return launching.bind(device, problem, launches, scratch_bytes)
            most = min([launch.compiled.most_group for launch in too_large])
            if most >= group:
                needed = too_large[0].group[0]
                reason = f"it needs work-groups of {needed}, and {self.facts.name} allows this kernel {most}"
                raise Unimplemented(str(problem), {self.name: reason})
            group = most


def launch_terms(arranged: Arrangement, facts: DeviceFacts) -> dict[str, float]:
    program, variant = arranged.launch.program, arranged.variant
    vectors = volume(arranged.kept) * volume(arranged.reduced)
    elements = vectors * variant.lanes
    axes = (*arranged.kept, *arranged.reduced)
    passes = len(program.stages) + program.sweeps
    nbytes = wasted = accesses = 0.0
    for n, slot in enumerate(program.slots):
        if slot.use != "index" and variant.modes[n] != NUMBER:
            size, stride = slot.dtype.itemsize, abs(arranged.lane_strides[n])
            own = math.prod([axis.size for axis in axes if axis.strides[n]]) * (variant.lanes if stride else 1)
            nbytes += own * size
            accesses += own / (1 if variant.modes[n] == arrange.STRIDED else variant.lanes)
            if variant.skeleton != "turn" and stride > 1:
                wasted += own * (min(stride * size, SECTOR_BYTES) - size)
    lead = elements * program.itemsizes[0]
    # Units take groups whole, so the busiest one has its share rounded up; with few groups the rest of a GPU idles.
    per_unit = -(-arranged.groups // facts.units)
    waves = -(-per_unit * variant.group // BUSY_ITEMS)
    terms = {
        "launches": 1,
        "bytes": nbytes,
        "bytes beyond the cache": max(nbytes - CACHE_BYTES, 0),
        "wasted bytes": wasted,
        "bytes of the busiest unit": nbytes * per_unit / arranged.groups,
        "accesses of the busiest unit": accesses * per_unit / arranged.groups,
        "operations of the busiest unit": elements * program.operations[0] * per_unit / arranged.groups,
    }
    if variant.skeleton != "fold":
        return terms | {f"{variant.skeleton} waves": waves}
    inner = (arranged.kept if variant.columns else arranged.reduced)[0].size
    together = min(inner, variant.group // arranged.team if variant.columns else arranged.team)
    stretch = together * variant.lanes * program.itemsizes[0]
    trips = -(-arranged.piece // (arranged.team * DEPTH))
    rounds = len(program.stages) * (1 + (arranged.team.bit_length() + 1) // 3)
    return terms | {
        "bytes read again": 0 if variant.held else lead * (passes - 1),
        "bytes in short stretches": lead
        * (passes if not variant.held else 1)
        * max(0, 1 - stretch / (4 * SECTOR_BYTES)),
        "trips in turn": waves * trips * (1 if variant.held else passes),
        "barriers in turn": waves * rounds,
        "folded lanes of the busiest unit": per_unit
        * variant.group
        * rounds
        * (variant.lanes if variant.columns else 1),
    }


def summed(launches: Iterable[Terms]) -> Terms:
    total: dict[str, float] = {"calls": 1}
    for terms in launches:
        for name, amount in terms.items():
            total[name] = total.get(name, 0) + amount
    return total


class Streaming(OnDevice):
    """Whole rows in groups of 256 ("direct") or of 1024 ("wide"), or rows in pieces that are then merged ("split")."""

    ops = frozenset(lowering.LOWERINGS)

    def __init__(self, name: str, facts: DeviceFacts, device: Device | None) -> None:
        super().__init__(name, facts, device)
        self.largest_group = min(1024 if name == "opencl:wide" else 256, facts.max_group)

    def priced_as(self, problem: Problem) -> str:
        return "opencl"

    def unsupported(self, problem: Problem) -> str | None:
        if self.name != "opencl:direct":
            if (
                problem.steps[0].family not in ("norm", "softmax", "reduction", "matmul")
                or problem.operand("mean") is not None
            ):
                return "it only differs from opencl:direct for reductions, norms and matrix products"
            if self.name == "opencl:wide" and self.facts.max_group <= 256:
                return f"{self.facts.name} has no work-groups above 256"
        return super().unsupported(problem)

    def recipe(self, problem: Problem, group: int) -> Recipe:
        target = Gpu(self.facts, group, splits=self.name == "opencl:split")
        if target not in problem.memo:
            plan = lowering.lower(problem, target)
            arrangements = [a for launch in plan.launches for a in arrange.arrange(launch, problem, target)]
            problem.memo[target] = Recipe(arrangements, plan.scratch_bytes)
        return problem.memo[target]

    def terms(self, problem: Problem) -> Terms:
        return summed(launch_terms(a, self.facts) for a in self.recipe(problem, self.largest_group).arrangements)
