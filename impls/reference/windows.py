"""Convolution and pooling, in any number of axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dispatch.impls.reference.products import product

Array = np.ndarray
Sizes = tuple[int, ...]


def _sides(padding: Any) -> list[tuple[int, int]]:
    return [pad if isinstance(pad, tuple) else (pad, pad) for pad in padding]


def _every(steps: Sizes) -> list[slice]:
    return [slice(None, None, step) for step in steps]


def _with_bias(y: Array, bias: Any, channel_axis: int) -> Array:
    return np.moveaxis(y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2)), 1, channel_axis)


def conv(
    x: Array,
    weight: Array,
    stride: Sizes,
    padding: Any,
    dilation: Sizes,
    groups: int,
    channel_axis: int,
    bias: Any = None,
) -> Array:
    x = np.pad(np.moveaxis(x, channel_axis, 1), [(0, 0), (0, 0), *_sides(padding)])
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    windows = sliding_window_view(x, reach, tuple(range(2, x.ndim)))[:, :, *_every(stride), *_every(dilation)]
    batch, sizes, (outputs, inputs) = len(x), windows.shape[2 : x.ndim], weight.shape[:2]
    y = np.zeros((batch, groups, outputs // groups, math.prod(sizes)), x.dtype)
    for tap in np.ndindex(weight.shape[2:]):
        taps = weight[:, :, *tap].reshape(groups, outputs // groups, inputs)
        y += product(taps, windows[..., *tap].reshape(batch, groups, inputs, math.prod(sizes)))
    return _with_bias(y.reshape(batch, outputs, *sizes), bias, channel_axis)


def conv_transpose(
    x: Array,
    weight: Array,
    stride: Sizes,
    padding: Any,
    dilation: Sizes,
    groups: int,
    channel_axis: int,
    output_padding: Sizes,
    bias: Any = None,
) -> Array:
    """Each pixel adds the window, times its value, to the result."""
    x = np.moveaxis(x, channel_axis, 1)
    (batch, inputs, *sizes), (_, outputs, *window) = x.shape, weight.shape
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, stride, strict=True)]
    whole = [
        sum(each) for each in zip(spans, np.multiply(dilation, np.subtract(window, 1)), output_padding, strict=True)
    ]
    y = np.zeros((batch, groups * outputs, *whole), x.dtype)
    pixels = x.reshape(batch, groups, inputs // groups, math.prod(sizes))
    for tap in np.ndindex(*window):
        taps = weight[:, :, *tap].reshape(groups, inputs // groups, outputs).swapaxes(1, 2)
        places = [slice(n * d, n * d + span, s) for n, d, span, s in zip(tap, dilation, spans, stride, strict=True)]
        y[:, :, *places] += product(taps, pixels).reshape(batch, groups * outputs, *sizes)
    kept = [slice(low, size - high) for size, (low, high) in zip(whole, _sides(padding), strict=True)]
    return _with_bias(y[:, :, *kept], bias, channel_axis)


def _pooled(
    x: Array, fold: Any, fill: Any, beyond: Any, kernel_size: Sizes, stride: Sizes, padding: Any, ceil_mode: bool
) -> Array:
    """Folds windows over the last axes: `fill` in the padding, and `beyond` where one sticks out of that."""
    count, sides = len(kernel_size), _sides(padding)
    x, axes = np.pad(x, [(0, 0)] * (x.ndim - count) + sides, constant_values=fill), tuple(range(-count, 0))
    extra = []
    for length, size, step, (_, pad) in zip(x.shape[-count:], kernel_size, stride, sides, strict=True):
        starts = [start for start in range(0, length - size + (step if ceil_mode else 1), step) if start < length - pad]
        extra.append((0, max(starts[-1] + size - length, 0)))
    x = np.pad(x, [(0, 0)] * (x.ndim - count) + extra, constant_values=beyond)
    every = _every((*[1] * (x.ndim - count), *stride))
    return fold(sliding_window_view(x, kernel_size, axes)[*every], axes)


def max_pool(x: Array, channel_axis: int, **window: Any) -> Array:
    lowest = False if x.dtype.kind == "b" else np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    return np.moveaxis(_pooled(np.moveaxis(x, channel_axis, 1), np.max, lowest, lowest, **window), 1, channel_axis)


def avg_pool(x: Array, channel_axis: int, count_include_pad: bool, **window: Any) -> Array:
    x = np.moveaxis(x, channel_axis, 1)
    counts = _pooled(np.ones(x.shape[2:]), np.sum, count_include_pad, 0, **window)
    return np.moveaxis(_pooled(x, np.sum, 0, 0, **window) / counts, 1, channel_axis)


def adaptive_avg_pool(x: Array, output_size: Sizes, channel_axis: int) -> Array:
    for axis, count in enumerate(output_size, 2 if channel_axis == 1 else 1):
        size = x.shape[axis]
        windows = [range(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]
        x = np.stack([x.take(window, axis).sum(axis) / len(window) for window in windows], axis)
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"{own.__name__}{n}d": own for own in (conv, conv_transpose, max_pool, avg_pool) for n in (1, 2, 3)},
    "adaptive_avg_pool2d": adaptive_avg_pool,
}
