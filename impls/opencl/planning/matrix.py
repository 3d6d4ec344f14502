"""Matrix products and convolutions on the tile of tile.cl."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dispatch.core import dtypes
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import contractions, images, products
from dispatch.impls.lowering.contractions import Contraction
from dispatch.impls.lowering.elementwise import packed_in_order
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.images import Guards
from dispatch.impls.lowering.lowered import Launch, Lowered, Signature, launches_of, memoised
from dispatch.impls.lowering.products import Sides
from dispatch.impls.lowering.views import Axis, Nest, volume
from dispatch.impls.opencl.planning.arrange import BUSY_ITEMS, Arrangement, Arranger, Factor, Gpu, Tile, arrange_all

#: For each side of a tile: the side of a work-item's part, and the steps of the inner index between barriers.
SHAPES = {128: (8, 8), 64: (4, 16), 32: (4, 16)}
#: The longest sum that one work-item takes, in steps of `products.TERMS_PER_ACCUMULATOR`. Beyond it pieces are merged.
MOST_TERMS = contractions.MOST_INPUTS


@memoised
def _program(signature: Signature, guards: Guards, partial: bool) -> Program:
    """The epilogue, and the slots that the tile itself reads."""
    program = OpProgram(signature)
    product = Expr("product", (), program.accumulator)
    if partial:
        program.store("partial", product)
    else:
        program.lead_with_result()
        products.with_bias(program, product)
    for index in range(2):
        program.slot(index, signature.dtypes[index], "gather")
    guards.positions(program)
    return program


def _channels_last(lowered: Lowered) -> bool:
    return images.view_in_nchw(lowered, lowered.operand(0)).strides[1] == 1


def _contractions(lowered: Lowered) -> list[Contraction]:
    if lowered.step.family != "conv":
        return [contractions.of_matmul(lowered)]
    weight, weights = lowered.descs[1], lowered.operand(1)
    # Both factors are fetched in vectors only if the channels are innermost in both. The phases of a transposed
    # convolution skip taps, unless its windows do not overlap.
    skips = contractions.is_transposed(lowered) and weight.shape[-1] != lowered.attrs["stride"][-1]
    if (skips or _channels_last(lowered)) and weights.strides[1] not in (0, 1):
        weights = packed_in_order(lowered, 1, weight.dtype, (0, *range(2, weight.ndim), 1))
    return products.without_empty_sums(lowered, contractions.of_conv(lowered, weights=weights))


class TileShape(NamedTuple):
    side: int
    item: int
    step: int

    @property
    def group(self) -> int:
        return (self.side // self.item) ** 2


def tile_shape(side: int, accumulator: np.dtype) -> TileShape:
    item, step = SHAPES[side]
    return TileShape(side, item, step if accumulator == dtypes.F32 else 8)


def _piece(tile: TileShape, sides: Sides, units: int) -> int:
    """With too few tiles to fill the device, several groups share each, if each still gets a few steps."""
    tiles = -(-volume(sides.rows) // tile.side) * -(-volume(sides.columns) // tile.side) * volume(sides.batch)
    wanted, inner = units * BUSY_ITEMS // (2 * tile.group * tiles * (tile.item // 4)), volume(sides.inner)
    pieces = max(min(wanted, inner // (8 * tile.step)), -(-inner // MOST_TERMS), 1)
    return -(-inner // (pieces * tile.step)) * tile.step


class Products(NamedTuple):
    """What is the same for every size of tile."""

    #: It has the launches around the tiles, of which so many come before them.
    lowered: Lowered
    launched: int
    before: list[Arrangement]
    #: Each contraction, with its launch for the whole inner axis in one piece.
    parts: list[tuple[Contraction, Launch, Sides]]


def _sorted(program: Program, space: Contraction, piece: int = 0) -> tuple[Launch, Sides]:
    """The tile's launch, with its inner axes in the order of the first factor."""
    (launch,) = launches_of(program, space.shape, space.views, space.reduced, piece)
    sides = products.sides_of(launch.nest, program.names.index(0))
    return replace(launch, nest=Nest(launch.nest.offsets, launch.nest.kept, sides.inner)), sides


