"""The ops that move elements. A layout is the business of whoever stores the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def pad(x: Array, constant_values: Array, pad_width: Any, mode: Any) -> Array:
    options = {"constant_values": constant_values} if mode == "constant" else {}
    return np.pad(x, pad_width, mode, **options) if x.ndim else x


def put_along_axis(x: Array, indices: Array, values: Array, axis: int) -> Array:
    shape, x = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :]), x.copy()
    # NumPy assigns in the order of memory, so that is made the order along the axis.
    indices, values = (np.broadcast_to(own, shape).copy() for own in (indices.astype(np.intp), values))
    np.put_along_axis(x, indices, values, axis)
    return x


def index_copy(x: Array, indices: Array, values: Array, axis: int) -> Array:
    return put_along_axis(x, indices.reshape([indices.size if n == axis else 1 for n in range(x.ndim)]), values, axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "reorder": lambda x, layout, channel_axis: x,
    "concatenate": lambda tensors, axis: np.concatenate(tensors, axis),
    "stack": lambda tensors, axis: np.stack(tensors, axis),
    "take": lambda x, indices, axis: np.take(x, indices.astype(np.intp), axis),
    "take_along_axis": lambda x, indices, axis: np.take_along_axis(x, indices.astype(np.intp), axis),
    "put_along_axis": put_along_axis,
    "index_copy": index_copy,
    "pad": pad,
    "broadcast_to": lambda x, shape: np.broadcast_to(x, shape),
    "full": lambda fill_value, shape: np.broadcast_to(fill_value, shape),
    "arange": lambda start, step, count: start + np.arange(count).astype(step.dtype) * step,
}
