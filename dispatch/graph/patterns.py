"""Recognising gelu, the norms, softmax and attention where a function writes them out in small ops.

Terms are never cancelled or merged, as that could hide a NaN.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dispatch.core import dtypes
from dispatch.core.desc import Shape
from dispatch.graph.editor import Editor, Rule
from dispatch.graph.nodes import Node, Ref

#: The longest formula has about this many levels of ops.
DEPTH = 6


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Ref, ...] = ()
    divisors: tuple[Ref, ...] = ()

    def times(self, other: "Term") -> "Term":
        return Term(self[0] * other[0], self.factors + other.factors, self.divisors + other.divisors)


def _terms(editor: Editor, node: Node, sums: bool, depth: int = DEPTH) -> list[Term]:
    """The node as a sum of products, multiplied out through the values that nothing else needs."""

    def of(ref: Ref) -> list[Term]:
        if (number := editor.number_of(ref)) is not None:
            return [Term(number)]
        inner = editor.only_source(ref, node, "multiply", "divide", "reciprocal", *("add", "square", "pow") * sums)
        found = _terms(editor, inner, sums, depth - 1) if inner and depth else []
        return found if 0 < len(found) <= 2 else [Term(1, (ref,))]

    first, *rest = node.operands
    if node.op == "add":
        return of(first) + of(rest[0])
    if node.op == "multiply":
        return [a.times(b) for a in of(first) for b in of(rest[0])]
    if node.op in ("square", "pow"):
        power = editor.number_of(rest[0]) if rest else 2
        return [Term(1, (first,) * int(power))] if power in (2, 3) else []
    below = editor.number_of(node.operands[-1])
    inverse = Term(1 / below) if below else Term(1, (), (node.operands[-1],))
    return [term.times(inverse) for term in (of(first) if rest else [Term(1)])]


def _is_sum(terms: Sequence[Term], wanted: Sequence[tuple[float, Sequence[Ref]]], like: Node) -> bool:
    """Constants are often written with six or seven digits, which is about what float32 keeps."""
    tolerance = 1e-14 if like.steps[0].compute == dtypes.F64 else 4e-6
    return len(terms) == len(wanted) and all(
        not term.divisors
        and math.isclose(term.coefficient, coefficient, rel_tol=tolerance)
        and sorted(map(hash, term.factors)) == sorted(map(hash, factors))
        and set(term.factors) == set(factors)
        for term, (coefficient, factors) in zip(sorted(terms, key=lambda own: len(own.factors)), wanted, strict=True)
    )


def _keeps(node: Node, x: Ref) -> bool:
    """Whether the node's result has the shape and the type of `x`."""
    step = node.steps[0]
    return node.result.desc.shape == x.desc.shape and step.dtype == step.compute == x.desc.dtype


def gelu(editor: Editor, node: Node) -> bool:
    if editor.ops.isdisjoint(("erf", "tanh")):
        return False
    terms = sorted(_terms(editor, node, sums=True), key=lambda term: len(term.factors))
    if [len(term.factors) for term in terms] != [1, 2]:
        return False
    (x,), curve = terms[0].factors, terms[1].factors[terms[1].factors[0] == terms[0].factors[0]]
    outer = editor.only_source(curve, node, "erf", "tanh")
    inner = outer and editor.only_source(outer.operands[0], node, "multiply", "divide", "add")
    if not (outer and inner and _keeps(node, x) and _is_sum(terms, [(0.5, [x]), (0.5, [x, curve])], node)):
        return False
    slope = math.sqrt(2 / math.pi)
    wanted = [(math.sqrt(0.5), [x])] if outer.op == "erf" else [(slope, [x]), (slope * 0.044715, [x] * 3)]
    form = "none" if outer.op == "erf" else "tanh"
    return _is_sum(_terms(editor, inner, sums=True), wanted, node) and editor.replace(
        node, ["gelu"], "gelu", x, approximate=form
    )


