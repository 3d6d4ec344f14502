"""The interface of an implementation, ours or a user's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from msgspec import Struct

from dispatch.core.desc import TensorDesc
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.problem import Problem
from dispatch.core.rules import Range
from dispatch.core.schedule import Callback, Check, Schedule

#: Called with the problem's operands and then the result to fill. Scalars arrive as 0-d arrays.
Kernel = Callable[..., object]
Terms = Mapping[str, float]

#: The key of every kernel that our back ends have compiled or loaded. A call that adds one is no measure of speed.
loaded_kernels: set[str] = set()


class Floor(Struct, frozen=True):
    """Terms that no problem stays under."""

    #: The name of the coefficients that price them.
    cost: str
    per_call: Terms
    #: For each of the op's `operations`.
    per_operation: Terms | None = None
    #: Whether under that name it does just what an earlier implementation does, which wins unless it is ruled out.
    only_ties: bool = False


class BaseImplementation(ABC):
    """One way to run some ops.

    The attributes declare what it takes. The adapter makes up the difference with transfers, reorders, casts and
    unfused post-ops, so the methods only see problems in the declared form.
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
    #: Whether those post-ops may take the value of any earlier step, store their own, and be views.
    takes_graphs: bool = False
    #: Whether it can compute an operand as it loads it. `terms` raises `Unimplemented` for one that does not fit.
    takes_prologues: bool = False
    #: Whether its kernels take only addresses, so that it can be given other shapes and strides in place of views.
    absorbs_views: bool = False
    #: Implementations with the same word here declare the same, so the adapter works out one route for them all.
    route_group: str = ""
    #: Where the kernel's tensors live. None is the host.
    device: Device | None = None
    #: The facts of that device. An implementation that has only these can be priced, and no driver is loaded.
    device_facts: DeviceFacts | None = None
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

    def terms_in_graph(self, problem: Problem, working_set: int) -> Terms:
        """Those of a step of a compiled function, which reads so many bytes of weights in all."""
        return self.terms(problem)

    def split_terms(self, problem: Problem, terms: Terms) -> Sequence[tuple[str, int, Terms]]:
        """The terms in groups, each with the name and the revision of the coefficients that price it."""
        return [(self.priced_as(problem), self.revision, terms)]

    def floors(self, op: str, itemsize: int) -> Sequence[Floor]:
        """A floor for each name that `priced_as` can give. One whose floor is above the best price is never planned.

        `itemsize` is that of the type in which the op does its arithmetic.
        """
        return ()

    @abstractmethod
    def schedule(self, problem: Problem) -> Schedule:
        """Compile what is needed. The schedule's arguments are `problem.tensors`."""

    def check(self, desc: TensorDesc, allowed: Range) -> Schedule:
        """A schedule that checks the values of its one argument, which is on the host."""
        return Schedule((desc,), 1, [Check((0,), allowed)])


class Implementation(BaseImplementation):
    """An implementation whose kernel is a Python function. Subclass this one."""

    @abstractmethod
    def build(self, problem: Problem) -> Kernel:
        """Compile what is needed, and return a kernel that several threads may call at once."""

    def schedule(self, problem: Problem) -> Schedule:
        count = len(problem.operands) + 1
        return Schedule(problem.tensors, count, [Callback(range(count), self.build(problem))])
