"""Matrix products, convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from dispatch.calls import call
from dispatch.core.desc import Shape, integers
from dispatch.definition import Arguments, Op, Outcome, define
from dispatch.ops import Operand, Post
from dispatch.resolve import broadcast

Pair = int | Sequence[int]


def _matmul(args: Arguments) -> Outcome:
    a, b = args.tensors["a"], args.tensors["b"]
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: {shapes}, but both need rank 1 or more")
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise ValueError(f"matmul: {shapes}, so the inner sizes {a.shape[-1]} and {inner} differ")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"matmul: {shapes}, whose batch axes do not broadcast")
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1])
    if "bias" in args.tensors and broadcast(shape, args.tensors["bias"].shape) != shape:
        raise ValueError(f"matmul: bias has shape {args.tensors['bias'].shape}, which does not broadcast to {shape}")
    return Outcome(shape, *args.types(args.promoted(["a", "b"], ["bias"])), None)


def _pair(args: Arguments, name: str, least: int, value: Any) -> Shape:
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


def _image(args: Arguments, axis: int, channels: int, sizes: Sequence[int], window: Any) -> Shape:
    x = args.tensors["x"]
    if min(sizes) < 1:
        raise ValueError(f"{args.op}: the window of {window} does not fit x of shape {x.shape} with its padding")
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
    shape = _image(args, axis, outputs, out, f"weight of shape {weight.shape} with dilation={dilation}")
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "channel_axis": axis}
    return Outcome(shape, *args.float_types(args.promoted(["x"], ["weight", "bias"])), x, tuple(attrs.items()))


def _pool(args: Arguments) -> Outcome:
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
    shape = _image(args, axis, x.shape[axis], out, f"kernel_size={kernel}")
    attrs = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode, "channel_axis": axis}
    if args.op == "avg_pool2d":
        return Outcome(shape, *args.float_types(x.dtype), x, tuple(attrs.items()))
    args.refuse_lossy_dtype()
    return Outcome(shape, x.dtype, x.dtype if args.dtype is None else args.dtype, x, tuple(attrs.items()))


_MATMUL = define(Op("matmul", "matmul", ("a", "b", "bias"), (), _matmul, {"bias": None}))
_CONV_ATTRS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "channel_axis": 1}
_CONV2D = define(Op("conv2d", "conv", ("x", "weight", "bias"), (*_CONV_ATTRS,), _conv2d, {"bias": None, **_CONV_ATTRS}))
_POOL_ATTRS = {"stride": None, "padding": 0, "ceil_mode": False, "channel_axis": 1}
_MAX_POOL2D = define(Op("max_pool2d", "pool", ("x",), ("kernel_size", *_POOL_ATTRS), _pool, _POOL_ATTRS))
_AVG_POOL2D = define(Op("avg_pool2d", "pool", ("x",), ("kernel_size", *_POOL_ATTRS), _pool, _POOL_ATTRS))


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
