"""The implementations that exist: ours, loaded on first use, and those that users register."""

import re
from collections.abc import Collection, Sequence
from functools import cache as memoised
from typing import Self

from dispatch import cache
from dispatch.core import host
from dispatch.core.desc import LAYOUTS, integer
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import Implementation
from dispatch.core.locks import importing
from dispatch.definition import find_op, unknown

ENTRY_POINTS = "dispatch.implementations"

_registered: dict[str, Implementation] = {}


@memoised
def _ours_on_host(threads: int) -> tuple[Implementation, ...]:
    with importing:
        from dispatch.impls import numba, reference

    return (reference.Reference(), *numba.implementations(threads))


def on_host(threads: int) -> Sequence[Implementation]:
    """Our host implementations for this many usable threads, and all registered ones."""
    return (*_ours_on_host(threads), *_registered.values())


@memoised
def on_host_for(op: str, threads: int) -> Sequence[Implementation]:
    return [impl for impl in on_host(threads) if op in impl.ops]


def _changed() -> None:
    on_host_for.cache_clear()
    cache.invalidate()


@memoised
def on_device(facts: DeviceFacts, device: Device | None) -> Sequence[Implementation]:
    """Our implementations for a device. Without `device` they can be priced, and no driver is loaded."""
    with importing:
        from dispatch.impls import opencl

    return opencl.implementations(facts, device)


def on_no_device() -> Sequence[Implementation]:
    """The same, for their names and ops alone."""
    return on_device(DeviceFacts("no device", "gpu", 1, 1, 1, 1, False, False, False), None)


@memoised
def _our_names() -> dict[str, Implementation]:
    return {impl.name: impl for impl in (*_ours_on_host(host.MAX_THREADS), *on_no_device())}


def everything() -> dict[str, Implementation]:
    """By name, for any number of threads and any device."""
    return _our_names() | _registered


def matches(name: str, patterns: Collection[str]) -> bool:
    return name in patterns or name.partition(":")[0] in patterns


def check_name(name: object, where: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{where} must be the name of an implementation or a family, got {name!r}")
    if name in _registered or name in _our_names() or name in ("reference", "numba", "opencl"):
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


def registered() -> Sequence[Implementation]:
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
    cache.invalidate()


def get_num_threads() -> int:
    """The most threads that a call may use."""
    return host.usable_threads()
