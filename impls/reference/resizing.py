"""Interpolation, one axis at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def _cubic(distance: Array) -> Array:
    """Keys' kernel, with PyTorch's a = -0.75."""
    return np.where(
        distance <= 1, np.polyval([1.25, -2.25, 0, 1], distance), np.polyval([-0.75, 3.75, -6, 3], distance)
    )


def _snapped(places: Array) -> Array:
    """A place that is a whole number must not round to just below it."""
    return np.where(np.abs(places - np.rint(places)) < 1e-15 * (1 + np.abs(places)), np.rint(places), places)


def _along(x: Array, axis: int, count: int, factor: float | None, mode: str, align_corners: bool) -> Array:
    size, outputs = x.shape[axis], np.arange(count)
    step = size / count if factor is None else 1 / factor
    if mode == "nearest":
        # In float32 as PyTorch does, while that can tell the pixels apart.
        places = outputs.astype(np.float32) * np.float32(step) if max(size, count) < 2**22 else _snapped(outputs * step)
        return x.take(np.minimum(places.astype(np.intp), size - 1), axis)
    places = _snapped(outputs * ((size - 1) / max(count - 1, 1)) if align_corners else (outputs + 0.5) * step - 0.5)
    places = places if mode == "bicubic" else np.clip(places, 0, size - 1)
    total = np.zeros((), x.dtype)
    for tap in (-1, 0, 1, 2) if mode == "bicubic" else (0, 1):
        pixels = np.floor(places) + tap
        weights = _cubic(np.abs(places - pixels)) if mode == "bicubic" else 1 - np.abs(places - pixels)
        values = x.take(np.clip(pixels, 0, size - 1).astype(np.intp), axis)
        total = total + values * weights.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return total


def interpolate(x: Array, size: Any, scale_factor: Any, mode: str, align_corners: bool, channel_axis: int) -> Array:
    for n in reversed(range(x.ndim - 2)):
        axis, factor = n + (2 if channel_axis == 1 else 1), scale_factor and scale_factor[n]
        count = size[n] if size else int(x.shape[axis] * factor)
        x = x if count == x.shape[axis] else _along(x, axis, count, factor, mode, align_corners)
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {"interpolate": interpolate}
