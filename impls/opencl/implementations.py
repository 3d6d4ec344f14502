"""The OpenCL implementations: the lowerings in three variants, and the matrix tile in three sizes."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from dispatch.core.device import Device, DeviceFacts
from dispatch.core.dtypes import F64
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import BaseImplementation, Floor, Terms
from dispatch.core.locks import importing
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.schedule import Schedule
from dispatch.impls.lowering import images, products, table
from dispatch.impls.lowering.lowered import Lowered
from dispatch.impls.opencl.planning import attention, matrix
from dispatch.impls.opencl.planning.arrange import ARGUMENT_BYTES, Arrangement, Gpu, arrange_all, other_argument_bytes
from dispatch.impls.opencl.planning.work import summed_terms

#: The most slots that a lowering adds to those of the tensors, for positions and partial values.
MOST_OWN_SLOTS = 6
Planned = tuple[Lowered, Sequence[Arrangement]]


class OnDevice(BaseImplementation):
    layouts = None
    post_ops = None
    in_place = takes_graphs = absorbs_views = True
    route_group = "opencl"
    device_facts: DeviceFacts

    def __init__(self, variant: str, facts: DeviceFacts, device: Device | None, target: Gpu) -> None:
        self.name, self.device_facts, self.device, self.target = f"opencl:{variant}", facts, device, target

    def layouts_for(self, problem: Problem) -> Collection[str] | None:
        return table.layouts_for(problem)

    def unsupported(self, problem: Problem) -> str | None:
        if (key := (self.device_facts, "reason")) not in problem.memo:
            problem.memo[key] = self._beyond_the_device(problem)
        return problem.memo[key]

    def _beyond_the_device(self, problem: Problem) -> str | None:
        descs, facts = problem.tensors, self.device_facts
        if reason := table.unsupported(problem, self.target):
            return reason
        if not facts.fp64:
            steps = problem.steps + (problem.prologue.steps if problem.prologue else ())
            if F64 in (*(desc.dtype for desc in descs), *(step.compute for step in steps)):
                return f"{facts.name} has no float64"
            if need := table.LOWERINGS[problem.op].needs_fp64(problem):
                return f"{facts.name} has no float64, which {need} needs"
        for desc in descs:
            low, high = desc.extent
            if max(desc.size, high - low) >= 2**31 - 2**16:
                return "the kernels have 32-bit offsets, and a tensor spans 2**31 elements or more"
        if any([max(pair) >= 2**28 for pair in images.sides(problem.attrs.get("padding", ()))]):
            return "the kernels have 32-bit positions, and the padding is 2**28 or more"
        # Each tensor of a list has a launch of its own.
        count = len(descs) - (len(problem.steps[0].args) - 1) * OPS[problem.op].takes_list
        if other_argument_bytes(count + MOST_OWN_SLOTS) > ARGUMENT_BYTES:
            return f"{count} tensors are more than a kernel's arguments can hold"
        return None

    @abstractmethod
    def plan(self, problem: Problem, target: Gpu) -> Planned: ...

    def _planned(self, problem: Problem, target: Gpu) -> Planned:
        if (self.name, target) not in problem.memo:
            problem.memo[self.name, target] = self.plan(problem, target)
        return problem.memo[self.name, target]

    def terms(self, problem: Problem) -> Terms:
        return summed_terms(self._planned(problem, self.target)[1], self.device_facts)

    def schedule(self, problem: Problem) -> Schedule:
        """Only a kernel that is built tells how large its work-groups may be. If that is too small, it is made anew."""
        with importing:
            from dispatch.impls.opencl.runtime import launching

        device: Any = self.device
        target = self.target
        # A rope has two slots for each tensor, and a pad three for each axis.
        slots = max([len(own.variant.modes) for own in self._planned(problem, target)[1]], default=0)
        if other_argument_bytes(slots) > ARGUMENT_BYTES:
            raise Unimplemented(
                str(problem), {self.name: "its tensors and sizes are more than a kernel's arguments can hold"}
            )
        while True:
            try:
                return launching.schedule_of(device, *self._planned(problem, target), target)
            except launching.GroupTooLarge as error:
                needed, most = error.args
                if most >= target.group:
                    reason = f"it needs work-groups of {needed}, and {self.device_facts.name} allows this kernel {most}"
                    raise Unimplemented(str(problem), {self.name: reason}) from None
                target = target._replace(group=most)


class Streaming(OnDevice):
    """Whole rows in groups of 256 ("direct") or of 1024 ("wide"), or rows in pieces that are then merged ("split")."""

    takes_prologues = True

    def __init__(self, variant: str, facts: DeviceFacts, device: Device | None, group: int, splits: bool) -> None:
        super().__init__(variant, facts, device, Gpu(facts, min(group, facts.max_group), splits))
        self.is_wide = group > 256
        self.ops = frozenset(op for op, own in table.LOWERINGS.items() if own.has_rows or not (self.is_wide or splits))

    def priced_as(self, problem: Problem) -> str:
        return "opencl"

    def floors(self, op: str, itemsize: int) -> Sequence[Floor]:
        """With one launch, a split does what opencl:direct does. Each operation is a load, and an instruction on it."""
        each, splits = {"operations of the busiest unit": 2 / self.device_facts.units}, self.target.splits
        each = {} if op == "attention" else each
        return [Floor("opencl", {"calls": 1}, each, splits), Floor("opencl", {"calls": 1, "launches": 2}, each)][
            : 1 + splits
        ]

    def unsupported(self, problem: Problem) -> str | None:
        has_rows = table.LOWERINGS[problem.op].has_rows
        if (self.is_wide or self.target.splits) and not (has_rows and has_rows(problem)):
            return "it only differs from opencl:direct where it works along rows"
        if self.is_wide and self.target.group <= 256:
            return f"{self.device_facts.name} has no work-groups above 256"
        if (
            self.is_wide
            and table.has_own_skeleton(problem)
            and attention.is_too_long_for_one_group(problem, self.target)
        ):
            return "the keys are too many for the sums of one work-group"
        return super().unsupported(problem)

    def plan(self, problem: Problem, target: Gpu) -> Planned:
        if table.has_own_skeleton(problem):
            return attention.planned(problem, target, attention.ONE_QUERY if self.is_wide else 0)
        # The size of a group only matters to the lowering where it splits rows.
        if (lowered := problem.memo.get(key := (Lowered, target if target.splits else target.facts))) is None:
            lowered = problem.memo[key] = table.lower(problem, target)
        return lowered, arrange_all(lowered.launches, lowered.descs, target)


class Tiled(OnDevice):
    revision = 2

    def __init__(self, side: int, facts: DeviceFacts, device: Device | None) -> None:
        super().__init__(f"tile{side}", facts, device, Gpu(facts, 256, splits=False))
        self.side = side
        self.ops = frozenset(
            {*products.MATRIX_PRODUCTS, *products.CONVOLUTIONS, *["attention"] * (side in attention.TILES)}
        )

    def floors(self, op: str, itemsize: int) -> Sequence[Floor]:
        return [Floor(self.name, {"calls": 1, "launches": 1})]

    def unsupported(self, problem: Problem) -> str | None:
        if reason := products.unsupported_by_tiles(problem) or super().unsupported(problem):
            return reason
        facts, types = self.device_facts, products.types_of(problem)
        tile = matrix.tile_shape(self.side, types.accumulator)
        # Two buffers for each factor.
        group, needed = tile.group, 4 * tile.step * (tile.side + 4) * types.factor.itemsize
        if table.has_own_skeleton(problem):
            flash = attention.flash_of(problem, self.side, self.target)
            group, needed = flash.down * flash.across, attention.local_bytes(flash, types.factor.itemsize)
        if group > facts.max_group:
            return f"it needs work-groups of {group}, and {facts.name} allows {facts.max_group}"
        if needed > facts.local_bytes:
            return f"it needs {needed:,} bytes of local memory, and {facts.name} has {facts.local_bytes:,}"
        if tile.item > 4 and types.accumulator == F64:
            return "its sums would not fit the registers in float64"
        return None

    def plan(self, problem: Problem, target: Gpu) -> Planned:
        if table.has_own_skeleton(problem):
            return attention.planned(problem, target, self.side)
        if (product := problem.memo.get((Tiled, target))) is None:
            product = problem.memo[Tiled, target] = matrix.products_of(problem, target)
        return matrix.tiled(product, matrix.tile_shape(self.side, product.lowered.step.accumulator), target)
