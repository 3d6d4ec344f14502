"""What happens to the values of a call on their way to a kernel: checks, and conversions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from dispatch.core.desc import HOST
from dispatch.core.device import Stored
from dispatch.core.errors import ScalarOutOfRange
from dispatch.core.op import OPS, ranges_of
from dispatch.core.problem import Problem
from dispatch.core.rules import Range
from dispatch.eager.requests import Earlier, Request
from dispatch.tensor.operands import SCALARS, coerce


def _ranges(problem: Problem) -> dict[int, Range]:
    return {index: own for step in problem.steps for index, own in ranges_of(step, problem.operands) if index >= 0}


def checked_numbers(problem: Problem, requests: Sequence[Request]) -> list[Any]:
    """The value of each operand that was given as a number, and None for each tensor."""
    given = [
        value for request in requests for value in request.operands if value is not None and type(value) is not Earlier
    ]
    numbers = [
        coerce(value, "") if type(value) in SCALARS or isinstance(value, np.generic) else None for value in given
    ]
    for index, allowed in _ranges(problem).items():
        if numbers[index] is not None:
            allowed.check(numbers[index])
    return numbers


class ComparedBeyondRange(ScalarOutOfRange):
    """An integer does not fit the type of a comparison, which still has an answer."""


def _scalar_converter(problem: Problem, index: int) -> Callable[[Any], ndarray]:
    last: tuple[Any, Any] = (None, None)
    (op, name), dtype = problem.name_of(index), problem.operands[index].dtype
    allowed = _ranges(problem).get(index) if OPS[op].ranges else None
    is_integer = dtype.kind in "iu"
    limits = np.iinfo(dtype) if is_integer and OPS[op].role(name).saturates else None
    error = ComparedBeyondRange if is_integer and OPS[op].compares else ScalarOutOfRange

    def convert(value: Any) -> ndarray:
        nonlocal last
        seen, array = last
        if value is not seen:
            if allowed is not None:
                allowed.check(value)
            try:
                array = np.array(min(max(value, limits.min), limits.max) if limits else value, dtype)
            except (OverflowError, ValueError):
                raise error(f"{op}: {name}={value} does not fit {dtype}") from None
            # What a tiny number becomes depends on whether the thread flushes subnormals just now.
            if type(value) is not float or not 0 < abs(value) < 1e-37:
                last = (value, array)
        return array

    return convert


def regular(value: Any) -> ndarray:
    return value.astype(value.dtype.newbyteorder("="), order="C")


def storage(value: Any) -> Any:
    return value.data if isinstance(value, Stored) and value.desc.device == HOST else value


def preparations(problem: Problem, irregular: Sequence[int]) -> list[tuple[int, Callable[[Any], Any]]]:
    """What turns the value of an operand into what the schedule takes, for those where they differ."""
    actions: list[tuple[int, Callable[[Any], Any]]] = []
    for index, desc in enumerate(problem.operands):
        if desc.scalar:
            actions.append((index, _scalar_converter(problem, index)))
        elif desc.device == HOST and (desc.blocking or desc.constant):
            actions.append((index, storage))
    return actions + [(index, regular) for index in irregular]
