"""A problem: a validated call, without the values of its operands."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.notation import steps_text, tensor_text
from dispatch.core.op import OPS
from dispatch.core.step import Step


class Prologue(Struct, frozen=True):
    """A problem whose result is an operand of another, and is computed as that is loaded. It is never stored."""

    #: The operand that it stands for, which is a view of `result` from its first element.
    index: int
    steps: tuple[Step, ...]
    #: Its own operands are the other problem's from this one on.
    first: int
    result: TensorDesc


@dataclass(slots=True, unsafe_hash=True)
class Problem:
    """What an implementation is asked about, and builds a kernel for. It is never changed."""

    #: The op, then its post-ops. Each of those takes the values of earlier steps, so together they are a small graph.
    steps: tuple[Step, ...]
    #: The tensors and scalars of all steps, in the order in which a kernel receives them.
    operands: tuple[TensorDesc, ...]
    #: The tensor that receives the last step's value. Steps may write operands too: see `outputs`.
    result: TensorDesc
    #: The call's `dtype=`, and whether it gave `out=`. The fields above have all that follows from them.
    asked_dtype: np.dtype | None = field(default=None, compare=False)
    given_out: bool = field(default=False, compare=False)
    #: "strict", or "fast" where the caller lets in implementations with larger errors.
    precision: str = "strict"
    #: How many of the last operands are results too: a call allocates them, and returns them after `result`.
    further: int = 0
    #: Whether the result is the very memory of the first operand, so that what the op leaves alone need not be copied.
    updates: bool = False
    prologue: Prologue | None = None
    #: For a step of a compiled function: about how many bytes of weights the whole function reads.
    working_set: int | None = None
    #: Room for work that several implementations of one family share.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, tuple(getattr(self, own.name) for own in fields(self) if own.init)

    def __str__(self) -> str:
        words = steps_text(self.steps, self.operands, self.asked_dtype)
        is_placed = self.result.device != HOST and all(desc.device == HOST for desc in self.operands)
        words += [f"out={tensor_text(desc)}" for desc in self.results if self.given_out or is_placed]
        words += [f"precision={self.precision}"] * (self.precision != "strict")
        if self.prologue:
            words[:0] = str(self.producer), f"into={self.name_of(self.prologue.index)[1]}"
        return " ".join(words)

    @property
    def producer(self) -> "Problem":
        """The prologue as a problem of its own."""
        own = self.prologue
        assert own is not None
        return Problem(own.steps, self.operands[own.first :], own.result, given_out=True, precision=self.precision)

    def after(self, producer: "Problem", index: int) -> "Problem":
        """With `producer` as the prologue of that operand."""
        prologue = Prologue(index, producer.steps, len(self.operands), producer.result)
        return replace(self, operands=self.operands + producer.operands, prologue=prologue)

    @property
    def op(self) -> str:
        return self.steps[0].op

    @property
    def attrs(self) -> Mapping[str, Any]:
        return dict(self.steps[0].attrs)

    @property
    def post(self) -> tuple[Step, ...]:
        return self.steps[1:]

    def operand(self, name: str) -> TensorDesc | None:
        """The op's own operand of that name, if it was given."""
        index = dict(self.steps[0].args).get(name)
        return None if index is None else self.operands[index]

    def name_of(self, index: int) -> tuple[str, str]:
        """The op or post-op that an operand belongs to, and its name there."""
        if self.prologue and index >= self.prologue.first:
            return self.producer.name_of(index - self.prologue.first)
        return next((step.op, name) for step in self.steps for name, own in step.args if own == index)

    @property
    def tensors(self) -> tuple[TensorDesc, ...]:
        """What a kernel receives: the operands, and then the result."""
        return (*self.operands, self.result)

    @property
    def results(self) -> tuple[TensorDesc, ...]:
        """What a call returns."""
        return (self.result, *self.operands[len(self.operands) - self.further :])

    @property
    def operations(self) -> int:
        """Its multiplications or comparisons, for an op where they outnumber the elements. Else 0."""
        step = self.steps[0]
        count = OPS[step.op].operations
        return count(step, self.operands, self.result) if count else 0

    @property
    def has_views(self) -> bool:
        return len(self.steps) > 1 and any([step.viewed is not None for step in self.steps])

    @property
    def outputs(self) -> tuple[int, ...]:
        """The indices in `tensors` of all that the kernel writes. The result is the last."""
        outputs: tuple[int, ...] = ()
        for step in self.steps:
            outputs += step.writes
        return (*outputs, len(self.operands))

    def lives_at(self, place: str) -> bool:
        """Whether all its tensors are on that device, or on the host."""
        for desc in self.operands:
            if desc.device != place and not desc.scalar:
                return False
        return self.result.device == place
