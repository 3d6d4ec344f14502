"""Elementwise ops, reorders and casts: one map."""

import numpy as np

from dispatch.core.desc import TensorDesc
from dispatch.impls.expr import Expr, cast, const
from dispatch.impls.lowering.chain import Builder, memoised, step_views
from dispatch.impls.lowering.plan import Plan, Signature
from dispatch.impls.lowering.views import view_of
from dispatch.impls.program import Program


def moved(program: Builder, value: Expr) -> Program:
    """Finish an op that only moves `value`, and perhaps converts it."""
    return program.finish(cast(cast(value, program.step.dtype), program.working))


@memoised
def copy_program(signature: Signature, source: int = 0) -> Program:
    program = Builder(signature)
    program.lead_with_result()
    return moved(program, program.raw(source))


@memoised
def _program(signature: Signature) -> Program:
    program = Builder(signature)
    program.lead_with_result()
    return program.finish(program.apply_step(0, None))


def lower(plan: Plan) -> None:
    shape = plan.problem.result.shape
    if plan.step.op == "reorder":
        plan.launch(copy_program(plan.signature), shape, step_views(plan, 1) | {0: plan.operand(0)})
    else:
        plan.launch(_program(plan.signature), shape, step_views(plan, 0))


@memoised
def zero_program(itemsize: int) -> Program:
    program = Program()
    program.store("lanes", const(0, np.dtype(f"u{itemsize}")))
    return program


def zero_pad_lanes(plan: Plan) -> None:
    problem = plan.problem
    outputs: dict[int, TensorDesc] = {len(problem.operands): problem.result}
    if problem.written is not None:
        outputs[problem.written] = problem.operands[problem.written]
    for buffer, desc in outputs.items():
        if desc.blocking and (used := desc.shape[desc.channel_axis] % desc.block):
            raw, axis = desc.padded(), desc.channel_axis
            lanes = view_of(buffer, raw).starting_at(axis, raw.shape[axis] - 1).starting_at(axis + 1, used)
            shape = (*raw.shape[:axis], 1, desc.block - used, *raw.shape[axis + 2 :])
            plan.launch(zero_program(desc.dtype.itemsize), shape, {"lanes": lanes})
