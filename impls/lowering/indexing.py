"""Reading at indices, which is a gather, and writing at them, which is a scatter."""

from collections.abc import Sequence

from msgspec.structs import replace

from dispatch.core.desc import HOST, Shape, TensorDesc
from dispatch.core.dtypes import I32, I64
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, cast, checked, const, select
from dispatch.impls.ir.formulas import BAD_INDEX
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.elementwise import copy, moved
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, memoised
from dispatch.impls.lowering.movement import flattened
from dispatch.impls.lowering.views import View, constant_view, position_view


def _index(program: OpProgram, checks: bool) -> tuple[Expr, Expr]:
    """Operand 1 counted from the start, or 0 if it is out of range; and whether it is valid."""
    index, size = cast(program.raw(1), I64), program.index("size", I64)
    index = select(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    index = select(valid, index, 0)
    return checked(index, valid, BAD_INDEX) if checks else index, valid


def _checks(lowered: Lowered) -> bool:
    """Indices on the host have been checked before the launch."""
    return lowered.descs[1].device != HOST


@memoised
def _gather_program(signature: Signature, checks: bool) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    offset = _index(program, checks)[0] * program.index("stride", I64)
    return moved(program, program.gather(0, signature.dtypes[0], offset))


def _gather(lowered: Lowered, source: View, indices: View, size: int, stride: int) -> None:
    shape = lowered.problem.result.shape
    views = {
        0: source,
        1: indices,
        "size": constant_view(size, len(shape)),
        "stride": constant_view(stride, len(shape)),
    }
    lowered.launch(_gather_program(lowered.signature, _checks(lowered)), shape, step_views(lowered, 1) | views)


def take(lowered: Lowered) -> None:
    (x, indices), axis = lowered.descs[:2], lowered.attrs["axis"]
    axis, size, source = (0, x.size, flattened(lowered)) if axis is None else (axis, x.shape[axis], lowered.operand(0))
    others = replace(
        source,
        strides=source.strides[:axis] + (0,) * indices.ndim + source.strides[axis + 1 :],
        axis=source.axis + (indices.ndim - 1) * (source.axis > axis),
    )
    placed = lowered.operand(1).placed(range(axis, axis + indices.ndim), lowered.problem.result.ndim)
    _gather(lowered, others, placed, size, source.strides[axis])


def take_along_axis(lowered: Lowered) -> None:
    axis, source = lowered.attrs["axis"], lowered.operand(0)
    _gather(lowered, source.pinned(axis), lowered.operand(1), lowered.descs[0].shape[axis], source.strides[axis])


@memoised
def _scatter_program(signature: Signature, checks: bool, order: str) -> Program:
    """Of equal indices the last wins, by `order`: "in turn", "by winners", or "" if there is only one."""
    program = OpProgram(signature)
    value = cast(program.raw(2), program.step.dtype)
    index, valid = _index(program, checks)
    if order == "by winners":
        winner = program.gather("winners", I32, index * program.index("winners' stride", I64))
        valid = valid & winner.eq(program.index("position", I32))
    program.in_order = order == "in turn"
    program.scatter("target", value, index * program.index("stride", I64), valid)
    return program


@memoised
def _winners_program(signature: Signature, clears: bool) -> Program:
    """At each index, 0 and then the largest position that holds it."""
    program = OpProgram(signature)
    index, valid = _index(program, checks=False)
    value, atomic = (const(0, I32), "xchg") if clears else (program.index("position", I32), "max")
    program.scatter("winners", value, index * program.index("winners' stride", I64), valid, atomic)
    return program


@memoised
def _finishing_program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    return moved(program, program.load("target", program.step.dtype))


def _scatter(lowered: Lowered, target: View, indices: View, own: Shape) -> None:
    """`own` is the shape of the indices, with the rank of the target."""
    x, axis, rank = lowered.descs[0], lowered.attrs["axis"], len(own)
    views: Views = {
        1: indices,
        2: lowered.operand(2).broadcast(rank),
        "target": target.pinned(axis),
        "size": constant_view(x.shape[axis], rank),
        "stride": constant_view(target.strides[axis], rank),
    }
    order = "" if own[axis] == 1 else "in turn" if lowered.target.keeps_order else "by winners"
    if order == "by winners":
        winners = lowered.scratch((*own[:axis], x.shape[axis], *own[axis + 1 :]), I32)
        views["winners"], views["winners' stride"] = winners.pinned(axis), constant_view(winners.strides[axis], rank)
        views["position"] = position_view(axis, rank)
        for clears in (True, False):
            lowered.launch(_winners_program(lowered.signature, clears), own, views)
    program, shape = (
        _scatter_program(lowered.signature, _checks(lowered), order),
        (*x.shape[:axis], own[axis], *x.shape[axis + 1 :]),
    )
    lowered.launch(program, shape, views, (axis,) if program.in_order else ())


def update(lowered: Lowered) -> None:
    problem, (x, indices), axis, dtype = lowered.problem, lowered.descs[:2], lowered.attrs["axis"], lowered.step.dtype
    is_direct = not problem.post and problem.result.dtype == dtype
    target = lowered.result if is_direct else lowered.scratch(x.shape, dtype, x.order)
    if not (is_direct and problem.updates):
        copy(lowered, x.shape, lowered.operand(0), x.dtype, target, dtype)
    if indices.size and problem.op == "index_copy":
        own = tuple([indices.size if n == axis else 1 for n in range(x.ndim)])
        _scatter(lowered, target, lowered.operand(1).placed((axis,) * indices.ndim, x.ndim), own)
    elif indices.size:
        _scatter(lowered, target, lowered.operand(1), indices.shape)
    if not is_direct:
        lowered.launch(_finishing_program(lowered.signature), x.shape, step_views(lowered, 1) | {"target": target})


def _takes_from_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    x, axis = problem.operands[0], problem.attrs["axis"]
    return axis is not None and not (x.blocking and x.channel_axis == axis)


LOWERINGS = {
    "take": Lowering(take, _takes_from_blocked),
    "take_along_axis": Lowering(take_along_axis),
    **dict.fromkeys(("put_along_axis", "index_copy"), Lowering(update)),
}
