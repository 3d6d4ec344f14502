"""Views among a problem's steps, absorbed into the strides of the tensors that come after them."""

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.step import Step


def _before(view: Step, shape: Shape, desc: TensorDesc) -> TensorDesc | None:
    """A tensor that broadcasts to `shape`, which is that of the view, in the shape of the viewed value."""
    unview = OPS[view.op].unview
    assert unview is not None and view.viewed is not None
    strides = None if desc.blocking else unview(view, shape, desc.strides_over(shape))
    return None if strides is None else desc.viewed(view.viewed, strides)


def absorbed(problem: Problem) -> Problem | None:
    """The same work on the same memory with no view among its steps, or None if strides cannot express that."""
    descs, shape = list(problem.tensors), problem.result.shape
    later, has_channels = [len(problem.operands)], False
    for step in reversed(problem.post):
        if step.viewed is None:
            later += [index for _, index in step.args if index >= 0 and descs[index].shape]
            has_channels |= any(role.per_channel for role in OPS[step.op].roles.values())
            continue
        for index in later:
            if has_channels or (desc := _before(step, shape, descs[index])) is None:
                return None
            descs[index] = desc
        shape = step.viewed
    # No step takes a value from before a view, so those that count back still reach the same one.
    steps = tuple(step for step in problem.steps if step.viewed is None)
    return Problem(steps, tuple(descs[:-1]), descs[-1], precision=problem.precision)
