"""The bound on the plans that all compiled functions keep between them."""

import itertools
import weakref
from collections.abc import Hashable

from dispatch.core import changes
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.graph.variant import Variant

CAPACITY_BYTES = 256 << 20


class Variants(dict[Hashable, Variant]):
    """Those of one function, oldest first. They go with it, and so do the weights that they hold."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]
    nbytes = 0


_all: weakref.WeakSet[Variants] = weakref.WeakSet()
_lock, _ages = fork_safe_lock(), itertools.count()
#: Counts the times that all were dropped, so that a plan which was chosen before one is not kept after it.
generation = 0


def nbytes() -> int:
    with _lock:
        return sum([own.nbytes for own in _all])


def keep(variants: Variants, key: Hashable, variant: Variant, chosen_in: int) -> None:
    """The oldest make room. The newest stays whatever its size, or its function would be traced in every call."""
    with _lock:
        if chosen_in != generation:
            return
        _all.add(variants)
        _drop(variants, key)
        total = nbytes() + variant.nbytes
        while total > CAPACITY_BYTES and any(_all):
            oldest = min(filter(None, _all), key=lambda own: next(iter(own.values())).age)
            total -= _drop(oldest, next(iter(oldest)))
        variants[key], variant.age = variant, next(_ages)
        variants.nbytes += variant.nbytes


def _drop(variants: Variants, key: Hashable) -> int:
    freed = variants.pop(key).nbytes if key in variants else 0
    variants.nbytes -= freed
    return freed


def _forget() -> None:
    global generation
    with _lock:
        generation += 1
        for variants in [*_all]:
            variants.clear()
            variants.nbytes = 0


after_fork(_forget)
changes.listeners.append(_forget)
