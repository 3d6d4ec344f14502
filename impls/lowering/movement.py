"""Reshape, transpose, concatenate and take."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc, contiguous, dense_strides, reshaped_strides
from dispatch.core.dtypes import I64
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import cast, checked, select
from dispatch.impls.ir.formulas import BAD_INDEX
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.elementwise import copy_program, moved, packed_in_order
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, always, memoised
from dispatch.impls.lowering.views import View, constant_view, view_of


def _reshaped(view: View, shape: Shape, target: Shape) -> View | None:
    """The view in another shape, if it has one. A blocked axis has to stay whole."""
    if view.block == 1:
        strides = reshaped_strides(shape, view.strides, target)
        return None if strides is None else replace(view, strides=strides)
    axis = view.axis
    for place, size in enumerate(target):
        if size == shape[axis] and np.prod(target[:place]) == np.prod(shape[:axis]):
            before = reshaped_strides(shape[:axis], view.strides[:axis], target[:place])
            after = reshaped_strides(shape[axis + 1 :], view.strides[axis + 1 :], target[place + 1 :])
            if before is not None and after is not None:
                return replace(view, strides=(*before, view.strides[axis], *after), axis=place)
    return None


def _through_logical_order(lowered: Lowered, shape: Shape) -> View:
    """A copy of operand 0, in another shape."""
    x = lowered.problem.operands[0]
    staging = packed_in_order(lowered, 0, x.dtype, tuple(range(x.ndim)))
    return replace(staging, strides=view_of(0, contiguous(shape, x.dtype)).strides)


def reshape(lowered: Lowered) -> None:
    x, shape = lowered.problem.operands[0], lowered.problem.result.shape
    program, views = copy_program(lowered.signature, 0), step_views(lowered, 1)
    source = _reshaped(lowered.operand(0), x.shape, shape)
    if source is None:
        backwards = {name: other for name, view in views.items() if (other := _reshaped(view, shape, x.shape))}
        if len(backwards) == len(views):
            lowered.launch(program, x.shape, backwards | {0: lowered.operand(0)})
            return
        # The two sides share no set of axes.
        source = _through_logical_order(lowered, shape)
    lowered.launch(program, shape, views | {0: source})


def transpose(lowered: Lowered) -> None:
    axes = lowered.attrs["axes"]
    source = lowered.operand(0).placed([axes.index(axis) for axis in range(len(axes))], len(axes))
    lowered.launch(
        copy_program(lowered.signature, 0), lowered.problem.result.shape, step_views(lowered, 1) | {0: source}
    )


def concatenate(lowered: Lowered) -> None:
    axis, start, views = lowered.attrs["axis"], 0, step_views(lowered, 1)
    # Parts of one dtype share a program, whose slot has the name of the first.
    programs: dict[np.dtype, tuple[int, Program]] = {}
    for _, index in lowered.step.args:
        part = lowered.problem.operands[index]
        if not part.size:
            continue
        if part.dtype not in programs:
            programs[part.dtype] = index, copy_program(lowered.signature, index)
        shifted = {name: view.starting_at(axis or 0, start) for name, view in views.items()}
        if axis is None:
            order = range(part.ndim)
            shifted = {
                n: replace(v, strides=dense_strides(part.shape, order, v.strides[0])) for n, v in shifted.items()
            }
        slot, program = programs[part.dtype]
        lowered.launch(program, part.shape, shifted | {slot: lowered.operand(index)})
        start += part.size if axis is None else part.shape[axis]


@memoised
def _take_program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    index, size = cast(program.raw(1), I64), program.index("size", I64)
    index = select(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    offset = checked(select(valid, index, 0), valid, BAD_INDEX) * program.index("stride", I64)
    return moved(program, program.gather(0, signature.dtypes[0], offset))


def take(lowered: Lowered) -> None:
    (x, indices), shape = lowered.problem.operands[:2], lowered.problem.result.shape
    axis, rank, source = lowered.attrs["axis"], len(shape), lowered.operand(0)
    size = x.size if axis is None else x.shape[axis]
    if axis is None:
        axis, source = 0, _reshaped(source, x.shape, (size,)) or _through_logical_order(lowered, (size,))
    others = replace(
        source,
        strides=source.strides[:axis] + (0,) * indices.ndim + source.strides[axis + 1 :],
        axis=source.axis + (indices.ndim - 1) * (source.axis > axis),
    )
    views = {
        0: others,
        1: lowered.operand(1).placed(range(axis, axis + indices.ndim), rank),
        "size": constant_view(size, rank),
        "stride": constant_view(source.strides[axis], rank),
    }
    lowered.launch(_take_program(lowered.signature), shape, step_views(lowered, 1) | views)


def _concatenates_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    """Each part has to start on a block."""
    step, axis = problem.steps[0], problem.attrs["axis"]
    if axis is None:
        return False
    sizes = [problem.operands[index].shape[axis] for _, index in step.args[:-1]]
    along = [desc for desc in blocked if desc.channel_axis - desc.ndim == axis - problem.result.ndim]
    return not any(size % desc.block for size in sizes for desc in along)


def _takes_from_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    x, axis = problem.operands[0], problem.attrs["axis"]
    return axis is not None and not (x.blocking and x.channel_axis == axis)


LOWERINGS = {
    "reshape": Lowering(reshape, always),
    "transpose": Lowering(transpose, always),
    "concatenate": Lowering(concatenate, _concatenates_blocked),
    "take": Lowering(take, _takes_from_blocked),
}
