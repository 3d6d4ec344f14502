"""The norms over channels and over axes, and softmax."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dispatch.core.cases import EACH, IMAGE, ROWS, Cases, Draw, positive
from dispatch.core.desc import TensorDesc, integer
from dispatch.core.op import Op, define
from dispatch.core.rules import CHANNELS, NUMBER, OUTPUT, Arguments, Outcome, Range, broadcast, check_target
from dispatch.core.step import Step
from dispatch.eager.calls import call
from dispatch.ops.arguments import Axes, Operand, Post
from dispatch.tensor.operands import checked_target

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "log_softmax", "rms_norm", "softmax"]

_DEFAULTS = {"eps": 1e-5, "channel_axis": 1, "axis": -1}


def _outcome(args: Arguments, *attrs: tuple[str, Any]) -> Outcome:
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


def _eps_range(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, Range]:
    return {"eps": Range(0, math.inf, lambda eps: ValueError(f"{step.op}: eps must be 0 or more, got {eps}"))}


def _draw_image(parts: Draw, multiple: int = 1) -> tuple[str, str]:
    """The words of x, weight and bias, and a tensor with a value for each channel."""
    shape, layout = parts.image(multiple)
    each = parts.tensor(shape[1:2], dtype="f32")
    return f"x={parts.tensor(shape, layout)} weight={each} bias={each}", each


def _draw_batch_norm(parts: Draw) -> str:
    words, each = _draw_image(parts)
    return f"batch_norm {words}" + f" mean={each} var={each} post=relu" * (parts.random.random() < 0.6)


def _draw_group_norm(parts: Draw) -> str:
    groups = parts.pick([2, 8, 32])
    return f"group_norm {_draw_image(parts, groups)[0]} groups={groups} post=silu"


def _draw_rows(form: str) -> Callable[[Draw], str]:
    return lambda parts: form.format(x=parts.tensor(shape := parts.matrix()), each=parts.tensor(shape[1:]))


def _norm(
    name: str, operands: str, attrs: str, rule: Callable[[Arguments], Outcome], cases: Cases, fusable: bool = False
) -> Op:
    names, others = tuple(operands.split()), tuple(attrs.split())
    channel_axis = ("channel_axis",) * ("channel_axis" in others)
    each = dict.fromkeys(("mean", "var", "weight", "bias"), CHANNELS) if channel_axis else {}
    return define(
        Op(
            name,
            "norm",
            names,
            others,
            rule,
            # Normalised values have a scale of 1, however small the weights make the result.
            cases._replace(values={"var": positive}, scale=lambda attrs, arguments: 1.0),
            defaults={key: _DEFAULTS.get(key) for key in (*names[1:], *others) if key != "groups"},
            roles={key: role for key, role in {"eps": NUMBER, "residual_out": OUTPUT, **each}.items() if key in names},
            in_place=("x", "residual"),
            ranges=_eps_range,
            fusable=fusable,
            inherited=channel_axis,
            implied=channel_axis,
        )
    )


def _softmax(name: str, sample: str, weight: int) -> Op:
    def draw(parts: Draw) -> str:
        if parts.random.random() < 0.3:
            return f"{name} x={parts.tensor(*parts.image())} axis=1"
        return f"{name} x={parts.tensor(parts.matrix())} axis={parts.pick([1, 1, 1, 0])}"

    cases = Cases([f"{name} {sample}"], draw, "softmax", weight)
    return define(Op(name, "softmax", ("x",), ("axis",), _over_axes, cases, {"axis": -1}, in_place=("x",)))


_AFFINE = f"weight={EACH} bias={EACH}"
_BATCH_NORM = _norm(
    "batch_norm",
    "x mean var weight bias eps",
    "channel_axis",
    _batch_norm,
    Cases(
        [
            f"batch_norm x=f32:{IMAGE} mean={EACH} var={EACH} {_AFFINE} post=relu",
            f"batch_norm x=f32:{IMAGE}:nhwc {_AFFINE}",
        ],
        _draw_batch_norm,
        "channel norm",
        2,
    ),
    fusable=True,
)
_GROUP_NORM = _norm(
    "group_norm",
    "x weight bias eps add",
    "groups channel_axis",
    _group_norm,
    Cases(
        [f"group_norm x=f16:{IMAGE}:nhwc groups=4 {_AFFINE} add=f32:2x12 post=silu"],
        _draw_group_norm,
        "channel norm",
        2,
    ),
)
_INSTANCE_NORM = _norm(
    "instance_norm",
    "x weight bias eps",
    "channel_axis",
    _instance_norm,
    Cases(
        [f"instance_norm x=f32:{IMAGE} {_AFFINE}"],
        lambda parts: f"instance_norm {_draw_image(parts)[0]}",
        "channel norm",
    ),
)
_LAYER_NORM = _norm(
    "layer_norm",
    "x weight bias eps residual residual_out",
    "axis",
    _over_axes,
    Cases(
        [f"layer_norm x={ROWS} weight=f32:131 bias=f32:131 residual=f32:131 residual_out={ROWS}"],
        _draw_rows("layer_norm x={x} weight={each} bias={each}"),
        "axis norm",
    ),
)
_RMS_NORM = _norm(
    "rms_norm",
    "x weight eps residual residual_out",
    "axis",
    _over_axes,
    Cases(
        ["rms_norm x=bf16:67x131 weight=f32:131:const"],
        _draw_rows("rms_norm x={x} weight={each} residual={x}"),
        "axis norm",
    ),
)
_SOFTMAX = _softmax("softmax", f"x={ROWS}", weight=3)
_LOG_SOFTMAX = _softmax("log_softmax", f"x={ROWS} axis=0", weight=1)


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
