"""Elementwise steps as expressions, and the views of their operands. Every op ends in these: its post-ops."""

from collections.abc import Hashable, Sequence

from dispatch.core.dtypes import carrier, is_float
from dispatch.core.op import OPS
from dispatch.core.step import STORE, Step
from dispatch.impls.ir.expr import Expr, cast
from dispatch.impls.ir.formulas import FORMULAS, TWO_PART_FORMULAS
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.lowered import Lowered, Signature, Views, memoised


def second(name: Hashable) -> Hashable:
    return "second", name


class OpProgram(Program):
    """A program whose slots are named for a problem's operands, by index, and "result"."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature
        self.step = signature.steps[0]
        self.accumulator = self.step.accumulator
        #: A program may give a second element of the result. Once this is set, slots get the names of `second`.
        self.is_at_second = False

    def _named(self, name: Hashable) -> Hashable:
        return second(name) if self.is_at_second else name

    def raw(self, index: int) -> Expr:
        return self.load(self._named(index), self.signature.dtypes[index])

    def given(self, name: str) -> Expr | None:
        """An operand of the op itself, if it was given, in the accumulator's type."""
        index = dict(self.step.args).get(name)
        return None if index is None else cast(self.raw(index), self.accumulator)

    def operand(self, name: str) -> Expr:
        return cast(self.raw(dict(self.step.args)[name]), self.accumulator)

    def lead_with_result(self) -> None:
        self.slot("result", self.signature.dtypes[-1], "store")

    def apply_step(self, earlier: Sequence[Expr]) -> Expr:
        """The value of the step that follows those with the values `earlier`."""
        place = len(earlier)
        step = self.signature.steps[place]
        op, dtype, parts = OPS[step.op], step.accumulator, TWO_PART_FORMULAS.get(step.op)
        hoisted = _hoisted_inputs(self.signature, step)
        raw = {
            name: self.raw(index) if index >= 0 else earlier[index]
            for name, index in step.args
            if name not in hoisted and index not in step.writes
        }
        if parts:
            first = self.load(self._named(("hoisted", place)), dtype) if hoisted else parts.per_channel(raw, dtype)
            return parts.per_element(raw, dtype, first)
        # A value so far is not rounded to a half type unless a step asks for just that.
        rounded = step.compute if step.exact and (not place or op.rounds) else dtype
        args = {
            name: cast(cast(value, rounded), dtype) if (own := op.role(name).own_dtype) is None else cast(value, own)
            for name, value in raw.items()
        }
        return FORMULAS[step.op](**args, **dict(step.attrs))

    def finish(self, value: Expr) -> "OpProgram":
        """Apply the post-ops to the op's own value, and store."""
        values: list[Expr] = []
        for step in self.signature.steps:
            value = self.apply_step(values) if values else value
            if not (is_float(step.dtype) and value.is_float):
                # An integer that becomes a half is rounded now, as through float32 it could round twice.
                value = cast(cast(value, step.dtype), carrier(step.dtype))
            if (index := dict(step.args).get(STORE)) is not None:
                self.store(self._named(index), cast(value, self.signature.dtypes[index]))
            values.append(value)
        self.store(self._named("result"), cast(value, self.signature.dtypes[-1]))
        return self


def _hoisted_inputs(signature: Signature, step: Step) -> tuple[str, ...]:
    """The operands that a launch of their own reads, if the step gets one."""
    parts = TWO_PART_FORMULAS.get(step.op)
    if parts and signature.hoists and all([index >= 0 for name, index in step.args if name in parts.inputs]):
        return parts.inputs
    return ()


@memoised
def _hoisted_program(signature: Signature, place: int) -> Program:
    program, step = OpProgram(signature), signature.steps[place]
    parts = TWO_PART_FORMULAS[step.op]
    program.slot("hoisted", step.accumulator, "store")
    raw = {name: program.raw(index) for name, index in step.args if name in parts.inputs}
    program.store("hoisted", parts.per_channel(raw, step.accumulator))
    return program


def step_views(lowered: Lowered, first: int) -> Views:
    """The result, and the operands of the steps from `first` on, over the result's shape."""
    problem = lowered.problem
    rank = len(problem.result.shape)
    views: Views = {"result": lowered.result}
    for place, step in enumerate(problem.steps[first:], first):
        roles = OPS[step.op].roles
        for name, index in step.args:
            if index >= 0:
                view = lowered.operand(index)
                per_channel = name in roles and roles[name].per_channel and view.strides
                views[index] = view.placed((step.attr("channel_axis"),), rank) if per_channel else view.broadcast(rank)
        if step.op in TWO_PART_FORMULAS and (inputs := _hoisted_inputs(lowered.signature, step)):
            axis = step.attr("channel_axis")
            channels = (problem.result.shape[axis],)
            hoisted = lowered.scratch(channels, step.accumulator)
            own: Views = {index: lowered.operand(index).broadcast(1) for name, index in step.args if name in inputs}
            lowered.launch(_hoisted_program(lowered.signature, place), channels, own | {"hoisted": hoisted})
            views["hoisted", place] = hoisted.placed((axis,), rank)
    return views
