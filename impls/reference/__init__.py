"""The oracle: plain NumPy in float64, rounded once. It shares no formula with the compiled back ends."""

from typing import Any

import numpy as np

from dispatch.core import arrays, dtypes
from dispatch.core.implementation import Implementation, Kernel, Terms
from dispatch.core.problem import PREVIOUS, Problem, Step
from dispatch.impls.reference import elementwise, linear, movement, norms, reductions

FUNCTIONS = elementwise.FUNCTIONS | norms.FUNCTIONS | reductions.FUNCTIONS | movement.FUNCTIONS | linear.FUNCTIONS


def _wide(dtype: np.dtype) -> np.dtype:
    return dtypes.F64 if dtypes.is_float(dtype) and dtype.itemsize < 8 else dtype


def _run_step(step: Step, operands: list[np.ndarray], previous: Any) -> np.ndarray:
    rounds = previous is None or step.op == "astype"
    dtype = _wide(step.compute) if not step.exact else step.compute if rounds else dtypes.carrier(step.compute)
    given = {name: previous if index == PREVIOUS else operands[index] for name, index in step.args}
    args = {
        # NumPy compares integers of any two types exactly.
        name: value
        if name in ("cond", "indices", "residual_out") or dtype == dtypes.WHOLE
        else value.astype(dtype, copy=False)
        for name, value in given.items()
    }
    if step.op == "concatenate":
        args = {"tensors": list(args.values())}
    result = np.asarray(FUNCTIONS[step.op](**args, **dict(step.attrs)))
    return result if dtypes.is_float(step.dtype) and dtypes.is_float(result.dtype) else result.astype(_wide(step.dtype))


class Reference(Implementation):
    name = "reference:numpy"
    revision = 2
    ops = frozenset(FUNCTIONS)
    layouts = None
    post_ops = None
    in_place = True

    def terms(self, problem: Problem) -> Terms:
        elements = max([desc.size for desc in (*problem.operands, problem.result)])
        family = problem.steps[0].family
        return {
            "calls": 1,
            f"{family} calls": family not in ("elementwise", "movement"),
            "post-ops": len(problem.post),
            f"{family} elements": elements,
            "elements widened": 0 if problem.steps[0].exact else elements,
            "post-op elements": problem.result.size * len(problem.post),
            f"{family} products": linear.products(problem),
        }

    def build(self, problem: Problem) -> Kernel:
        written = problem.written

        def kernel(*tensors: np.ndarray) -> None:
            operands = [arrays.unpack(data, desc) for data, desc in zip(tensors, problem.operands, strict=False)]
            with np.errstate(all="ignore"):
                if written is not None:
                    operands[written] = np.empty(problem.result.shape, _wide(problem.steps[0].compute))
                result: Any = None
                for step in problem.steps:
                    result = _run_step(step, operands, result)
                if written is not None:
                    result = result.copy()
                    arrays.pack(operands[written], tensors[written], problem.operands[written])
                arrays.pack(result, tensors[-1], problem.result)

        return kernel
