"""What happens to the values of a call on their way to a kernel: checks, and conversions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from dispatch.core.desc import HOST
from dispatch.core.device import Stored
from dispatch.core.dtypes import F64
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


def within_range(problem: Problem, index: int, values: list[Any]) -> Problem:
    """A Python integer that the other side's type cannot hold compares as an infinity does.

    It changes `values`, and gives the problem to run on them.
    """
    step = next(step for step in problem.steps if index in dict(step.args).values())
    (other,) = {own for _, own in step.args} - {index, *step.writes}
    if other >= 0 and problem.operands[other].scalar:
        difference = values[index] - int(values[other])
        values[index], values[other] = (difference > 0) - (difference < 0), 0
        return problem
    values[index] = math.inf if values[index] > 0 else -math.inf
    steps = tuple(msgspec.structs.replace(own, compute=F64) if own is step else own for own in problem.steps)
    operands = tuple(SCALARS[float] if n == index else desc for n, desc in enumerate(problem.operands))
    return replace(problem, steps=steps, operands=operands)


def scalar_converter(problem: Problem, index: int) -> Callable[[Any], ndarray]:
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
            actions.append((index, scalar_converter(problem, index)))
        elif desc.device == HOST and (desc.blocking or desc.constant):
            actions.append((index, storage))
    return actions + [(index, regular) for index in irregular]
