"""The norms and softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.impls.reference.elementwise import per_channel
from dispatch.impls.reference.reductions import Array, Axes, as_rows, mean, scaled


def _by_rows(x: Array, axis: Axes, function: Callable[[Array], Array]) -> Array:
    order = [*(place for place in range(x.ndim) if place not in axis), *axis]
    return function(as_rows(x, axis)).reshape([x.shape[place] for place in order]).transpose(np.argsort(order))


def _normalised(x: Array, axis: Axes, eps: Array, centre: bool = True) -> Array:
    def normalise(rows: Array) -> Array:
        rows, unit = scaled(rows, centre)
        return rows / np.hypot(np.sqrt(mean(rows**2)), np.sqrt(eps) / unit)

    return _by_rows(x, axis, normalise)


def _affine(y: Array, weight: Any, bias: Any, axis: Axes) -> Array:
    shape = [size if place in axis else 1 for place, size in enumerate(y.shape)]
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def batch_norm(
    x: Array, eps: Array, channel_axis: int, mean: Any = None, var: Any = None, weight: Any = None, bias: Any = None
) -> Array:
    if mean is None:
        y = _normalised(x, tuple(place for place in range(x.ndim) if place != channel_axis), eps)
    else:
        y = (x - per_channel(mean, x, channel_axis)) / np.sqrt(per_channel(var, x, channel_axis) + eps)
    return _affine(y, weight, bias, (channel_axis,))


def group_norm(
    x: Array, eps: Array, groups: int, channel_axis: int, weight: Any = None, bias: Any = None, add: Any = None
) -> Array:
    x = np.moveaxis(x, channel_axis, 1)
    if add is not None:
        x = x + add.reshape(add.shape + (1,) * (x.ndim - 2))
    y = _normalised(x.reshape(len(x), groups, -1), (2,), eps).reshape(x.shape) if x.size else x
    return np.moveaxis(_affine(y, weight, bias, (1,)), 1, channel_axis)


def _over_axes(centre: bool) -> Callable[..., Array]:
    def norm(
        x: Array,
        eps: Array,
        axis: Axes,
        weight: Any = None,
        bias: Any = None,
        residual: Any = None,
        residual_out: Any = None,
    ) -> Array:
        x = x if residual is None else x + residual
        if residual_out is not None:
            residual_out[...] = x
        return _affine(_normalised(x, axis, eps, centre), weight, bias, axis)

    return norm


def _log_softmax(rows: Array) -> Array:
    rows = rows - rows.max(-1, keepdims=True, initial=-np.inf)
    return rows - np.log(np.exp(rows).sum(-1, keepdims=True))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    "instance_norm": lambda x, channel_axis, **rest: group_norm(
        x, groups=x.shape[channel_axis], channel_axis=channel_axis, **rest
    ),
    "layer_norm": _over_axes(centre=True),
    "rms_norm": _over_axes(centre=False),
    "softmax": lambda x, axis: np.exp(_by_rows(x, axis, _log_softmax)),
    "log_softmax": lambda x, axis: _by_rows(x, axis, _log_softmax),
}
