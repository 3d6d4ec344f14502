"""Whether the outputs of a call are writable, and whether they overlap its operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.problem import PREVIOUS, Problem
from dispatch.definition import OPS

#: The effort that NumPy may spend on showing that two arrays with interleaved elements share none.
MAX_WORK = 1000


def check_writable(where: str, tensor: Any) -> None:
    if type(tensor) is np.ndarray and not tensor.flags.writeable:
        raise ValueError(f"{where} is read-only")


def _share_on_host(first: np.ndarray, second: np.ndarray) -> bool:
    # Two arrays that each own their memory are the common case, and by far the quickest to tell apart.
    if first.base is None and second.base is None and first is not second:
        return False
    try:
        return np.may_share_memory(first, second) and np.shares_memory(first, second, max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _comparer(first: TensorDesc, second: TensorDesc, may_be_same: bool) -> Callable[[Any, Any], bool]:
    """A function that tells whether two tensors share memory, other than by being the same where they may."""
    alike = (first.shape, first.strides, first.blocking) == (second.shape, second.strides, second.blocking)
    may_be_same = may_be_same and alike and first.dtype.itemsize == second.dtype.itemsize
    if first.device == HOST:
        if may_be_same:
            return lambda a, b: a is not b and _share_on_host(a, b) and a.ctypes.data != b.ctypes.data
        return _share_on_host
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
    tests: list[tuple[int, int, Callable[[Any, Any], bool]]] | None = None
    written, op = problem.written, problem.op

    def prepare() -> list[tuple[int, int, Callable[[Any, Any], bool]]]:
        outputs = {-1: problem.result} | ({} if written is None else {written: problem.operands[written]})
        return [
            (index, output, _comparer(desc, target, in_place and (step is not problem.steps[0] or name in safe)))
            for step in problem.steps
            for safe in [OPS[step.op].in_place]
            for name, index in step.args
            if index not in (PREVIOUS, written)
            for desc in [problem.operands[index]]
            for output, target in outputs.items()
            if desc.device == target.device and not desc.scalar and not desc.constant
        ]

    both = None
    if written is not None and problem.operands[written].device == problem.result.device:
        both = _comparer(problem.operands[written], problem.result, False)

    def clashes(values: list[Any], target: Any) -> bool:
        nonlocal tests
        if tests is None:
            tests = prepare()
        check_writable(f"{op}: out", target)
        if written is not None:
            check_writable(f"{op}: residual_out", values[written])
            if both is not None and both(values[written], target):
                if problem.result.device != HOST:
                    return True  # On a device only their ranges are known to overlap.
                raise ValueError(f"{op}: out and residual_out share memory")
        return any([share(values[index], target if output < 0 else values[output]) for index, output, share in tests])

    return clashes
