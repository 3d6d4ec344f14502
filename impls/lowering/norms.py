"""The norms and softmax.

Fused, one launch folds a row and then stores it while it is still in cache or in registers. Split, one launch folds
pieces of rows, one merges them into a few numbers for each row, and a map applies those.
"""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.problem import Problem
from dispatch.impls.ir.expr import Expr, apply, cast, const, keep, mad
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering import elementwise, moments
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.moments import Moments
from dispatch.impls.lowering.reductions import fold_pieces, rows_avoid_part_blocks
from dispatch.impls.lowering.views import View

_ROW_VALUES = ("row pivot", "row scale", "row rest", "row variance")
_COEFFICIENTS = ("half centre", "gain", "shift")


def _affine(program: OpProgram, y: Expr) -> Expr:
    weight, bias = program.given("weight"), program.given("bias")
    if weight is None:
        return y if bias is None else y + bias
    return y * weight if bias is None else mad(y, weight, bias)


def _gain_and_shift(program: OpProgram, found: Moments, rest: Expr) -> tuple[Expr, Expr]:
    """With weights that are the same along a run, the whole norm is one multiply-add of the deviation."""
    gain, weight, bias = found.inverse_deviation(program.operand("eps")), program.given("weight"), program.given("bias")
    gain = gain if weight is None else gain * weight
    return gain, mad(-rest, gain, const(0, gain.dtype) if bias is None else bias)


@memoised
def _moments_program(signature: Signature, role: str) -> OpProgram:
    """`role` is "whole", or one of the launches of a split: "pieces", "merge", then "apply" or the two
    "coefficients" and "scale"."""
    program = OpProgram(signature)
    op, dtype = program.step.op, program.accumulator
    centred, over_axes = op != "rms_norm", op in ("layer_norm", "rms_norm")
    if role == "merge":
        found = moments.of_partials(program, dtype, lambda: program.given("add"), lambda: program.given("eps"), centred)
        for name, value in zip(_ROW_VALUES, found, strict=True):
            program.store(name, value)
        program.stores_elements = False
        return program
    if role == "coefficients":
        program.slot("gain", dtype, "store")
        found = Moments(*(program.load(name, dtype) for name in _ROW_VALUES))
        high, low = found.origin(program.given("add"))
        gain, shift = _gain_and_shift(program, found, found.rest if low is None else found.rest + low)
        # Halves, whose difference cannot overflow.
        values = (found.unscaled(high * 0.5), gain * (found.scale * 2), shift)
        for name, value in zip(_COEFFICIENTS, values, strict=True):
            program.store(name, value)
        return program
    if role in ("apply", "scale"):
        program.lead_with_result()
    x = program.operand("x")
    if role == "scale":
        centre, gain, shift = (program.load(name, dtype) for name in _COEFFICIENTS)
        return program.finish(mad(mad(x, 0.5, -centre), gain, shift))

    addend = program.given("residual" if over_axes or role == "pieces" else "add")
    if role == "apply":
        found = Moments(*(program.load(name, dtype) for name in _ROW_VALUES))
        deviation = found.deviation(x, addend) if centred else (x if addend is None else x + addend) * found.scale
    else:
        found, deviation = moments.of_elements(program, x, addend, program.given("eps"), centred)
    if role == "pieces":
        moments.store_partials(program, found)
        return program
    if not over_axes:
        return program.finish(mad(deviation, *_gain_and_shift(program, found, found.rest)))
    if (index := dict(program.step.args).get("residual_out")) is not None and addend is not None:
        program.store(index, cast(x + addend, signature.dtypes[index]))
    inverse = found.inverse_deviation(program.operand("eps"))
    y = mad(deviation, inverse, -found.rest * inverse) if centred else deviation * inverse
    return program.finish(_affine(program, y))


@memoised
def _softmax_program(signature: Signature, role: str) -> Program:
    program = OpProgram(signature)
    dtype = program.accumulator
    if role == "apply":
        program.lead_with_result()
    x = program.load("peak", dtype) if role == "merge" else program.operand("x")
    peak = program.load("row peak", dtype) if role == "apply" else program.stage().fold("peak", x)
    term = apply("decay", x - peak)
    term = keep(term) if role == "whole" and program.step.op == "softmax" else term
    if role == "apply":
        total = program.load("row total", dtype)
    else:
        total = program.stage().fold("sum", term * program.load("total", dtype) if role == "merge" else term)
        if role != "pieces":
            total = 1 / total if program.step.op == "softmax" else apply("log", total)
    if role in ("pieces", "merge"):
        for name, value in (("peak", peak), ("total", total)):
            program.store(name if role == "pieces" else f"row {name}", value)
        program.stores_elements = False
        return program
    return program.finish(term * total if program.step.op == "softmax" else x - peak - total)


