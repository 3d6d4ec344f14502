"""Running sums, and the largest elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def cumsum(x: Array, axis: int | None) -> Array:
    """NumPy adds one by one, which drifts even in float64. So each addition's error is found, and they are put back."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    sums = np.cumsum(x, axis, x.dtype)
    if x.dtype.kind != "f" or not x.size:
        return sums
    before = np.insert(np.delete(sums, -1, axis), 0, 0, axis)
    added = sums - before
    errors = (before - (sums - added)) + (x - added)
    return sums + np.cumsum(np.where(np.isfinite(errors), errors, 0), axis)


def topk(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    keys = x if x.dtype.kind in "biuf" else x.astype(np.float32)
    if largest:
        # Sorted backwards and then reversed, so that NaN and the lower indices come first.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, "stable"), axis)
    else:
        order = np.argsort(keys, axis, "stable")
    indices = order.take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


FUNCTIONS: dict[str, Callable[..., Any]] = {"cumsum": cumsum, "topk": topk}
