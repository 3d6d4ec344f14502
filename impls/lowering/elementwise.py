"""Elementwise ops, reorders and casts: one map."""

import numpy as np
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc, dense_strides
from dispatch.core.dtypes import I32, I64
from dispatch.impls.ir.expr import Expr, cast, const
from dispatch.impls.ir.formulas import FORMULAS
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Launches, Lowered, Lowering, Packing, Signature, always, memoised
from dispatch.impls.lowering.views import View, position_view, view_of


def moved(program: OpProgram, value: Expr) -> Program:
    """Finish an op that only moves `value`, and perhaps converts it."""
    return program.finish(cast(cast(value, program.step.dtype), program.accumulator))


@memoised
def copy_program(signature: Signature, source: int) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    return moved(program, program.raw(source))


@memoised
def _program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    return program.finish(program.apply_step([]))


def lower(lowered: Lowered) -> None:
    lowered.launch(_program(lowered.signature), lowered.problem.result.shape, step_views(lowered, 0))


def reorder(lowered: Lowered) -> None:
    views = step_views(lowered, 1) | {0: lowered.operand(0).broadcast(lowered.problem.result.ndim)}
    lowered.launch(copy_program(lowered.signature, 0), lowered.problem.result.shape, views)


@memoised
def _plain_copy_program(source: np.dtype, target: np.dtype) -> Program:
    program = Program()
    program.slot("target", target, "store")
    program.store("target", cast(program.load("source", source), target))
    return program


def copy(launches: Launches, shape: Shape, source: View, given: np.dtype, target: View, wanted: np.dtype) -> None:
    launches.launch(_plain_copy_program(given, wanted), shape, {"source": source, "target": target})


def _pack_in_order(launches: Launches, source: View, start: View, packing: Packing) -> None:
    desc = packing.source
    target = replace(start, strides=dense_strides(desc.shape, packing.options))
    copy(launches, desc.shape, source, desc.dtype, target, packing.dtype)


def packed_in_order(lowered: Lowered, index: int, dtype: np.dtype, order: Shape) -> View:
    """A dense copy of an operand, with its axes in `order` from outermost to innermost."""
    desc = lowered.descs[index]
    start = lowered.packed(index, Packing(_pack_in_order, desc, dtype, desc.size, order))
    return replace(
        start, strides=view_of(0, TensorDesc.of(desc.shape, dtype, dense_strides(desc.shape, order))).strides
    )


@memoised
def _zero_program(itemsize: int) -> Program:
    program = Program()
    program.store("lanes", const(0, np.dtype(f"u{itemsize}")))
    return program


def zero(launches: Launches, shape: Shape, target: View, dtype: np.dtype) -> None:
    launches.launch(_zero_program(dtype.itemsize), shape, {"lanes": target})


def zero_pad_lanes(lowered: Lowered, index: int) -> None:
    desc = lowered.descs[index]
    if used := desc.shape[desc.channel_axis] % desc.block:
        raw, axis = desc.padded(), desc.channel_axis
        lanes = view_of(index, raw).starting_at(axis, raw.shape[axis] - 1).starting_at(axis + 1, used)
        zero(lowered, (*raw.shape[:axis], 1, desc.block - used, *raw.shape[axis + 2 :]), lanes, desc.dtype)


@memoised
def _arange_program(signature: Signature, dtype: np.dtype) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    position = cast(program.index("position", dtype), program.accumulator)
    return program.finish(program.operand("start") + position * program.operand("step"))


def arange(lowered: Lowered) -> None:
    shape = lowered.problem.result.shape
    program = _arange_program(lowered.signature, I32 if shape[0] < 2**31 else I64)
    lowered.launch(program, shape, step_views(lowered, 0) | {"position": position_view(0, 1)})


LOWERINGS = {
    **dict.fromkeys(FORMULAS, Lowering(lower, always)),
    **dict.fromkeys(("reorder", "broadcast_to", "full"), Lowering(reorder, always)),
    "arange": Lowering(arange),
}
