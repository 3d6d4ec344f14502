"""Matrix products and convolutions on the tile of tile.cl."""

import math
from functools import lru_cache

import numpy as np

from dispatch.core import dtypes
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import Terms
from dispatch.core.problem import Problem
from dispatch.impls.expr import Expr
from dispatch.impls.lowering import products
from dispatch.impls.lowering.chain import Builder
from dispatch.impls.lowering.movement import plain_copy_program
from dispatch.impls.lowering.plan import Launch, Plan, Signature
from dispatch.impls.lowering.views import Axis, Nest, merged, nests, volume
from dispatch.impls.opencl import arrange
from dispatch.impls.opencl.arrange import BUSY_ITEMS, Arrangement, Arranger, Factor, Gpu, Tile
from dispatch.impls.opencl.streaming import OnDevice, Recipe, launch_terms, summed
from dispatch.impls.program import Program

#: For each side of a tile: the side of a work-item's part, and the steps of the inner index between barriers.
SHAPES = {128: (8, 8), 64: (4, 16), 32: (4, 16)}
#: The longest sum that one work-item takes, in steps of `products.TERMS_IN_TURN`. Beyond it pieces are merged.
MOST_TERMS = 1 << 13

POSITIONS = ("row", "column", "height", "width")


@lru_cache(maxsize=1024)
def _program(signature: Signature, padded: bool, partial: bool) -> Program:
    """The epilogue, and the slots that the tile itself reads."""
    program = Builder(signature)
    product = Expr("product", (), program.working)
    if partial:
        program.store("partial", product)
    else:
        program.lead_with_result()
        products.with_bias(program, product)
    for index in range(2):
        program.slot(index, signature.dtypes[index], "gather")
    for name in POSITIONS if padded else ():
        program.slot(name, dtypes.I32, "index")
    return program


def _weights_like_image(plan: Plan, space: products.Contraction) -> None:
    """Both factors are fetched in vectors only if the channels are innermost in both."""
    weight, image = plan.problem.operands[1], space.views[0]
    if image.strides[5] == 1 and space.views[1].strides[5] not in (0, 1):
        copy = plan.scratch(weight.shape, weight.dtype, (0, 2, 3, 1))
        plan.launch(
            plain_copy_program(weight.dtype, weight.dtype), weight.shape, {"source": plan.operand(1), "target": copy}
        )
        space.views[1] = copy.split(0, space.shape[2]).placed((1, 2, 5, 6, 7), 8)


