"""The interface of an implementation, ours or a user's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping

import numpy as np

from dispatch.core.device import Device
from dispatch.core.problem import Problem

#: Called with the problem's operands and then the result to fill. Scalars arrive as 0-d arrays.
Kernel = Callable[..., object]
Terms = Mapping[str, float]

#: The key of every kernel that our back ends have compiled or loaded. A call that adds one is no measure of speed.
loaded_kernels: set[str] = set()


class Implementation(ABC):
    """One way to run some ops.

    The attributes declare what the kernel takes. The adapter makes up the difference with transfers, reorders, casts
    and unfused post-ops, so the three methods only see problems in the declared form.
    """

    #: "family:variant".
    name: str
    #: The names of the ops.
    ops: Collection[str]
    #: Raise it when the kernel or its terms change: timings of another revision then no longer price this one.
    revision: int = 1
    #: The layouts that operands and result may have, without gaps. None takes any layout and any strides.
    layouts: Collection[str] | None = ("nchw",)
    #: Narrower floats are widened to one of these dtypes. None takes each as it comes, mixed ones too.
    dtypes: Collection[np.dtype | str] | None = None
    #: The post-ops that the kernel applies itself. None is all of them.
    post_ops: Collection[str] | None = ()
    #: Whether the result may be the very memory of an operand of the same shape.
    in_place: bool = False
    #: Where the kernel's tensors live. None is the host.
    device: Device | None = None
    #: The host threads that the kernel uses.
    threads: int = 1

    def priced_as(self, problem: Problem) -> str:
        """The name of its coefficients in a model. Variants whose terms describe how they differ may share one."""
        return self.name

    def layouts_for(self, problem: Problem) -> Collection[str] | None:
        """`layouts`, for an implementation where that depends on the problem."""
        return self.layouts

    def unsupported(self, problem: Problem) -> str | None:
        """Why this implementation cannot run the problem, or None if it can."""
        return None

    @abstractmethod
    def terms(self, problem: Problem) -> Terms:
        """Named amounts of work. The predicted time is their sum, each weighted by a fitted coefficient."""

    @abstractmethod
    def build(self, problem: Problem) -> Kernel:
        """Compile what is needed, and return a kernel that several threads may call at once."""
