"""From a function and the arguments of one call to its graph."""

import enum
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.op import FUNCTIONS
from dispatch.eager.values import storage
from dispatch.graph import trees
from dispatch.graph.nodes import ARGUMENT, CAPTURED, TEMPORARY, Buffer, Graph, Ref
from dispatch.graph.sharing import Pairs, Sharing, join_groups
from dispatch.graph.traced import TracingError
from dispatch.graph.tracer import Tracer
from dispatch.selection import forcing
from dispatch.tensor import constant
from dispatch.tensor.operands import coerce, desc_of, is_irregular

#: Besides tensors, a result may hold these. No later call could change one, and none can hide a traced tensor.
_IMMUTABLE = (type(None), numbers.Number, np.generic, str, bytes, np.dtype, type, enum.Enum, range)


class Returned(Struct):
    """In the tree of a function's results: the tensor with this place in `Graph.results`."""

    number: int


class Capture(Struct):
    graph: Graph
    #: The function's results, with a `Returned` for each tensor.
    tree: Any
    #: Where those go, unless the function says. None if it has no tensor among its arguments.
    home: str | None
    #: For a function that writes an argument or a captured tensor: how to tell what shares memory, and what did.
    sharing: Sharing | None
    pairs: Pairs
    #: The arrays that the function made for itself and only read, as constants.
    constants: dict[Buffer, Ref]
    #: Those that it also wrote, each with the values that it had when it was made.
    fresh: list[tuple[np.ndarray, np.ndarray]]


def _returned(tracer: Tracer, leaf: Any, results: list[Ref], name: str) -> Any:
    if not trees.is_tensor(leaf):
        if isinstance(leaf, _IMMUTABLE):
            return leaf
        raise TracingError(
            f"{name} returned a {type(leaf).__name__}; a compiled function's results are tensors, numbers and strings, "
            "in tuples, lists and dicts"
        )
    ref = tracer.ref_of(leaf := coerce(leaf, f"a result of {name}"))
    # An argument that the function wrote is returned as `out=` is. Anything else has to be the caller's own.
    if ref.buffer.kind != TEMPORARY and not (ref.buffer.kind == ARGUMENT and ref.buffer.is_mutable):
        ref = FUNCTIONS["astype"](leaf, ref.desc.dtype).ref
    ref.buffer.is_returned = True
    results.append(ref)
    return Returned(len(results) - 1)


def _run(tracer: Tracer, function: Callable[..., Any], call: Any, arguments: Sequence[Buffer]) -> tuple[Any, list[Ref]]:
    """When this returns, only the tracer refers to what the function made for itself."""
    name, buffers = getattr(function, "__name__", "the function"), iter(arguments)
    call = trees.mapped(call, lambda leaf: tracer.traced(next(buffers).whole) if trees.is_tensor(leaf) else leaf)
    before, results = trees.leaves(call), list[Ref]()
    with tracer.recording(forcing.current_scope()):
        tree = trees.mapped(function(*call[0], **call[1]), lambda leaf: _returned(tracer, leaf, results, name))
    for buffer in tracer.originals:
        if type(tracer.originals[buffer]) is np.ndarray:
            tracer.check_unchanged(buffer)
    if [*map(id, trees.leaves(call))] != [*map(id, before)]:
        raise TracingError(
            f"{name} changed a list or dict among its arguments, which a later call would not do. Return the new "
            "values, or write into the tensors with out="
        )
    return tree, results


def _owner(array: np.ndarray) -> Any:
    return array if array.base is None else array.base


def _made_by_the_function(tracer: Tracer) -> dict[Buffer, np.ndarray]:
    """The captured arrays that nobody else can reach any more, each with the array that owns its memory."""
    buffers = [own for own in tracer.originals if own.kind == CAPTURED and type(tracer.originals[own]) is np.ndarray]
    # Our own references: the buffer and the tracer each have one to an array, and a view has one to its owner.
    ours = Counter([id(own.value) for own in buffers] * 2 + [id(own.value.base) for own in buffers])
    arrays = {id(array): array for own in buffers for array in (own.value, _owner(own.value))}
    # Counting takes some references of its own, as many as this new array shows.
    arrays[0] = np.empty(0)
    counts = {key: sys.getrefcount(arrays[key]) - ours[key] for key in arrays}
    alone = {key for key, count in counts.items() if count == counts[0]}
    owners = {own: _owner(own.value) for own in buffers}
    shared = {id(owner) for own, owner in owners.items() if not {id(own.value), id(owner)} <= alone}
    return {
        own: owner
        for own, owner in owners.items()
        if id(owner) not in shared and type(owner) is np.ndarray and owner.flags.owndata
    }


def capture(function: Callable[..., Any], call: Any, tensors: Sequence[Any], place: str | None) -> Capture:
    """`call` has the positional and the keyword arguments, and `tensors` are those among them."""
    tracer = Tracer(place)
    descs = [desc_of(tensor, "an argument of a compiled function") for tensor in tensors]
    arguments = [Buffer(desc, ARGUMENT, number) for number, desc in enumerate(descs)]
    tree, results = _run(tracer, function, call, arguments)

    own = _made_by_the_function(tracer)
    written = {id(owner): owner for buffer, owner in own.items() if buffer.is_mutable}
    constants = {
        buffer: tracer.ref_of(constant(buffer.value)) for buffer, owner in own.items() if id(owner) not in written
    }
    externals = arguments + [own for own in tracer.captured.values() if own.kind == CAPTURED and own not in constants]
    for buffer in externals[len(arguments) :]:
        if type(buffer.value) is np.ndarray and is_irregular(buffer.value):
            raise TracingError(
                "the function captured an array in another byte order, or with strides that split its elements; pass "
                "it as an argument, or capture a copy"
            )
    sharing = None
    pairs: Pairs = ()
    if any([buffer.is_mutable for buffer in externals]):
        sharing = Sharing(externals, len(arguments))
        if TensorDesc not in map(type, tensors):
            join_groups(externals, pairs := sharing.pairs([*map(storage, tensors)]))
    home = next((desc.device for desc in descs if desc.device != HOST), HOST if descs else None)
    fresh = [(owner, owner.copy()) for owner in written.values()]
    return Capture(Graph(tracer.nodes, results, externals), tree, home, sharing, pairs, constants, fresh)
