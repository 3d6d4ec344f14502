"""Convolutions and transposed convolutions, in 1 to 3 axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dispatch.core.cases import IMAGE, LARGEST, Cases, Draw
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.op import FUNCTIONS, Op, define
from dispatch.core.rules import Arguments, Outcome
from dispatch.core.step import Step
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.products import squares
from dispatch.ops.window_rules import Padding, Sizes, image_axes, image_shape, padding_attr, padding_sides, per_axis

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]

_ATTRS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "channel_axis": 1}


def _channels(args: Arguments, count: int, axis: int, transposed: bool) -> tuple[int, int]:
    """The groups, and the channels of the result."""
    x, weight = args.tensors["x"], args.tensors["weight"]
    if weight.ndim != count + 2 or 0 in weight.shape[2:]:
        window = ("L", "H, W", "D, H, W")[count - 1]
        raise ValueError(
            f"{args.op}: weight must be shaped ({'I, O' if transposed else 'O, I'}, {window}) with a window of 1 or "
            f"more, got {weight.shape}"
        )
    (groups,) = per_axis(args, "groups", 1, 1, [args.attrs["groups"]])
    outputs, inputs = (weight.shape[0], weight.shape[1] * groups)[:: -1 if transposed else 1]
    if x.shape[axis] % groups or outputs % groups:
        raise ValueError(
            f"{args.op}: groups={groups} must divide the {x.shape[axis]} channels of x and the {outputs} of the result"
        )
    if inputs != x.shape[axis]:
        raise ValueError(
            f"{args.op}: weight of shape {weight.shape} with groups={groups} takes {inputs} channels, "
            f"but x of shape {x.shape} has {x.shape[axis]}"
        )
    args.expect(["bias"], (outputs,))
    return groups, outputs


def _rule(count: int, transposed: bool, args: Arguments) -> Outcome:
    x, weight, padding = args.tensors["x"], args.tensors["weight"], args.attrs["padding"]
    axis, sizes = image_axes(args, count)
    groups, outputs = _channels(args, count, axis, transposed)
    stride, dilation = (per_axis(args, name, 1, count, args.attrs[name]) for name in ("stride", "dilation"))
    reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    if isinstance(padding, str) and padding in ("same", "valid") and not transposed:
        if padding == "same" and max(stride) > 1:
            raise ValueError(f"{args.op}: padding='same' needs stride 1, got {stride}")
        padding = [(size // 2, size - size // 2) for size in reach] if padding == "same" else 0
    sides = padding_sides(args, count, padding)
    each = zip(sizes, map(sum, sides), reach, stride, strict=True)
    attrs = dict(zip(_ATTRS, (stride, padding_attr(sides), dilation, groups, axis), strict=True))
    if transposed:
        extra = attrs["output_padding"] = _output_padding(args, sizes, stride, dilation)
        out = [(n - 1) * s + r + 1 + more - p for (n, p, r, s), more in zip(each, extra, strict=True)]
    else:
        out = [(n + p - r - 1) // s + 1 for n, p, r, s in each]
    shape = image_shape(args, axis, outputs, out, lambda: f"weight of shape {weight.shape} with dilation={dilation}")
    return Outcome(shape, *args.float_types(args.promoted(["x"], ["weight", "bias"])), x, tuple(attrs.items()))


def _output_padding(args: Arguments, sizes: Shape, stride: Shape, dilation: Shape) -> Shape:
    extra = per_axis(args, "output_padding", 0, len(sizes), args.attrs["output_padding"])
    if any(more >= max(steps) for more, *steps in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"{args.op}: output_padding={extra} must be less than stride={stride} or dilation={dilation}")
    if 0 in sizes:
        raise ValueError(f"{args.op}: x of shape {args.tensors['x'].shape} has no pixels")
    return extra


def _operations(step: Step, operands: Sequence[TensorDesc], result: TensorDesc) -> int:
    return result.size * math.prod(operands[1].shape[1:])


def _transposed_operations(step: Step, operands: Sequence[TensorDesc], result: TensorDesc) -> int:
    """Each input meets all weights of its channel, but for those that fall into the padding."""
    x, weight = operands[:2]
    kept = result.size * weight.size // (max(weight.shape[1], 1) * step.attr("groups") * math.prod(step.attr("stride")))
    return min(x.size * math.prod(weight.shape[1:]), kept)


def _norms(name: str, arguments: Mapping[str, Any]) -> np.ndarray:
    x, weight = squares(arguments, "x", "weight")
    attrs = {key: value for key, value in arguments.items() if key in (*_ATTRS, "output_padding")}
    if "transpose" in name:
        groups = weight.reshape(attrs.get("groups", 1), len(weight) // attrs.get("groups", 1), *weight.shape[1:])
        totals = np.broadcast_to(groups.sum((1, *range(3, groups.ndim)), keepdims=True), groups.shape)
    else:
        totals = np.broadcast_to(weight.sum(tuple(range(1, weight.ndim)), keepdims=True), weight.shape)
    return np.sqrt(FUNCTIONS[name](x, totals.reshape(weight.shape), **attrs, impl="reference"))


def _draw_conv2d(parts: Draw) -> str:
    parts.dtype = parts.pick(["f32"] * 7 + ["f16"])
    window, depthwise, stride = parts.pick([1, 1, 3, 3, 3, 5]), parts.random.random() < 0.2, parts.pick([1, 1, 1, 2])
    work = parts.size * 4 / 9 if depthwise else parts.effort * 40 / window**2
    inputs, outputs = (parts.round(parts.between(3, min(512, (work / 49) ** 0.5))) for _ in range(2))
    window, outputs, groups = (3, inputs, inputs) if depthwise else (window, outputs, 1)
    pixels = work / (outputs * inputs // groups)
    pixels = min(pixels, LARGEST / (max(inputs * stride**2, outputs))) if parts.place else pixels
    batch = parts.between(1, min(16, pixels / 49))
    side = stride * min(max(2, math.isqrt(int(pixels / batch))), 256)
    x = parts.tensor([batch, inputs, side, side], parts.pick(["nchw", "nhwc", "nhwc"]))
    weight = parts.weight([outputs, inputs // groups, window, window])
    attrs = f"stride={stride} padding={window // 2} groups={groups}"
    # So that the candidates of both precisions are timed.
    attrs += " precision=fast" * (window == 3 and side % 2 == 0)
    return f"conv2d x={x} weight={weight} bias={parts.tensor([outputs])} {attrs} post=relu"


def _draw_other(name: str, count: int, parts: Draw) -> str:
    parts.dtype, transposed = parts.pick(["f32"] * 7 + ["f16"]), "transpose" in name
    window, stride, padding = parts.pick(
        [(4, 2, 1), (2, 2, 0), (3, 2, 1), (16, 8, 4)][: 3 + (count == 1)] if transposed else [(3, 1, 1), (3, 2, 1)]
    )
    work = parts.effort * 40 / window**count
    inputs, outputs = (parts.round(parts.between(3, min(512, (work / 49) ** 0.5))) for _ in range(2))
    pixels = min(work / (inputs * outputs), LARGEST / (max(inputs, outputs) * stride**count))
    side = max(2, int(pixels ** (1 / count))) * (1 if transposed else stride)
    x = parts.tensor([1, inputs, *[side] * count], parts.pick(["nchw", "nhwc"]))
    weight = parts.weight([*(outputs, inputs)[:: -1 if transposed else 1], *[window] * count])
    return f"{name} x={x} weight={weight} bias={parts.tensor([outputs])} stride={stride} padding={padding} post=relu"


def _convolution(name: str, *samples: str, draw: Callable[[Draw], str] | None = None, weight: int = 1) -> Op:
    count, transposed = int(name[-2]), "transpose" in name
    attrs = _ATTRS | ({"output_padding": 0} if transposed else {})
    draw = draw or partial(_draw_other, name, count)
    return define(
        Op(
            name,
            "conv",
            ("x", "weight", "bias"),
            (*attrs,),
            partial(_rule, count, transposed),
            Cases([f"{name} {sample}" for sample in samples], draw, "conv", weight, norms=partial(_norms, name)),
            {"bias": None, **attrs},
            operations=_transposed_operations if transposed else _operations,
            implied=("channel_axis", "output_padding"),
        )
    )


_CONV1D = _convolution("conv1d", "x=f32:2x19x117 weight=f32:24x19x3:const bias=f32:24 padding=2+0 post=relu")
_CONV2D = _convolution(
    "conv2d",
    "x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu",
    "x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu precision=fast",
    f"x=f16:{IMAGE} weight=f16:10x6x3x2 stride=2,1 padding=1,0 dilation=1,2 groups=2",
    f"x=f32:{IMAGE}:nhwc weight=f32:12x1x3x3 padding=1 groups=12",
    draw=_draw_conv2d,
    weight=12,
)
_CONV3D = _convolution("conv3d", "x=f32:2x7x5x9x7:nhwc weight=f32:24x7x3x3x2:const bias=f32:24 padding=1 post=relu")
_CONV_TRANSPOSE1D = _convolution(
    "conv_transpose1d",
    "x=f32:2x19x117 weight=f32:19x24x7:const bias=f32:24 stride=3 padding=2 post=relu",
    "x=f32:2x19x117 weight=f32:19x3x7 stride=3 padding=2",
)
_CONV_TRANSPOSE2D = _convolution(
    "conv_transpose2d",
    "x=f32:2x19x13x9:nhwc weight=f32:19x24x4x4:const bias=f32:24 stride=2 padding=1 post=relu",
    weight=2,
)
_CONV_TRANSPOSE3D = _convolution(
    "conv_transpose3d", "x=f32:2x7x5x9x7:nhwc weight=f32:7x24x2x2x2:const bias=f32:24 stride=2 post=relu"
)


def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Cross-correlate signals with `weight`, which is shaped (O, I / groups, L). The padding holds zeros."""
    attrs = stride, padding, dilation, groups, channel_axis
    return call(_CONV1D, (x, weight, bias), attrs, post, dtype, out, impl)


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Cross-correlate images with `weight`, which is shaped (O, I / groups, H, W). The padding holds zeros."""
    attrs = stride, padding, dilation, groups, channel_axis
    return call(_CONV2D, (x, weight, bias), attrs, post, dtype, out, impl)


def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Cross-correlate volumes with `weight`, which is shaped (O, I / groups, D, H, W). The padding holds zeros."""
    attrs = stride, padding, dilation, groups, channel_axis
    return call(_CONV3D, (x, weight, bias), attrs, post, dtype, out, impl)


def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The transpose of `conv1d`. `weight` is shaped (I, O / groups, L), and `padding` is cut off the result."""
    attrs = stride, padding, dilation, groups, channel_axis, output_padding
    return call(_CONV_TRANSPOSE1D, (x, weight, bias), attrs, post, dtype, out, impl)


def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The transpose of `conv2d`. `weight` is shaped (I, O / groups, H, W), and `padding` is cut off the result."""
    attrs = stride, padding, dilation, groups, channel_axis, output_padding
    return call(_CONV_TRANSPOSE2D, (x, weight, bias), attrs, post, dtype, out, impl)


def conv_transpose3d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The transpose of `conv3d`. `weight` is shaped (I, O / groups, D, H, W), and `padding` is cut off the result."""
    attrs = stride, padding, dilation, groups, channel_axis, output_padding
    return call(_CONV_TRANSPOSE3D, (x, weight, bias), attrs, post, dtype, out, impl)
