"""A step of a problem: one op, with its arguments validated."""

from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core.desc import Shape
from dispatch.core.dtypes import carrier

#: In `Step.args`, the value of the step before. The one before that is -2, and so on.
PREVIOUS = -1
#: A post-op may have an operand of this name, which receives the step's value.
STORE = "store"


class Step(Struct, frozen=True, cache_hash=True):
    """The op itself, or one of the elementwise ops and views that follow it."""

    op: str
    #: The op's family, such as "unary" or "reduction".
    family: str
    #: The name of each tensor or scalar argument that was given, with its index in `Problem.operands`. A negative
    #: index counts back to an earlier step, and stands for its value.
    args: tuple[tuple[str, int], ...]
    #: The name and value of each other argument. Axes are non-negative.
    attrs: tuple[tuple[str, Any], ...]
    #: The type that the operands convert to.
    compute: np.dtype
    #: The type of the step's result.
    dtype: np.dtype
    #: Whether the answer is that of NumPy in `compute` itself, to the bit.
    exact: bool = False
    #: The indices of the operands that the step writes.
    writes: tuple[int, ...] = ()
    #: For a view of the step before, the shape of that step's value. No later step takes a value from before a view.
    viewed: Shape | None = None

    def attr(self, name: str) -> Any:
        return dict(self.attrs)[name]

    @property
    def accumulator(self) -> np.dtype:
        """The type that its arithmetic is done in."""
        return carrier(self.compute)