def _sides(nest: Nest, first: int, second: int) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes along which only the slot `first` moves, only `second`, and the rest."""
    sides: tuple[list[Axis], list[Axis], list[Axis]] = ([], [], [])
    for axis in reversed(nest.kept):
        # Slots after the factors are positions in the image, which move with the first.
        moves = bool(axis.strides[first] or any(axis.strides[second + 1 :])), bool(axis.strides[second])
        sides[{(True, False): 0, (False, True): 1}.get(moves, 2)].append(axis)
    return sides


class Tiled(OnDevice):
    ops = frozenset({"matmul", "conv2d"})
    revision = 2

    def __init__(self, name: str, facts: DeviceFacts, device: Device | None) -> None:
        super().__init__(name, facts, device)
        self.side = int(name.removeprefix("opencl:tile"))
        self.item, self.step = SHAPES[self.side]
        self.group = (self.side // self.item) ** 2

    def _step(self, dtype: np.dtype) -> int:
        return self.step if dtype == dtypes.F32 else 8

    def unsupported(self, problem: Problem) -> str | None:
        dtype = dtypes.carrier(problem.steps[0].compute)
        if reason := products.unsupported_by_tiles(problem) or super().unsupported(problem):
            return reason
        if self.group > self.facts.max_group:
            return f"it needs work-groups of {self.group}, and {self.facts.name} allows {self.facts.max_group}"
        if (needed := 4 * self._step(dtype) * (self.side + 4) * dtype.itemsize) > self.facts.local_bytes:
            return f"it needs {needed:,} bytes of local memory, and {self.facts.name} has {self.facts.local_bytes:,}"
        if self.item > 4 and dtype == dtypes.F64:
            return "its sums would not fit the registers in float64"
        return None

    def _piece(self, tiles: int, inner: int, step: int) -> int:
        """With too few tiles to fill the device, several groups share each, if each still gets a few steps."""
        wanted = self.facts.units * BUSY_ITEMS // (2 * self.group * tiles * (self.item // 4))
        pieces = max(min(wanted, inner // (8 * step)), -(-inner // MOST_TERMS), 1)
        return -(-inner // (pieces * step)) * step

    def recipe(self, problem: Problem, group: int) -> Recipe:
        """The launches before the tile, the tile, and those after it."""
        if (self.name, group) in problem.memo:
            return problem.memo[self.name, group]
        target = Gpu(self.facts, group, splits=False)
        plan = Plan(problem, target)
        shape, reduced, views = space = products.contraction(plan)
        if problem.op == "conv2d":
            _weights_like_image(plan, space)
        dtype, before = dtypes.carrier(plan.step.compute), len(plan.launches)

        def nest_of(program: Program) -> tuple[Nest, int]:
            chosen = [views[slot.name] for slot in program.slots]
            first = next(n for n, slot in enumerate(program.slots) if slot.use == "gather")
            (nest,) = nests(shape, reduced, [view._replace(strides=view.strides[: len(shape)]) for view in chosen])
            return nest._replace(
                reduced=merged(sorted(nest.reduced, key=lambda axis: -abs(axis.strides[first])))
            ), first

        program = _program(plan.signature, space.padded, False)
        nest, first = nest_of(program)
        tiles = math.prod(
            -(-volume(side) // self.side) if n < 2 else volume(side)
            for n, side in enumerate(_sides(nest, first, first + 1))
        )
        piece = self._piece(tiles, nest.length, self._step(dtype))
        piece_strides = (0,) * len(program.slots)
        if piece < nest.length:
            pieces = (*(1 if axis in reduced else size for axis, size in enumerate(shape)), -(-nest.length // piece))
            views["partial"] = plan.scratch(pieces, dtype, [len(shape), *views["result"].order])
            products.merge(plan, pieces, views)
            program = _program(plan.signature, space.padded, True)
            nest, first = nest_of(program)
            piece_strides = (views["partial"].strides[-1], *[0] * (len(program.slots) - 1))
        launch = Launch(program, tuple(views[slot.name].buffer for slot in program.slots), nest, piece, piece_strides)
        arrangements = [a for other in plan.launches for a in arrange.arrange(other, problem, target)]
        arrangements.insert(before, self._arranged(launch, Arranger(launch, problem, target), first, dtype))
        problem.memo[self.name, group] = Recipe(arrangements, plan.scratch_bytes)
        return problem.memo[self.name, group]

    def _arranged(self, launch: Launch, arranger: Arranger, first: int, dtype: np.dtype) -> Arrangement:
        *sides, batch = _sides(launch.nest, first, first + 1)
        factors = [(first + n, side or [arranger.unit]) for n, side in enumerate(sides)]
        # The columns are the side along which the result is contiguous, whichever factor that belongs to.
        (a, rows), (b, columns) = sorted(factors, key=lambda factor: -(abs(factor[1][0].strides[0]) or 1 << 62))
        inner = arranger.reduced

        def factor(slot: int, across: Axis) -> Factor:
            along = inner[0].strides[slot] == 1 or across.strides[slot] != 1
            axis, guarded = inner[0] if along else across, slot == first and len(launch.buffers) > first + 2
            crosses_border = guarded and any(axis.strides[first + 2 :])
            enough = self.side * self._step(dtype) >= 4 * self.group
            return Factor(
                slot, along, 4 if enough and arranger.is_dense(slot, axis, 4) and not crosses_border else 1, guarded
            )

        lanes = 4 if arranger.is_dense(0, columns[0], 4) else 1
        _, lane_strides, modes = arranger.vectorised(columns, lanes)
        kept = [*columns, *rows, *(batch or [arranger.unit])]
        arranger.group = self.group
        tile = Tile(
            self.side, self.item, self._step(dtype), len(columns), len(rows), factor(a, rows[0]), factor(b, columns[0])
        )
        blocks, tiles = (-(-volume(side) // self.side) for side in (columns, rows))
        variant = arranger.variant("tile", lanes, 1, modes, len(kept))._replace(tile=tile)
        return Arrangement(
            launch, variant, blocks * tiles * volume(batch), kept, inner, lane_strides, launch.piece, 1, blocks, tiles
        )

    def _tile_terms(self, arranged: Arrangement, tile: Tile) -> Terms:
        per_unit = -(-arranged.groups * arranged.launch.pieces // self.facts.units)
        steps, program = arranged.piece // tile.step, arranged.launch.program
        fetches = sum(self.side * tile.step // factor.width for factor in (tile.a, tile.b))
        cost = dtypes.F64 in program.dtypes
        return {
            "launches": 1,
            f"{'float64 ' * cost}steps of the busiest unit": per_unit * steps,
            "fetches of the busiest unit": per_unit * steps * fetches,
            "steps in turn": -(-per_unit * self.group * (self.item // 4) // BUSY_ITEMS) * steps,
            "stores of the busiest unit": per_unit * self.side**2 / arranged.variant.lanes,
            "operations of the busiest unit": per_unit * self.side**2 * sum(program.operations),
        }

    def terms(self, problem: Problem) -> Terms:
        return summed(
            self._tile_terms(a, a.variant.tile) if a.variant.tile else launch_terms(a, self.facts)
            for a in self.recipe(problem, self.largest_group).arrangements
        )
