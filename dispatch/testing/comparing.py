"""The tolerances of docs/numerics.md, and comparing implementations with the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dispatch.core import arrays, dtypes
from dispatch.core.cases import finite_magnitudes
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.eager.text import Call
from dispatch.tensor import Tensor, to_device
from dispatch.testing import filling


def mismatch(got: Any, expected: Any, tolerance: float, scale: Any = None, signed_zeros: bool = False) -> str | None:
    """How `got` differs, or None. `tolerance` is relative to `scale`, by default the largest finite expected value."""
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"shape {got.shape} and dtype {got.dtype}, but expected {expected.shape} and {expected.dtype}"
    if not dtypes.is_float(got.dtype):
        wrong = got != expected
    else:
        with np.errstate(all="ignore"):
            a, b = got.astype(np.float64), expected.astype(np.float64)
            finite, limits = np.isfinite(b), dtypes.float_limits(got.dtype)
            allowed = tolerance * (np.abs(b[finite]).max(initial=0) if scale is None else scale)
            if tolerance:
                one_step = float(limits.eps) * np.abs(b) if got.itemsize < 4 else 0
                allowed = allowed + one_step + float(limits.smallest_subnormal)
            wrong = np.where(finite, ~(np.abs(a - b) <= allowed), (a != b) & ~(np.isnan(a) & np.isnan(b)))
            if signed_zeros:
                wrong |= (a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))
    if not wrong.any():
        return None
    first = tuple(int(n) for n in np.argwhere(wrong)[0])
    return f"{wrong.sum()} of {wrong.size} elements differ; at {first} it gives {got[first]!r}, not {expected[first]!r}"


def tolerance_of(problem: Problem) -> float:
    if all(step.exact for step in problem.steps):
        return 0
    if all(step.compute == dtypes.F64 for step in problem.steps) and problem.result.dtype == dtypes.F64:
        return 1e-12
    return 1e-4 if OPS[problem.op].cases.norms else 1e-5


def _scale(problem: Problem, arguments: dict[str, Any], expected: np.ndarray) -> float | None:
    if not dtypes.is_float(expected.dtype):
        return None
    largest = float(finite_magnitudes(expected).max(initial=0))
    least = OPS[problem.op].cases.scale
    with np.errstate(all="ignore"):
        return max(largest, least(problem.attrs, arguments)) if least else largest


def _own_scales(norms_of: Callable[..., np.ndarray], arguments: dict[str, Any], expected: np.ndarray) -> np.ndarray:
    """What the tolerance of the rule for products is relative to, for each output."""
    with np.errstate(all="ignore"):
        # A window with NaN or an infinity has no norm. Adding the bias rounds once more.
        norms = np.nan_to_num(norms_of(arguments), nan=np.inf)
        return norms + 2**-23 / 1e-5 * np.abs(expected.astype(float))


def _dirty_pad_lanes(result: Any) -> bool:
    if not (isinstance(result, Tensor) and result.desc.blocking):
        return False
    on_host = to_device(result, "cpu")
    clean = np.empty_like(on_host.data)
    arrays.pack(np.asarray(on_host), clean, on_host.desc)
    return clean.tobytes() != on_host.data.tobytes()


def _outputs(call: Call, arguments: dict[str, Any], impl: str) -> list[Any]:
    """Run the call. Gives its results, and then the operands that it wrote."""
    returned, steps = call.bound(arguments, impl)(), [(call.op, arguments), *arguments.get("post", ())]
    written = [value for op, fields in steps for name, value in fields.items() if OPS[op].role(name).is_output]
    return [*(returned if OPS[call.op].further_results else [returned]), *written]


def compare(call: Call, impls: Sequence[str], fill: Any = filling.filled) -> dict[str, str]:
    """Run a problem on each implementation, each time on new tensors from `fill`. Gives what the wrong ones did."""
    problem = call.describe("reference").problem
    given = fill(call)
    expected, *others = map(np.array, _outputs(call, given, "reference"))
    scale, tolerance = _scale(problem, given, expected), tolerance_of(problem)
    op = OPS[problem.op]
    signed, norms_of = op.cases.signed_zeros and not problem.post, op.cases.norms
    is_strict = not problem.post and problem.precision == "strict"
    own_scales = _own_scales(norms_of, given, expected) if norms_of and is_strict else None
    errors = {}
    for impl in impls:
        result, *further = _outputs(call, fill(call), impl)
        error = mismatch(result, expected, tolerance, scale, signed)
        if own_scales is not None and not error and (beyond := mismatch(result, expected, 1e-5, own_scales)):
            error = f"relative to their own windows or rows, {beyond}"
        for got, wanted in zip(further, others, strict=True):
            error = error or mismatch(got, wanted, tolerance)
        if error := error or ("its pad lanes are not zero" if any(map(_dirty_pad_lanes, (result, *further))) else None):
            errors[impl] = error
    return errors
