"""The elementwise and per-channel ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.core.locks import importing

Array = np.ndarray


def per_channel(values: Array, x: Array, channel_axis: int) -> Array:
    return values.reshape([-1 if axis == channel_axis else 1 for axis in range(x.ndim)])


def special(name: str, x: Array) -> Array:
    with importing:
        import scipy.special

    return getattr(scipy.special, name)(x.astype(np.float64))


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * special("ndtr", x)


def clip(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def reciprocal(x: Array) -> Array:
    return 1 / x if x.dtype.kind == "f" else np.where((x == 1) | (x == -1), x, 0)


def power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        # NumPy takes a square root for a lone exponent of 0.5, which differs from its power at -0.0 and -inf.
        return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), np.power(a, b))
    return np.power(a, b)


def _numpy(name: str) -> Callable[..., Array]:
    return lambda **operands: getattr(np, name)(*operands.values())


_AS_IN_NUMPY = (
    *("abs", "negative", "square", "sqrt", "exp", "log", "sin", "cos", "tanh", "floor", "ceil", "where"),
    *("expm1", "log1p", "tan", "atan", "isnan", "isinf", "sign"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_not", "logical_and", "logical_or", "logical_xor"),
)

FUNCTIONS: dict[str, Callable[..., Any]] = {name: _numpy(name) for name in _AS_IN_NUMPY} | {
    "round": lambda x: x if x.dtype.kind in "biu" else np.rint(x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": reciprocal,
    "erf": lambda x: special("erf", x),
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "relu6": lambda x: clip(x, x.dtype.type(0), x.dtype.type(6)),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardsigmoid": lambda x: clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (clip(x + 3, 0, 6) / 6),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": gelu,
    "clip": clip,
    "pow": power,
    "squared_difference": lambda a, b: np.square(a - b),
    "astype": lambda x, dtype: x,
    "bias_add": lambda x, bias, channel_axis: x + per_channel(bias, x, channel_axis),
    "prelu": lambda x, slope, channel_axis: np.where(x > 0, x, x * per_channel(slope, x, channel_axis)),
}
