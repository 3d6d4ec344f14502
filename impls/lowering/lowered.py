"""What a lowering makes of a problem: launches, the scratch memory between them, and packed constants."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc, contiguous, dense_strides
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.schedule import SCRATCH
from dispatch.core.step import Step
from dispatch.impls.ir.program import Program
from dispatch.impls.ir.verifier import verified
from dispatch.impls.lowering.views import Nest, View, nests, view_of

#: Scratch tensors start on cache lines, which also suits the widest vector of a device.
SCRATCH_ALIGNMENT = 64

Views = dict[Hashable, View]
_BUFFER = attrgetter("buffer")


class Target(Protocol):
    """What a back end decides about a lowering."""

    @property
    def hoists(self) -> bool:
        """Whether small launches are cheap, such as one for per-channel values or for the border of an image."""

    @property
    def fp64(self) -> bool: ...

    @property
    def keeps_order(self) -> bool:
        """Whether it can store the elements of a row one after the other."""

    def fuses(self, shape: Shape, reduced: Collection[int], lead: View, stores_elements: bool) -> bool:
        """Whether one launch should take whole rows of `lead`. If not, pieces of rows are folded, and then merged."""

    def walks_whole(self, nest: Nest) -> bool:
        """The same for a scan or a selection, to which pieces add much more work."""

    def piece_length(self, nest: Nest) -> int:
        """How many elements of a row go in one piece."""


class Launch(Struct, frozen=True, gc=False):
    program: Program
    #: For each slot, its buffer in the schedule.
    buffers: Shape
    nest: Nest
    #: The elements of a row that are folded together, and how far each slot moves from one such piece to the next.
    piece: int
    piece_strides: Shape
    #: Whether it is one of several in a row that each fill a part of the result, and may do so in any order.
    is_part: bool = False

    @property
    def pieces(self) -> int:
        return -(-self.nest.length // self.piece)

    @property
    def k(self) -> int:
        """For a selection: how many positions it keeps."""
        return self.nest.offsets[self.program.names.index("k")]

    @property
    def offers(self) -> float:
        """For a selection: how many keys of a piece in random order are among the best so far."""
        kept = min(self.k, self.piece)
        return kept * (1 + math.log(self.piece / kept))

    @property
    def footprint(self) -> int:
        """The bytes that it touches. The taps of a window overlap, and count once."""
        total, axes = 0, self.nest.kept + self.nest.reduced
        for slot, nbytes in self.program.memory:
            for axis in axes:
                if axis.strides[slot]:
                    nbytes *= axis.size
            total += nbytes
        return total

    def transposed_load(self) -> tuple[int, int] | None:
        """For a map: a slot that is loaded with a stride along the innermost axis, and is contiguous along another.

        Gives the slot, and that other axis's place in `nest.kept`.
        """
        kept = self.nest.kept
        for slot, stride in enumerate(kept[-1].strides if kept else ()):
            if abs(stride) > 1 and self.program.slots[slot].use == "load":
                for place, axis in enumerate(kept):
                    if axis.strides[slot] == 1:
                        return slot, place
        return None


def launches_of(
    program: Program, shape: Shape, views: Mapping[Hashable, View], reduced: Collection[int], piece: int
) -> list[Launch]:
    """To run `program` over `shape`. With `piece`, views that have one more axis move along it from piece to piece."""
    chosen = list(map(views.__getitem__, program.names))
    piece_strides = (0,) * len(chosen)
    if piece:
        rank = len(shape)
        piece_strides = tuple([view.strides[rank] if len(view.strides) > rank else 0 for view in chosen])
        chosen = [replace(view, strides=view.strides[:rank]) for view in chosen]
    buffers = tuple(map(_BUFFER, chosen))
    return [
        Launch(program, buffers, nest, piece or nest.length, piece_strides) for nest in nests(shape, reduced, chosen)
    ]


class Signature(Struct, frozen=True, cache_hash=True):
    """The part of a problem that its programs depend on. It has no sizes."""

    steps: tuple[Step, ...]
    #: Of the operands, and last the result.
    dtypes: tuple[np.dtype, ...]
    hoists: bool


def signature(problem: Problem, hoists: bool) -> Signature:
    if (found := problem.memo.get((Signature, hoists))) is None:
        dtypes = tuple([desc.dtype for desc in problem.tensors])
        found = problem.memo[Signature, hoists] = Signature(tuple(map(_as_compiled, problem.steps)), dtypes, hoists)
    return found


def _as_compiled(step: Step) -> Step:
    if not step.attrs:
        return step
    compiled = OPS[step.op].compiled
    return replace(step, attrs=tuple([attr for attr in step.attrs if attr[0] in compiled]) if compiled else ())


def memoised[P: Program](build: Callable[..., P]) -> Callable[..., P]:
    """For a function that builds a program: it runs once for the same arguments, and the program is verified."""

    @lru_cache(maxsize=1024)
    def once(*args: Any) -> P:
        verified(program := build(*args))
        return program

    return once


class Packing(Struct, frozen=True, cache_hash=True):
    """How an operand is copied into the order and type in which a kernel reads it."""

    #: Called with a `Launches`, the operand's view, a view of the copy's first element, and this packing.
    lower: Callable[["Launches", View, View, "Packing"], None]
    source: TensorDesc
    #: The type and the elements of the copy.
    dtype: np.dtype
    size: int
    #: Whatever else `lower` needs.
    options: tuple[Any, ...] = ()

    def alone(self) -> "Launches":
        """The launches that pack buffer 0 into buffer 1."""
        launches = Launches((self.source, contiguous((self.size,), self.dtype, self.source.device)))
        self.lower(launches, view_of(0, self.source), View(1, 0, ()), self)
        return launches


class Launches:
    """Launches in their order, over the buffers `descs`."""

    def __init__(self, descs: Sequence[TensorDesc]) -> None:
        self.descs, self.arguments = descs, len(descs)
        self.launches: list[Launch] = []
        self.scratch_bytes = 0
        #: Each constant's buffer, that of its packed copy, and how that is made.
        self.packings: list[tuple[int, int, Packing]] = []

    def operand(self, index: int) -> View:
        return view_of(index, self.descs[index])

    def packed(self, index: int, packing: Packing) -> View:
        """Where the packed copy of an operand starts. That of a constant is made only once."""
        if packing.source.constant:
            self.packings.append((index, len(self.descs), packing))
            self.descs = (*self.descs, TensorDesc.of((packing.size,), packing.dtype, (1,), packing.source.device))
            return View(len(self.descs) - 1, 0, ())
        size = packing.dtype.itemsize
        start = View(SCRATCH, self.reserve(packing.size * size) // size, ())
        packing.lower(self, self.operand(index), start, packing)
        return start

    @property
    def constant_bytes(self) -> int:
        """Of the constants that it reads, in the form in which it does."""
        packed = {index: self.descs[copy].nbytes for index, copy, _ in self.packings}
        return sum([packed.get(n, desc.nbytes) for n, desc in enumerate(self.descs) if desc.constant])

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
        self.launches += launches_of(program, shape, views, reduced, piece)

    def launch_part(self, program: Program, shape: Shape, views: Mapping[Hashable, View]) -> None:
        first = len(self.launches)
        self.launch(program, shape, views)
        self.launches[first:] = [replace(launch, is_part=True) for launch in self.launches[first:]]


class Lowered(Launches):
    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem.tensors)
        self.problem, self.target = problem, target
        self.step = problem.steps[0]
        self.attrs = dict(self.step.attrs)
        self.signature = signature(problem, target.hoists)
        self.result = view_of(len(problem.operands), problem.result)

    def continued(self) -> "Lowered":
        """A copy that more can be added to, while this one stays as it is."""
        other = copy.copy(self)
        other.launches, other.packings = [*self.launches], [*self.packings]
        return other


class Lowering(NamedTuple):
    """An op's way to launches."""

    #: None for an op that has a skeleton of its own, which each back end plans.
    lower: Callable[[Lowered], None] | None
    #: Whether launches can run on the problem's blocked tensors, the second argument, as they are. A partly filled last
    #: block gets a launch of its own, which cannot be when one row runs through all the blocks.
    takes_blocked: Callable[[Problem, Sequence[TensorDesc]], bool] = lambda problem, blocked: False
    #: Whether the target has a choice between whole rows and pieces of them. None if it never has.
    has_rows: Callable[[Problem], bool] | None = None
    #: What in the problem needs float64 although its tensors have another type, if anything does.
    needs_fp64: Callable[[Problem], str | None] = lambda problem: None
    #: Why no kernel can run the problem, if none can.
    declines: Callable[[Problem], str | None] = lambda problem: None


def always(*args: Any) -> bool:
    return True
