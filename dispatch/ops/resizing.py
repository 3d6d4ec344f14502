"""Padding and interpolation."""

import math
from typing import Any

import numpy as np

from dispatch.core.cases import IMAGE, Cases, Draw
from dispatch.core.desc import Shape
from dispatch.core.op import Op, define
from dispatch.core.rules import NUMBER, Arguments, Outcome
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post
from dispatch.ops.movement import moved, movement
from dispatch.ops.window_rules import Sizes, image_axes, image_shape, per_axis

__all__ = ["interpolate", "pad"]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
#: With the numbers of spatial axes that each takes.
_INTERPOLATIONS = {"nearest": (1, 2, 3), "linear": (1, 2, 3), "bilinear": (2,), "trilinear": (3,), "bicubic": (2,)}


def _mode(args: Arguments, choices: Any) -> str:
    if not isinstance(mode := args.attrs["mode"], str) or mode not in choices:
        raise ValueError(f"{args.op}: mode must be one of {', '.join(choices)}; got {mode!r}")
    return mode


def _pad(args: Arguments) -> Outcome:
    x, given, mode = args.tensors["x"], args.attrs["pad_width"], _mode(args, _PAD_MODES)
    try:
        widths = np.broadcast_to(given, (x.ndim, 2)) if x.ndim else np.empty((0, 2), int)
    except ValueError:
        raise ValueError(
            f"pad: pad_width must be a number, a pair, or a pair for each axis of x of shape {x.shape}; got {given}"
        ) from None
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must hold integers, got {given!r}")
    sides = tuple(map(tuple, widths.tolist()))
    shape = tuple([size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)])
    if widths.min(initial=0) < 0 or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"pad: pad_width must not be negative, and must leave under 2**60 elements; got {given}")
    if mode != "constant" and any(padded and not size for size, padded in zip(x.shape, shape, strict=True)):
        raise ValueError(f"pad: mode={mode!r} cannot extend an empty axis of x of shape {x.shape}")
    return moved(args, shape, x, ("pad_width", sides), ("mode", mode))


def _factors(given: Any, count: int) -> tuple[float, ...]:
    factors = np.ravel(given).tolist()
    if len(factors) not in (1, count) or not all(type(n) in (int, float) and 0 < n < 2**31 for n in factors):
        raise ValueError(f"interpolate: scale_factor must be one positive number or {count} of them, got {given!r}")
    return tuple(map(float, factors)) * (count // len(factors))


def _interpolate(args: Arguments) -> Outcome:
    x, mode, size, factors = (
        args.tensors["x"],
        _mode(args, _INTERPOLATIONS),
        args.attrs["size"],
        args.attrs["scale_factor"],
    )
    if x.ndim - 2 not in _INTERPOLATIONS[mode]:
        ranks = " or ".join(str(count + 2) for count in _INTERPOLATIONS[mode])
        raise ValueError(f"interpolate: mode={mode!r} needs x of rank {ranks}, got shape {x.shape}")
    axis, sizes = image_axes(args, x.ndim - 2)
    aligns = args.attrs["align_corners"] is not None and args.flag("align_corners")
    if aligns and mode == "nearest":
        raise ValueError("interpolate: align_corners has no meaning with mode='nearest'")
    if (size is None) == (factors is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if factors is None:
        out = size = per_axis(args, "size", 1, len(sizes), size)
    else:
        factors = _factors(factors, len(sizes))
        out = tuple([int(n * factor) for n, factor in zip(sizes, factors, strict=True)])
    if not 0 < min(*sizes, *out) <= max(*sizes, *out) < 2**31:
        raise ValueError(
            f"interpolate: x of shape {x.shape} would go from {sizes} to {out} pixels; each needs 1 to 2**31 - 1"
        )
    shape: Shape = image_shape(args, axis, x.shape[axis], out, str)
    attrs = tuple(zip(_INTERPOLATE.attrs, (size, factors, mode, aligns, axis), strict=True))
    return moved(args, shape, x, *attrs) if mode == "nearest" else Outcome(shape, *args.float_types(x.dtype), x, attrs)


def _draw_pad(parts: Draw) -> str:
    width = parts.pick([1, 1, 3])
    mode = parts.pick(["constant", "constant", "reflect", "edge"])
    return f"pad x={parts.tensor(*parts.image())} pad_width=0+0,0+0,{width}+{width},{width}+{width} mode={mode}"


def _draw_interpolate(parts: Draw) -> str:
    (batch, channels, height, width), layout = parts.image()
    x = parts.tensor([batch, channels, height // 2 + 1, width // 2 + 1], layout)
    size = parts.pick(["scale_factor=2", f"size={height},{width}"])
    return f"interpolate x={x} {size} mode={parts.pick(['nearest', 'nearest', 'bilinear', 'bilinear', 'bicubic'])}"


_PAD = movement(
    "pad",
    "x constant_values",
    "pad_width mode",
    _pad,
    Cases(
        [
            f"pad x=f32:{IMAGE}:nhwc constant_values=int pad_width=0+0,0+0,0+1,2+1",
            f"pad x=f32:{IMAGE} pad_width=0+0,0+0,3+2,2+3 mode=reflect",
        ],
        _draw_pad,
        "resizing",
    ),
    defaults={"constant_values": 0, "mode": "constant"},
    roles={"constant_values": NUMBER},
    compiled=("mode",),
    implied=("mode",),
)
_DEFAULTS = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": False, "channel_axis": 1}
_INTERPOLATE = define(
    Op(
        "interpolate",
        "resize",
        ("x",),
        (*_DEFAULTS,),
        _interpolate,
        Cases(
            [
                f"interpolate x=f32:{IMAGE}:nhwc scale_factor=2,1.5",
                f"interpolate x=f32:{IMAGE} size=11,37 mode=bilinear",
            ],
            _draw_interpolate,
            "resizing",
        ),
        _DEFAULTS,
        compiled=("mode",),
        implied=(*_DEFAULTS,),
    )
)


def pad(
    x: Operand,
    pad_width: Any,
    mode: str = "constant",
    constant_values: Operand = 0,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Extend each axis, as NumPy does. `pad_width` is a number, a pair (before, after), or a pair for each axis."""
    return call(_PAD, (x, constant_values), (pad_width, mode), post, dtype, out, impl)


def interpolate(
    x: Operand,
    size: Sizes | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
    *,
    channel_axis: int = 1,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Resize the 1 to 3 spatial axes to `size`, or by `scale_factor`, as PyTorch does without antialiasing."""
    return call(_INTERPOLATE, (x,), (size, scale_factor, mode, align_corners, channel_axis), post, dtype, out, impl)
