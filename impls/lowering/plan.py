"""A plan: the launches of one problem, and the scratch memory between them."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dispatch.core.desc import Shape, dense_strides
from dispatch.core.problem import Problem, Step
from dispatch.impls.lowering.views import SCRATCH, Nest, View, nests, view_of
from dispatch.impls.program import Program

#: Scratch tensors start on cache lines, which also suits the widest vector of a device.
SCRATCH_ALIGNMENT = 64

Views = dict[Hashable, View]


class Target(Protocol):
    """What a back end decides about a plan."""

    @property
    def hoists(self) -> bool:
        """Whether small launches are cheap, such as one for per-channel values or for the border of an image."""

    @property
    def fp64(self) -> bool: ...

    def fuses(self, nest: Nest, sweeps: bool) -> bool:
        """Whether one launch should take whole rows. If not, pieces of rows are folded first, and then merged."""

    def piece_length(self, nest: Nest) -> int:
        """How many elements of a row go in one piece."""


class Launch(NamedTuple):
    program: Program
    #: For each slot, the place of the kernel's argument, `SCRATCH` or `NO_MEMORY`.
    buffers: Shape
    nest: Nest
    #: The elements of a row that are folded together, and how far each slot moves from one such piece to the next.
    piece: int
    piece_strides: Shape

    @property
    def pieces(self) -> int:
        return -(-self.nest.length // self.piece)

    @property
    def footprint(self) -> int:
        """The bytes that it touches. The taps of a window overlap, and count once."""
        total, program = 0, self.program
        for n, slot in enumerate(program.slots):
            if slot.use != "index" and program.leaders[n] == n:
                total += program.itemsizes[n] * math.prod(
                    [size for size, strides in (*self.nest.kept, *self.nest.reduced) if strides[n]]
                )
        return total


class Signature(NamedTuple):
    """The part of a problem that its programs depend on. It has no sizes."""

    steps: tuple[Step, ...]
    #: Of the operands, and last the result.
    dtypes: tuple[np.dtype, ...]
    hoists: bool


def signature(problem: Problem, hoists: bool) -> Signature:
    steps = [step._replace(attrs=()) if step.attrs and step.op != "gelu" else step for step in problem.steps]
    return Signature(tuple(steps), tuple([desc.dtype for desc in (*problem.operands, problem.result)]), hoists)


class Plan:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.step = problem.steps[0]
        self.signature = signature(problem, target.hoists)
        self.launches: list[Launch] = []
        self.scratch_bytes = 0
        self.result = view_of(len(problem.operands), problem.result)

    def operand(self, index: int) -> View:
        return view_of(index, self.problem.operands[index])

    def reserve(self, nbytes: int) -> int:
        """The offset of new scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += -(-nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return offset

    def scratch(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> View:
        offset = self.reserve(math.prod(shape) * dtype.itemsize) // dtype.itemsize
        strides = dense_strides(shape, range(len(shape)) if order is None else order)
        return View(SCRATCH, offset, tuple([0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]))

    def launch(
        self,
        program: Program,
        shape: Shape,
        views: Mapping[Hashable, View],
        reduced: Collection[int] = (),
        piece: int = 0,
    ) -> None:
        """Run `program` over `shape`. With `piece`, views that have one more axis move along it from piece to piece."""
        chosen = [views[slot.name] for slot in program.slots]
        rank = len(shape)
        piece_strides = (0,) * len(chosen)
        if piece:
            piece_strides = tuple([view.strides[rank] if len(view.strides) > rank else 0 for view in chosen])
            chosen = [view._replace(strides=view.strides[:rank]) for view in chosen]
        buffers = tuple([view.buffer for view in chosen])
        for nest in nests(shape, reduced, chosen):
            self.launches.append(Launch(program, buffers, nest, piece or nest.length, piece_strides))