def products_of(problem: Problem, target: Gpu) -> Products:
    lowered = Lowered(problem, target)
    # With channels first, each phase of a transposed convolution would store every other element.
    by_taps = contractions.has_few_outputs(lowered) or (
        contractions.has_many_inputs(lowered) and not _channels_last(lowered)
    )
    space, sums = contractions.by_taps(lowered) if by_taps else (None, [])
    spaces = [space] if space else _contractions(lowered)
    parts = [(own, *_sorted(_program(lowered.signature, own.guards, bool(space)), own)) for own in spaces]
    launched, before = len(lowered.launches), arrange_all(lowered.launches, lowered.descs, target)
    products.add_up_taps(lowered, sums)
    return Products(lowered, launched, before, parts)


def tiled(whole: Products, tile: TileShape, target: Gpu) -> tuple[Lowered, list[Arrangement]]:
    """The launches before the tiles, the tiles, and those after them."""
    lowered, tiles = whole.lowered, []
    for (shape, reduced, views, guards), launch, sides in whole.parts:
        piece, length = _piece(tile, sides, target.facts.units), launch.nest.length
        if piece < length and "partial" not in views:
            lowered = lowered.continued()
            pieces = (*(1 if axis in reduced else size for axis, size in enumerate(shape)), -(-length // piece))
            partial = lowered.scratch(pieces, lowered.step.accumulator, [len(shape), *views["result"].order])
            space = Contraction(shape, reduced, views | {"partial": partial}, guards)
            products.merge(lowered, pieces, space.views)
            launch, sides = _sorted(_program(lowered.signature, guards, True), space, piece)
        elif piece < length:
            piece = length + -length % tile.step
        arranger = Arranger(replace(launch, piece=piece), lowered.descs, target)
        tiles.append(_arranged(arranger, tile, sides, launch.program.names.index(0)))
    after = arrange_all(lowered.launches[whole.launched :], lowered.descs, target)
    return lowered, [*whole.before, *tiles, *after]


def _arranged(arranger: Arranger, tile: TileShape, sides: Sides, first: int) -> Arrangement:
    launch, inner = arranger.launch, arranger.reduced
    factors = [(first + n, side[::-1] or [arranger.unit]) for n, side in enumerate((sides.rows, sides.columns))]
    # The tile's columns are the side along which the result is contiguous, whichever factor that belongs to.
    (a, rows), (b, columns) = sorted(factors, key=lambda factor: -(abs(factor[1][0].strides[0]) or 1 << 62))

    def factor(slot: int, across: Axis) -> Factor:
        along = inner[0].strides[slot] == 1 or across.strides[slot] != 1
        axis, guarded = inner[0] if along else across, slot == first and len(launch.buffers) > first + 2
        crosses_border = guarded and any(axis.strides[first + 2 :])
        in_fours = tile.side * tile.step >= 4 * tile.group and arranger.is_dense(slot, axis, 4) and not crosses_border
        return Factor(slot, along, 4 if in_fours else 1, guarded)

    lanes = 4 if arranger.is_dense(0, columns[0], 4) else 1
    _, lane_strides, modes = arranger.vectorised(columns, lanes)
    kept = [*columns, *rows, *(sides.batch[::-1] or [arranger.unit])]
    arranger.group = tile.group
    macros = Tile(*tile, len(columns), len(rows), factor(a, rows[0]), factor(b, columns[0]))
    blocks, tiles = (-(-volume(side) // tile.side) for side in (columns, rows))
    variant = replace(arranger.variant("tile", lanes, 1, modes, len(kept)), tile=macros)
    groups = blocks * tiles * volume(sides.batch)
    return Arrangement(
        launch, variant, groups, kept, inner, lane_strides, launch.piece, 1, blocks, tiles, launch.pieces
    )
