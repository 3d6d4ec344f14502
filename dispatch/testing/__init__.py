"""Conformance checks for implementations."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import dispatch
from dispatch import registry, text
from dispatch.core import dtypes
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import Implementation
from dispatch.core.notation import tensor_text
from dispatch.definition import OPS, find_op
from dispatch.heuristics import workloads
from dispatch.testing import cases, comparing, known

__all__ = ["check"]

_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)


class Forced:
    """The public functions, forced onto one implementation."""

    def __init__(self, impl: str) -> None:
        self.impl = impl

    def __getattr__(self, op: str) -> Any:
        return partial(getattr(dispatch, op), impl=self.impl)


def with_special_values(call: text.Call, seed: int = 0) -> dict[str, Any]:
    """As `cases.filled`, with NaN, infinities and zeros in the first operand, at its ends and elsewhere."""
    arguments, name = cases.filled(call, seed), OPS[call.op].operands[0]
    desc = call.arguments[name]
    if isinstance(desc, dispatch.TensorDesc) and desc.size and dtypes.is_float(desc.dtype):
        values, source = np.array(arguments[name]), random.Random(seed)
        count = 1 if OPS[call.op].family != "elementwise" else 3
        for place, value in zip(
            [-1, 0, *source.choices(range(desc.size), k=5 * count - 2)], _SPECIAL * count, strict=True
        ):
            values.flat[place] = value
        arguments[name] = cases.tensor(values, desc)
    return arguments


def _problems(op: str) -> Iterator[str]:
    source = random.Random(op)
    for size in (1, 7, 60, 500, 3000, 20_000, 150_000):
        yield workloads.for_op(op, source, size)
    for dtype in ("f16", "bf16", "f64", "i32", "i64", "i8", "u8", "bool"):
        yield from (workloads.for_op(op, source, size).replace("f32", dtype) for size in (30, 700, 9000))
    base, name = workloads.for_op(op, source, 700), OPS[op].operands[0]
    yield f"{base} post=multiply b=float post=relu"
    first = text.parse(base).describe("reference").problem.operands[0]
    if not first.blocking:
        backwards = first._replace(strides=tuple(-2 * stride for stride in first.strides))
        for desc in (backwards, first._replace(shape=(0, *first.shape[1:]))):
            yield base.replace(f"{name}={tensor_text(first)}", f"{name}={tensor_text(desc)}", 1)


def _supports(call: text.Call, impl: str) -> bool:
    try:
        return bool(call.describe(impl).impl)
    except (Unimplemented, ValueError, TypeError):
        return False


def _run(impl: str, ops: Sequence[str]) -> int:
    passed, failures = 0, []
    for op, case in known.CASES:
        try:
            if op in ops:
                case(Forced(impl))
                passed += 1
        except Unimplemented:
            continue
        except AssertionError as error:
            failures.append(f"{case.__name__.replace('_', ' ')}: {error}")
    for problem in (problem for op in ops for problem in _problems(op)):
        if _supports(call := text.parse(problem), impl):
            for fill, note in ((cases.filled, ""), (with_special_values, ", with NaN and infinities")):
                errors = comparing.compare(call, [impl], fill)
                failures += [f"{problem}{note}: {error}" for error in errors.values()]
                passed += not errors
    if failures:
        raise AssertionError(f"{impl} fails {len(failures)} conformance cases:\n  " + "\n  ".join(failures))
    if not passed:
        raise AssertionError(f"{impl} supports none of the conformance cases of {', '.join(ops)}")
    return passed


def check(impl: Implementation | str, ops: Sequence[str] | None = None) -> int:
    """Run the conformance cases of `ops` (default: all that it has) on an implementation, registered or not.

    Gives the number of cases that passed, and raises an `AssertionError` that lists those that failed.
    """
    if isinstance(impl, Implementation) and impl is not registry.everything().get(impl.name):
        with registry.register(impl):
            return check(impl, ops)
    name = impl.name if isinstance(impl, Implementation) else impl
    registry.check_name(name, "check: impl")
    own = {op for other in registry.everything().values() if registry.matches(other.name, [name]) for op in other.ops}
    return _run(name, sorted(own) if ops is None else [find_op(op).name for op in ops])
