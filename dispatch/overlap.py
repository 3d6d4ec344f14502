"""Whether the outputs of a call are writable, and whether they overlap its operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.core.arrays import share_memory
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.problem import PREVIOUS, Problem
from dispatch.definition import OPS


def check_writable(where: str, tensor: Any) -> None:
    if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
        raise ValueError(f"{where} is read-only")


def _comparer(first: TensorDesc, second: TensorDesc, may_be_same: bool) -> Callable[[Any, Any], bool]:
    """A function that tells whether two tensors share memory, other than by being the same where they may."""
    alike = (first.shape, first.strides, first.blocking) == (second.shape, second.strides, second.blocking)
    may_be_same = may_be_same and alike and first.dtype.itemsize == second.dtype.itemsize
    if first.device == HOST:
        if may_be_same:
            return lambda a, b: a is not b and share_memory(a, b) and a.ctypes.data != b.ctypes.data
        return share_memory
    (low, high), (other_low, other_high) = first.extent, second.extent
    size, other_size = first.dtype.itemsize, second.dtype.itemsize

    def share(a: Any, b: Any) -> bool:
        if a.data.address != b.data.address or (may_be_same and a.offset == b.offset):
            return False
        start = max((a.offset + low) * size, (b.offset + other_low) * other_size)
        return start < min((a.offset + high) * size, (b.offset + other_high) * other_size)

    return share


def detector(problem: Problem, in_place: bool) -> Callable[[list[Any], Any], bool]:
    """A function of a call's operands and result that tells whether running in the usual way would be wrong."""
    written, tests = problem.written, []
    outputs = {-1: problem.result} | ({} if written is None else {written: problem.operands[written]})
    for step in problem.steps:
        for name, index in step.args:
            desc, safe = problem.operands[index], step is not problem.steps[0] or name in OPS[step.op].in_place
            if index not in (PREVIOUS, written) and not desc.scalar and not desc.constant:
                near = [output for output, target in outputs.items() if target.device == desc.device]
                tests += [(index, output, _comparer(desc, outputs[output], in_place and safe)) for output in near]
    both, where = None, f"{problem.op}: out"
    if written is not None and outputs[written].device == problem.result.device:
        both = _comparer(outputs[written], problem.result, False)

    def clashes(values: list[Any], target: Any) -> bool:
        check_writable(where, target)
        if written is not None:
            check_writable(f"{problem.op}: residual_out", values[written])
            # On a device only their ranges are compared, so they may be interleaved and apart.
            if both is not None and both(values[written], target):
                if problem.result.device != HOST and not all(desc.dense for desc in outputs.values()):
                    return True
                raise ValueError(f"{problem.op}: out and residual_out share memory")
        for index, output, share in tests:  # noqa: SIM110 (twice as fast as any)
            if share(values[index], target if output < 0 else values[output]):
                return True
        return False

    return clashes
