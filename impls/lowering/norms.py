"""The norms and softmax.

Fused, one launch folds a row and then sweeps it while it is still in cache or in registers. Split, one launch folds
pieces of rows, one merges them into a few numbers for each row, and a map applies those.
"""

from collections.abc import Hashable

from dispatch.core.desc import Shape
from dispatch.impls.expr import Expr, apply, cast, const, keep, mad
from dispatch.impls.lowering import elementwise, moments
from dispatch.impls.lowering.chain import Builder, memoised, step_views
from dispatch.impls.lowering.moments import Moments
from dispatch.impls.lowering.plan import Plan, Signature, Views
from dispatch.impls.lowering.reductions import fold_pieces
from dispatch.impls.lowering.views import View, nests
from dispatch.impls.program import Program

_ROW_VALUES = ("row pivot", "row scale", "row rest", "row variance")
_COEFFICIENTS = ("half centre", "gain", "shift")


def _affine(program: Builder, y: Expr) -> Expr:
    weight, bias = program.given("weight"), program.given("bias")
    if weight is None:
        return y if bias is None else y + bias
    return y * weight if bias is None else mad(y, weight, bias)


def _gain_and_shift(program: Builder, found: Moments, rest: Expr) -> tuple[Expr, Expr]:
    """With weights that are the same along a run, the whole norm is one multiply-add of the deviation."""
    gain, weight, bias = found.inverse_deviation(program.operand("eps")), program.given("weight"), program.given("bias")
    gain = gain if weight is None else gain * weight
    return gain, mad(-rest, gain, const(0, gain.dtype) if bias is None else bias)


@memoised
def _moments_program(signature: Signature, role: str) -> Builder:
    """`role` is "whole", or one of the launches of a split: "pieces", "merge", then "apply" or the two
    "coefficients" and "scale"."""
    program = Builder(signature)
    op, dtype = program.step.op, program.working
    centred, over_axes = op != "rms_norm", op in ("layer_norm", "rms_norm")
    if role == "merge":
        found = moments.of_partials(program, dtype, lambda: program.given("add"), lambda: program.given("eps"), centred)
        for name, value in zip(_ROW_VALUES, found, strict=True):
            program.store(name, value)
        program.sweeps = False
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
    program = Builder(signature)
    dtype = program.working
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
        program.sweeps = False
        return program
    return program.finish(term * total if program.step.op == "softmax" else x - peak - total)


def _merge(plan: Plan, program: Program, shape: Shape, views: Views, reduced: list[int]) -> Views:
    """Launch a program that stores a few values for each row. Their views are broadcast along the reduced axes."""
    rows = tuple([1 if axis in reduced else size for axis, size in enumerate(shape)])
    slots = [program.slots[slot] for slot, _ in program.stores]
    order = views[program.slots[0].name].order
    values: Views = {slot.name: plan.scratch(rows, slot.dtype, order) for slot in slots}
    plan.launch(program, shape, views | values, reduced)
    return {name: view._replace(strides=view.strides[:-1]) for name, view in values.items()}


def _own_views(plan: Plan, weight_axes: Shape) -> Views:
    rank = plan.problem.result.ndim
    axes = {"weight": weight_axes, "bias": weight_axes, "add": (0, *weight_axes)}
    return {
        index: plan.operand(index).placed(axes[name], rank) if name in axes else plan.operand(index).broadcast(rank)
        for name, index in plan.step.args
    }


def _with_pieces(views: Views) -> Views:
    return {name: view._replace(strides=(*view.strides, 0)) for name, view in views.items()}


def over_axes(plan: Plan) -> None:
    shape, reduced = plan.problem.result.shape, plan.step.attr("axis")
    make = _softmax_program if plan.step.family == "softmax" else _moments_program
    views = _own_views(plan, reduced) | step_views(plan, 1)
    if plan.target.fuses(nests(shape, reduced, [views[0]])[0], sweeps=True):
        plan.launch(make(plan.signature, "whole"), shape, views, reduced)
        return
    pieces, partials = fold_pieces(plan, make(plan.signature, "pieces"), shape, views, reduced)
    rows = _merge(plan, make(plan.signature, "merge"), pieces, _with_pieces(views) | partials, [len(shape)])
    plan.launch(make(plan.signature, "apply"), shape, views | rows)


def over_channels(plan: Plan) -> None:
    step, x = plan.step, plan.problem.operands[0]
    if plan.problem.operand("mean") is not None:
        elementwise.lower(plan)
        return
    axis = step.attr("channel_axis")
    members = x.shape[axis] // step.attr("groups") if step.op == "group_norm" else 1
    spatial = [place for place in range(x.ndim) if place != axis and (place or step.op == "batch_norm")]
    views = _own_views(plan, (axis,)) | step_views(plan, 1)

    def grouped(shape: Shape) -> Shape:
        return (*shape[:axis], shape[axis] // members, members, *shape[axis + 1 :])

    def by_group(views: Views) -> dict[Hashable, View]:
        return {name: view.split(axis, members) for name, view in views.items()}

    def program(role: str) -> Builder:
        return _moments_program(plan.signature, role)

    if members == 1:
        whole = (x.shape, views, spatial)
    elif any(view.block > 1 and view.axis == axis for view in views.values()):
        whole = None
    else:
        whole = (grouped(x.shape), by_group(views), [axis + 1, *(place + (place > axis) for place in spatial)])
    if whole and plan.target.fuses(nests(whole[0], whole[2], [whole[1][0]])[0], sweeps=True):
        plan.launch(program("whole"), *whole)
        return

    # Statistics of single channels, so that the edge of a group may fall anywhere in a block or a vector.
    pieces, partials = fold_pieces(plan, program("pieces"), x.shape, views, spatial)
    weights = by_group({index: views[index] for name, index in step.args if name != "x"})
    merged = by_group(partials) | _with_pieces(weights)
    rows = _merge(plan, program("merge"), grouped(pieces), merged, [axis + 1, x.ndim + 1])
    if not plan.target.hoists and x.order[-1] != axis and all(view.block == 1 for view in views.values()):
        # A vector lies within one channel, so its coefficients cost less than a launch for them would.
        plan.launch(program("apply"), grouped(x.shape), by_group(views) | rows)
        return
    channels = pieces[:-1]
    coefficients: Views = {name: plan.scratch(channels, program("scale").working, x.order) for name in _COEFFICIENTS}
    plan.launch(program("coefficients"), grouped(channels), weights | rows | by_group(coefficients))
    plan.launch(program("scale"), x.shape, views | coefficients)


LOWERINGS = {
    **dict.fromkeys(("layer_norm", "rms_norm", "softmax", "log_softmax"), over_axes),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm"), over_channels),
}
