"""Expressions as OpenCL C statements."""

import math
from collections.abc import Callable

import numpy as np

from dispatch.core.dtypes import BOOL, F16, F32, F64
from dispatch.impls.ir import approximations
from dispatch.impls.ir.expr import Expr, apply, walk

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

_ANY = {
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "keep": "{0}",
    "bitcast": "as_{type}({0})",
    "rarely": "{0} ? {1} : {2}",
}
_BUILT_IN = (
    *("sqrt", "rsqrt", "floor", "ceil", "trunc", "rint"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "atan", "tanh", "erf"),
)
_FLOAT = {
    **{name: name + "({0})" for name in _BUILT_IN},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "ratio": "{0} / {1}",
    "neg": "negated({0})",
    "abs": "fabs({0})",
    "mad": "fma({0}, {1}, {2})",
    "fma": "fma({0}, {1}, {2})",
    "copysign": "copysign({0}, {1})",
    "decay": "exp({0})",
    "decay_m1": "expm1({0})",
    "small_log1p": "log1p({0})",
}
# Signed overflow is undefined in C, and has to wrap as in NumPy, so arithmetic goes through an unsigned type.
_INTEGER = {
    "add": "({word}){0} + ({word}){1}",
    "sub": "({word}){0} - ({word}){1}",
    "mul": "({word}){0} * ({word}){1}",
    "neg": "-({word}){0}",
    "abs": "{0} < 0 ? -({word}){0} : ({word}){0}",
    "shl": "({word}){0} << {1}",
    "shr": "{0} >> {1}",
    "not": "~{0}",
    "quot": "{0} / {1}",
    "ipow": "integer_power({0}, {1})",
}


def c_type(dtype: np.dtype) -> str:
    """Half types are held as their bits, and bool as a byte."""
    if dtype in (F32, F64):
        return "float" if dtype == F32 else "double"
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def literal(node: Expr) -> str:
    value, kind = node.value, c_type(node.dtype)
    if not node.is_float:
        return f"(({kind}){int(value) % 2**64:#x}UL)"
    if math.isfinite(value):
        return f"({value.hex()}{'f' if node.dtype == F32 else ''})"
    return f"(({kind}){'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"


class Block:
    """Straight-line code. `leaf` gives the text of a node that is not computed here, or None."""

    def __init__(self, leaf: Callable[["Block", Expr], str | None]) -> None:
        self.leaf = leaf
        self.lines: list[str] = []
        self.names: dict[Expr, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def __call__(self, root: Expr) -> str:
        def is_known(node: Expr) -> bool:
            if node not in self.names and (text := self.leaf(self, node)) is not None:
                self.names[node] = self._declare(node, text)
            return node in self.names

        for node in walk([root], is_known):
            if node not in self.names:
                self.names[node] = self._compute(node)
        return self.names[root]

    def of(self, formula: Callable[..., Expr], dtype: np.dtype, *args: str) -> str:
        """A formula applied to values that already have names."""
        nodes = [Expr("given", (), dtype) for _ in args]
        self.names.update(zip(nodes, args, strict=True))
        return self(formula(*nodes))

    def _declare(self, node: Expr, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {c_type(node.dtype)} {name} = {text};")
        return name

    def _compute(self, node: Expr) -> str:
        op = node.op
        if op == "const":
            return literal(node)
        args, source = [self.names[arg] for arg in node.args], node.args[-1].dtype
        if op == "libm":  # Left as text, so that a select around it calls it only when needed.
            return f"{node.value}({', '.join(args)})"
        if op == "checked":
            self.lines.append(f"if (!{args[1]}) atomic_or(faults + own_fault, {node.value});")
            return args[0]
        if op in ("widen", "narrow") and F16 in (source, node.dtype):
            return self._declare(node, f"{'from' if op == 'widen' else 'to'}_half({args[0]})")
        if op in ("normal_cdf", "fmod", "widen", "narrow"):
            return self(approximations.expand(node))
        if op == "pow":
            return self(
                approximations.with_small_powers(node.args[0], node.args[1], apply("libm", *node.args, value=op))
            )
        if op == "div" and source == F32:
            return self._declare(node, f"divide({args[0]}, {args[1]})")
        if op == "convert":
            narrows = source.kind == "f" and node.dtype.kind in "iu" and node.dtype.itemsize < 4
            return self._declare(node, f"(int){args[0]}" if narrows else args[0])
        form = "!{0}" if op == "not" and source == BOOL else _ANY.get(op) or (_FLOAT if node.is_float else _INTEGER)[op]
        return self._declare(
            node, form.format(*args, type=c_type(node.dtype), word="ulong" if source.itemsize == 8 else "uint")
        )
