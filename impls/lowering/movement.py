"""Reshape, transpose, concatenate and stack."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc, contiguous, dense_strides, reshaped_strides
from dispatch.core.problem import Problem
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.elementwise import copy_program, packed_in_order
from dispatch.impls.lowering.epilogue import step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, always
from dispatch.impls.lowering.views import View, view_of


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


def flattened(lowered: Lowered) -> View:
    """Operand 0 as a vector."""
    x = lowered.descs[0]
    return _reshaped(lowered.operand(0), x.shape, (x.size,)) or _through_logical_order(lowered, (x.size,))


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
        (slot, program), shape, source = programs[part.dtype], part.shape, lowered.operand(index)
        if lowered.step.op == "stack":
            shape = (*shape[:axis], 1, *shape[axis:])
            source = source.placed([n for n in range(len(shape)) if n != axis], len(shape))
        lowered.launch(program, shape, shifted | {slot: source})
        start += part.size if axis is None else shape[axis]


def _concatenates_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    """Each part has to start on a block."""
    step, axis = problem.steps[0], problem.attrs["axis"]
    if axis is None:
        return False
    sizes = [problem.operands[index].shape[axis] for _, index in step.args[:-1]]
    along = [desc for desc in blocked if desc.channel_axis - desc.ndim == axis - problem.result.ndim]
    return not any(size % desc.block for size in sizes for desc in along)


LOWERINGS = {
    "reshape": Lowering(reshape, always),
    "transpose": Lowering(transpose, always),
    "concatenate": Lowering(concatenate, _concatenates_blocked),
    "stack": Lowering(concatenate),
}
