"""What happens to the values of a call on their way to a kernel: checks, and conversions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from dispatch.core.desc import HOST
from dispatch.core.device import Stored
from dispatch.core.errors import ScalarOutOfRange
from dispatch.core.problem import PREVIOUS, Problem, Step
from dispatch.definition import OPS, ValueCheck
from dispatch.operands import SCALARS, coerce
from dispatch.resolve import RESULT, Request


def _checks_of(step: Step, problem: Problem) -> list[tuple[int, ValueCheck]]:
    checks = OPS[step.op].checks
    return [(dict(step.args)[name], check) for name, check in checks(step, problem.operands).items()] if checks else []


def value_checks(problem: Problem) -> list[tuple[int, ValueCheck]]:
    """The checks of the operands' values, each with the operand's index."""
    return [(index, check) for step in problem.steps for index, check in _checks_of(step, problem) if index != PREVIOUS]


def checks_result(step: Step, problem: Problem) -> bool:
    """Whether a post-op has to check the values of the result so far, as `pow` does for an integer exponent."""
    return any([index == PREVIOUS for index, _ in _checks_of(step, problem)])


def checked_numbers(problem: Problem, requests: Sequence[Request]) -> list[Any]:
    """The value of each operand that was given as a number, and None for each tensor."""
    given = [value for request in requests for value in request.operands if value is not None and value is not RESULT]
    numbers = [
        coerce(value, "") if type(value) in SCALARS or isinstance(value, np.generic) else None for value in given
    ]
    for index, check in value_checks(problem):
        if numbers[index] is not None:
            check(numbers[index])
    return numbers


class ComparedBeyondRange(ScalarOutOfRange):
    """An integer does not fit the type of a comparison, which still has an answer."""


def _scalar_converter(op: str, name: str, dtype: np.dtype) -> Callable[[Any], ndarray]:
    last: tuple[Any, Any] = (None, None)
    is_integer = dtype.kind in "iu"
    limits = np.iinfo(dtype) if is_integer and name in ("min", "max") else None
    error = ComparedBeyondRange if is_integer and OPS[op].compares else ScalarOutOfRange

    def convert(value: Any) -> ndarray:
        nonlocal last
        seen, array = last
        if value is not seen:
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


def _checking(check: Callable[[Any], None]) -> Callable[[Any], Any]:
    def action(value: Any) -> Any:
        check(np.asarray(value) if isinstance(value, Stored) else value)
        return value

    return action


def preparations(problem: Problem, on_host: bool, irregular: Sequence[int]) -> list[tuple[int, Callable[[Any], Any]]]:
    """What turns the value of an operand into what the kernel takes, for those where they differ."""
    # A kernel on a device checks the values that live there itself, so that no call has to wait.
    actions = [
        (index, _checking(check))
        for index, check in value_checks(problem)
        if on_host or problem.operands[index].device == HOST
    ]
    for index, desc in enumerate(problem.operands):
        if desc.scalar:
            actions.append((index, _scalar_converter(*problem.name_of(index), desc.dtype)))
        elif desc.device == HOST and (desc.blocking or desc.constant):
            actions.append((index, storage))
    return actions + [(index, regular) for index in irregular]
