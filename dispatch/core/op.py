"""The definition of an op: all that is known of it, besides its reference and its lowering."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dispatch.core.cases import Cases, Draw
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.names import unknown
from dispatch.core.rules import DATA, LIST, OUTPUT, Arguments, Outcome, Range, Role
from dispatch.core.step import STORE, Step


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    family: str
    #: The tensor and scalar arguments, in the order of the signature.
    operands: tuple[str, ...]
    #: The other arguments.
    attrs: tuple[str, ...]
    #: Validates a call, and gives its result's shape and type.
    rule: Callable[[Arguments], Outcome]
    #: What it is tested and calibrated on.
    cases: Cases
    #: The arguments that may be left out. An operand whose default is None may be None.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The names of its results after the first. Its rule describes them, and its kernel gets them as operands.
    further_results: tuple[str, ...] = ()
    #: The role of each operand that is not plain data.
    roles: Mapping[str, Role] = field(default_factory=dict)
    #: The operands of which an element of the result needs no other than its own once it is stored.
    in_place: tuple[str, ...] = ()
    #: The flags that, where they are set, rule that out.
    not_in_place: tuple[str, ...] = ()
    #: The values that operands may hold, for those that have limits.
    ranges: Callable[[Step, Sequence[TensorDesc]], Mapping[str, Range]] | None = None
    #: The multiplications or comparisons in a problem with these operands and result, if they outnumber its elements.
    operations: Callable[[Step, Sequence[TensorDesc], TensorDesc], int] | None = None
    #: Whether it can be a post-op, and the attributes that it then takes from the op unless they are given.
    fusable: bool = False
    inherited: tuple[str, ...] = ()
    #: For an op that is a view, which can follow another op too: from a shape and strides along the view's axes, the
    #: strides of the same memory along the axes of the viewed value, if there are any.
    unview: Callable[[Step, Shape, Shape], Shape | None] | None = None
    #: The attributes that a kernel is compiled for. The others only shape its launches.
    compiled: tuple[str, ...] = ()
    #: The attributes that the text form leaves out where they have their default.
    implied: tuple[str, ...] = ()
    #: Whether it only compares its operands, so that a Python integer of any size has a meaning.
    compares: bool = False
    #: Whether rounding is its purpose. Other post-ops take the value so far unrounded.
    rounds: bool = False
    #: Whether a call without `out` writes its result to the first operand.
    updates: bool = False
    #: The public function with the names above as keywords, if its own signature is another.
    by_keywords: Callable[..., Any] | None = None

    def role(self, name: str) -> Role:
        return OUTPUT if name == STORE or name in self.further_results else self.roles.get(name, DATA)

    def may_overwrite(self, step: Step, name: str) -> bool:
        """Whether the step's result may be the very memory of that operand."""
        return name in self.in_place and not any(map(step.attr, self.not_in_place))

    @property
    def takes_list(self) -> bool:
        return self.roles.get(self.operands[0]) is LIST

    def operand_names(self, count: int) -> Sequence[str]:
        """For a call with `count` operands. The tensors of a list are numbered, and a post-op may have one more."""
        if self.takes_list:
            return [f"{self.operands[0]}[{n}]" for n in range(count)]
        return self.operands if count == len(self.operands) else (*self.operands, STORE)


OPS: dict[str, Op] = {}
#: The public function of each op. It is how the layers below `ops` call one.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
#: For each public function that is no op of its own, the op that it calls.
BUILT_ON: dict[str, str] = {}


def define(op: Op) -> Op:
    OPS[op.name] = op
    return op


def find_op(name: object, kind: str = "op") -> Op:
    if not isinstance(name, str) or name not in OPS:
        raise unknown(kind, name, OPS)
    return OPS[name]


def op_behind(name: object) -> Op:
    """The op of a public function."""
    return find_op(BUILT_ON.get(name, name) if isinstance(name, str) else name)


def drawn_for(op: str, source: random.Random, size: int) -> str:
    """A random problem of about `size` elements on the host, in float32 unless the op's draw picks another type."""
    return OPS[op].cases.draw(Draw(source, size, dtype="f32"))


def ranges_of(step: Step, operands: Sequence[TensorDesc]) -> list[tuple[int, Range]]:
    """The limits on a step's values, each with the index that the operand has in `step.args`."""
    ranges = OPS[step.op].ranges
    return [(dict(step.args)[name], own) for name, own in ranges(step, operands).items()] if ranges else []
