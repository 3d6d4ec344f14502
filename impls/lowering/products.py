"""Contractions as folds, which suit a matrix times a vector and take any dtype. And what the matrix tiles share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dispatch.core.desc import Shape
from dispatch.core.dtypes import is_float
from dispatch.core.problem import Problem
from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, cast, const
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import contractions
from dispatch.impls.lowering.contractions import Contraction
from dispatch.impls.lowering.epilogue import OpProgram
from dispatch.impls.lowering.images import Guards
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import Axis, Nest, merged

MATRIX_PRODUCTS = ("matmul", "linear", "einsum")
CONVOLUTIONS = tuple(f"{kind}{count}d" for kind in ("conv", "conv_transpose") for count in (1, 2, 3))
#: The products that a matrix tile adds to one register, before it adds that to the sum so far and starts again. Each
#: addition may lose 2**-24 of the total, and with equal terms they all err the same way: 8,192 in turn lose 1e-4.
TERMS_PER_ACCUMULATOR = 128


class Types(Struct, frozen=True):
    """The types that a product passes through."""

    #: In which its two factors are stored, and multiplied.
    storage: tuple[np.dtype, np.dtype]
    factor: np.dtype
    #: In which the products are summed, and the epilogue starts.
    accumulator: np.dtype
    result: np.dtype


def types_of(problem: Problem) -> Types:
    """The tiles multiply with the ordinary multiply-add, whose factors have the accumulator's type."""
    accumulator = problem.steps[0].accumulator
    return Types((problem.operands[0].dtype, problem.operands[1].dtype), accumulator, accumulator, problem.result.dtype)


class Sides(NamedTuple):
    """The axes of a contraction by their part in a matrix product, each kind from outermost to innermost."""

    #: The second factor stays in place along these.
    rows: list[Axis]
    #: Only the second factor moves along these.
    columns: list[Axis]
    batch: list[Axis]
    #: In the order of the first factor's memory.
    inner: list[Axis]


def sides_of(nest: Nest, first: int) -> Sides:
    """The factors are the slots `first` and the next. Any slots after them are positions, and move with the first."""
    sides = Sides([], [], [], merged(sorted(nest.reduced, key=lambda axis: -abs(axis.strides[first]))))
    for axis in nest.kept:
        if not axis.strides[first + 1]:
            sides.rows.append(axis)
        else:
            (sides.batch if axis.strides[first] or any(axis.strides[first + 2 :]) else sides.columns).append(axis)
    return sides


def is_depthwise(problem: Problem) -> bool:
    step = problem.steps[0]
    return step.family == "conv" and problem.operands[1].shape[:2] == (step.attr("groups"), 1)


def _is_matrix_product(problem: Problem) -> bool:
    """Whether an einsum sums over some axes, each of which both factors have once."""
    factors, rank = contractions.factor_axes(problem), problem.result.ndim
    inner = [
        sorted([(axis, size) for axis, size in zip(axes, desc.shape, strict=True) if axis >= rank])
        for desc, axes in zip(problem.operands, factors, strict=False)
    ]
    return len(inner) == 2 and inner[0] == inner[1] and len(dict(inner[0])) == len(inner[0]) > 0


def unsupported_by_tiles(problem: Problem) -> str | None:
    step = problem.steps[0]
    if not is_float(step.compute):
        return f"it multiplies floats, not {step.compute}"
    if step.op == "einsum" and not _is_matrix_product(problem):
        return "these subscripts are not those of a matrix product"
    if not (problem.operands[0].size and problem.operands[1].size and problem.result.size):
        return "a factor is empty"
    if is_depthwise(problem) and step.attr("groups") > 1:
        return "a depthwise convolution has no matrix product in it"
    return None


def with_bias(program: OpProgram, total: Expr) -> OpProgram:
    bias = program.given("bias")
    return program.finish(total if bias is None else formulas.add(total, bias))


