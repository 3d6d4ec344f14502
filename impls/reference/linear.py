"""Matrix products, convolution and pooling."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array = np.ndarray
Pair = tuple[int, int]


def _product(a: Array, b: Array) -> Array:
    """`a @ b` without BLAS, whose threads ignore `set_num_threads`, spin on after a call, and can hang a fork."""
    first, second = ("...ik", "i") if a.ndim > 1 else ("k", ""), ("...kj", "j") if b.ndim > 1 else ("k", "")
    return np.einsum(f"{first[0]},{second[0]}->...{first[1]}{second[1]}", a, b)


def matmul(a: Array, b: Array, bias: Any = None) -> Array:
    return _product(a, b) if bias is None else _product(a, b) + bias


def conv2d(
    x: Array,
    weight: Array,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    channel_axis: int,
    bias: Any = None,
) -> Array:
    x = np.pad(np.moveaxis(x, channel_axis, 1), [(0, 0), (0, 0), *((pad, pad) for pad in padding)])
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    windows = sliding_window_view(x, reach, (2, 3))[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    batch, _, height, width = windows.shape[:4]
    outputs, inputs = len(weight), weight.shape[1]
    y = np.zeros((batch, groups, outputs // groups, height * width), x.dtype)
    for row, column in np.ndindex(weight.shape[2:]):
        taps = weight[:, :, row, column].reshape(groups, outputs // groups, inputs)
        y += _product(taps, windows[..., row, column].reshape(batch, groups, inputs, height * width))
    y = y.reshape(batch, outputs, height, width)
    return np.moveaxis(y if bias is None else y + bias[:, None, None], 1, channel_axis)


def _windows(
    x: Array, fill: Any, kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool, beyond: Any
) -> Array:
    """The windows of images shaped (..., H, W): `fill` in the padding, and `beyond` where one sticks out of that."""
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(pad, pad) for pad in padding], constant_values=fill)
    extra = []
    for length, size, step, pad in zip(x.shape[-2:], kernel_size, stride, padding, strict=True):
        starts = [start for start in range(0, length - size + (step if ceil_mode else 1), step) if start < length - pad]
        extra.append((0, max(starts[-1] + size - length, 0)))
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + extra, constant_values=beyond)
    return sliding_window_view(x, kernel_size, (-2, -1))[..., :: stride[0], :: stride[1], :, :]


def max_pool2d(x: Array, channel_axis: int, **window: Any) -> Array:
    lowest = False if x.dtype.kind == "b" else np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    windows = _windows(np.moveaxis(x, channel_axis, 1), lowest, **window, beyond=lowest)
    return np.moveaxis(windows.max((-2, -1)), 1, channel_axis)


def avg_pool2d(x: Array, channel_axis: int, **window: Any) -> Array:
    x = np.moveaxis(x, channel_axis, 1)
    counts = _windows(np.ones(x.shape[2:]), 1, **window, beyond=0).sum((-2, -1))
    return np.moveaxis(_windows(x, 0, **window, beyond=0).sum((-2, -1)) / counts, 1, channel_axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "conv2d": conv2d,
    "max_pool2d": max_pool2d,
    "avg_pool2d": avg_pool2d,
}
