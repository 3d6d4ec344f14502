"""The reference as a back end: it runs a problem's steps one by one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dispatch.core import arrays, dtypes
from dispatch.core.backend import Backend
from dispatch.core.implementation import BaseImplementation, Floor, Implementation, Kernel, Terms
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.step import STORE, Step
from dispatch.impls.reference import (
    elementwise,
    movement,
    norms,
    order,
    products,
    reductions,
    resizing,
    transformers,
    windows,
)

FUNCTIONS = {
    name: function
    for family in (elementwise, movement, norms, order, products, reductions, resizing, transformers, windows)
    for name, function in family.FUNCTIONS.items()
}
#: The families whose ops are about one call of NumPy.
_PLAIN = ("elementwise", "movement")
_WITH_REMAINDER = ("floor_divide", "remainder")


def _wide(dtype: np.dtype) -> np.dtype:
    return dtypes.F64 if dtypes.is_float(dtype) and dtype.itemsize < 8 else dtype


def _run_step(step: Step, operands: list[np.ndarray], earlier: list[np.ndarray]) -> np.ndarray:
    op = OPS[step.op]
    dtype = _wide(step.compute) if not step.exact else step.compute if not earlier or op.rounds else step.accumulator
    args: dict[str, Any] = {}
    for name, index in step.args:
        value, role = operands[index] if index >= 0 else earlier[index], op.role(name)
        # NumPy compares integers of any two types exactly.
        as_it_is = role.own_dtype is not None or role.is_output or dtype == dtypes.WHOLE
        args[name] = value if as_it_is else value.astype(dtype, copy=False)
    store, further = args.pop(STORE, None), [args.pop(name) for name in op.further_results]
    if op.takes_list:
        args = {op.operands[0]: list(args.values())}
    found = FUNCTIONS[step.op](**args, **dict(step.attrs))
    result, *others = map(np.asarray, found if further else [found])
    for target, values in zip(further, others, strict=True):
        target[...] = values
    if not (dtypes.is_float(step.dtype) and dtypes.is_float(result.dtype)):
        result = result.astype(_wide(step.dtype))
    if store is not None:
        store[...] = result
    return result


class Reference(Implementation):
    name = "reference:numpy"
    revision = 2
    ops = frozenset(FUNCTIONS)
    layouts = None
    post_ops = None
    in_place = takes_graphs = True

    def terms(self, problem: Problem) -> Terms:
        elements = max([desc.size for desc in problem.tensors])
        step = problem.steps[0]
        family = step.family
        return {
            "calls": 1,
            f"{family} calls": family not in _PLAIN,
            "post-ops": len(problem.post),
            f"{family} elements": elements,
            "elements widened": 0 if step.exact else elements,
            # NumPy has no vector loops for these, and takes tens of times as long.
            "half elements": elements * any([dtypes.is_half(desc.dtype) for desc in problem.tensors]),
            "elements with a remainder": elements * sum([own.op in _WITH_REMAINDER for own in problem.steps]),
            "post-op elements": problem.result.size * len(problem.post),
            f"{family} products": problem.operations,
        }

    def floors(self, op: str, itemsize: int) -> Sequence[Floor]:
        family = OPS[op].family
        return [Floor(self.name, {"calls": 1, f"{family} calls": family not in _PLAIN}, {f"{family} products": 1})]

    def build(self, problem: Problem) -> Kernel:
        written = {index: _wide(step.dtype) for step in problem.steps for index in step.writes}
        for index in map(dict(problem.steps[0].args).__getitem__, OPS[problem.op].further_results):
            written[index] = problem.operands[index].dtype
        reach = max([1, *(-index for step in problem.steps for _, index in step.args)])

        def kernel(*tensors: np.ndarray) -> None:
            operands = [arrays.unpack(data, desc) for data, desc in zip(tensors, problem.operands, strict=False)]
            for index, dtype in written.items():
                operands[index] = np.empty(problem.operands[index].shape, dtype)
            values: list[np.ndarray] = []
            with np.errstate(all="ignore"):
                for step in problem.steps:
                    values.append(_run_step(step, operands, values))
                    if len(values) > reach:
                        values[-1 - reach] = values[-1]  # No later step takes that one, so its memory can go.
                # The result may be a view of an operand that one of the other outputs is about to overwrite.
                result = values[-1].copy() if written else values[-1]
                for index in written:
                    arrays.pack(operands[index], tensors[index], problem.operands[index])
                arrays.pack(result, tensors[-1], problem.result)

        return kernel


class ReferenceBackend(Backend):
    name = "reference"

    def on_host(self, threads: int) -> Sequence[BaseImplementation]:
        return [Reference()]
