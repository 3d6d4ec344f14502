"""How attention divides among work-groups. kernels/attention.cl runs what is laid out here."""

from collections.abc import Iterator

from msgspec.structs import replace

from dispatch.core.dtypes import I32, I64
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, apply, cast, checked, select
from dispatch.impls.ir.formulas import BAD_INDEX
from dispatch.impls.lowering import attention
from dispatch.impls.lowering.attention import FEATURE, GROUP, KEY, QUERY, VALUE
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.lowered import Launch, Lowered, Signature, memoised
from dispatch.impls.lowering.views import Axis, Nest, constant_view, merged
from dispatch.impls.opencl.planning.arrange import (
    BUSY_ITEMS,
    Arrangement,
    Arranger,
    Flash,
    Gpu,
    arrange_all,
    power_above,
    power_below,
)

#: For each side of a tile: the work-items down and across, and the features between barriers.
TILES = {64: (8, 16, 64), 32: (8, 8, 32)}
#: The most queries of a group that has one row of work-items, and the most sums of a work-item.
FEW, MOST_SUMS = 8, 64
#: The work-items that share a key in query.cl, and in place of a tile's side, what stands for that kernel.
TEAM, ONE_QUERY = 16, 1


class FlashProgram(OpProgram):
    """Besides what is stored, it has two values that the kernel needs first."""

    scale: Expr
    length: Expr

    def roots(self) -> Iterator[Expr]:
        yield from (*super().roots(), self.scale, self.length)


@memoised
def _program(signature: Signature, in_pieces: bool, checks: bool) -> FlashProgram:
    program = FlashProgram(signature)
    given, dtype = {name: signature.dtypes[index] for name, index in program.step.args}, program.accumulator
    sums = {name: Expr("product", (), dtype, f"own_{name}") for name in ("weighted", "total", "peak")}
    if in_pieces:
        for name, value in sums.items():
            program.store(name, value)
    else:
        program.lead_with_result()
        program.finish(attention.mean(sums["weighted"], sums["total"], program.step.attr("as_written")))
    for name in ("q", "k", "v", "mask")[: 3 + ("mask" in given)]:
        program.slot(name, given[name], "gather")
    if "scale" in given:
        program.scale = cast(program.load("scale", given["scale"]), dtype)
    else:
        program.scale = apply("rsqrt", cast(program.index("features", I32), dtype))
    program.length = keys = program.index("keys", I32)
    if "length" in given:
        length = cast(program.load("length", given["length"]), I64)
        valid = (length >= 0) & (length <= cast(keys, I64))
        program.length = select(valid, cast(length, I32), 0)
        program.length = checked(program.length, valid, BAD_INDEX) if checks else program.length
    return program