def _reduction(editor: Editor, ref: Ref, *ops: str) -> tuple[Node, Shape] | None:
    """The reduction that made the tensor, and its axes, if each value lines up with the elements that it came from."""
    node = editor.source(ref.buffer.whole, *ops)
    if node is None or ref.offset or node.steps[0].dtype != node["x"].desc.dtype:
        return None
    step, shape = node.steps[0], node["x"].desc.shape
    axes, own = step.attr("axis"), ref.buffer.desc
    wanted, strides = [1 if n in axes else size for n, size in enumerate(shape)], iter(own.strides_over(own.shape))
    along = [next(strides) if n not in axes or step.attr("keepdims") else 0 for n in range(len(shape))]
    is_whole = ref.desc.ndim <= len(shape) and [*(1,) * len(shape), *ref.desc.shape][-len(shape) :] == wanted
    is_usual = axes and not dict(step.attrs).get("ddof") and math.prod(shape)
    return (node, axes) if is_whole and is_usual and [*ref.desc.strides_over(shape)] == along else None


def _less_its(editor: Editor, ref: Ref, op: str) -> tuple[Ref, Shape] | None:
    """For `x - op(x)`: `x`, and the axes."""
    node = editor.source(ref, "subtract")
    found = node and _reduction(editor, node["b"], op)
    return (node["a"], found[1]) if node and found and found[0]["x"].is_same(node["a"]) else None


def _under_the_root(editor: Editor, ref: Ref, like: Node, power: float) -> tuple[Ref, float] | None:
    """For `(variance + eps) ** power`: the two."""
    root = editor.only_source(ref, like, "sqrt" if power > 0 else "rsqrt", "pow")
    if root is None or (root.op == "pow" and editor.number_of(root["b"]) != power):
        return None
    if (total := editor.only_source(root.operands[0], like, "add")) is None:
        return root.operands[0], 0.0
    for variance, other in (total.operands, total.operands[::-1]):
        if (eps := editor.number_of(other)) is not None and 0 <= eps < math.inf:
            return variance, eps
    return None


def _squared(editor: Editor, ref: Ref) -> Ref | None:
    node = editor.source(ref, "square", "multiply", "pow")
    if node is None or not _keeps(node, first := node.operands[0]):
        return None
    return (
        first
        if node.op == "square" or (editor.number_of(node["b"]) == 2 if node.op == "pow" else node["b"] == first)
        else None
    )


def _normalised(editor: Editor, factors: Sequence[Ref], variance: Ref) -> tuple[str, Ref, Ref, Shape] | None:
    """The norm that dividing a factor by the root of `variance` is: its op, that factor, its operand and its axes."""
    if (found := _reduction(editor, variance, "mean", "var")) is None:
        return None
    node, axes = found
    for factor in factors:
        x, own = _less_its(editor, factor, "mean") or (factor, ())
        if node.op == "var" and own == axes and node["x"].is_same(x):
            return "layer_norm", factor, x, axes
        if node.op == "mean" and _squared(editor, node["x"]) == factor:
            return ("layer_norm", factor, x, axes) if own == axes else ("rms_norm", factor, factor, axes)
    return None


def norm(editor: Editor, node: Node) -> bool:
    if editor.ops.isdisjoint(("mean", "var")):
        return False
    ((coefficient, factors, divisors),) = _terms(editor, node, sums=False)
    roots = [(ref, 0.5) for ref in divisors] or [(ref, -0.5) for ref in factors]
    for root, power in roots if coefficient == 1 and len(divisors) < 2 else ():
        under = _under_the_root(editor, root, node, power)
        if under and (found := _normalised(editor, factors, under[0])) and _keeps(node, found[2]):
            op, factor, x, axes = found
            others = [*factors]
            for used in (factor, root)[: 1 if divisors else 2]:
                others.remove(used)
            if not others:
                return editor.replace(node, [op], op, x, axis=axes, eps=under[1])
            if len(others) == 1:
                return editor.replace(
                    node, node.names, "multiply", editor.call(node, op, x, axis=axes, eps=under[1]), *others
                )
    return False


def softmax(editor: Editor, node: Node) -> bool:
    weights, total = editor.source(node["a"], "exp"), _reduction(editor, node["b"], "sum")
    if not (weights and total and total[0]["x"].is_same(node["a"])):
        return False
    x, axes = _less_its(editor, weights["x"], "max") or (node["a"], ())
    return axes == total[1] and _keeps(node, x) and editor.replace(node, ["softmax"], "softmax", x, axis=axes)


