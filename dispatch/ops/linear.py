"""Matrix products, convolution and pooling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dispatch.core.cases import IMAGE, LARGEST, Cases, Draw
from dispatch.core.desc import Shape, integers
from dispatch.core.op import Op, define
from dispatch.core.rules import Arguments, Outcome, broadcast
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post

__all__ = ["avg_pool2d", "conv2d", "matmul", "max_pool2d"]

Pair = int | Sequence[int]


def _matmul(args: Arguments) -> Outcome:
    a, b = args.tensors["a"], args.tensors["b"]

    def refusal(cause: str) -> ValueError:
        return ValueError(f"matmul: a has shape {a.shape} and b has shape {b.shape}, {cause}")

    if not a.ndim or not b.ndim:
        raise refusal("but both need rank 1 or more")
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise refusal(f"so the inner sizes {a.shape[-1]} and {inner} differ")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise refusal("whose batch axes do not broadcast")
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1])
    if "bias" in args.tensors and broadcast(shape, args.tensors["bias"].shape) != shape:
        raise ValueError(f"matmul: bias has shape {args.tensors['bias'].shape}, which does not broadcast to {shape}")
    return Outcome(shape, *args.types(args.promoted(["a", "b"], ["bias"])), None)


def _pair(args: Arguments, name: str, least: int, value: Any) -> Shape:
    if type(value) is int and least <= value < 2**31:
        return value, value
    sizes = integers(value, f"{args.op}: {name}")
    if len(sizes) not in (1, 2) or not all(least <= size < 2**31 for size in sizes):
        raise ValueError(f"{args.op}: {name} must be one or two integers of {least} or more, got {value}")
    return sizes * (2 // len(sizes))


def _image_axes(args: Arguments) -> tuple[int, Shape]:
    """The channel axis, and the height and width."""
    x = args.tensors["x"]
    if x.ndim != 4:
        raise ValueError(f"{args.op}: x must have rank 4, got shape {x.shape}")
    axis = args.channel_axis()
    if axis not in (1, 3):
        raise ValueError(f"{args.op}: channel_axis must be 1 or -1, got {args.attrs['channel_axis']}")
    return axis, x.shape[2:] if axis == 1 else x.shape[1:3]


def _image(args: Arguments, axis: int, channels: int, sizes: Sequence[int], window: Callable[[], str]) -> Shape:
    x = args.tensors["x"]
    if min(sizes) < 1:
        raise ValueError(f"{args.op}: the window of {window()} does not fit x of shape {x.shape} with its padding")
    return (x.shape[0], channels, *sizes) if axis == 1 else (x.shape[0], *sizes, channels)


def _conv2d(args: Arguments) -> Outcome:
    x, weight = args.tensors["x"], args.tensors["weight"]
    axis, sizes = _image_axes(args)
    if weight.ndim != 4 or 0 in weight.shape[2:]:
        raise ValueError(f"conv2d: weight must be shaped (O, I, H, W) with H and W of 1 or more, got {weight.shape}")
    (groups,) = _pair(args, "groups", 1, [args.attrs["groups"]])[:1]
    outputs, inputs, *kernel = weight.shape
    if x.shape[axis] % groups or outputs % groups:
        raise ValueError(
            f"conv2d: groups={groups} must divide the {x.shape[axis]} channels of x and the {outputs} of the result"
        )
    if inputs * groups != x.shape[axis]:
        raise ValueError(
            f"conv2d: weight of shape {weight.shape} with groups={groups} takes {inputs * groups} channels, "
            f"but x of shape {x.shape} has {x.shape[axis]}"
        )
    args.expect(["bias"], (outputs,))
    stride, dilation = (_pair(args, name, 1, args.attrs[name]) for name in ("stride", "dilation"))
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    padding = args.attrs["padding"]
    if isinstance(padding, str) and padding in ("same", "valid"):
        if padding == "same" and (stride != (1, 1) or reach[0] % 2 or reach[1] % 2):
            raise ValueError(
                f"conv2d: padding='same' needs stride 1 and an odd window, got {stride} and {tuple(kernel)}"
            )
        padding = [size // 2 for size in reach] if padding == "same" else 0
    padding = _pair(args, "padding", 0, padding)
    out = [(n + 2 * p - r - 1) // s + 1 for n, p, r, s in zip(sizes, padding, reach, stride, strict=True)]
    shape = _image(args, axis, outputs, out, lambda: f"weight of shape {weight.shape} with dilation={dilation}")
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "channel_axis": axis}
    return Outcome(shape, *args.float_types(args.promoted(["x"], ["weight", "bias"])), x, tuple(attrs.items()))


def _pooled(args: Arguments, compute: np.dtype, dtype: np.dtype) -> Outcome:
    x, given = args.tensors["x"], args.attrs
    axis, sizes = _image_axes(args)
    kernel, ceil_mode = _pair(args, "kernel_size", 1, given["kernel_size"]), args.flag("ceil_mode")
    stride = kernel if given["stride"] is None else _pair(args, "stride", 1, given["stride"])
    padding = _pair(args, "padding", 0, given["padding"])
    if 0 in sizes or any(2 * pad > size for pad, size in zip(padding, kernel, strict=True)):
        raise ValueError(
            f"{args.op}: padding={padding} must be at most half of kernel_size={kernel}, "
            f"and x of shape {x.shape} must have a height and a width"
        )
    out = []
    for n, k, s, p in zip(sizes, kernel, stride, padding, strict=True):
        count = (n + 2 * p - k + (s - 1) * ceil_mode) // s + 1
        # Rounding up must not add a window that starts in the padding after the image.
        out.append(count - ((count - 1) * s >= n + p))
    shape = _image(args, axis, x.shape[axis], out, lambda: f"kernel_size={kernel}")
    attrs = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode, "channel_axis": axis}
    return Outcome(shape, compute, dtype, x, tuple(attrs.items()))


def _max_pool(args: Arguments) -> Outcome:
    args.refuse_lossy_dtype()
    given = args.tensors["x"].dtype
    return _pooled(args, given, given if args.dtype is None else args.dtype)


def _avg_pool(args: Arguments) -> Outcome:
    return _pooled(args, *args.float_types(args.tensors["x"].dtype))


def _squares(arguments: Mapping[str, Any], *names: str) -> list[np.ndarray]:
    return [np.square(np.asarray(arguments[name]).astype(np.float64)) for name in names]


def _matmul_norms(arguments: Mapping[str, Any]) -> np.ndarray:
    a, b = _squares(arguments, "a", "b")
    matrices = a.ndim > 1 and b.ndim > 1
    return np.sqrt(a.sum(-1, keepdims=matrices) * b.sum(-min(b.ndim, 2), keepdims=matrices))


def _conv2d_norms(arguments: Mapping[str, Any]) -> np.ndarray:
    x, weight = _squares(arguments, "x", "weight")
    attrs = {name: value for name, value in arguments.items() if name in _CONV_ATTRS}
    filters = np.broadcast_to(weight.sum((1, 2, 3), keepdims=True), weight.shape)
    return np.sqrt(conv2d(x, filters, **attrs, impl="reference"))


def _draw_matmul(parts: Draw) -> str:
    parts.dtype = parts.pick(["f32"] * 6 + ["f16", "f64"])
    work, batch = 60 * parts.effort, parts.pick([[]] * 5 + [[parts.between(2, 16)]])
    side = (work / math.prod(batch)) ** (1 / 3)
    inner, columns = (parts.round(parts.between(side / 3, side * 4)) for _ in range(2))
    rows = parts.pick([1, *[parts.round(max(1, int(work) // (inner * columns * math.prod(batch))))] * 5])
    b = parts.tensor([*batch, inner, columns]) if batch else parts.weight([inner, columns])
    epilogue = parts.pick(["", f" bias={parts.tensor([columns])} post=gelu"])
    return f"matmul a={parts.tensor([*batch, rows, inner])} b={b}{epilogue}"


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


def _pooling(name: str, rule: Callable[[Arguments], Outcome], sample: str, window: str) -> Op:
    def draw(parts: Draw) -> str:
        (batch, channels, height, width), layout = parts.image()
        return f"{name} x={parts.tensor([batch, channels, height + 1, width + 1], layout)} {window}"

    defaults = {"stride": None, "padding": 0, "ceil_mode": False, "channel_axis": 1}
    return define(
        Op(
            name,
            "pool",
            ("x",),
            ("kernel_size", *defaults),
            rule,
            Cases([f"{name} {sample}"], draw, "pool"),
            defaults,
            operations=lambda step, operands, result: result.size * math.prod(step.attr("kernel_size")),
            implied=("ceil_mode", "channel_axis"),
        )
    )


_MATMUL = define(
    Op(
        "matmul",
        "matmul",
        ("a", "b", "bias"),
        (),
        _matmul,
        Cases(
            ["matmul a=f32:2x37x301 b=f32:301x70:const bias=f32:70 post=gelu"],
            _draw_matmul,
            "matmul",
            norms=_matmul_norms,
        ),
        {"bias": None},
        operations=lambda step, operands, result: result.size * operands[0].shape[-1],
    )
)
_CONV_ATTRS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "channel_axis": 1}
_CONV_SAMPLES = [
    "conv2d x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu",
    "conv2d x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu precision=fast",
    f"conv2d x=f16:{IMAGE} weight=f16:10x6x3x2 stride=2,1 padding=1,0 dilation=1,2 groups=2",
    f"conv2d x=f32:{IMAGE}:nhwc weight=f32:12x1x3x3 padding=1 groups=12",
]
_CONV2D = define(
    Op(
        "conv2d",
        "conv",
        ("x", "weight", "bias"),
        (*_CONV_ATTRS,),
        _conv2d,
        Cases(_CONV_SAMPLES, _draw_conv2d, "conv", norms=_conv2d_norms),
        {"bias": None, **_CONV_ATTRS},
        operations=lambda step, operands, result: result.size * math.prod(operands[1].shape[1:]),
        implied=("channel_axis",),
    )
)
_MAX_POOL2D = _pooling(
    "max_pool2d", _max_pool, f"x=f32:{IMAGE}:nhwc kernel_size=3 stride=2 padding=1", "kernel_size=3 stride=2 padding=1"
)
_AVG_POOL2D = _pooling(
    "avg_pool2d", _avg_pool, f"x=f32:{IMAGE} kernel_size=7,4 stride=2 padding=3,1 ceil_mode=true", "kernel_size=2"
)


def matmul(
    a: Operand,
    b: Operand,
    bias: Operand = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`a @ b + bias`, with NumPy's rules for batches and vectors. `bias` broadcasts to the product."""
    return call(_MATMUL, (a, b, bias), (), post, dtype, out, impl)


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Cross-correlate images with `weight`, which is shaped (O, I / groups, H, W). The padding holds zeros."""
    return call(_CONV2D, (x, weight, bias), (stride, padding, dilation, groups, channel_axis), post, dtype, out, impl)


def max_pool2d(
    x: Operand,
    kernel_size: Pair,
    *,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The largest element of each window, or NaN if it holds one. `stride` defaults to `kernel_size`."""
    return call(_MAX_POOL2D, (x,), (kernel_size, stride, padding, ceil_mode, channel_axis), post, dtype, out, impl)


def avg_pool2d(
    x: Operand,
    kernel_size: Pair,
    *,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """The mean of each window, in which the padding counts as zeros. `stride` defaults to `kernel_size`."""
    return call(_AVG_POOL2D, (x,), (kernel_size, stride, padding, ceil_mode, channel_axis), post, dtype, out, impl)
