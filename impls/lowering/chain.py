"""Elementwise steps as expressions, and the views of their operands. Every op ends in these: its post-ops."""

from functools import lru_cache

import numpy as np

from dispatch.core.dtypes import BOOL, F32, F64, carrier, is_float
from dispatch.core.problem import PREVIOUS, Step
from dispatch.impls.expr import Expr, apply, cast, finite_or_zero, mad
from dispatch.impls.formulas import FORMULAS
from dispatch.impls.lowering.plan import Plan, Signature, Views
from dispatch.impls.program import Program

#: Programs are built once for each signature; this many of each kind are kept.
memoised = lru_cache(maxsize=1024)

_PER_CHANNEL = ("bias", "slope", "mean", "var", "weight")


class Builder(Program):
    """A program whose slots are named for a problem's operands, by index, and "result"."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature
        self.step = signature.steps[0]
        #: The type that the op's own arithmetic is done in.
        self.working = carrier(self.step.compute)

    def raw(self, index: int) -> Expr:
        return self.load(index, self.signature.dtypes[index])

    def given(self, name: str) -> Expr | None:
        """An operand of the op itself, if it was given, in the working type."""
        index = dict(self.step.args).get(name)
        return None if index is None else cast(self.raw(index), self.working)

    def operand(self, name: str) -> Expr:
        return cast(self.raw(dict(self.step.args)[name]), self.working)

    def lead_with_result(self) -> None:
        self.slot("result", self.signature.dtypes[-1], "store")

    def apply_step(self, place: int, previous: Expr | None) -> Expr:
        step = self.signature.steps[place]
        working = carrier(step.compute)
        unread = ("var", "eps", "weight") if step.op == "batch_norm" and _hoisted(self.signature, step) else ()
        raw = {name: previous if i == PREVIOUS else self.raw(i) for name, i in step.args if name not in unread}
        if step.op == "batch_norm":
            return self._batch_norm(place, raw, working)  # type: ignore[arg-type]
        # A result so far is not rounded to a half type unless a step asks for just that.
        rounded = step.compute if step.exact and (previous is None or step.op == "astype") else working
        args = {
            name: cast(value, BOOL) if name == "cond" else cast(cast(value, rounded), working)
            for name, value in raw.items()
            if value is not None
        }
        return FORMULAS[step.op](**args, **dict(step.attrs))

    def _batch_norm(self, place: int, raw: dict[str, Expr], working: np.dtype) -> Expr:
        centred = cast(raw["x"], working) - cast(raw["mean"], working)
        if raw["mean"].dtype == F64 and working == F32:
            # What rounding takes from a large mean is not small beside the spread.
            low = cast(raw["mean"] - cast(cast(raw["mean"], F32), F64), F32)
            centred = centred - finite_or_zero(low)
        gain = _gain(raw, working) if "var" in raw else self.load(("gain", place), working)
        return mad(centred, gain, cast(raw["bias"], working)) if "bias" in raw else centred * gain

    def post_ops(self, value: Expr) -> Expr:
        """From the op's own value to the one that is stored."""
        steps = self.signature.steps
        for place, step in enumerate(steps):
            value = self.apply_step(place, value) if place else value
            if not (is_float(step.dtype) and value.is_float):
                # An integer that becomes a half is rounded now, as through float32 it could round twice.
                value = cast(cast(value, step.dtype), carrier(step.dtype))
        return cast(value, self.signature.dtypes[-1])

    def finish(self, value: Expr) -> "Builder":
        self.store("result", self.post_ops(value))
        return self


def _gain(raw: dict[str, Expr], working: np.dtype) -> Expr:
    scale = apply("rsqrt", cast(raw["var"], working) + cast(raw["eps"], working))
    return scale * cast(raw["weight"], working) if "weight" in raw else scale


def _hoisted(signature: Signature, step: Step) -> bool:
    return signature.hoists and all(index != PREVIOUS for name, index in step.args if name != "x")


@memoised
def _gain_program(signature: Signature, place: int) -> Program:
    program, step = Builder(signature), signature.steps[place]
    working = carrier(step.compute)
    program.slot("gain", working, "store")
    raw = {name: program.raw(index) for name, index in step.args if name in ("var", "eps", "weight")}
    program.store("gain", _gain(raw, working))
    return program


def step_views(plan: Plan, first: int) -> Views:
    """The result, and the operands of the steps from `first` on, over the result's shape."""
    problem = plan.problem
    rank = problem.result.ndim
    views: Views = {"result": plan.result}
    for place in range(first, len(problem.steps)):
        step = problem.steps[place]
        axis = None if step.family == "elementwise" else step.attr("channel_axis")
        for name, index in step.args:
            if index != PREVIOUS:
                view = plan.operand(index)
                per_channel = axis is not None and name in _PER_CHANNEL and view.strides
                views[index] = view.placed((axis,), rank) if per_channel else view.broadcast(rank)  # type: ignore[arg-type]
        if step.op == "batch_norm" and _hoisted(plan.signature, step):
            channels = (problem.result.shape[axis],)  # type: ignore[index]
            gain = plan.scratch(channels, carrier(step.compute))
            own: Views = {index: plan.operand(index).broadcast(1) for name, index in step.args if name != "x"}
            plan.launch(_gain_program(plan.signature, place), channels, own | {"gain": gain})
            views["gain", place] = gain.placed((axis,), rank)  # type: ignore[arg-type]
    return views
