"""The lowerings of all ops, and what the compiled back ends ask of them."""

from collections.abc import Collection
from functools import lru_cache

from dispatch.core.dtypes import is_kernel_dtype
from dispatch.core.problem import Problem
from dispatch.impls.lowering import (
    attention,
    elementwise,
    indexing,
    interpolation,
    movement,
    norms,
    order,
    padding,
    products,
    reductions,
    rope,
    windows,
)
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Target, signature
from dispatch.impls.lowering.prologue import WithPrologue

LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for family in (
        attention,
        elementwise,
        indexing,
        movement,
        norms,
        order,
        products,
        reductions,
        interpolation,
        padding,
        rope,
        windows,
    )
    for name, lowering in family.LOWERINGS.items()
}


def lower(problem: Problem, target: Target) -> Lowered:
    lowered = WithPrologue(problem, target, _filled) if problem.prologue else Lowered(problem, target)
    return _filled(lowered)


def _filled(lowered: Lowered) -> Lowered:
    problem = lowered.problem
    if 0 not in problem.result.shape and (own := LOWERINGS[lowered.step.op].lower):
        own(lowered)
        for index in problem.outputs:
            if lowered.descs[index].blocking:
                elementwise.zero_pad_lanes(lowered, index)
    return lowered


def has_own_skeleton(problem: Problem) -> bool:
    return LOWERINGS[problem.op].lower is None and 0 not in problem.result.shape


def unsupported(problem: Problem, target: Target) -> str | None:
    for desc in problem.operands:
        if not is_kernel_dtype(desc.dtype) and not desc.scalar:
            return f"there is no kernel for operands of dtype {desc.dtype}"
    if problem.prologue:
        if has_own_skeleton(problem) or any([desc.blocking for desc in problem.tensors]):
            return "it has no prologues for attention, nor with blocked layouts"
        if reason := unsupported(problem.producer, target):
            return reason
    return _unsupported_arithmetic(signature(problem, target.hoists)) or LOWERINGS[problem.op].declines(problem)


@lru_cache(maxsize=1024)
def _unsupported_arithmetic(own: Signature) -> str | None:
    for dtype in (own.dtypes[-1], *[dtype for step in own.steps for dtype in (step.compute, step.dtype)]):
        if not is_kernel_dtype(dtype) and dtype.kind not in "iu":
            return f"there is no kernel that computes in dtype {dtype}"
    return None


def layouts_for(problem: Problem) -> Collection[str] | None:
    """None if launches can run on the tensors as they are, and else the layouts that the adapter may give them."""
    blocked = [desc for desc in problem.tensors if desc.blocking]
    as_they_are = not blocked or (not problem.has_views and LOWERINGS[problem.op].takes_blocked(problem, blocked))
    return None if as_they_are else ("nchw", "nhwc")
