"""Running sums and selections: one launch over whole rows, or for few long ones a first launch over their pieces."""

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape
from dispatch.core.dtypes import I32, I64, U32, U64
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, bits, cast, const, select
from dispatch.impls.ir.program import NO_POSITION, Program
from dispatch.impls.lowering.elementwise import moved
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.movement import flattened
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import View, constant_view, nests, offset_dtype, position_view

#: A piece of a selection has at least this many times k elements, so that few of them are left for the merge.
LEAST_PIECE = 32


@memoised
def _scan_program(signature: Signature, role: str) -> Program:
    """`role` is "whole", or in turn "totals" of pieces, their "starts", and the "pieces" themselves."""
    program = OpProgram(signature)
    dtype = program.accumulator
    if role == "starts":
        program.slot("start", dtype, "store")
        program.store("start", program.scan(program.load_if("total before", dtype, program.index("piece", I32) > 0)))
        return program
    x = program.operand("x")
    if role == "totals":
        program.stores_elements = False
        program.store("total", program.stage().fold("sum", x))
        return program
    return program.finish(program.scan(x) if role == "whole" else program.scan(x) + program.load("start", dtype))


def cumsum(lowered: Lowered) -> None:
    shape, axis, signature = lowered.problem.result.shape, lowered.attrs["axis"], lowered.signature
    views = step_views(lowered, 1) | {0: flattened(lowered) if axis is None else lowered.operand(0)}
    reduced, rank = (axis or 0,), len(shape)
    nest = nests(shape, reduced, [views[0]])[0]
    if lowered.target.walks_whole(nest) or (piece := lowered.target.piece_length(nest)) >= nest.length:
        lowered.launch(_scan_program(signature, "whole"), shape, views, reduced)
        return
    pieces, partials = fold_pieces(lowered, _scan_program(signature, "totals"), shape, views, reduced)
    start = lowered.scratch(pieces, lowered.step.accumulator, partials["total"].order)
    own: Views = {
        "start": start,
        "total before": partials["total"].starting_at(rank, -1),
        "piece": position_view(rank, rank + 1),
    }
    lowered.launch(_scan_program(signature, "starts"), pieces, own, (rank,))
    lowered.launch(_scan_program(signature, "pieces"), shape, views | {"start": start}, reduced, piece)


def _key(program: OpProgram, value: Expr) -> Expr:
    """A signed integer that is larger for a better value. It is the same for both zeros, and for every NaN."""
    x = cast(value, program.accumulator)
    if x.is_float:
        word = bits(x)
        top, infinity = np.iinfo(word.dtype).max, int(np.array(np.inf, x.dtype).view(word.dtype))
        size = word & top
        key = select(size > infinity, top, select(word < 0, -size, size))
    else:
        key = bits(x) ^ const(np.iinfo(bits(x).dtype).min, bits(x).dtype) if x.dtype in (U32, U64) else x
        key = cast(key, I64 if x.dtype.itemsize == 8 else I32)
    return key if program.step.attr("largest") else ~key


@memoised
def _select_program(signature: Signature, merges: bool, dtype: np.dtype) -> Program:
    """A merge selects among the positions that the pieces left. `dtype` is that of offsets."""
    program = OpProgram(signature)
    if merges:
        position = program.load("candidates", I32)
        exists, offset = position.ne(NO_POSITION), cast(position, dtype) * program.index("stride", dtype)
        key = _key(program, program.gather("row", signature.dtypes[0], offset, exists))
        key = select(exists, key, np.iinfo(key.dtype).min)
    else:
        key, position = _key(program, program.raw(0)), program.index("position", I32)
    program.top("order", key, position)
    return program


@memoised
def _results_program(signature: Signature, dtype: np.dtype) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    position, indices = program.load("order", I32), dict(program.step.args)["indices"]
    program.store("indices", cast(position, signature.dtypes[indices]))
    return moved(
        program, program.gather("row", signature.dtypes[0], cast(position, dtype) * program.index("stride", dtype))
    )


def topk(lowered: Lowered) -> None:
    x, k, axis, source = lowered.descs[0], lowered.attrs["k"], lowered.attrs["axis"], lowered.operand(0)
    rank, length, dtype = x.ndim, x.shape[axis], offset_dtype(x)
    views: Views = {
        0: source,
        "row": source.pinned(axis),
        "stride": constant_view(source.strides[axis], rank),
        "position": position_view(axis, rank),
        "k": constant_view(k, rank),
    }

    def positions(count: int) -> tuple[Shape, View]:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return shape, lowered.scratch(shape, I32, [*(n for n in source.order if n != axis), axis])

    nest, shape = nests(x.shape, (axis,), [source])[0], x.shape
    piece = (
        length if lowered.target.walks_whole(nest) else max(lowered.target.piece_length(nest), LEAST_PIECE * k, 1024)
    )
    if merges := piece < length:
        shape, candidates = positions(-(-length // piece) * k)
        views["order"] = replace(candidates, strides=(*candidates.pinned(axis).strides, k))
        lowered.launch(_select_program(lowered.signature, False, dtype), x.shape, views, (axis,), piece)
        views["candidates"] = candidates
    order = positions(k)[1]
    lowered.launch(
        _select_program(lowered.signature, merges, dtype), shape, views | {"order": order.pinned(axis)}, (axis,)
    )
    views |= step_views(lowered, 1) | {"order": order, "indices": lowered.operand(dict(lowered.step.args)["indices"])}
    lowered.launch(_results_program(lowered.signature, dtype), lowered.problem.result.shape, views)


def _too_long(problem: Problem) -> str | None:
    is_long = problem.operands[0].shape[problem.attrs["axis"]] >= NO_POSITION
    return "the kernels have 32-bit positions, and a row has 2**31 - 1 elements or more" if is_long else None


LOWERINGS = {"cumsum": Lowering(cumsum, has_rows=always), "topk": Lowering(topk, has_rows=always, declines=_too_long)}
