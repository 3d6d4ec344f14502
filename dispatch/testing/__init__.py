"""Conformance checks for implementations."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import Implementation
from dispatch.core.notation import tensor_text
from dispatch.core.op import FUNCTIONS, OPS, drawn_for, op_behind
from dispatch.eager import text
from dispatch.selection import registry
from dispatch.tensor import devices
from dispatch.testing import comparing, filling, known, samples

__all__ = ["check"]

_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)


class Forced:
    """The public functions, forced onto one implementation."""

    def __init__(self, impl: str) -> None:
        self.impl = impl

    def __getattr__(self, op: str) -> Any:
        return partial(FUNCTIONS[op], impl=self.impl)


def with_special_values(call: text.Call, seed: int = 0) -> dict[str, Any]:
    """As `filling.filled`, with NaN, infinities and zeros in the first operand, at its ends and elsewhere."""
    arguments, name = filling.filled(call, seed), OPS[call.op].operands[0]
    desc = call.arguments[name]
    # What NaN and infinities become as integers is left open.
    to_integers = call.describe().problem.steps[0].compute.kind in "iu"
    if isinstance(desc, TensorDesc) and desc.size and dtypes.is_float(desc.dtype) and not to_integers:
        values, source = np.array(arguments[name]), random.Random(seed)
        count = 1 if OPS[call.op].family != "elementwise" else 3
        for place, value in zip(
            [-1, 0, *source.choices(range(desc.size), k=5 * count - 2)], _SPECIAL * count, strict=True
        ):
            values.flat[place] = value
        arguments[name] = filling.tensor(values, desc)
    return arguments


def _is_valid(problem: str) -> bool:
    """A drawn problem in another dtype or with no elements may be refused, by an error that names the op."""
    call = text.parse(problem)
    try:
        call.describe()
    except (ValueError, TypeError) as error:
        if str(error).startswith(f"{call.op}: "):
            return False
        raise
    return True


def _drawn(op: str) -> Iterator[str]:
    source = random.Random(op)
    for size in (1, 7, 60, 500, 3000, 20_000, 150_000):
        yield drawn_for(op, source, size)
    for dtype in ("f16", "bf16", "f64", "i32", "i64", "i8", "u8", "i16", "u16", "bool"):
        yield from (drawn_for(op, source, size).replace("f32", dtype) for size in (30, 700, 9000))
    base, name = drawn_for(op, source, 700), OPS[op].operands[0]
    yield f"{base} post=multiply b=float post=relu"
    first = text.parse(base).describe("reference").problem.operands[0]
    if not first.blocking:
        backwards = first._replace(strides=tuple(-2 * stride for stride in first.strides))
        for desc in (backwards, first._replace(shape=(0, *first.shape[1:]))):
            yield base.replace(f"{name}={tensor_text(first)}", f"{name}={tensor_text(desc)}", 1)


def _problems(op: str, device: str, drawn: bool) -> list[str]:
    others = filter(_is_valid, _drawn(op)) if drawn else ()
    return [*samples.of(op, device), *(samples.placed(problem, device) for problem in others)]


def _run(impl: str, ops: Sequence[str], problems: Sequence[str]) -> int:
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
    for problem in problems:
        call = text.parse(problem)
        try:
            call.describe(impl).create()
        except Unimplemented:
            continue
        for fill, note in ((filling.filled, ""), (with_special_values, ", with NaN and infinities")):
            errors = comparing.compare(call, [impl], fill)
            failures += [f"{problem}{note}: {error}" for error in errors.values()]
            passed += not errors
    if failures:
        raise AssertionError(f"{impl} fails {len(failures)} conformance cases:\n  " + "\n  ".join(failures))
    if not passed:
        raise AssertionError(f"{impl} supports none of the conformance cases of {', '.join(ops)}")
    return passed


def check(
    impl: Implementation | str, ops: Sequence[str] | None = None, *, device: Any = HOST, drawn: bool = True
) -> int:
    """Run the conformance cases of `ops` (default: all that it has) on an implementation, registered or not.

    The cases are known faults, each op's fixed samples, and with `drawn` some thirty more problems for each op in all
    sizes and dtypes. The tensors of the samples and draws live on `device`.

    Gives the number of cases that passed, and raises an `AssertionError` that lists those that failed.
    """
    if isinstance(impl, Implementation) and impl is not registry.everything().get(impl.name):
        with registry.register(impl):
            return check(impl, ops, device=device, drawn=drawn)
    name = impl.name if isinstance(impl, Implementation) else impl
    registry.check_name(name, "check: impl")
    own = {op for other in registry.everything().values() if registry.matches(other.name, [name]) for op in other.ops}
    names = sorted(own) if ops is None else [op_behind(op).name for op in ops]
    place = HOST if device == HOST else devices.find(device).name
    return _run(name, names, [problem for op in names for problem in _problems(op, place, drawn)])
