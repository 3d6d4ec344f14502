"""A graph: the calls of a traced function in their order, on views of buffers.

Most buffers are written once and whole, so that only the flow of values orders their nodes. The others are *mutable*,
and a node that writes one keeps its place among the nodes that read it.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.op import OPS
from dispatch.core.step import Step
from dispatch.core.strides import followed
from dispatch.impls.backends import BACKENDS
from dispatch.selection.forcing import Policy, Scope

# The kinds of buffer. A captured one is an array or tensor that the function found by itself.
ARGUMENT, CAPTURED, CONSTANT, TEMPORARY = "argument", "captured", "constant", "temporary"

buffer_of, desc_of = attrgetter("buffer"), attrgetter("desc")
_IS_MUTABLE = attrgetter("buffer.is_mutable")
#: Forcing one of these families leaves a graph free to change, as each has kernels for all ops and post-ops.
_COMPILED = frozenset(backend.name for backend in BACKENDS[1:])


@lru_cache(maxsize=1024)
def _is_dense(desc: TensorDesc) -> bool:
    return desc.dense


@lru_cache(maxsize=1024)
def _through(view: TensorDesc, offset: int, old: TensorDesc, new: TensorDesc) -> tuple[TensorDesc, int] | None:
    if old.blocking or new.blocking or not _is_dense(old):
        found = (view.strides, offset) if (old.strides, old.blocking) == (new.strides, new.blocking) else None
    else:
        found = followed(view.shape, view.strides, offset, old.shape, old.strides, new.strides)
    return found and (new.viewed(view.shape, found[0]), found[1])


class Buffer:
    """Some memory, or for a temporary the need for some."""

    __slots__ = ("desc", "group", "is_mutable", "is_returned", "kind", "place", "readers", "value", "whole", "writer")

    def __init__(self, desc: TensorDesc, kind: str = TEMPORARY, value: Any = None) -> None:
        #: A temporary's is dense, and is what an eager call would have made.
        self.desc, self.kind = desc, kind
        #: The array or tensor. For an argument, its number.
        self.value = value
        #: The same for all buffers that may share memory.
        self.group = self
        self.is_mutable = self.is_returned = False
        #: Where the function itself put it, if it did.
        self.place: str | None = None
        self.writer: Node | None = None
        #: How many operands of nodes are views of it.
        self.readers = 0
        self.whole = Ref(self, desc)

    @property
    def is_external(self) -> bool:
        return self.kind in (ARGUMENT, CAPTURED)

    @property
    def is_private(self) -> bool:
        """Whether it is a value that only later nodes see, so that it may be laid out anew, or never be stored."""
        return self.kind == TEMPORARY and not (self.is_mutable or self.is_returned)


class Ref(Struct, frozen=True, cache_hash=True):
    """A view of a buffer."""

    buffer: Buffer
    desc: TensorDesc
    #: In elements.
    offset: int = 0

    @property
    def covers(self) -> bool:
        """Whether it has each element of its buffer once."""
        return self.desc is self.buffer.desc or (self.desc.size == self.buffer.desc.size and _is_dense(self.desc))

    def is_same(self, other: "Ref") -> bool:
        """Whether both have the same elements at the same positions."""
        return self is other or (
            (self.buffer, self.offset, self.desc.shape) == (other.buffer, other.offset, other.desc.shape)
            and self.desc.strides_over(self.desc.shape) == other.desc.strides_over(self.desc.shape)
        )

    def over(self, shape: Shape) -> "Ref":
        """Broadcast to that shape."""
        if shape == self.desc.shape:
            return self
        return Ref(self.buffer, self.desc.viewed(shape, self.desc.strides_over(shape)), self.offset)

    def through(self, old: TensorDesc, new: "Ref") -> "Ref | None":
        """This view of the tensor `old`, as a view of `new`, which has its shape. None if no strides can express it."""
        if self.desc is old or (not self.offset and self.desc[:3] == old[:3]):
            return new
        found = _through(self.desc, self.offset, old, new.desc)
        return found and Ref(new.buffer, found[0], new.offset + found[1])


def any_mutable(refs: Iterable[Ref]) -> bool:
    return any(map(_IS_MUTABLE, refs))


class Origin(Struct, frozen=True, cache_hash=True):
    """How the function made a call."""

    policy: Policy
    scope: Scope
    #: The `device=` of the compiled function that it is in.
    place: str | None
    #: Whether the call may be fused or rewritten. One that is forced onto other code has to reach that as it is.
    is_free: bool

    @classmethod
    def of(cls, policy: Policy, scope: Scope, place: str | None) -> "Origin":
        names = policy.forced.names if policy.forced else ()
        return cls(policy, scope, place, all([name.partition(":")[0] in _COMPILED for name in names]))

    def agrees(self, other: "Origin") -> bool:
        """Whether the two calls may become one."""
        return (self is other or self._rules == other._rules) and self.is_free

    @property
    def _rules(self) -> tuple[Any, ...]:
        forced, excluded = self.policy
        return forced and forced.names, excluded, self.scope[0], self.place


class Node(Struct, eq=False):
    """A problem, with views in place of its descriptions."""

    steps: tuple[Step, ...]
    operands: Sequence[Ref]
    result: Ref
    origin: Origin
    #: The ops of the function that it stands for.
    names: tuple[str, ...]
    #: As in `Problem`.
    asked_dtype: np.dtype | None = None
    further: int = 0
    updates: bool = False
    #: The writes to mutable buffers that come before it.
    epoch: int = 0
    #: An operand, and the node that computes it as it is loaded.
    prologue: "tuple[int, Node] | None" = None

    # These follow from the above.
    op: str = ""
    #: The indices of the operands that it writes.
    written: Sequence[int] = ()
    inputs: Sequence[Ref] = ()
    outputs: Sequence[Ref] = ()

    def __post_init__(self) -> None:
        steps, operands = self.steps, self.operands
        self.op, self.inputs, self.outputs = steps[0].op, operands, (self.result,)
        self.written = steps[0].writes if len(steps) == 1 else [index for step in steps for index in step.writes]
        if self.written or self.prologue:
            index, before = (self.prologue[0], self.prologue[1].operands) if self.prologue else (-1, ())
            self.inputs = [*[ref for n, ref in enumerate(operands) if n not in self.written and n != index], *before]
            self.outputs = [*[operands[n] for n in self.written], self.result]

    @property
    def is_plain(self) -> bool:
        """Whether it is one op with one result, which may be rewritten."""
        return len(self.steps) == 1 and not self.steps[0].writes and self.origin.is_free

    @property
    def is_elementwise(self) -> bool:
        """Whether all its steps could be post-ops."""
        step = self.steps[0]
        if not OPS[step.op].fusable or (step.family == "norm" and "mean" not in dict(step.args)):
            return False
        return len(self.steps) == 1 or all([own.viewed is None for own in self.steps])

    def operand(self, name: str) -> Ref | None:
        for own, index in self.steps[0].args:
            if own == name:
                return self.operands[index]
        return None

    def __getitem__(self, name: str) -> Ref:
        """An operand that its op always has."""
        return self.operands[dict(self.steps[0].args)[name]]

    def with_refs(self, refs: Sequence[Ref]) -> "Node":
        """`refs` are the operands, and then the result."""
        return replace(self, operands=refs[:-1], result=refs[-1])


class Graph(Struct):
    nodes: list[Node]
    #: What the function returns.
    results: list[Ref]
    #: The tensors among its arguments, and then those that it captured.
    externals: list[Buffer]


def views_of(nodes: Iterable[Node]) -> dict[Buffer, set[Ref]]:
    """All the ways in which the nodes see each temporary, besides as a whole."""
    views: dict[Buffer, set[Ref]] = {}
    for node in nodes:
        for ref in (*node.operands, node.result):
            if ref.desc is not ref.buffer.desc and ref.buffer.kind == TEMPORARY:
                views.setdefault(ref.buffer, set()).add(ref)
    return views


def can_move(buffer: Buffer, new: Ref, views: dict[Buffer, set[Ref]]) -> bool:
    return all([ref.through(buffer.desc, new) is not None for ref in views.get(buffer, ())])


def moved(ref: Ref, homes: dict[Buffer, Ref]) -> Ref:
    """`homes` has the new place of some buffers, to which `can_move` has agreed."""
    while (home := homes.get(ref.buffer)) is not None:
        found = ref.through(ref.buffer.desc, home)
        assert found is not None
        ref = found
    return ref


def with_homes(node: Node, homes: dict[Buffer, Ref]) -> Node:
    refs = (*node.operands, node.result)
    if not homes.keys().isdisjoint(map(buffer_of, refs)):
        node = node.with_refs([moved(ref, homes) for ref in refs])
    if node.prologue:
        node = replace(node, prologue=(node.prologue[0], with_homes(node.prologue[1], homes)))
    return node


def live(nodes: Sequence[Node]) -> list[Node]:
    """Without the nodes whose results nobody needs. It also counts each buffer's readers, and finds its writer."""
    kept, readers = [], dict[Buffer, int]()
    for node in reversed(nodes):
        outputs = node.outputs
        for ref in outputs:
            if ref.buffer in readers or ref.buffer.is_returned or ref.buffer.kind != TEMPORARY:
                break
        else:
            continue
        kept.append(node)
        for ref in outputs:
            ref.buffer.writer, ref.buffer.readers = node, readers.get(ref.buffer, 0)
        for ref in node.inputs:
            ref.buffer.readers = readers[ref.buffer] = readers.get(ref.buffer, 0) + 1
    return kept[::-1]
