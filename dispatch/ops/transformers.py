"""Attention, and rotary positions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import Cases, Draw, finite_magnitudes
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.errors import IndexOutOfRange
from dispatch.core.op import Op, define
from dispatch.core.rules import CONDITION, INDICES, NUMBER, Arguments, Outcome, Range, broadcast
from dispatch.core.step import Step
from dispatch.eager.calls import call
from dispatch.ops.arguments import Operand, Post

__all__ = ["attention", "rope"]


def _batch(q: TensorDesc, k: TensorDesc, v: TensorDesc) -> Shape:
    """The axes before the heads."""

    def refusal(cause: str) -> ValueError:
        return ValueError(f"attention: q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}, {cause}")

    if not q.ndim == k.ndim == v.ndim > 1:
        raise refusal("but need the same rank, as (..., heads, positions, features)")
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise refusal("but q and k need the same number of features, and at least one")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise refusal("but k and v need the same heads and positions")
    if q.ndim > 2 and q.shape[-3] and (not k.shape[-3] or q.shape[-3] % k.shape[-3]):
        raise refusal(f"but the {k.shape[-3]} heads of k do not divide the {q.shape[-3]} of q")
    batch = broadcast(q.shape[:-3], k.shape[:-3])
    if batch is None or (batch := broadcast(batch, v.shape[:-3])) is None:
        raise refusal("whose batch axes do not broadcast")
    return batch


def _attention(args: Arguments) -> Outcome:
    q, k, v, mask, length = map(args.tensors.get, ("q", "k", "v", "mask", "length"))
    assert q and k and v
    batch = _batch(q, k, v)
    scores = (*batch, *q.shape[-3:-1], k.shape[-2])
    if mask is not None:
        if mask.scalar or not (mask.dtype == dtypes.BOOL or dtypes.is_float(mask.dtype)):
            kind = f"a Python {mask.scalar}" if mask.scalar else mask.dtype
            raise TypeError(f"attention: mask must be a tensor of bool, or of floats that are added; got {kind}")
        if broadcast(scores, mask.shape) != scores:
            raise ValueError(
                f"attention: mask has shape {mask.shape}, which does not broadcast to the scores' {scores}"
            )
    if length is not None:
        if length.dtype.kind not in "iu":
            raise TypeError(
                f"attention: length must be an integer or a tensor of them, got {length.scalar or length.dtype}"
            )
        if length.size != 1 and length.shape != batch:
            raise ValueError(
                f"attention: length has shape {length.shape}, but must be one number or have the batch's {batch}"
            )
    compute, dtype = args.float_types(args.promoted(["q", "k", "v"]))
    attrs = ("causal", args.flag("causal")), ("as_written", args.flag("as_written"))
    if args.attrs["as_written"] and (args.attrs["causal"] or length is not None):
        raise ValueError("attention: as_written takes a mask, but neither causal nor length")
    return Outcome((*scores[:-1], v.shape[-1]), compute, dtype, q, attrs)


def _length_range(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, Range]:
    keys = operands[1].shape[-2]

    def error(length: int) -> Exception:
        return IndexOutOfRange(f"attention: length holds {length}, but must be from 0 to the {keys} positions of k")

    return {"length": Range(0, keys, error)} if "length" in dict(step.args) else {}


def _operations(step: Step, operands: Sequence[TensorDesc], result: TensorDesc) -> int:
    """Those that the causal mask leaves, if all keys are valid."""
    (queries, features), keys = operands[0].shape[-2:], operands[1].shape[-2]
    hidden = min(queries, keys) * (min(queries, keys) - 1) // 2 + max(queries - keys, 0) * keys
    pairs = queries * keys - hidden * step.attr("causal")
    return math.prod(result.shape[:-2]) * pairs * (features + result.shape[-1])


def _lengths(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    keys = arguments["k"].shape[-2]
    return np.minimum(keys - keys * np.abs(values) // 12, np.iinfo(arguments["length"].dtype).max)


def _largest_value(attrs: Mapping[str, Any], arguments: Mapping[str, Any]) -> float:
    """A result is a weighted mean of these."""
    return float(finite_magnitudes(arguments["v"]).max(initial=0))


def _draw_attention(parts: Draw) -> str:
    parts.dtype, features = parts.pick(["f32"] * 6 + ["f16", "bf16", "f64"]), parts.pick([32, 64, 64, 80, 128])
    heads, group = parts.between(1, 16), parts.pick([1, 1, 3, 4])
    pairs = 20 * parts.effort / (features * heads * group)
    queries = parts.pick([1, parts.between(2, 16), *[parts.round(parts.between(pairs**0.5 / 2, pairs**0.5))] * 2])
    keys = parts.round(max(1, int(min(pairs / queries, 1 + parts.size / (features * heads)))))
    q, k = parts.tensor([1, heads * group, queries, features]), parts.tensor([1, heads, keys, features])
    mask = parts.pick(["", "", " causal=true", f" mask={parts.tensor([queries, keys], dtype='bool')}"])
    return f"attention q={q} k={k} v={k}{mask}"


def _attention_by_keywords(
    post: Post = None, dtype: Any = None, out: Any = None, impl: Any = None, **given: Any
) -> Any:
    """With `as_written`, NaN comes out wherever two products and a softmax would give it: no key is hidden.

    That is what a compiled function makes of those three.
    """
    value_of = {**_ATTENTION.defaults, **given}.__getitem__
    operands, attrs = [*map(value_of, _ATTENTION.operands)], [*map(value_of, _ATTENTION.attrs)]
    return call(_ATTENTION, operands, attrs, post, dtype, out, impl)


_ATTENTION: Op = define(
    Op(
        "attention",
        "attention",
        ("q", "k", "v", "mask", "scale", "length"),
        ("causal", "as_written"),
        _attention,
        Cases(
            [
                "attention q=f16:2x6x2x200 k=f16:2x2x301x200 v=f16:2x2x301x24 mask=bool:2x1x1x301",
                "attention q=f32:2x4x70x40 k=f32:2x2x150x40 v=f32:2x2x150x40 length=i64:2 causal=true",
            ],
            _draw_attention,
            "attention",
            values={"length": _lengths},
            integers={"length": lambda arguments: (0, 0, *getattr(arguments["k"], "shape", ()))[-2]},
            scale=_largest_value,
        ),
        {"mask": None, "scale": None, "length": None, "causal": False, "as_written": False},
        roles={"mask": CONDITION, "scale": NUMBER, "length": INDICES},
        ranges=_length_range,
        operations=_operations,
        compiled=("causal", "as_written"),
        implied=("causal", "as_written"),
        by_keywords=_attention_by_keywords,
    )
)


def _rope(args: Arguments) -> Outcome:
    x = args.tensors["x"]
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"rope: x needs an even number of features on its last axis, got shape {x.shape}")
    halves = (*x.shape[:-1], x.shape[-1] // 2)
    for name in ("cos", "sin"):
        if (shape := args.tensors[name].shape)[-1:] != halves[-1:] or broadcast(halves, shape) != halves:
            raise ValueError(
                f"rope: {name} has shape {shape}, but needs half the features of x of shape {x.shape}, and has to "
                f"broadcast to {halves}"
            )
    types = args.float_types(args.promoted(["x"], ["cos", "sin"]))
    return Outcome(x.shape, *types, x, (("interleaved", args.flag("interleaved")),))


def _draw_rope(parts: Draw) -> str:
    features, heads = parts.pick([64, 128]), parts.between(1, min(32, parts.size / 64))
    positions = parts.size // (features * heads) + 1
    x, angles = parts.tensor([heads, positions, features]), parts.tensor([positions, features // 2])
    return f"rope x={x} cos={angles} sin={angles} interleaved={parts.pick(['false', 'false', 'true'])}"


_ROPE = define(
    Op(
        "rope",
        "rope",
        ("x", "cos", "sin"),
        ("interleaved",),
        _rope,
        Cases(
            [f"rope x=f32:3x37x44 cos=f32:37x22 sin=f32:37x22 interleaved={flag}" for flag in ("false", "true")],
            _draw_rope,
            "resizing",
        ),
        {"interleaved": False},
        # Apart, the two features of a pair are stored together.
        in_place=("x",),
        not_in_place=("interleaved",),
        compiled=("interleaved",),
        implied=("interleaved",),
    )
)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    length: Operand = None,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` on (..., heads, positions, features), without storing the scores.

    `k` and `v` may have fewer heads. A bool mask is true where a query attends. `length`, one integer or one for each
    batch, says how many keys are valid. `causal` lines the last query up with the last valid key. A hidden key has no
    effect whatever it holds, and a query with no key gives zeros. `scale` defaults to `features ** -0.5`.
    """
    return call(_ATTENTION, (q, k, v, mask, scale, length), (causal, False), post, dtype, out, impl)


def rope(
    x: Operand,
    cos: Operand,
    sin: Operand,
    *,
    interleaved: bool = False,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """Rotate pairs of features: each of the first half with its like in the second, or with `interleaved` neighbours.

    `cos` and `sin` have half the features, and broadcast to the other axes of `x`.
    """
    return call(_ROPE, (x, cos, sin), (interleaved,), post, dtype, out, impl)
