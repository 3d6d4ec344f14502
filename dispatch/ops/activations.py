"""The activations, and the ops with a weight for each channel."""

from typing import Any

from dispatch.core.cases import FLOATS
from dispatch.core.op import OPS
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.elementwise_rules import elementwise, floating, numeric, per_channel, same

__all__ = [
    "bias_add",
    "clip",
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softplus",
    "swish",
    "tanh",
]

_RELU = elementwise("relu", "x", same, exact=True, workload="unary", signed_zeros=False)
_RELU6 = elementwise("relu6", "x", numeric, exact=True, signed_zeros=False)
_SIGMOID = elementwise("sigmoid", "x", floating)
_TANH = elementwise("tanh", "x", floating, workload="unary")
_SILU = elementwise("silu", "x", floating, workload="unary")
_HARDSWISH = elementwise("hardswish", "x", floating, signed_zeros=False)
_HARDSIGMOID = elementwise("hardsigmoid", "x", floating, signed_zeros=False)
_MISH = elementwise("mish", "x", floating)
_SOFTPLUS = elementwise("softplus", "x", floating)
_LEAKY_RELU = elementwise("leaky_relu", "x alpha", floating, defaults={"alpha": 0.01})
_ELU = elementwise("elu", "x alpha", floating, defaults={"alpha": 1.0})
_GELU = elementwise(
    "gelu",
    "x",
    floating,
    words={"approximate": ("none", "tanh")},
    workload="unary",
    samples=[f"gelu x={FLOATS} approximate=tanh"],
)
_CLIP = elementwise(
    "clip",
    "x min max",
    same,
    exact=True,
    defaults={"min": None, "max": None},
    signed_zeros=False,
    samples=[f"clip x={FLOATS} min=-0.5 max=0.75"],
)
_BIAS_ADD = per_channel("bias_add", "bias", same, "nhwc")
_PRELU = per_channel("prelu", "slope", numeric, "nchw", one_for_all=True)
OPS["swish"] = _SILU


def relu(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`maximum(x, 0)`."""
    return call(_RELU, (x,), (), post, dtype, out, impl)


def relu6(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`clip(x, 0, 6)`."""
    return call(_RELU6, (x,), (), post, dtype, out, impl)


def sigmoid(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`1 / (1 + exp(-x))`."""
    return call(_SIGMOID, (x,), (), post, dtype, out, impl)


def tanh(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """The hyperbolic tangent."""
    return call(_TANH, (x,), (), post, dtype, out, impl)


def silu(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`x * sigmoid(x)`, also called swish."""
    return call(_SILU, (x,), (), post, dtype, out, impl)


def hardswish(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`x * hardsigmoid(x)`."""
    return call(_HARDSWISH, (x,), (), post, dtype, out, impl)


def hardsigmoid(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`relu6(x + 3) / 6`."""
    return call(_HARDSIGMOID, (x,), (), post, dtype, out, impl)


def mish(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`x * tanh(softplus(x))`."""
    return call(_MISH, (x,), (), post, dtype, out, impl)


def softplus(x: Operand, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None) -> Any:
    """`log(1 + exp(x))`."""
    return call(_SOFTPLUS, (x,), (), post, dtype, out, impl)


swish = silu


def leaky_relu(
    x: Operand, alpha: float = 0.01, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return call(_LEAKY_RELU, (x, alpha), (), post, dtype, out, impl)


def elu(
    x: Operand, alpha: float = 1.0, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return call(_ELU, (x, alpha), (), post, dtype, out, impl)


def gelu(
    x: Operand,
    approximate: str = "none",
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`x` times the normal distribution function of `x`, or with `approximate="tanh"` its usual approximation."""
    return call(_GELU, (x,), (approximate,), post, dtype, out, impl)


def clip(
    x: Operand,
    min: Operand = None,
    max: Operand = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`minimum(maximum(x, min), max)`. Either bound may be None."""
    return call(_CLIP, (x, min, max), (), post, dtype, out, impl)


def bias_add(
    x: Operand,
    bias: Operand,
    *,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Add one bias for each channel."""
    return call(_BIAS_ADD, (x, bias), (channel_axis,), post, dtype, out, impl)


def prelu(
    x: Operand,
    slope: Operand,
    *,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`leaky_relu` with one slope for each channel, or one for all."""
    return call(_PRELU, (x, slope), (channel_axis,), post, dtype, out, impl)
