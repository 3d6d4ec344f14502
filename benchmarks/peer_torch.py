"""The suites' problems in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch.nn import functional

torch.set_grad_enabled(False)
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def _in_layout(x, layout, dtype):
    order = [0, *range(2, x.ndim), 1] if layout == "nhwc" else list(range(x.ndim))
    moved = x.permute(order).to(dtype or x.dtype, copy=True, memory_format=torch.contiguous_format)
    return moved.permute([order.index(axis) for axis in range(x.ndim)])


def _pad(x, pad_width, mode):
    padded = pad_width[next(axis for axis, sides in enumerate(pad_width) if any(sides)) :]
    return functional.pad(x, [width for sides in reversed(padded) for width in sides], mode)


def _rope(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)


OPS = {
    **{f.__name__: lambda x, f=f: f(x) for f in (torch.tanh, torch.exp, torch.log, torch.sigmoid, torch.relu)},
    **{
        f.__name__: lambda a, b, f=f: f(a, b)
        for f in (torch.add, torch.subtract, torch.multiply, torch.less, torch.floor_divide)
    },
    "gelu": lambda x: functional.gelu(x),
    "silu": lambda x: functional.silu(x),
    "sum": lambda x, axis: x.sum(axis),
    "mean": lambda x, axis: x.mean(axis),
    "max": lambda x, axis: x.amax(axis),
    "var": lambda x, axis: x.var(axis, correction=0),
    "argmax": lambda x, axis: x.argmax(axis if isinstance(axis, int) else None),
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "group_norm": lambda x, groups, weight, bias, add: functional.group_norm(
        x + add[(..., *[None] * (x.ndim - 2))], groups, weight, bias
    ),
    "batch_norm": lambda x, mean, var, weight, bias: functional.batch_norm(x, mean, var, weight, bias),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight, residual: functional.rms_norm(x + residual, weight.shape, weight, 1e-5),
    "reorder": lambda x, layout, dtype=None: _in_layout(x, layout, dtype),
    "transpose": lambda x, axes, dtype: _in_layout(x.permute(axes), "nchw" if x.is_contiguous() else "nhwc", dtype),
    "astype": lambda x, dtype, out: out.copy_(x),
    "matmul": lambda a, b, bias=None: (
        a @ b if bias is None else torch.addmm(bias, a, b) if a.ndim == 2 else torch.baddbmm(bias, a, b)
    ),
    "attention": lambda q, k, v, causal=False: functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    ),
    "pad": _pad,
    "interpolate": lambda x, **options: functional.interpolate(x, **options),
    "rope": _rope,
    "cumsum": lambda x, axis: x.cumsum(axis),
    "topk": lambda x, k: x.topk(k),
    "conv_transpose1d": lambda x, **others: functional.conv_transpose1d(x, **others),
    "conv_transpose2d": lambda x, **others: functional.conv_transpose2d(x, **others),
    "conv2d": lambda x, weight, bias, stride, padding, groups: functional.conv2d(
        x, weight, bias, stride, padding, 1, groups
    ),
}


def converted(value: Any, device: str) -> Any:
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    return torch.from_numpy(np.array(value, order="K")).to(device) if hasattr(value, "shape") else value


def function_of(op: str, arguments: dict[str, Any], compiled: bool) -> tuple[Callable[..., Any], list[Any]]:
    """The problem as a function of its tensors, written out as a user would write it, and those tensors.

    So eager mode pays for no loop over the steps, and each compiled function has a cache of its own.
    """
    if op in ("conv2d", "conv_transpose2d") and not arguments["x"].is_contiguous():
        arguments["weight"] = arguments["weight"].contiguous(memory_format=torch.channels_last)
    scope: dict[str, Any] = {}
    tensors: list[Any] = []
    body = ""
    for place, (name, fields) in enumerate([(op, arguments), *arguments.get("post", ())]):
        words = [body] if body else []
        for key, value in fields.items():
            if isinstance(value, torch.Tensor):
                words.append(f"{key}=t{len(tensors)}")
                tensors.append(value)
            elif key != "post":
                scope[f"{key}{place}"] = value
                words.append(f"{key}={key}{place}")
        scope[f"op{place}"] = OPS[name]
        body = f"op{place}({', '.join(words)})"
    # torch.compile sends all functions that have no file through one wrapper, which soon reaches its recompile limit.
    function = eval(
        compile(f"lambda {', '.join(f't{n}' for n in range(len(tensors)))}: {body}", __file__, "eval"), scope
    )
    return torch.compile(function, dynamic=False, fullgraph=True) if compiled else function, tensors


def graph_seconds(calls: list[Callable[[], Any]]) -> float:
    """The device time of a call: that of a CUDA graph of many."""
    graph, calls = torch.cuda.CUDAGraph(), calls * max(1, 16 // len(calls))
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(3):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e-3 / len(calls))
    return sorted(times)[1]
