"""`compile`: the public way into graphs."""

import functools
import sys
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, overload

import numpy as np

from dispatch.core import tracing
from dispatch.core.arrays import share_memory
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.errors import AllocationError, FallbackWarning
from dispatch.eager.values import regular
from dispatch.graph import plans, trees
from dispatch.graph.capture import capture
from dispatch.graph.plan import Plan
from dispatch.graph.variant import Variant
from dispatch.selection.forcing import current_scope
from dispatch.tensor import devices
from dispatch.tensor.operands import is_irregular

_recorder = tracing.recorder.get


class Compiled:
    """A function that runs as a plan. Several threads may call it at once."""

    def __init__(self, function: Callable[..., Any], device: Any = None) -> None:
        if not callable(function):
            raise TypeError(f"compile: function must be callable, got {function!r:.80}; a device is given as device=")
        self._function, self._device, self._variants = function, device, plans.Variants()
        self._name = getattr(function, "__name__", type(function).__name__)
        functools.update_wrapper(self, function, updated=())

    def _place(self) -> str | None:
        return self._device if self._device in (None, HOST) else devices.find(self._device).name

    def _signature(self, args: Any, kwargs: Any) -> tuple[Hashable, list[Any]]:
        key: list[Any] = [current_scope(), *kwargs]
        tensors: list[Any] = []
        trees.add_signature((*args, *kwargs.values()) if kwargs else args, key, tensors)
        return tuple(key), tensors

    def _cached(self, key: Hashable, call: Any) -> Variant | None:
        try:
            return self._variants.get(key)
        except TypeError:
            kinds = [type(own).__name__ for own in trees.leaves(call) if not (trees.is_tensor(own) or _has_hash(own))]
            raise TypeError(
                f"{self._name} is compiled for the value of each argument that is no tensor, so that needs a hash, "
                f"and a {kinds[0]} has none. Pass it as a tuple or a dict, or let the function capture it"
            ) from None

    def _made(self, key: Hashable, call: Any, tensors: list[Any], place: str | None) -> Variant:
        for tensor in tensors:
            tracing.refuse_traced(tensor, self._name)
        generation = plans.generation
        variant = Variant(self._name, capture(self._function, call, tensors, place), is_first=not self._variants)
        plans.keep(self._variants, key, variant, generation)
        return variant

    def _variant(self, key: Hashable, call: Any, tensors: list[Any]) -> tuple[Hashable, Variant, list[Any]]:
        """With its key, and the tensors as its kernels take them."""
        variant, arguments = self._cached(key, call) or self._made(key, call, tensors, self._place()), tensors
        if variant.wrapped:
            arguments = [own.data if n in variant.wrapped else own for n, own in enumerate(tensors)]
        if variant.sharing and (pairs := variant.sharing.pairs(arguments)) != variant.pairs:
            key = key, pairs
            variant = self._variants.get(key) or self._made(key, call, tensors, self._place())
        return key, variant, arguments

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := _recorder()) is not None:
            return self._inline(tracer, args, kwargs)
        key, tensors = self._signature(args, kwargs)
        variant = self._cached(key, (args, kwargs))
        if variant is not None and variant.is_direct:
            return variant.run(tensors, tensors)
        if variant is None and TensorDesc in map(type, tensors):
            raise TypeError(f"{self._name}: a TensorDesc has no values, so only describe takes one")
        if variant is None and any([type(own) is np.ndarray and is_irregular(own) for own in tensors]):
            return self._on_copies(args, kwargs)
        key, variant, arguments = self._variant(key, (args, kwargs), tensors)
        try:
            return variant.run(arguments, tensors)
        except AllocationError as error:
            if not variant.is_moved:
                raise
            message = f"the device has no room for {self._name}, so that runs on the host: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return self._made(key, (args, kwargs), tensors, HOST).run(arguments, tensors)

    def _inline(self, tracer: Any, args: Any, kwargs: Any) -> Any:
        """Within another compiled function it is a part of that one's graph."""
        outer, tracer.place = tracer.place, self._place() or tracer.place
        try:
            return self._function(*args, **kwargs)
        finally:
            tracer.place = outer

    def _on_copies(self, args: Any, kwargs: Any) -> Any:
        """For arrays that no description fits, such as those in another byte order."""
        arrays = [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, np.ndarray)]
        given = {id(own): own for own in arrays if is_irregular(own)}
        if any([share_memory(own, other) for own in given.values() for other in arrays if other is not own]):
            # Copies would not see each other's writes.
            return self._function(*args, **kwargs)
        copies = {key: regular(own) for key, own in given.items()}
        args, kwargs = trees.mapped((args, kwargs), lambda leaf: copies.get(id(leaf), leaf))
        try:
            results = self(*args, **kwargs)
        finally:
            for key, copy in copies.items():
                if copy.tobytes() != regular(given[key]).tobytes():
                    np.copyto(given[key], copy)
        originals = {id(copy): given[key] for key, copy in copies.items()}
        return trees.mapped(results, lambda leaf: originals.get(id(leaf), leaf))

    def describe(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan of the call with these arguments, without running it. A `TensorDesc` can stand for any tensor."""
        key, tensors = self._signature(args, kwargs)
        if any([type(own) is TensorDesc or (type(own) is np.ndarray and is_irregular(own)) for own in tensors]):
            return Variant(self._name, capture(self._function, (args, kwargs), tensors, self._place())).plan
        return self._variant(key, (args, kwargs), tensors)[1].plan

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has plans of its own for each object, which go with that."""
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        if type(getattr(instance, "__dict__", None)) is not dict:
            # A class, or an object with slots, is an argument like any other.
            return types.MethodType(self, instance)
        methods = vars(instance).setdefault("_compiled_methods", _Methods())
        if (bound := methods.get(self)) is None or bound._function.__self__ is not instance:
            methods = vars(instance)["_compiled_methods"] = methods if bound is None else _Methods()
            bound = methods[self] = Compiled(self._function.__get__(instance, owner), self._device)
        return bound

    def __reduce__(self) -> Any:
        """By its name where it has taken the function's, as a decorator makes it. Plans are made anew."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        return self.__qualname__ if found is self else (Compiled, (self._function, self._device))

    def __repr__(self) -> str:
        return f"<compiled {self._name}, with {len(self._variants)} plans>"


class _Methods(dict[Compiled, Any]):
    """An object's compiled methods. A copy or a pickle of the object starts with none."""

    def __reduce__(self) -> Any:
        return _Methods, ()


def _has_hash(value: Any) -> bool:
    try:
        return hash(value) is not None
    except TypeError:
        return False


@overload
def compile(function: Callable[..., Any], *, device: Any = None) -> Compiled: ...
@overload
def compile(*, device: Any = None) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(function: Callable[..., Any] | None = None, *, device: Any = None) -> Any:
    """Trace a function of this library's ops once for each signature, plan it as a whole, and replay that plan.

    Fusion, layouts, places and implementations are chosen together. `device` puts all its work on "cpu" or on that
    device. The results live where the arguments do.
    """
    return functools.partial(Compiled, device=device) if function is None else Compiled(function, device)
