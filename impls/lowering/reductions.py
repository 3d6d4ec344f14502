"""The reductions: one launch over whole rows, or one over pieces of rows and one that merges them."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from dispatch.core.desc import Shape, TensorDesc, dense_strides
from dispatch.core.dtypes import F32, F64, I32, I64, is_float
from dispatch.core.problem import Problem
from dispatch.core.schedule import NO_MEMORY
from dispatch.impls.ir.expr import Expr, apply, cast, const, select
from dispatch.impls.ir.program import Program, identity
from dispatch.impls.lowering import moments
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.views import View, constant_view, nests

#: Each factor of a float32 product may lose 2**-24 of it, and this many stay within 1e-5.
MOST_FACTORS = 160
#: The kind of fold, for the ops that have another name.
_FOLDS = {"mean": "sum", "any": "max", "all": "min"}


def fold_pieces(
    lowered: Lowered, program: Program, space: Shape, views: Views, reduced: Collection[int]
) -> tuple[Shape, Views]:
    """Launch a program that stores partial values for each piece of each row.

    Gives their shape, which has 1 for each reduced axis and a last axis of pieces, and their views.
    """
    lead, rank = views[program.slots[0].name], len(space)
    nest = nests(space, reduced, [lead])[0]
    piece = lowered.target.piece_length(nest)
    shape = (*[1 if axis in reduced else size for axis, size in enumerate(space)], -(-nest.length // piece))
    order = [rank, *lead.order] if nest.across_rows else [*lead.order, rank]
    slots = [program.slots[slot] for slot, _ in program.stores]
    partials: Views = {slot.name: lowered.scratch(shape, slot.dtype, order) for slot in slots}
    lowered.launch(program, space, views | partials, reduced, piece)
    return shape, partials


def _extreme(program: Program, kind: str, x: Expr, position: Expr) -> tuple[Expr, Expr]:
    """The largest or smallest value, and the first position that holds it."""
    best = program.stage().fold(kind, x)
    hit = x.eq(best) | x.ne(x) if x.is_float else x.eq(best)
    return best, program.stage().fold("min", select(hit, position, identity("min", position.dtype)))


@memoised
def _program(signature: Signature, role: str, position_dtype: np.dtype, fp64: bool, has_ddof: bool) -> Program:
    """`role` is "whole", "pieces" or "merge"."""
    program = OpProgram(signature)
    program.stores_elements = False
    op, dtype = program.step.op, program.accumulator
    # The error of a product grows with the number of its factors, however they are grouped.
    dtype = F64 if op == "prod" and dtype == F32 and fp64 else dtype
    if op in ("var", "std"):
        if role == "merge":
            found = moments.of_partials(program, dtype, lambda: None, lambda: None, centred=True)
        else:
            found, _ = moments.of_elements(program, program.operand("x"), None, None, centred=True)
        if role == "pieces":
            moments.store_partials(program, found)
            return program
        if has_ddof:
            length, freedom = (cast(program.index(name, position_dtype), dtype) for name in ("length", "freedom"))
            found = found._replace(variance=found.variance * apply("div", length, freedom))
        return program.finish(found.spread if op == "std" else found.unscaled(found.unscaled(found.variance)))

    x = program.load("partial", dtype) if role == "merge" else cast(program.operand("x"), dtype)
    if op.startswith("arg"):
        position = program.load("position", position_dtype, "load" if role == "merge" else "index")
        partial, value = _extreme(program, op[3:], x, position)
    else:
        partial = value = program.stage().fold(_FOLDS.get(op, op), x)
    if role == "pieces":
        program.store("partial", partial)
        if value is not partial:
            program.store("where", value)
        return program
    if op == "mean":
        value = apply("div", value, cast(program.index("length", position_dtype), dtype))
    return program.finish(value)


@memoised
def _empty_program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    op = program.step.op
    return program.finish(
        const(math.nan, program.accumulator)
        if op in ("mean", "var", "std")
        else identity(_FOLDS.get(op, op), program.accumulator)
    )


def lower(lowered: Lowered) -> None:
    x, reduced = lowered.problem.operands[0], lowered.attrs["axis"]
    sizes, rank = [x.shape[axis] for axis in reduced], x.ndim
    length, outputs = math.prod(sizes), step_views(lowered, 1)
    if not length:
        lowered.launch(_empty_program(lowered.signature), lowered.problem.result.shape, outputs)
        return
    own = [axis for axis in range(rank) if axis not in reduced or lowered.attrs["keepdims"]]
    inputs: Views = {
        0: lowered.operand(0),
        "position": View(NO_MEMORY, 0, dense_strides(sizes, range(len(sizes)))).placed(reduced, rank),
    }

    ddof = lowered.attrs.get("ddof", 0)

    def program(role: str) -> Program:
        return _program(lowered.signature, role, I32 if length < 2**31 else I64, lowered.target.fp64, bool(ddof))

    def placed(rank: int) -> Views:
        return {name: view.placed(own, rank) for name, view in outputs.items()} | {
            "length": constant_view(length, rank),
            "freedom": constant_view(max(length - ddof, 0), rank),
        }

    if lowered.target.fuses(x.shape, reduced, inputs[0], stores_elements=False):
        lowered.launch(program("whole"), x.shape, inputs | placed(rank), reduced)
        return
    shape, partials = fold_pieces(lowered, program("pieces"), x.shape, inputs, reduced)
    if "where" in partials:
        partials["position"] = partials["where"]
    lowered.launch(program("merge"), shape, partials | placed(rank + 1), (rank,))


def rows_avoid_part_blocks(blocked: Sequence[TensorDesc], reduced: Collection[int]) -> bool:
    cut = [desc for desc in blocked if desc.channel_axis in reduced and not desc.has_adjacent_channels]
    return not any(desc.shape[desc.channel_axis] % desc.block for desc in cut)


def _takes_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    x = problem.operands[0]
    return not x.blocking or rows_avoid_part_blocks([x], problem.attrs["axis"])


def _long_product(problem: Problem) -> str | None:
    factors = math.prod([problem.operands[0].shape[axis] for axis in problem.attrs["axis"]])
    is_long = is_float(problem.steps[0].compute) and factors > MOST_FACTORS
    return f"a product of over {MOST_FACTORS} factors" if is_long else None


_REDUCTION = Lowering(lower, _takes_blocked, has_rows=always)
LOWERINGS = {
    **dict.fromkeys(("mean", "sum", "max", "min", "var", "std", "argmax", "argmin", "any", "all"), _REDUCTION),
    "prod": _REDUCTION._replace(needs_fp64=_long_product),
}
