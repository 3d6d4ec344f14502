"""The tolerances of docs/numerics.md, and comparing implementations with the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import dispatch
from dispatch.core import arrays, dtypes
from dispatch.core.problem import Problem
from dispatch.definition import OPS
from dispatch.tensor import Tensor
from dispatch.testing import cases
from dispatch.text import Call

#: Ops for which the sign of a zero result is left open, as it comes from a tie or from a sum.
ANY_ZERO = ("max", "min", "maximum", "minimum", "relu", "relu6", "clip", "hardsigmoid", "hardswish")
_PRODUCTS = ("matmul", "conv")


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
    return 1e-4 if problem.steps[0].family in _PRODUCTS else 1e-5


def _scale(problem: Problem, arguments: dict[str, Any], expected: np.ndarray) -> float | None:
    """A sum's scale is that of its terms, and a norm's is at least that of the normalised values."""
    if not dtypes.is_float(expected.dtype):
        return None
    largest = float(np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0).max(initial=0))
    if problem.op not in ("sum", "mean"):
        return max(largest, problem.steps[0].family == "norm")
    with np.errstate(all="ignore"):
        terms = np.abs(np.asarray(arguments["x"]).astype(np.float64))
        total = np.asarray(np.nan_to_num(terms, posinf=0).sum(problem.attrs["axis"]))
        count = max(terms.size // max(total.size, 1), 1) if problem.op == "mean" else 1
    return max(float(total.max(initial=0)) / count, largest)


def product_scale(call: Call, arguments: dict[str, Any]) -> np.ndarray:
    """For each output of a product, the norm of its own window or row times that of its filter or column."""
    names = OPS[call.op].operands
    first, second = (np.square(np.asarray(arguments[name]).astype(np.float64)) for name in names[:2])
    if call.op == "matmul":
        rows = first.sum(-1, keepdims=first.ndim > 1 and second.ndim > 1)
        return np.sqrt(rows * second.sum(-min(second.ndim, 2), keepdims=first.ndim > 1 and second.ndim > 1))
    attrs = {name: value for name, value in arguments.items() if name in OPS[call.op].attrs}
    filters = np.broadcast_to(second.sum((1, 2, 3), keepdims=True), second.shape)
    return np.sqrt(dispatch.conv2d(first, filters, **attrs, impl="reference"))


def _own_scales(call: Call, arguments: dict[str, Any], expected: np.ndarray) -> np.ndarray:
    """What the tolerance of the rule for products is relative to, for each output."""
    with np.errstate(all="ignore"):
        # A window with NaN or an infinity has no norm. Adding the bias rounds once more.
        norms = np.nan_to_num(product_scale(call, arguments), nan=np.inf)
        return norms + 2**-23 / 1e-5 * np.abs(expected.astype(float))


def _dirty_pad_lanes(result: Any) -> bool:
    if not (isinstance(result, Tensor) and result.desc.blocking):
        return False
    on_host = dispatch.to_device(result, "cpu")
    clean = np.empty_like(on_host.data)
    arrays.pack(np.asarray(on_host), clean, on_host.desc)
    return clean.tobytes() != on_host.data.tobytes()


def compare(call: Call, impls: Sequence[str], fill: Any = cases.filled) -> dict[str, str]:
    """Run a problem on each implementation, each time on new tensors from `fill`. Gives what the wrong ones did."""
    problem = call.describe("reference").problem
    given = fill(call)
    expected = np.array(call.bound(given, "reference")())
    scale, tolerance = _scale(problem, given, expected), tolerance_of(problem)
    signed = all(
        step.family in ("elementwise", "movement", "channel") and step.op not in ANY_ZERO for step in problem.steps
    )
    is_product = problem.steps[0].family in _PRODUCTS and not problem.post and problem.precision == "strict"
    own_scales = _own_scales(call, given, expected) if is_product else None
    errors = {}
    for impl in impls:
        arguments = fill(call)
        result = call.bound(arguments, impl)()
        error = mismatch(result, expected, tolerance, scale, signed and len(problem.steps) == 1)
        if is_product and not error and (beyond := mismatch(result, expected, 1e-5, own_scales)):
            error = f"relative to their own windows or rows, {beyond}"
        if problem.written is not None:
            error = error or mismatch(arguments["residual_out"], given["residual_out"], tolerance)
        if error := error or ("its pad lanes are not zero" if _dirty_pad_lanes(result) else None):
            errors[impl] = error
    return errors