@memoised
def epilogue(signature: Signature) -> Program:
    """From the slot "product" to the result."""
    program = OpProgram(signature)
    program.lead_with_result()
    return with_bias(program, program.load("product", program.accumulator))


@memoised
def partial_epilogue(signature: Signature) -> Program:
    """From the slot "product" to the slot "partial"."""
    program = OpProgram(signature)
    program.slot("partial", program.accumulator, "store")
    program.store("partial", program.load("product", program.accumulator))
    return program


@memoised
def _taps_program(signature: Signature, guards: Guards) -> Program:
    program = OpProgram(signature)
    program.stores_elements = False
    if not signature.hoists:
        # A device reads in two streams sooner than it writes half of each line.
        program.lead_with_result()
    term = guards.read(program, const(0, program.accumulator), program.accumulator)
    return with_bias(program, program.stage().fold("sum", term))


def add_up_taps(lowered: Lowered, sums: Sequence[Contraction]) -> None:
    """The second step of `contractions.by_taps`."""
    for shape, reduced, views, guards in without_empty_sums(lowered, sums):
        lowered.launch(_taps_program(lowered.signature, guards), shape, views, reduced)


@memoised
def _program(signature: Signature, role: str, factors: Shape = (), guards: Guards | None = None) -> Program:
    """`role` is "whole", "pieces", "merge", "empty", or "single" for one term. The first of `factors` leads."""
    program = OpProgram(signature)
    zero = const(0, program.accumulator)
    if role in ("empty", "single"):
        program.lead_with_result()
    else:
        program.stores_elements = False
    if role == "empty":
        return with_bias(program, zero)
    if role == "merge":
        return with_bias(program, program.stage().fold("sum", program.load("partial", program.accumulator)))
    assert guards is not None
    term, *others = [cast(program.raw(index), zero.dtype) if index else guards.read(program, zero) for index in factors]
    term = formulas.multiply(term, *others) if others else term
    total = term if role == "single" else program.stage().fold("sum", term)
    if role == "pieces":
        program.store("partial", total)
        return program
    return with_bias(program, total)


def merge(lowered: Lowered, shape: Shape, views: Views) -> None:
    """Add up the view "partial" along the last axis of `shape`, which the other views lack, and finish."""
    rank = len(shape)
    wider = {name: view.placed(range(len(view.strides)), rank) for name, view in views.items()}
    lowered.launch(_program(lowered.signature, "merge"), shape, wider, (rank - 1,))


def without_empty_sums(lowered: Lowered, spaces: Sequence[Contraction]) -> list[Contraction]:
    """The outputs of the others, such as the gaps of a transposed convolution, get their bias here."""
    for shape, reduced, views, _ in (space for space in spaces if space.is_empty):
        rows = tuple([1 if axis in reduced else size for axis, size in enumerate(shape)])
        lowered.launch(_program(lowered.signature, "empty"), rows, views)
    return [space for space in spaces if not space.is_empty]


def lower(lowered: Lowered) -> None:
    signature, descs = lowered.signature, lowered.descs
    for shape, reduced, views, guards in without_empty_sums(lowered, contractions.of(lowered)):
        # The larger factor is the one to read in order.
        factors = (0,) if len(lowered.step.args) == 1 else (0, 1)
        factors = factors[::-1] if descs[factors[-1]].size > descs[0].size and not guards.axes else factors
        length = math.prod([shape[axis] for axis in reduced])
        if length == 1:
            lowered.launch(_program(signature, "single", factors, guards), shape, views)
        elif length <= 256 or lowered.target.fuses(shape, reduced, views[factors[0]], stores_elements=False):
            lowered.launch(_program(signature, "whole", factors, guards), shape, views, reduced)
        else:
            pieces, partials = fold_pieces(
                lowered, _program(signature, "pieces", factors, guards), shape, views, reduced
            )
            merge(lowered, pieces, views | partials)


LOWERINGS = dict.fromkeys(MATRIX_PRODUCTS, Lowering(lower, has_rows=always))
