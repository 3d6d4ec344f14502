"""Running a node on constants while planning. All plans share what comes of it."""

import contextvars
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import Struct

from dispatch.core import arrays, tracing
from dispatch.core.desc import HOST
from dispatch.core.problem import Problem
from dispatch.eager.executor import executable
from dispatch.eager.primitive import Builder, Descriptor
from dispatch.graph.nodes import CONSTANT, Buffer, Node, Ref
from dispatch.selection import forcing
from dispatch.tensor import Tensor, constant

#: A result that is larger than this and than its operands is cheaper to compute in each call than to keep and to load.
SMALL = 1 << 16


class Folded(Struct, weakref=True):
    value: Tensor
    #: Alive, so that no other constant gets their addresses while those are a key.
    sources: Sequence[Any]


_folded: weakref.WeakValueDictionary[Hashable, Folded] = weakref.WeakValueDictionary()


def can_fold(node: Node) -> bool:
    for ref in node.operands:
        if ref.buffer.kind != CONSTANT:
            return False
    size = node.result.desc.size
    is_small = size <= SMALL or size <= sum([ref.buffer.desc.size for ref in node.operands])
    return is_small and node.result.buffer.is_private and node.origin.is_free


def array_of(ref: Ref) -> Any:
    """A view of a constant, as a kernel takes it."""
    value = ref.buffer.value
    return value if ref.desc is ref.buffer.desc else arrays.shifted(value, ref.offset, ref.desc)


def _identity(ref: Ref) -> Hashable:
    """Single numbers are often made anew for each plan, so their values count."""
    value = ref.buffer.value
    return ref.desc, ref.offset, value.tobytes() if value.size == 1 else value.ctypes.data


def _run(node: Node, sources: list[Any]) -> Tensor:
    tracing.recorder.set(None)
    whole, result = node.result.buffer.desc._replace(device=HOST), node.result.desc._replace(device=HOST)
    operands = tuple([ref.desc._replace(constant=False) for ref in node.operands])
    with forcing.within((node.origin.scope[0], (), False)):
        descriptor = Descriptor(Problem(node.steps, operands, result, precision=node.origin.scope[0]))
        # On the host, where the constant is to live.
        descriptor.policy = forcing.on_the_host(forcing.Policy(None, node.origin.policy.excluded))
        memory = arrays.allocator(whole)()
        Builder(descriptor).build_first(descriptor.ranking(), executable)[1](
            [*sources, arrays.shifted(memory, 0, result)]
        )
    return constant(Tensor(whole, memory))


def folded(node: Node) -> tuple[Ref, Folded]:
    """What takes the place of the node's buffer, and what a plan has to keep."""
    result = node.result
    key = node.steps, tuple(map(_identity, node.operands)), result.desc[:3], result.buffer.desc, node.origin.scope[0]
    if (found := _folded.get(key)) is None:
        sources = [*map(array_of, node.operands)]
        found = _folded.setdefault(key, Folded(contextvars.copy_context().run(_run, node, sources), sources))
    return Buffer(found.value.desc, CONSTANT, found.value.data).whole, found
