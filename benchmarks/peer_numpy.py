"""The suites' problems in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special


def _channels(x, values):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _normalised(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    centred /= np.sqrt(np.square(centred).mean(axis, keepdims=True) + 1e-5)
    return centred


def group_norm(x, groups, weight, bias, add):
    grouped = (x + add.reshape(*add.shape, *[1] * (x.ndim - 2))).reshape(len(x), groups, -1)
    return _normalised(grouped, -1).reshape(x.shape) * _channels(x, weight) + _channels(x, bias)


def batch_norm(x, mean, var, weight, bias):
    gain = weight / np.sqrt(var + 1e-5)
    return x * _channels(x, gain) + _channels(x, bias - mean * gain)


def rms_norm(x, weight, residual):
    x = x + residual
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weight


def reorder(x, layout, dtype=None):
    order = (0, *range(2, x.ndim), 1) if layout == "nhwc" else range(x.ndim)
    return np.array(x.transpose(*order), dtype, order="C").transpose(np.argsort(order))


def astype(x, dtype, out):
    np.copyto(out, x)
    return out


def rope(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).reshape(x.shape)


def topk(x, k):
    best = np.argpartition(x, -k)[..., -k:]
    indices = np.take_along_axis(best, np.argsort(-np.take_along_axis(x, best, -1)), -1)
    return np.take_along_axis(x, indices, -1), indices


OPS = {
    **{
        name: lambda name=name, **given: getattr(np, name)(*given.values())
        for name in ("tanh", "exp", "log", "add", "subtract", "multiply", "less", "floor_divide")
    },
    **{name: lambda x, axis, name=name: getattr(np, name)(x, axis) for name in ("sum", "max", "var", "mean")},
    **{function.__name__: function for function in (group_norm, batch_norm, rms_norm, reorder, astype, rope, topk)},
    "pad": lambda x, pad_width, mode: np.pad(x, pad_width, mode),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "argmax": lambda x, axis: x.argmax(axis if isinstance(axis, int) else None),
    "layer_norm": lambda x, weight, bias: _normalised(x, -1) * weight + bias,
    "softmax": lambda x, axis=-1: special.softmax(x, axis),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * special.ndtr(x),
    "matmul": lambda a, b, bias=None: a @ b if bias is None else a @ b + bias,
    "transpose": lambda x, axes, dtype: reorder(x.transpose(axes), "nchw" if x.flags.c_contiguous else "nhwc", dtype),
}


def chained(ops: dict[str, Any], op: str, arguments: dict[str, Any]) -> Callable[[], Any]:
    """The op and its post-ops as a function of no arguments."""
    own = {name: value for name, value in arguments.items() if name != "post"}
    first, steps = ops[op], [(ops[name], fields) for name, fields in arguments.get("post", ())]

    def run() -> Any:
        result = first(**own)
        for function, fields in steps:
            result = function(a=result, **fields) if fields else function(x=result)
        return result

    return run
