"""The implementations that exist: those of the back ends, and those that users register."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Self

from dispatch.core import changes, host
from dispatch.core.desc import LAYOUTS, integer
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import BaseImplementation, Implementation
from dispatch.core.names import unknown
from dispatch.core.op import find_op, op_behind
from dispatch.impls.backends import BACKENDS

ENTRY_POINTS = "dispatch.implementations"

_registered: dict[str, BaseImplementation] = {}


@cache
def _ours_on_host(threads: int) -> Sequence[BaseImplementation]:
    return [impl for backend in BACKENDS for impl in backend.on_host(threads)]


def on_host(threads: int) -> Sequence[BaseImplementation]:
    """Our host implementations for this many usable threads, and all registered ones."""
    return (*_ours_on_host(threads), *_registered.values())


@cache
def on_host_for(op: str, threads: int) -> Sequence[BaseImplementation]:
    return [impl for impl in on_host(threads) if op in impl.ops]


def _changed() -> None:
    on_host_for.cache_clear()
    changes.announce()


@cache
def on_device(facts: DeviceFacts, device: Device | None) -> Sequence[BaseImplementation]:
    """Our implementations for a device. Without `device` they can be priced, and no driver is loaded."""
    return [impl for backend in BACKENDS if backend.name == facts.backend for impl in backend.on_device(facts, device)]


@cache
def on_no_device() -> Sequence[BaseImplementation]:
    """The same, for their names and ops alone."""
    facts = DeviceFacts("no device", "gpu", 1, 1, 1, 1, False, False, False)
    return [impl for backend in BACKENDS for impl in backend.on_device(facts, None)]


@cache
def _our_names() -> dict[str, BaseImplementation]:
    return {impl.name: impl for impl in (*_ours_on_host(host.MAX_THREADS), *on_no_device())}


def everything() -> dict[str, BaseImplementation]:
    """By name, for any number of threads and any device."""
    return _our_names() | _registered


def implementations(op: str | None = None) -> list[str]:
    """The names that can be forced with the usable threads: all of them, or those that have a kernel for `op`.

    It loads no driver, so it lists those for a device whether or not there is one.
    """
    wanted = None if op is None else op_behind(op).name
    listed = (*on_host(host.usable_threads()), *on_no_device())
    return [impl.name for impl in listed if wanted is None or wanted in impl.ops]


def matches(name: str, patterns: Collection[str]) -> bool:
    return name in patterns or name.partition(":")[0] in patterns


def check_name(name: object, where: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{where} must be the name of an implementation or a family, got {name!r}")
    if name in _registered or name in _our_names() or any(name == backend.name for backend in BACKENDS):
        return
    names = {*_our_names(), *_registered}
    families = {known.partition(":")[0] for known in names}
    if name not in families:
        raise ValueError(f"{where}: {unknown('implementation', name, families | names)}")


class Registration:
    """Undoes a `register`, through `undo()` or at the end of a `with` block."""

    def __init__(self, implementation: Implementation) -> None:
        self.implementation = implementation

    def undo(self) -> None:
        if _registered.get(self.implementation.name) is self.implementation:
            del _registered[self.implementation.name]
            _changed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def is_registered(implementation: BaseImplementation) -> bool:
    return implementation.name in _registered


def registered() -> Sequence[BaseImplementation]:
    return tuple(_registered.values())


def register(implementation: Implementation) -> Registration:
    """Add an implementation. Until a model prices it (see `calibrate`), it runs only when forced."""
    if not isinstance(implementation, Implementation):
        raise TypeError(f"register: expected an instance of dispatch.Implementation, got {implementation!r}")
    name, ops = getattr(implementation, "name", None), getattr(implementation, "ops", None)
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+:[\w.-]+", name):
        raise ValueError(f"register: name must have the form 'family:variant', got {name!r}")
    if name in _registered or name in _our_names():
        raise ValueError(f"register: there is already an implementation named {name!r}")
    if not ops or isinstance(ops, str):
        raise TypeError(f"register: ops of {name} must be a collection of op names, got {ops!r}")
    for op in (*ops, *(implementation.post_ops or ())):
        find_op(op, f"op in {name}:")
    for layout in implementation.layouts or ():
        if layout not in LAYOUTS:
            raise unknown(f"layout in {name}:", layout, LAYOUTS)
    _registered[name] = implementation
    _changed()
    return Registration(implementation)


def load_plugins() -> None:
    """Register what installed packages offer: each entry point names a class or function that gives an instance."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        implementation = entry.load()()
        if implementation.name not in _registered:
            register(implementation)


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads, within the CPU affinity and quota. None restores the default."""
    if count is not None and integer(count, "set_num_threads: count") < 1:
        raise ValueError(f"set_num_threads: count must be 1 or more, got {count}")
    host.request_threads(None if count is None else int(count))
    changes.announce()


def get_num_threads() -> int:
    """The most threads that a call may use."""
    return host.usable_threads()
