"""Expressions as LLVM vector instructions. numba's own loops would not vectorise these, or use 512 bits."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import BOOL, F16, F32, F64, I32, I64
from dispatch.impls.ir import approximations
from dispatch.impls.ir.expr import Expr, apply, cast, walk
from dispatch.impls.numba.codegen.hooks import WORD, counting, declared, variable
from dispatch.impls.numba.internals import features

BIT, LANE = ir.IntType(1), ir.IntType(32)

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "ratio": "fdiv", "neg": "fneg"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_", "shl": "shl", "select": "select"}
_INTRINSICS = {"abs": "fabs", "mad": "fmuladd"} | {
    name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}


def element_type(dtype: np.dtype, in_memory: bool = False) -> ir.Type:
    """Half types are held as their bits."""
    if dtype in (F32, F64):
        return ir.FloatType() if dtype == F32 else ir.DoubleType()
    return BIT if dtype == BOOL and not in_memory else ir.IntType(8 * dtype.itemsize)


def mangled(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def constant(element: ir.Type, values: Sequence[Any]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def shuffle(builder: ir.IRBuilder, first: ir.Value, lanes: Sequence[int], second: ir.Value = None) -> ir.Value:
    if list(lanes) == list(range(first.type.count)):
        return first
    return builder.shuffle_vector(first, first if second is None else second, constant(LANE, lanes))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A scalar or a short vector, repeated."""
    if value.type == ir.VectorType(BIT, 1) and lanes > 1:
        # LLVM would build the mask by shifting, in a dozen instructions.
        return builder.select(builder.extract_element(value, LANE(0)), *(constant(BIT, [n] * lanes) for n in (1, 0)))
    if not isinstance(value.type, ir.VectorType):
        value = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, LANE(0))
    return shuffle(builder, value, [lane % value.type.count for lane in range(lanes)])


