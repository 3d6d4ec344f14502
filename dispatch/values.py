"""What happens to the values of a call on their way to a kernel: checks, and conversions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from dispatch.core.desc import HOST
from dispatch.core.device import Stored
from dispatch.core.errors import ScalarOutOfRange
from dispatch.core.problem import PREVIOUS, Problem
from dispatch.definition import OPS, ValueCheck
from dispatch.operands import SCALARS, coerce
from dispatch.resolve import RESULT, Request


def _value_checks(problem: Problem) -> Iterator[tuple[int, ValueCheck]]:
    for step in problem.steps:
        if (checks := OPS[step.op].checks) is not None:
            indices = dict(step.args)
            yield from (
                (indices[name], check)
                for name, check in checks(step, problem.operands).items()
                if indices[name] != PREVIOUS
            )


def checked_numbers(problem: Problem, requests: Sequence[Request]) -> list[Any]:
    """The value of each operand that was given as a number, and None for each tensor."""
    given = [value for request in requests for value in request.operands if value is not None and value is not RESULT]
    numbers = [
        coerce(value, "") if type(value) in SCALARS or isinstance(value, np.generic) else None for value in given
    ]
    for index, check in _value_checks(problem):
        if numbers[index] is not None:
            check(numbers[index])
    return numbers


def _scalar_converter(where: str, dtype: np.dtype, saturate: bool) -> Callable[[Any], ndarray]:
    last: tuple[Any, Any] = (None, None)

    def convert(value: Any) -> ndarray:
        nonlocal last
        seen, array = last
        if value is not seen:
            try:
                limits = np.iinfo(dtype) if saturate and dtype.kind in "iu" else None
                array = np.array(min(max(value, limits.min), limits.max) if limits else value, dtype)
            except (OverflowError, ValueError):
                raise ScalarOutOfRange(f"{where}={value} does not fit {dtype}") from None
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
        for index, check in _value_checks(problem)
        if on_host or problem.operands[index].device == HOST
    ]
    for index, desc in enumerate(problem.operands):
        if desc.scalar:
            op, name = problem.name_of(index)
            actions.append((index, _scalar_converter(f"{op}: {name}", desc.dtype, name in ("min", "max"))))
        elif desc.device == HOST and (desc.blocking or desc.constant):
            actions.append((index, storage))
    return actions + [(index, regular) for index in irregular]
