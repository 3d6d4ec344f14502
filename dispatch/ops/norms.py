"""The norms over channels and over axes, and softmax."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dispatch.calls import call
from dispatch.core.desc import TensorDesc, integer
from dispatch.core.problem import Step
from dispatch.definition import Arguments, Op, Outcome, ValueCheck, define
from dispatch.operands import checked_target
from dispatch.ops import Axes, Operand, Post
from dispatch.resolve import broadcast, check_target

_DEFAULTS = {"eps": 1e-5, "channel_axis": 1, "axis": -1}


def _outcome(args: Arguments, *attrs: tuple[str, Any]) -> Outcome:
    args.expect_number("eps")
    x, dtype = args.tensors["x"], args.promoted(["x", "residual"], ["mean", "var", "weight", "bias", "add"])
    return Outcome(x.shape, *args.float_types(dtype), x, attrs)


def _channels(args: Arguments, batched: bool) -> int:
    axis = args.channel_axis()
    if batched and axis == 0:
        raise ValueError(f"{args.op}: channel_axis={args.attrs['channel_axis']} is the batch axis")
    args.expect(["mean", "var", "weight", "bias"], (args.tensors["x"].shape[axis],))
    return axis


def _batch_norm(args: Arguments) -> Outcome:
    if ("mean" in args.tensors) != ("var" in args.tensors):
        raise ValueError(f"{args.op}: mean and var must both be given, or both be None")
    if args.previous and "mean" not in args.tensors:
        raise ValueError(f"{args.op}: mean and var must be given, as the batch's own are not elementwise")
    return _outcome(args, ("channel_axis", _channels(args, batched=False)))


def _group_norm(args: Arguments) -> Outcome:
    axis, shape = _channels(args, batched=True), args.tensors["x"].shape
    groups = integer(args.attrs["groups"], "group_norm: groups")
    if groups < 1 or shape[axis] % groups:
        raise ValueError(f"group_norm: groups={groups} must be positive and divide the {shape[axis]} channels of x")
    args.expect(["add"], (shape[0], shape[axis]))
    return _outcome(args, ("groups", groups), ("channel_axis", axis))


def _instance_norm(args: Arguments) -> Outcome:
    return _outcome(args, ("channel_axis", _channels(args, batched=True)))


def _over_axes(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    axes = args.axes(x.ndim)
    args.expect(["weight", "bias"], tuple([x.shape[axis] for axis in axes]))
    args.expect(["residual_out"], x.shape)
    if (residual := args.tensors.get("residual")) is not None and broadcast(x.shape, residual.shape) != x.shape:
        raise ValueError(f"{args.op}: residual has shape {residual.shape}, which does not broadcast to {x.shape}")
    outcome = _outcome(args, ("axis", axes))
    if "residual_out" in args.tensors:
        if "residual" not in args.tensors:
            raise ValueError(f"{args.op}: residual_out receives x + residual, but residual is None")
        check_target(f"{args.op}: residual_out", args.tensors["residual_out"], outcome.dtype)
    return outcome


def _check_eps(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, ValueCheck]:
    def check(eps: Any) -> None:
        if not eps >= 0:
            raise ValueError(f"{step.op}: eps must be 0 or more, got {eps}")

    return {"eps": check}


def _norm(name: str, operands: str, attrs: str, rule: Callable[[Arguments], Outcome]) -> Op:
    names, fusable = tuple(operands.split()), name == "batch_norm"
    defaults = {key: _DEFAULTS.get(key) for key in (*names[1:], *attrs.split()) if key != "groups"}
    family, checks = ("norm", _check_eps) if "eps" in names else ("softmax", None)
    return define(Op(name, family, names, tuple(attrs.split()), rule, defaults, fusable, ("x", "residual"), checks))


_BATCH_NORM = _norm("batch_norm", "x mean var weight bias eps", "channel_axis", _batch_norm)
_GROUP_NORM = _norm("group_norm", "x weight bias eps add", "groups channel_axis", _group_norm)
_INSTANCE_NORM = _norm("instance_norm", "x weight bias eps", "channel_axis", _instance_norm)
_LAYER_NORM = _norm("layer_norm", "x weight bias eps residual residual_out", "axis", _over_axes)
_RMS_NORM = _norm("rms_norm", "x weight eps residual residual_out", "axis", _over_axes)
_SOFTMAX = _norm("softmax", "x", "axis", _over_axes)
_LOG_SOFTMAX = _norm("log_softmax", "x", "axis", _over_axes)


def _output(residual_out: Any) -> Any:
    return None if residual_out is None else checked_target(residual_out, "residual_out")


def batch_norm(
    x: Operand,
    mean: Operand,
    var: Operand,
    weight: Operand = None,
    bias: Operand = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias` per channel. With both None, the batch's own statistics."""
    return call(_BATCH_NORM, (x, mean, var, weight, bias, eps), (channel_axis,), post, dtype, out, impl)


def group_norm(
    x: Operand,
    groups: int,
    weight: Operand = None,
    bias: Operand = None,
    *,
    eps: float = 1e-5,
    add: Operand = None,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Normalise each group of channels of each sample. `add`, of shape (N, C), is added first."""
    return call(_GROUP_NORM, (x, weight, bias, eps, add), (groups, channel_axis), post, dtype, out, impl)


def instance_norm(
    x: Operand,
    weight: Operand = None,
    bias: Operand = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Normalise each channel of each sample."""
    return call(_INSTANCE_NORM, (x, weight, bias, eps), (channel_axis,), post, dtype, out, impl)


def layer_norm(
    x: Operand,
    weight: Operand = None,
    bias: Operand = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    residual: Operand = None,
    residual_out: Any = None,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Normalise over `axis`. `residual` is added first, and `residual_out` receives that sum."""
    return call(_LAYER_NORM, (x, weight, bias, eps, residual, _output(residual_out)), (axis,), post, dtype, out, impl)


def rms_norm(
    x: Operand,
    weight: Operand = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    residual: Operand = None,
    residual_out: Any = None,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` over `axis`, with `residual` and `residual_out` as in `layer_norm`."""
    return call(_RMS_NORM, (x, weight, eps, residual, _output(residual_out)), (axis,), post, dtype, out, impl)


def softmax(
    x: Operand, axis: Axes = -1, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`exp(x) / sum(exp(x))` over `axis`, without overflow."""
    return call(_SOFTMAX, (x,), (axis,), post, dtype, out, impl)


def log_softmax(
    x: Operand, axis: Axes = -1, *, post: Post = None, dtype: Any = None, out: Any = None, impl: str | None = None
) -> Any:
    """`log(softmax(x))`, without underflow."""
    return call(_LOG_SOFTMAX, (x,), (axis,), post, dtype, out, impl)
