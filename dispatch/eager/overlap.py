"""Whether the outputs of a call are writable, and whether they overlap its operands."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.core.arrays import share_memory
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.op import OPS
from dispatch.core.problem import Problem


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


def detector(problem: Problem, in_place: bool) -> Callable[[list[Any]], bool]:
    """A function of a call's tensors that tells whether running in the usual way would be wrong."""
    descs, outputs, tests = problem.tensors, problem.outputs, []
    names = {
        index: f"{name} of post-op {place} ({step.op})" if place else name
        for place, step in enumerate(problem.steps)
        for name, index in step.args
        if index in step.writes
    } | {outputs[-1]: OPS[problem.op].operands[0] if problem.updates else "out"}
    # After a view, an element of the result no longer comes from its own place in the operands.
    in_place = in_place and not problem.has_views
    for step in problem.steps:
        for name, index in step.args:
            if index >= 0 and index not in outputs and not descs[index].scalar and not descs[index].constant:
                safe = in_place and (step is not problem.steps[0] or OPS[step.op].may_overwrite(step, name))
                near = [output for output in outputs if descs[output].device == descs[index].device]
                tests += [(index, output, _comparer(descs[index], descs[output], safe)) for output in near]
    written = [(index, f"{problem.op}: {name}") for index, name in names.items()]
    pairs = [
        (a, b, _comparer(descs[a], descs[b], False))
        for a, b in itertools.combinations(outputs, 2)
        if descs[a].device == descs[b].device
    ]

    def clashes(tensors: list[Any]) -> bool:
        for index, where in written:
            check_writable(where, tensors[index])
        for a, b, share in pairs:
            if share(tensors[a], tensors[b]):
                # On a device only their ranges are compared, so they may be interleaved and apart.
                if descs[a].device != HOST and not (descs[a].dense and descs[b].dense):
                    return True
                raise ValueError(f"{problem.op}: {names[b]} and {names[a]} share memory")
        for index, output, share in tests:  # noqa: SIM110 (twice as fast as any)
            if share(tensors[index], tensors[output]):
                return True
        return False

    return clashes
