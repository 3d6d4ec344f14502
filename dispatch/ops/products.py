"""Matrix products."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatch.core.cases import Cases, Draw
from dispatch.core.desc import Shape
from dispatch.core.op import Op, define
from dispatch.core.rules import Arguments, Outcome, broadcast
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post

__all__ = ["linear", "matmul"]


def _product(args: Arguments, shape: Shape, *factors: str) -> Outcome:
    if (bias := args.tensors.get("bias")) is not None and broadcast(shape, bias.shape) != shape:
        raise ValueError(f"{args.op}: bias has shape {bias.shape}, which does not broadcast to {shape}")
    return Outcome(shape, *args.types(args.promoted(factors, ["weight", "bias"])), None)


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
    return _product(args, shape, "a", "b")


def _linear(args: Arguments) -> Outcome:
    x, weight = args.tensors["x"], args.tensors["weight"]
    if not x.ndim or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"linear: x has shape {x.shape} and weight has shape {weight.shape}, but they must be shaped "
            "(..., inputs) and (outputs, inputs)"
        )
    return _product(args, (*x.shape[:-1], *weight.shape[:-1]), "x")


def squares(arguments: Mapping[str, Any], *names: str) -> list[np.ndarray]:
    return [np.square(np.asarray(arguments[name]).astype(np.float64)) for name in names]


def _matmul_norms(arguments: Mapping[str, Any]) -> np.ndarray:
    a, b = squares(arguments, "a", "b")
    if a.ndim > 1 and b.ndim > 1:
        return np.sqrt(a.sum(-1, keepdims=True) * b.sum(-2, keepdims=True))
    return np.sqrt(a.sum(-1) * b.sum(-min(b.ndim, 2)))


def _linear_norms(arguments: Mapping[str, Any]) -> np.ndarray:
    return _matmul_norms({"a": arguments["x"], "b": np.asarray(arguments["weight"]).T})


def _draw_matmul(parts: Draw) -> str:
    parts.dtype = parts.pick(["f32"] * 6 + ["f16", "f64"])
    work, batch = 60 * parts.effort, parts.pick([[]] * 5 + [[parts.between(2, 16)]])
    side = (work / math.prod(batch)) ** (1 / 3)
    inner, columns = (parts.round(parts.between(side / 3, side * 4)) for _ in range(2))
    rows = parts.pick([1, *[parts.round(max(1, int(work) // (inner * columns * math.prod(batch))))] * 5])
    b = parts.tensor([*batch, inner, columns]) if batch else parts.weight([inner, columns])
    epilogue = parts.pick(["", f" bias={parts.tensor([columns])} post=gelu"])
    return f"matmul a={parts.tensor([*batch, rows, inner])} b={b}{epilogue}"


def _draw_linear(parts: Draw) -> str:
    parts.dtype, rows = parts.pick(["f32"] * 6 + ["f16"]), parts.pick([1, parts.between(2, 512)])
    side = math.sqrt(parts.effort * min(rows, 60) / rows)
    inputs, outputs = (parts.round(parts.between(side / 2, side * 2)) for _ in range(2))
    return f"linear x={parts.tensor([rows, inputs])} weight={parts.weight([outputs, inputs])}"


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
            6,
            norms=_matmul_norms,
        ),
        {"bias": None},
        operations=lambda step, operands, result: result.size * operands[0].shape[-1],
    )
)
_LINEAR = define(
    Op(
        "linear",
        "matmul",
        ("x", "weight", "bias"),
        (),
        _linear,
        Cases(
            ["linear x=f32:2x37x301 weight=f32:70x301:const bias=f32:70 post=gelu"],
            _draw_linear,
            "matmul",
            2,
            norms=_linear_norms,
        ),
        {"bias": None},
        operations=_MATMUL.operations,
    )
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


def linear(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`x @ weight.T + bias`, with `weight` shaped (outputs, inputs)."""
    return call(_LINEAR, (x, weight, bias), (), post, dtype, out, impl)
