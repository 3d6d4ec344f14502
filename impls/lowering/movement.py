"""Reshape, transpose, concatenate and take."""

import numpy as np

from dispatch.core.desc import Shape, contiguous, dense_strides, reshaped_strides
from dispatch.core.dtypes import I64
from dispatch.impls.expr import cast, checked, select
from dispatch.impls.formulas import BAD_INDEX
from dispatch.impls.lowering.chain import Builder, memoised, step_views
from dispatch.impls.lowering.elementwise import copy_program, moved
from dispatch.impls.lowering.plan import Plan, Signature
from dispatch.impls.lowering.views import View, constant_view, view_of
from dispatch.impls.program import Program


def _reshaped(view: View, shape: Shape, target: Shape) -> View | None:
    """The view in another shape, if it has one. A blocked axis has to stay whole."""
    if view.block == 1:
        strides = reshaped_strides(shape, view.strides, target)
        return None if strides is None else view._replace(strides=strides)
    axis = view.axis
    for place, size in enumerate(target):
        if size == shape[axis] and np.prod(target[:place]) == np.prod(shape[:axis]):
            before = reshaped_strides(shape[:axis], view.strides[:axis], target[:place])
            after = reshaped_strides(shape[axis + 1 :], view.strides[axis + 1 :], target[place + 1 :])
            if before is not None and after is not None:
                return view._replace(strides=(*before, view.strides[axis], *after), axis=place)
    return None


@memoised
def plain_copy_program(source: np.dtype, target: np.dtype) -> Program:
    program = Program()
    program.slot("target", target, "store")
    program.store("target", cast(program.load("source", source), target))
    return program


def _through_logical_order(plan: Plan, shape: Shape) -> View:
    """A copy of operand 0, in another shape."""
    x = plan.problem.operands[0]
    staging = plan.scratch(x.shape, x.dtype)
    plan.launch(plain_copy_program(x.dtype, x.dtype), x.shape, {"source": plan.operand(0), "target": staging})
    return staging._replace(strides=view_of(0, contiguous(shape, x.dtype)).strides)


def reshape(plan: Plan) -> None:
    x, shape = plan.problem.operands[0], plan.problem.result.shape
    program, views = copy_program(plan.signature), step_views(plan, 1)
    source = _reshaped(plan.operand(0), x.shape, shape)
    if source is None:
        backwards = {name: other for name, view in views.items() if (other := _reshaped(view, shape, x.shape))}
        if len(backwards) == len(views):
            plan.launch(program, x.shape, backwards | {0: plan.operand(0)})
            return
        # The two sides share no set of axes.
        source = _through_logical_order(plan, shape)
    plan.launch(program, shape, views | {0: source})


def transpose(plan: Plan) -> None:
    axes = plan.step.attr("axes")
    source = plan.operand(0).placed([axes.index(axis) for axis in range(len(axes))], len(axes))
    plan.launch(copy_program(plan.signature), plan.problem.result.shape, step_views(plan, 1) | {0: source})


def concatenate(plan: Plan) -> None:
    axis, start, views = plan.step.attr("axis"), 0, step_views(plan, 1)
    # Parts of one dtype share a program, whose slot has the name of the first.
    programs: dict[np.dtype, tuple[int, Program]] = {}
    for _, index in plan.step.args:
        part = plan.problem.operands[index]
        if not part.size:
            continue
        if part.dtype not in programs:
            programs[part.dtype] = index, copy_program(plan.signature, index)
        shifted = {name: view.starting_at(axis or 0, start) for name, view in views.items()}
        if axis is None:
            order = range(part.ndim)
            shifted = {
                n: v._replace(strides=dense_strides(part.shape, order, v.strides[0])) for n, v in shifted.items()
            }
        slot, program = programs[part.dtype]
        plan.launch(program, part.shape, shifted | {slot: plan.operand(index)})
        start += part.size if axis is None else part.shape[axis]


@memoised
def _take_program(signature: Signature) -> Program:
    program = Builder(signature)
    program.lead_with_result()
    index, size = cast(program.raw(1), I64), program.index("size", I64)
    index = select(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    offset = checked(select(valid, index, 0), valid, BAD_INDEX) * program.index("stride", I64)
    return moved(program, program.gather(0, signature.dtypes[0], offset))


def take(plan: Plan) -> None:
    (x, indices), shape = plan.problem.operands[:2], plan.problem.result.shape
    axis, rank, source = plan.step.attr("axis"), len(shape), plan.operand(0)
    size = x.size if axis is None else x.shape[axis]
    if axis is None:
        axis, source = 0, _reshaped(source, x.shape, (size,)) or _through_logical_order(plan, (size,))
    others = source._replace(
        strides=source.strides[:axis] + (0,) * indices.ndim + source.strides[axis + 1 :],
        axis=source.axis + (indices.ndim - 1) * (source.axis > axis),
    )
    views = {
        0: others,
        1: plan.operand(1).placed(range(axis, axis + indices.ndim), rank),
        "size": constant_view(size, rank),
        "stride": constant_view(source.strides[axis], rank),
    }
    plan.launch(_take_program(plan.signature), shape, step_views(plan, 1) | views)


LOWERINGS = {"reshape": reshape, "transpose": transpose, "concatenate": concatenate, "take": take}