def _merge(lowered: Lowered, program: Program, shape: Shape, views: Views, reduced: list[int]) -> Views:
    """Launch a program that stores a few values for each row. Their views are broadcast along the reduced axes."""
    rows = tuple([1 if axis in reduced else size for axis, size in enumerate(shape)])
    slots = [program.slots[slot] for slot, _ in program.stores]
    order = views[program.slots[0].name].order
    values: Views = {slot.name: lowered.scratch(rows, slot.dtype, order) for slot in slots}
    lowered.launch(program, shape, views | values, reduced)
    return {name: replace(view, strides=view.strides[:-1]) for name, view in values.items()}


def _own_views(lowered: Lowered, weight_axes: Shape) -> Views:
    rank = lowered.problem.result.ndim
    axes = {"weight": weight_axes, "bias": weight_axes, "add": (0, *weight_axes)}
    return {
        index: lowered.operand(index).placed(axes[name], rank)
        if name in axes
        else lowered.operand(index).broadcast(rank)
        for name, index in lowered.step.args
    }


def _with_pieces(views: Views) -> Views:
    return {name: replace(view, strides=(*view.strides, 0)) for name, view in views.items()}


def over_axes(lowered: Lowered) -> None:
    shape, reduced = lowered.problem.result.shape, lowered.attrs["axis"]
    make = _softmax_program if lowered.step.family == "softmax" else _moments_program
    views = _own_views(lowered, reduced) | step_views(lowered, 1)
    if lowered.target.fuses(shape, reduced, views[0], stores_elements=True):
        lowered.launch(make(lowered.signature, "whole"), shape, views, reduced)
        return
    pieces, partials = fold_pieces(lowered, make(lowered.signature, "pieces"), shape, views, reduced)
    rows = _merge(lowered, make(lowered.signature, "merge"), pieces, _with_pieces(views) | partials, [len(shape)])
    lowered.launch(make(lowered.signature, "apply"), shape, views | rows)


def over_channels(lowered: Lowered) -> None:
    step, x = lowered.step, lowered.problem.operands[0]
    if lowered.problem.operand("mean") is not None:
        elementwise.lower(lowered)
        return
    axis = step.attr("channel_axis")
    members = x.shape[axis] // step.attr("groups") if step.op == "group_norm" else 1
    spatial = [place for place in range(x.ndim) if place != axis and (place or step.op == "batch_norm")]
    views = _own_views(lowered, (axis,)) | step_views(lowered, 1)

    def grouped(shape: Shape) -> Shape:
        return (*shape[:axis], shape[axis] // members, members, *shape[axis + 1 :])

    def by_group(views: Views) -> dict[Hashable, View]:
        return {name: view.split(axis, members) for name, view in views.items()}

    def program(role: str) -> OpProgram:
        return _moments_program(lowered.signature, role)

    if members == 1:
        whole = (x.shape, views, spatial)
    elif any(view.block > 1 and view.axis == axis for view in views.values()):
        whole = None
    else:
        whole = (grouped(x.shape), by_group(views), [axis + 1, *(place + (place > axis) for place in spatial)])
    if whole and lowered.target.fuses(whole[0], whole[2], whole[1][0], stores_elements=True):
        lowered.launch(program("whole"), *whole)
        return

    # Statistics of single channels, so that the edge of a group may fall anywhere in a block or a vector.
    pieces, partials = fold_pieces(lowered, program("pieces"), x.shape, views, spatial)
    weights = by_group({index: views[index] for name, index in step.args if name != "x"})
    merged = by_group(partials) | _with_pieces(weights)
    rows = _merge(lowered, program("merge"), grouped(pieces), merged, [axis + 1, x.ndim + 1])
    if not lowered.target.hoists and x.order[-1] != axis and all(view.block == 1 for view in views.values()):
        # A vector lies within one channel, so its coefficients cost less than a launch for them would.
        lowered.launch(program("apply"), grouped(x.shape), by_group(views) | rows)
        return
    channels = pieces[:-1]
    coefficients: Views = {
        name: lowered.scratch(channels, program("scale").accumulator, x.order) for name in _COEFFICIENTS
    }
    lowered.launch(program("coefficients"), grouped(channels), weights | rows | by_group(coefficients))
    lowered.launch(program("scale"), x.shape, views | coefficients)


def _takes_blocked(problem: Problem, blocked: Sequence[TensorDesc]) -> bool:
    attrs, rank = problem.attrs, problem.operands[0].ndim
    reduced = attrs["axis"] if "axis" in attrs else [axis for axis in range(rank) if axis != attrs["channel_axis"]]
    return all(desc.ndim == rank for desc in blocked) and rows_avoid_part_blocks(blocked, reduced)


_OVER_AXES = Lowering(over_axes, _takes_blocked, has_rows=always)
_OVER_CHANNELS = Lowering(over_channels, _takes_blocked, has_rows=lambda problem: problem.operand("mean") is None)
LOWERINGS = {
    **dict.fromkeys(("layer_norm", "rms_norm", "softmax", "log_softmax"), _OVER_AXES),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm"), _OVER_CHANNELS),
}
