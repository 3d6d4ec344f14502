"""The reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
Axes = tuple[int, ...]


def as_rows(x: Array, axis: Axes) -> Array:
    """The reduced axes as one contiguous last axis, along which NumPy adds pairwise and so does not drift."""
    kept = [place for place in range(x.ndim) if place not in axis]
    shape = (*(x.shape[place] for place in kept), math.prod(x.shape[place] for place in axis))
    return np.ascontiguousarray(x.transpose(*kept, *axis).reshape(shape))


def mean(rows: Array) -> Array:
    return rows.sum(-1, keepdims=True) / rows.dtype.type(rows.shape[-1])


def scaled(rows: Array, centre: bool) -> tuple[Array, Array]:
    """The rows in units that keep their squares in range, less their mean if asked, and those units."""
    unit = np.ldexp(rows.dtype.type(1), np.frexp(np.abs(rows).max(-1, keepdims=True, initial=0))[1] - 1)
    rows = rows / unit
    if centre:
        rows = rows - mean(rows)
        rows = rows - mean(rows)  # Takes out the rounding error of the first mean.
    return rows, unit


def _variance(rows: Array, ddof: int) -> tuple[Array, Array]:
    """In the units that it gives too."""
    deviations, unit = scaled(rows, centre=True)
    return (deviations**2).sum(-1, keepdims=True) / rows.dtype.type(max(rows.shape[-1] - ddof, 0)), unit


def std(rows: Array, ddof: int) -> Array:
    variance, unit = _variance(rows, ddof)
    return np.sqrt(variance) * unit


def var(rows: Array, ddof: int) -> Array:
    variance, unit = _variance(rows, ddof)
    return variance * unit * unit


def _over_axes(of_rows: Callable[..., Any]) -> Callable[..., Array]:
    def reduce(x: Array, axis: Axes, keepdims: bool, **others: Any) -> Array:
        shape = [1 if place in axis else size for place, size in enumerate(x.shape) if keepdims or place not in axis]
        return np.reshape(of_rows(as_rows(x, axis), **others), shape)

    return reduce


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mean": _over_axes(mean),
    "var": _over_axes(var),
    "std": _over_axes(std),
    "sum": _over_axes(lambda rows: rows.sum(-1, rows.dtype)),
    "prod": _over_axes(lambda rows: rows.prod(-1, rows.dtype)),
    "max": _over_axes(lambda rows: rows.max(-1)),
    "min": _over_axes(lambda rows: rows.min(-1)),
    "any": _over_axes(lambda rows: rows.any(-1)),
    "all": _over_axes(lambda rows: rows.all(-1)),
    "argmax": _over_axes(lambda rows: rows.argmax(-1)),
    "argmin": _over_axes(lambda rows: rows.argmin(-1)),
}
