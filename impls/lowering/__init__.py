"""From a problem to launches: programs, each with the sizes and strides that it runs on.

Every op that is bound by memory comes down to these, so each compiled back end needs only a few kernel skeletons.
"""

from collections.abc import Callable

from dispatch.core.dtypes import is_kernel_dtype
from dispatch.core.problem import Problem
from dispatch.impls.formulas import FORMULAS
from dispatch.impls.lowering import elementwise, movement, norms, products, reductions, windows
from dispatch.impls.lowering.plan import Plan, Target

LOWERINGS: dict[str, Callable[[Plan], None]] = {
    **dict.fromkeys((*FORMULAS, "reorder"), elementwise.lower),
    **movement.LOWERINGS,
    **reductions.LOWERINGS,
    **norms.LOWERINGS,
    **windows.LOWERINGS,
    "matmul": products.lower,
}

#: The layouts that the adapter may turn a blocked tensor into, where `takes_blocked` is false.
PLAIN = ("nchw", "nhwc")


def lower(problem: Problem, target: Target) -> Plan:
    plan = Plan(problem, target)
    if problem.result.size:
        LOWERINGS[problem.op](plan)
        elementwise.zero_pad_lanes(plan)
    return plan


def unsupported_dtype(problem: Problem) -> str | None:
    for desc in problem.operands:
        if not is_kernel_dtype(desc.dtype) and not desc.scalar:
            return f"there is no kernel for operands of dtype {desc.dtype}"
    for dtype in (problem.result.dtype, *[dtype for step in problem.steps for dtype in (step.compute, step.dtype)]):
        if not is_kernel_dtype(dtype) and dtype.kind not in "iu":
            return f"there is no kernel that computes in dtype {dtype}"
    return None


def takes_blocked(problem: Problem) -> bool:
    """Whether launches can run on the problem's blocked tensors as they are.

    A partly filled last block gets a launch of its own, which cannot be when one row runs through all the blocks.
    """
    blocked = [desc for desc in (*problem.operands, problem.result) if desc.blocking]
    if not blocked:
        return True
    step, x = problem.steps[0], problem.operands[0]
    if step.family in ("matmul", "conv", "pool"):
        return step.family == "pool" and all(
            (d.ndim, d.channel_axis) == (4, step.attr("channel_axis")) for d in blocked
        )
    if step.op in ("take", "concatenate") and step.attr("axis") is None:
        return False
    if step.op == "take":
        return not x.blocking or x.channel_axis != step.attr("axis")
    if step.op == "concatenate":
        sizes = [problem.operands[index].shape[step.attr("axis")] for _, index in step.args[:-1]]
        along = [desc for desc in blocked if desc.channel_axis - desc.ndim == step.attr("axis") - x.ndim]
        return not any(size % desc.block for size in sizes for desc in along)
    attrs = problem.attrs
    if "axis" in attrs:
        reduced = attrs["axis"]
    elif step.family == "norm":
        reduced = [axis for axis in range(x.ndim) if axis != attrs["channel_axis"]]
    else:
        return True
    if step.family == "reduction":
        blocked = [x] if x.blocking else []
    elif any(desc.ndim != x.ndim for desc in blocked):
        return False
    cut = [desc for desc in blocked if desc.channel_axis in reduced and not desc.has_adjacent_channels]
    return not any(desc.shape[desc.channel_axis] % desc.block for desc in cut)
