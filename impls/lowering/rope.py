"""Rotary positions: a map over pairs of features."""

from msgspec.structs import replace

from dispatch.core.dtypes import I32
from dispatch.impls.ir.expr import cast, mad, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.epilogue import OpProgram, second, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, memoised
from dispatch.impls.lowering.views import position_view


@memoised
def _program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.lead_with_result()
    x, cos, sin = map(program.operand, ("x", "cos", "sin"))
    partner = cast(program.load("partner", signature.dtypes[0]), program.accumulator)
    if program.step.attr("interleaved"):
        return program.finish(mad(x, cos, partner * select(program.index("side", I32).eq(0), -sin, sin)))
    # Far apart, the two of a pair are best loaded once, and stored together.
    program.finish(mad(x, cos, -(partner * sin)))
    program.is_at_second = True
    return program.finish(mad(partner, cos, x * sin))


def lower(lowered: Lowered) -> None:
    *outer, features = lowered.problem.result.shape
    last, half, views = len(outer), features // 2, step_views(lowered, 0)
    if lowered.attrs["interleaved"]:
        shape = (*outer, half, 2)
        views = {
            name: view.placed(range(last + 1), last + 2) if name in (1, 2) else view.split(last, 2)
            for name, view in views.items()
        }
        x = views[0].starting_at(last + 1, 1)
        views["partner"] = replace(x, strides=(*x.strides[:-1], -x.strides[-1]))
        views["side"] = position_view(last + 1, last + 2)
    else:
        shape = (*outer, half)
        views |= {second(name): view.starting_at(last, half) for name, view in views.items()}
        views["partner"] = views[second(0)]
    lowered.launch(_program(lowered.signature), shape, views)


LOWERINGS = {"rope": Lowering(lower)}
