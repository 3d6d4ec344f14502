"""A problem: a validated call, without the values of its operands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dispatch.core.desc import TensorDesc
from dispatch.core.locks import cached_property
from dispatch.core.notation import problem_text

#: In `Step.args`, the result of the step before.
PREVIOUS = -1


class Step(NamedTuple):
    """The op itself, or one of its post-ops."""

    op: str
    #: The op's family, such as "unary" or "reduction".
    family: str
    #: The name of each tensor or scalar argument that was given, with its index in `Problem.operands` or `PREVIOUS`.
    args: tuple[tuple[str, int], ...]
    #: The name and value of each other argument. Axes are non-negative.
    attrs: tuple[tuple[str, Any], ...]
    #: The type that the operands convert to.
    compute: np.dtype
    #: The type of the step's result.
    dtype: np.dtype
    #: Whether the answer is that of NumPy in `compute` itself, to the bit.
    exact: bool = False

    def attr(self, name: str) -> Any:
        return dict(self.attrs)[name]


@dataclass(frozen=True)
class Problem:
    """What an implementation is asked about, and builds a kernel for."""

    #: The op, then its post-ops.
    steps: tuple[Step, ...]
    #: The tensors and scalars of all steps, in the order in which a kernel receives them.
    operands: tuple[TensorDesc, ...]
    #: The tensor that the kernel writes.
    result: TensorDesc
    #: The call's `dtype=`, and whether it gave `out=`. The fields above have all that follows from them.
    asked_dtype: np.dtype | None = field(default=None, compare=False)
    given_out: bool = field(default=False, compare=False)
    #: "strict", or "fast" where the caller lets in implementations with larger errors.
    precision: str = "strict"
    #: Whether the result is known to leave the host's caches before it is read.
    passes_through: bool = field(default=False, compare=False)
    #: Room for work that several implementations of one family share.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.steps, self.operands, self.result, self.asked_dtype, self.given_out, self.precision)

    def __str__(self) -> str:
        return problem_text(self)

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
        return next((step.op, name) for step in self.steps for name, own in step.args if own == index)

    @cached_property
    def places(self) -> frozenset[str]:
        """Where the tensors live."""
        return frozenset([self.result.device, *[desc.device for desc in self.operands if not desc.scalar]])

    @property
    def written(self) -> int | None:
        """The index of the operand that the kernel writes besides the result: a norm's `residual_out`."""
        name, index = self.steps[0].args[-1]
        return index if name == "residual_out" else None
