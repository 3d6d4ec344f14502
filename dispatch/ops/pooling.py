"""Pooling, in 1 to 3 axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dispatch.core.cases import IMAGE, Cases, Draw
from dispatch.core.op import Op, define
from dispatch.core.rules import Arguments, Outcome
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.window_rules import Padding, Sizes, image_axes, image_shape, padding_attr, padding_sides, per_axis

__all__ = ["adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]

_DEFAULTS = {"stride": None, "padding": 0, "ceil_mode": False, "channel_axis": 1}


def _rule(count: int, averages: bool, args: Arguments) -> Outcome:
    x, given = args.tensors["x"], args.attrs
    axis, sizes = image_axes(args, count)
    kernel, ceil_mode = per_axis(args, "kernel_size", 1, count, given["kernel_size"]), args.flag("ceil_mode")
    stride = kernel if given["stride"] is None else per_axis(args, "stride", 1, count, given["stride"])
    sides = padding_sides(args, count, given["padding"])
    if 0 in sizes or any(2 * max(pads) > size for pads, size in zip(sides, kernel, strict=True)):
        raise ValueError(
            f"{args.op}: padding={padding_attr(sides)} must be at most half of kernel_size={kernel}, "
            f"and x of shape {x.shape} must have pixels"
        )
    out = []
    for n, k, s, (low, high) in zip(sizes, kernel, stride, sides, strict=True):
        windows = (n + low + high - k + (s - 1) * ceil_mode) // s + 1
        # Rounding up must not add a window that starts in the padding after the image.
        out.append(windows - ((windows - 1) * s >= n + low))
    shape = image_shape(args, axis, x.shape[axis], out, lambda: f"kernel_size={kernel}")
    attrs = (("kernel_size", kernel), *zip(_DEFAULTS, (stride, padding_attr(sides), ceil_mode, axis), strict=True))
    if averages:
        counted = "count_include_pad", args.flag("count_include_pad")
        return Outcome(shape, *args.float_types(x.dtype), x, (*attrs, counted))
    args.refuse_lossy_dtype()
    return Outcome(shape, x.dtype, x.dtype if args.dtype is None else args.dtype, x, attrs)


def _adaptive(args: Arguments) -> Outcome:
    x, given = args.tensors["x"], args.attrs["output_size"]
    axis, sizes = image_axes(args, 2)
    if isinstance(given, tuple | list) and len(given) == 2:
        given = [size if wanted is None else wanted for size, wanted in zip(sizes, given, strict=True)]
    if 0 in sizes:
        raise ValueError(f"{args.op}: x of shape {x.shape} has no pixels")
    out = per_axis(args, "output_size", 1, 2, given)
    shape = image_shape(args, axis, x.shape[axis], out, str)
    return Outcome(shape, *args.float_types(x.dtype), x, (("output_size", out), ("channel_axis", axis)))


def _draw(name: str, window: str, parts: Draw) -> str:
    (batch, channels, height, width), layout = parts.image()
    sides = [[height * width + 1], [height + 1, width + 1], [3, height // 2 + 2, width + 1]][int(name[-2]) - 1]
    return f"{name} x={parts.tensor([batch, channels, *sides], layout)} {window}"


def _pooling(name: str, sample: str) -> Op:
    count, averages = int(name[-2]), name.startswith("avg")
    defaults = _DEFAULTS | ({"count_include_pad": True} if averages else {})
    draw = partial(_draw, name, "kernel_size=2" if averages else "kernel_size=3 stride=2 padding=1")
    return define(
        Op(
            name,
            "pool",
            ("x",),
            ("kernel_size", *defaults),
            partial(_rule, count, averages),
            Cases([f"{name} {sample}"], draw, "pool", 4 if count == 2 else 1),
            defaults,
            operations=lambda step, operands, result: result.size * math.prod(step.attr("kernel_size")),
            compiled=("count_include_pad",),
            implied=("ceil_mode", "channel_axis", "count_include_pad"),
        )
    )


_MAX_POOL1D = _pooling("max_pool1d", "x=f32:2x12x247 kernel_size=2 stride=1 padding=0+1")
_MAX_POOL2D = _pooling("max_pool2d", f"x=f32:{IMAGE}:nhwc kernel_size=3 stride=2 padding=1")
_MAX_POOL3D = _pooling("max_pool3d", "x=f32:2x12x5x7x6:nhwc kernel_size=3 stride=2 padding=1")
_AVG_POOL1D = _pooling("avg_pool1d", "x=f32:2x12x247 kernel_size=9 stride=4 padding=4 count_include_pad=false")
_AVG_POOL2D = _pooling("avg_pool2d", f"x=f32:{IMAGE} kernel_size=7,4 stride=2 padding=3,1 ceil_mode=true")
_AVG_POOL3D = _pooling("avg_pool3d", "x=f32:2x12x5x7x6:nhwc kernel_size=2")
_ADAPTIVE = define(
    Op(
        "adaptive_avg_pool2d",
        "pool",
        ("x",),
        ("output_size", "channel_axis"),
        _adaptive,
        Cases(
            [f"adaptive_avg_pool2d x=f32:{IMAGE} output_size=6,4"],
            lambda parts: _draw("adaptive_avg_pool2d", f"output_size={parts.pick([1, 6, 7])}", parts),
            "pool",
        ),
        {"channel_axis": 1},
        operations=lambda step, operands, result: operands[0].size,
        implied=("channel_axis",),
    )
)


def max_pool1d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The largest element of each window, or NaN if it holds one. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis
    return call(_MAX_POOL1D, (x,), attrs, post, dtype, out, impl)


def max_pool2d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The largest element of each window, or NaN if it holds one. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis
    return call(_MAX_POOL2D, (x,), attrs, post, dtype, out, impl)


def max_pool3d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The largest element of each window, or NaN if it holds one. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis
    return call(_MAX_POOL3D, (x,), attrs, post, dtype, out, impl)


def avg_pool1d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The mean of each window, in which padding may count as zeros. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis, count_include_pad
    return call(_AVG_POOL1D, (x,), attrs, post, dtype, out, impl)


def avg_pool2d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The mean of each window, in which padding may count as zeros. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis, count_include_pad
    return call(_AVG_POOL2D, (x,), attrs, post, dtype, out, impl)


def avg_pool3d(
    x: Operand,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The mean of each window, in which padding may count as zeros. `stride` defaults to the window."""
    attrs = kernel_size, stride, padding, ceil_mode, channel_axis, count_include_pad
    return call(_AVG_POOL3D, (x,), attrs, post, dtype, out, impl)


def adaptive_avg_pool2d(
    x: Operand,
    output_size: int | Sequence[int | None],
    *,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The means of windows that cover each image evenly. None in `output_size` keeps the size of that axis."""
    return call(_ADAPTIVE, (x,), (output_size, channel_axis), post, dtype, out, impl)
