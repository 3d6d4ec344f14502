"""Attention, and rotary positions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.impls.reference.products import product

Array = np.ndarray
#: The queries whose scores exist at one time.
QUERIES = 64


def _attend(q: Array, k: Array, v: Array, added: Array, scale: Any) -> Array:
    hidden = added == -np.inf
    scores = np.where(hidden, -np.inf, np.einsum("if,jf->ij", q, k) * scale + added)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    weights /= np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True))
    is_finite = np.isfinite(v).all(-1)
    result = product(weights[:, is_finite], v[is_finite])
    for key in np.flatnonzero(~is_finite):
        result += np.where(scores[:, key, None] == -np.inf, 0, weights[:, key, None] * v[key])
    return result


def _as_written(q: Array, k: Array, v: Array, mask: Array, scale: Any) -> Array:
    scores = np.einsum("if,jf->ij", q, k) * scale
    scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return product(weights, v) / weights.sum(-1, keepdims=True)


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    as_written: bool,
    mask: Any = None,
    scale: Any = None,
    length: Any = None,
) -> Array:
    if q.ndim == 2:
        return attention(q[None], k[None], v[None], causal, as_written, mask, scale, length)[0]
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (np.broadcast_to(x, (*batch, *x.shape[-3:])) for x in (q, k, v))
    (heads, queries, features), keys = q.shape[-3:], k.shape[-2]
    lengths = np.broadcast_to(keys if length is None else length.item() if length.size == 1 else length, batch)
    masks = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], keys))
    result = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    for *place, head in np.ndindex(*batch, heads):
        valid, shared = int(lengths[*place]), (*place, head // (heads // k.shape[-3]))
        for first in range(0, queries, QUERIES):
            rows = (*place, head, slice(first, first + QUERIES))
            own = masks[rows][:, :valid]
            added = np.where(own, 0, -np.inf) if own.dtype == bool else own.astype(q.dtype)
            if causal:
                added = np.where(np.tri(len(own), valid, first + valid - queries, bool), added, -np.inf)
            factor = features**-0.5 if scale is None else scale
            attend, given = (_as_written, own) if as_written else (_attend, added)
            result[rows] = attend(q[rows], k[shared][:valid], v[shared][:valid], given, factor)
    return result


def rope(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    half, result = x.shape[-1] // 2, np.empty_like(x)
    a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    result[a], result[b] = x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {"attention": attention, "rope": rope}