def _transposed(ref: Ref) -> Ref:
    shape, strides = ((*own[:-2], own[-1], own[-2]) for own in (ref.desc.shape, ref.desc.strides))
    return Ref(ref.buffer, ref.desc.viewed(shape, strides), ref.offset)


def _unmasked(editor: Editor, scores: Ref, like: Node) -> list[tuple[Ref, Ref | None]]:
    """The ways to read the scores as earlier ones and a mask."""
    if (node := editor.only_source(scores, like, "add", "where")) is None:
        return [(scores, None)]
    if node.op == "add":
        pairs = (node.operands, node.operands[::-1])
        return [(own, mask) for own, mask in pairs if dtypes.is_float(mask.desc.dtype) and mask.desc.shape]
    is_mask = node["cond"].desc.dtype == dtypes.BOOL and node["cond"].desc.shape
    if is_mask and editor.number_of(node["a"]) == -math.inf:
        return [(node["b"], editor.call(like, "logical_not", node["cond"]))]
    return [(node["a"], node["cond"])] if is_mask and editor.number_of(node["b"]) == -math.inf else []


def attention(editor: Editor, node: Node) -> bool:
    weights, v, shape = editor.only_source(node["a"], node, "softmax"), node["b"], node["a"].desc.shape
    if not weights or node.operand("bias") or weights.steps[0].attr("axis") != (len(shape) - 1,) or 0 in shape:
        return False
    for scores, mask in _unmasked(editor, weights["x"], node):
        scale = 1.0
        if scaling := editor.only_source(scores, node, "multiply", "divide"):
            ((scale, factors, divisors),) = _terms(editor, scaling, sums=False)
            scores = factors[0] if len(factors) == 1 and not divisors and 1e-10 < abs(scale) < 1e10 else scores
        product = editor.only_source(scores, node, "matmul")
        if not product or scores.desc.shape != shape or (product.operand("bias") and (mask or scaling)):
            continue
        q, k, mask = product["a"], product["b"], mask or product.operand("bias")
        descs = [ref.desc for ref in (q, k, v)]
        if min([desc.ndim for desc in descs]) < 2 or any([d.blocking or d.dtype != node.steps[0].dtype for d in descs]):
            continue
        if node.result.desc.shape[:-2] != shape[:-2] or not q.desc.shape[-1] or (mask and not mask.desc.shape):
            continue
        if mask is None or mask.desc.dtype == dtypes.BOOL or dtypes.is_float(mask.desc.dtype):
            q, k, v = (ref.over((*shape[:-2], *ref.desc.shape[-2:])) for ref in (q, _transposed(k), v))
            options = {"q": q, "k": k, "v": v, "mask": mask, "scale": scale, "as_written": True}
            return editor.replace(node, ["attention"], "attention", **options)
    return False


def residual(editor: Editor, node: Node) -> bool:
    """A norm of a sum that is needed again stores that sum, unless an earlier kernel can."""
    x = node["x"]
    total = editor.source(x, "add")
    if not total or node.operand("residual") or x.buffer in editor.read or not total.origin.agrees(node.origin):
        return False
    if (x.buffer.readers == 1 and not x.buffer.is_returned) or x.desc is not x.buffer.desc or node.asked_dtype:
        return False
    if not all(
        [_keeps(total, ref) and not (ref.buffer.is_private and ref.buffer.readers == 1) for ref in total.operands]
    ):
        return False
    if [ref.buffer for ref in node.operands].count(x.buffer) > 1:
        return False
    editor.dropped.add(total)
    options: dict[str, Any] = {name: node.operand(name) for name in ("weight", "bias", "eps") if node.operand(name)}
    if (eps := editor.number_of(node["eps"])) is not None:
        options["eps"] = eps
    options |= {"axis": node.steps[0].attr("axis"), "residual": total["b"], "residual_out": x}
    return editor.replace(node, [*total.names, *node.names], node.op, total["a"], **options)


RULES: dict[str, list[Rule]] = {
    "multiply": [gelu, norm],
    "divide": [gelu, norm, softmax],
    "add": [gelu],
    "matmul": [attention],
    "layer_norm": [residual],
    "rms_norm": [residual],
}