def join(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    """Vectors of one length, end to end."""
    total, level = sum(part.type.count for part in parts), list(parts)
    while len(level) > 1:
        level += level[-1:] * (len(level) % 2)
        both = range(2 * level[0].type.count)
        level = [shuffle(builder, a, both, b) for a, b in zip(level[::2], level[1::2], strict=True)]
    return shuffle(builder, level[0], range(total))


def any_lane(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return declared(builder, f"llvm.vector.reduce.or.{mangled(mask.type)}", BIT, mask)


def _is_expanded(node: Expr) -> bool:
    if node.op in ("widen", "narrow"):
        return not (F16 in (node.dtype, node.args[0].dtype) and features() & {"f16c", "aarch64"})
    return node.op in approximations.EXPANSIONS


def in_step(evaluators: Sequence["Evaluator"], root: Expr) -> list[ir.Value]:
    """Emit an expression for several vectors, an instruction of each in turn, so that their latencies overlap."""
    first = evaluators[0]

    def is_known(node: Expr) -> bool:
        for one in evaluators if node not in first.values else ():
            if (value := one.leaf(one, node)) is not None:
                one.values[node] = value
        return node in first.values or node.op == "rarely"

    for node in walk([root], is_known):
        if node in first.values:
            continue
        if node.op == "rarely":
            values = _rarely(evaluators, *node.args)
        elif _is_expanded(node):
            values = in_step(evaluators, approximations.expand(node))
        else:
            values = [one.compute(node) for one in evaluators]
        for one, value in zip(evaluators, values, strict=True):
            one.values[node] = value
    return [one.values[root] for one in evaluators]


def _rarely(evaluators: Sequence["Evaluator"], condition: Expr, slow: Expr, usual: Expr) -> list[ir.Value]:
    builder, masks, values = evaluators[0].builder, in_step(evaluators, condition), in_step(evaluators, usual)
    cells, known = (
        [variable(builder, value) for value in values],
        [dict(one.values) for one in evaluators],
    )
    # The zeros in the missing lanes of a tail are just what sends a division down the slow path.
    live = [
        mask if one.live is None else builder.and_(mask, one.live) for one, mask in zip(evaluators, masks, strict=True)
    ]
    with builder.if_then(any_lane(builder, reduce(builder.or_, live)), likely=False):
        for mask, other, value, cell in zip(masks, in_step(evaluators, slow), values, cells, strict=True):
            builder.store(builder.select(mask, other, value), cell)
    for one, before in zip(evaluators, known, strict=True):
        one.values = before
    return [builder.load(cell) for cell in cells]


class Evaluator:
    """Emits each node once, `lanes` wide. `leaf` gives the value of a node that is not computed here, or None."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        lanes: int,
        leaf: Callable[["Evaluator", Expr], ir.Value | None] = lambda evaluate, node: None,
    ) -> None:
        self.builder, self.lanes, self.leaf = builder, lanes, leaf
        self.values: dict[Expr, ir.Value] = {}
        #: The mask of the lanes that exist, if perhaps not all do.
        self.live: ir.Value | None = None

    def type_of(self, dtype: np.dtype) -> ir.VectorType:
        return ir.VectorType(element_type(dtype), self.lanes)

    def __call__(self, root: Expr) -> ir.Value:
        return in_step([self], root)[0]

    def of(self, formula: Callable[..., Expr], dtype: np.dtype, *args: ir.Value) -> ir.Value:
        """A formula applied to values that are already emitted."""
        nodes = [Expr("given", (), dtype) for _ in args]
        self.values.update(zip(nodes, args, strict=True))
        return self(formula(*nodes))

    def compute(self, node: Expr) -> ir.Value:
        builder, op, kind = self.builder, node.op, self.type_of(node.dtype)
        if op == "const":
            return constant(kind.element, [node.value if node.is_float else int(node.value)] * self.lanes)
        args, source = [self.values[arg] for arg in node.args], node.args[-1]
        if op in ("widen", "narrow"):
            half = ir.VectorType(ir.HalfType(), self.lanes)
            if op == "widen":
                return builder.fpext(builder.bitcast(args[0], half), kind)
            return builder.bitcast(builder.fptrunc(args[0], half), kind)
        if op in ("keep", "checked"):
            return args[0]
        if op in _LOGIC:
            return getattr(builder, _LOGIC[op])(*args)
        if op == "bitcast":
            return builder.bitcast(args[0], kind)
        if op == "convert":
            return self._convert(args[0], source.dtype, node.dtype)
        return self._on_floats(node, args) if source.is_float else self._on_integers(node, args)

    def _on_floats(self, node: Expr, args: list[ir.Value]) -> ir.Value:
        builder, op = self.builder, node.op
        if op in _COMPARISONS:
            return (builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered)(_COMPARISONS[op], *args)
        if op in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[op])(*args)
        kind = args[0].type
        if op != "libm":
            return declared(builder, f"llvm.{_INTRINSICS[op]}.{mangled(kind)}", kind, *args)
        # One lane at a time, and in float64: the library's float32 functions differ more from system to system.
        cells = [variable(builder, arg) for arg in args]
        with counting(builder, WORD(self.lanes)) as index:
            places = [builder.gep(builder.bitcast(cell, kind.element.as_pointer()), [index]) for cell in cells]
            scalars = [builder.fpext(builder.load(place), ir.DoubleType()) for place in places]
            builder.store(
                builder.fptrunc(declared(builder, node.value, ir.DoubleType(), *scalars), kind.element), places[0]
            )
        return builder.load(cells[0])

    def _on_integers(self, node: Expr, args: list[ir.Value]) -> ir.Value:
        builder, op, dtype = self.builder, node.op, node.args[0].dtype
        signed = dtype.kind == "i"
        zero = constant(args[0].type.element, [0] * self.lanes)
        if op in _COMPARISONS:
            return (builder.icmp_signed if signed else builder.icmp_unsigned)(_COMPARISONS[op], *args)
        if op == "shr":
            return (builder.ashr if signed else builder.lshr)(*args)
        if op in ("neg", "abs"):
            negated = builder.sub(zero, args[0])
            return negated if op == "neg" else builder.select(builder.icmp_signed("<", args[0], zero), negated, args[0])
        if op == "quot":
            if dtype.itemsize == 8:
                return (builder.sdiv if signed else builder.udiv)(*args)
            # No processor divides integer vectors, and a float with more bits than they have truncates exactly.
            wide = F32 if dtype.itemsize < 4 else F64
            return self(cast(apply("div", *(cast(arg, wide) for arg in node.args)), dtype))
        return self._integer_power(*args) if op == "ipow" else getattr(builder, op)(*args)

    def _integer_power(self, base: ir.Value, exponent: ir.Value) -> ir.Value:
        builder = self.builder
        zero, one = (constant(base.type.element, [value] * self.lanes) for value in (0, 1))
        cells = [variable(builder, value) for value in (one, base, exponent)]
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        result, base, exponent = (builder.load(cell) for cell in cells)
        odd = builder.icmp_unsigned("!=", builder.and_(exponent, one), zero)
        exponent = builder.lshr(exponent, one)
        values = (builder.select(odd, builder.mul(result, base), result), builder.mul(base, base), exponent)
        for cell, value in zip(cells, values, strict=True):
            builder.store(value, cell)
        builder.cbranch(any_lane(builder, builder.icmp_unsigned("!=", exponent, zero)), body, after)
        builder.position_at_end(after)
        return builder.load(cells[0])

    def _convert(self, value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        builder, kind = self.builder, self.type_of(target)
        if source.kind == "f" and target.kind == "f":
            return builder.fpext(value, kind) if target == F64 else builder.fptrunc(value, kind)
        if target.kind == "f":
            return builder.sitofp(value, kind) if source.kind == "i" else builder.uitofp(value, kind)
        if source.kind == "f":
            if target.kind == "u" and target.itemsize == 8:
                return builder.fptoui(value, kind)
            whole = I32 if np.can_cast(target, I32) else I64
            return self._convert(builder.fptosi(value, self.type_of(whole)), whole, target)
        width, new_width = value.type.element.width, kind.element.width
        if width >= new_width:
            return value if width == new_width else builder.trunc(value, kind)
        return builder.sext(value, kind) if source.kind == "i" else builder.zext(value, kind)