def flash_of(problem: Problem, side: int, target: Gpu) -> Flash:
    """The shape of a group. A `side` of 0 is one row of work-items, for few queries."""
    (q, k), width, size = problem.operands[:2], problem.result.shape[-1], problem.steps[0].accumulator.itemsize
    if side:
        down, across, chunk = TILES[side]
        rows, keys = side // down, side // across
    else:
        down, across, keys = 1, power_below(min(64, target.group, target.facts.local_bytes // (64 * size))), 1
        rows, chunk = min(power_above((1, *q.shape)[-3] // (1, *k.shape)[-3] * q.shape[-2]), FEW), 32
    slices = min(-(-width // (4 * across)), MOST_SUMS // (size * rows) or 1)
    return Flash(down, across, rows, keys, chunk, min(-(-width // (slices * across)), 4), slices)


def for_one_query(problem: Problem, target: Gpu) -> Flash:
    """The shape of a group of query.cl. Each team has room for four sums of each member, or for its keys' parts."""
    keys, size = problem.operands[1].shape[-2], problem.steps[0].accumulator.itemsize
    own_keys, room = 32 // size, target.facts.local_bytes // size
    down = min(target.group // TEAM, 16 if keys <= 16 * own_keys else 64, room // (own_keys * (TEAM + 6) + 4))
    return Flash(power_below(down), TEAM, 1, own_keys, 4 * TEAM, 4, 1)


def is_too_long_for_one_group(problem: Problem, target: Gpu) -> bool:
    flash = for_one_query(problem, target)
    return problem.operands[1].shape[-2] > attention.MOST_BLOCKS * flash.down * flash.own_keys


def local_bytes(flash: Flash, itemsize: int) -> int:
    rows, keys = flash.down * flash.own_rows, flash.across * flash.own_keys
    pitches = max(flash.chunk, keys) + 4, max(flash.chunk, (flash.down > 1) * flash.across * flash.run) + 4
    return itemsize * (rows * (pitches[0] + flash.across + 3) + keys * pitches[1] + 1)


def planned(problem: Problem, target: Gpu, side: int) -> tuple[Lowered, list[Arrangement]]:
    is_alone = side == ONE_QUERY
    lowered, flash = (
        Lowered(problem, target),
        for_one_query(problem, target) if is_alone else flash_of(problem, side, target),
    )
    shape, views = space = attention.of(lowered)
    rank, group, step = len(shape), flash.down * flash.across, flash.across * flash.own_keys
    blocks = -(-shape[VALUE] // (flash.slices * flash.across * flash.run))
    tiles = -(-shape[GROUP] * shape[QUERY] // (1 if is_alone else flash.down * flash.own_rows))
    groups, pieces = blocks * tiles * space.heads, 1
    if side in TILES or target.splits:
        # A tile has so many registers that half as many work-items fill a unit.
        wanted = target.facts.units * BUSY_ITEMS // (group * groups * (2 if side else 1))
        pieces = max(min(wanted, shape[KEY] // (step * (4 if side else 1))), 1)
    partials = attention.in_pieces(lowered, space, pieces, shape[VALUE]) if pieces > 1 else {}
    views = (
        views | partials | {"keys": constant_view(shape[KEY], rank), "features": constant_view(shape[FEATURE], rank)}
    )
    checks = "length" in views and lowered.descs[views["length"].buffer].device == problem.result.device
    program = _program(lowered.signature, pieces > 1, checks)

    slots = [views[name] for name in program.names]
    axes = [Axis(max(size, 1), tuple([view.strides[n] for view in slots])) for n, size in enumerate(shape)]
    batch = merged([axis for axis in axes[:GROUP] if axis.size > 1]) or axes[GROUP - 1 : GROUP]
    nest = Nest(tuple([view.offset for view in slots]), [*batch, *axes[GROUP:KEY]], axes[KEY:])
    piece_strides = tuple([views[name].strides[KEY] * (name in partials) for name in program.names])
    launch = Launch(program, tuple([view.buffer for view in slots]), nest, nest.length, piece_strides)

    arranger = Arranger(launch, lowered.descs, target)
    arranger.group, along = group, (axes[FEATURE], axes[FEATURE], axes[VALUE])
    widths = [
        4 if arranger.is_dense(program.names.index(name), axis, 4) else 1
        for name, axis in zip("qkv", along, strict=True)
    ]
    lanes = 4 if flash.run == 4 and not is_alone and arranger.is_dense(0, axes[VALUE], 4) else 1
    _, lane_strides, modes = arranger.vectorised(arranger.kept, lanes)
    flash = replace(
        flash,
        widths=tuple(widths),
        causal=lowered.attrs["causal"],
        is_long=not is_alone and shape[KEY] > attention.MOST_BLOCKS * step * pieces,
    )
    variant = replace(
        arranger.variant("query" if is_alone else "attention", lanes, 1, modes, len(nest.kept)), flash=flash
    )
    main = Arrangement(
        launch, variant, groups, arranger.kept, arranger.reduced, lane_strides, 0, 1, blocks, tiles, pieces
    )
    return lowered, [main, *arrange_all(lowered.launches, lowered.descs, target)]
