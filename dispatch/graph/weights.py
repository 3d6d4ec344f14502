"""Rewrites that change a product's constant weights: taking in a bias or a batch norm, and merging products."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from dispatch.core import dtypes
from dispatch.core.desc import TensorDesc
from dispatch.core.op import OPS
from dispatch.graph.editor import Editor, Rule
from dispatch.graph.nodes import CONSTANT, Node, Ref, can_move

_MATRICES = ("matmul", "linear")
_PRODUCTS = (*_MATRICES, *[name for name, op in OPS.items() if op.family == "conv"])
#: Up to this many elements, a pass over a merged product's results costs less than the launch that merging saves.
SMALL = 1 << 15


def _is_constant(*refs: Ref | None) -> bool:
    return all([ref is None or ref.buffer.kind == CONSTANT for ref in refs])


def _output_axes(product: Node) -> tuple[int, int] | None:
    """The axis of the weights and that of the result along which the outputs lie, if one does."""
    step, weights, rank = product.steps[0], product.operands[1].desc, product.result.desc.ndim
    if product.op in _MATRICES:
        return (int(product.op == "matmul"), rank - 1) if weights.ndim == 2 else None
    is_transposed = "output_padding" in dict(step.attrs)
    return None if is_transposed and step.attr("groups") > 1 else (int(is_transposed), step.attr("channel_axis"))


def _again(editor: Editor, node: Node, product: Node, weights: Ref, bias: Ref | None) -> bool:
    names, attrs = [*product.names, *node.names], dict(product.steps[0].attrs)
    return editor.replace(node, names, product.op, product.operands[0], weights, bias, **attrs)


def bias(editor: Editor, node: Node) -> bool:
    for x, vector in (node.operands, node.operands[::-1])[: 2 if node.op == "add" else 1]:
        if vector.buffer.kind != CONSTANT or not vector.desc.shape or vector.desc.dtype != x.desc.dtype:
            continue
        product = editor.only_source(x, node, *_PRODUCTS)
        if not product or product.operand("bias") or product.asked_dtype or x.desc.shape != node.result.desc.shape:
            continue
        if (axes := _output_axes(product)) is None or vector.desc.blocking:
            continue
        if node.op == "add":
            strides = vector.desc.strides_over(x.desc.shape)
            fits = strides[axes[1]] and vector.desc.size == x.desc.shape[axes[1]]
            vector = Ref(
                vector.buffer,
                vector.desc.viewed((vector.desc.size,), (strides[axes[1]],)),
                vector.offset,
            )
        else:
            fits = node.steps[0].attr("channel_axis") == axes[1]
        if fits:
            return _again(editor, node, product, product.operands[1], vector)
    return False


def _is_finite(editor: Editor, like: Node, ref: Ref) -> bool:
    editor.folder.fill(ref.buffer)
    return all([math.isfinite(editor.number_of(editor.call(like, op, ref)) or 0) for op in ("min", "max")])


def batch_norm(editor: Editor, node: Node) -> bool:
    """Not in half types, where rounding the weights again would double their error."""
    product, dtype = editor.only_source(node["x"], node, *_PRODUCTS), node.steps[0].dtype
    if not product or not node.operand("mean") or dtype not in (dtypes.F32, dtypes.F64) or product.asked_dtype:
        return False
    weights, axes, offset = product.operands[1], _output_axes(product), product.operand("bias")
    if not _is_constant(*node.operands[1:], *product.operands[1:]) or weights.desc.dtype != dtype:
        return False
    if axes is None or axes[1] != node.steps[0].attr("channel_axis") or weights.desc.blocking or not weights.desc.size:
        return False
    count = weights.desc.shape[axes[0]]
    if offset is not None and (offset.desc.shape, offset.desc.dtype) != ((count,), dtype):
        return False
    given: dict[str, Any] = {name: node.operand(name) for name in ("var", "weight")} | {
        "eps": editor.number_of(node["eps"])
    }
    zeros = editor.call(node, "zeros", count, dtype)
    scaled = editor.call(node, "batch_norm", weights, zeros, **given, channel_axis=axes[0])
    row = editor.call(
        node, "batch_norm", (offset or zeros).over((1, count)), node["mean"], bias=node.operand("bias"), **given
    )
    shift = Ref(row.buffer, row.desc.viewed((count,), row.desc.strides[1:]))
    is_safe = _is_constant(scaled, shift) and _is_finite(editor, node, scaled) and _is_finite(editor, node, shift)
    return is_safe and _again(editor, node, product, scaled, shift)


RULES: dict[str, list[Rule]] = {"add": [bias], "bias_add": [bias], "batch_norm": [batch_norm]}


def sharing_a_factor(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The products of one tensor with constant matrices, by the first of them."""
    products = [node for node in nodes if node.op in _MATRICES]
    factors = Counter([node.operands[0] for node in products])
    if not (products := [node for node in products if factors[node.operands[0]] > 1]):
        return {}
    finished = {ref.buffer for node in nodes if node.is_elementwise for ref in node.operands if ref.buffer.readers == 1}
    groups: dict[Hashable, list[Node]] = {}
    for node in products:
        if node.is_plain and _is_constant(*node.operands[1:]) and not node.asked_dtype:
            (x, weights, *offset), result = node.operands, node.result
            # A large product is better off with its own epilogue.
            is_free = result.buffer.is_private and (result.buffer not in finished or result.desc.size <= SMALL)
            # Joining weights that are broadcast would take more memory than they do.
            is_usual = all([ref.desc.size <= ref.buffer.desc.size for ref in node.operands[1:]])
            is_usual = (
                is_usual and weights.desc.ndim == 2 and result.desc is result.buffer.desc and result.desc.size > 0
            )
            if is_free and is_usual and all([ref.desc.shape == result.desc.shape[-1:] for ref in offset]):
                types = tuple([ref.desc.dtype for ref in (*node.operands, result)])
                groups.setdefault((node.op, x, types, node.origin, x.buffer.is_mutable and node.epoch), []).append(node)
    return {group[0]: group for group in groups.values() if len(group) > 1}


@lru_cache(maxsize=256)
def _with_gaps(desc: TensorDesc) -> TensorDesc:
    """As a slice of a tensor with longer rows."""
    wider = desc.like((*desc.shape[:-1], desc.shape[-1] + 1), desc.dtype, desc.device)
    return wider.viewed(desc.shape, wider.strides)


def merge(editor: Editor, group: Sequence[Node]) -> None:
    """Add one product with all their weights side by side, of which each one's result is a slice."""
    first = group[0]

    def is_free(node: Node) -> bool:
        return can_move(node.result.buffer, Ref(node.result.buffer, _with_gaps(node.result.desc)), editor.views)

    group = [*filter(is_free, group)]
    if len(group) < 2:
        return

    def side_by_side(index: int, axis: int) -> Ref:
        parts = [node.operands[index] for node in group]
        return editor.folder.remembered(axis, parts, lambda: editor.call(first, "concatenate", parts, axis=axis))

    weights, *offset = (side_by_side(n, int(n == 1 and first.op == "matmul")) for n in range(1, len(first.operands)))
    whole, start = editor.call(first, first.op, first.operands[0], weights, *offset), 0
    editor.nodes[-1].names = tuple([name for node in group for name in node.names])
    for node in group:
        part = whole.desc.viewed(node.result.desc.shape, whole.desc.strides)
        if editor.move(node.result.buffer, Ref(whole.buffer, part, start)):
            editor.dropped.add(node)
        start += node.result.desc.shape[-1]
