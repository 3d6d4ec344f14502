"""The bounded cache of primitives."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dispatch.core import arrays
from dispatch.core.locks import ForkSafeLock, after_fork

if TYPE_CHECKING:
    from dispatch.primitive import Primitive

CAPACITY = 4096

primitives: dict[Any, "Primitive"] = {}
#: Counts the times that the cache was emptied, so that a primitive chosen before one is not stored after it.
generation = 0
_misses = 0
_lock = ForkSafeLock()


class CacheInfo(NamedTuple):
    size: int
    capacity: int
    misses: int
    #: Oldest first.
    primitives: tuple["Primitive", ...]


def store(key: Any, primitive: "Primitive", chosen_in: int) -> None:
    global _misses
    with _lock, suppress(TypeError):  # A valid argument with no hash, such as a dtype given as a dict.
        _misses += 1
        if chosen_in == generation:
            if len(primitives) >= CAPACITY:
                for old in list(primitives)[: max(CAPACITY // 64, 1)]:
                    del primitives[old]
            primitives[key] = primitive


def invalidate() -> None:
    """Forget all choices. Whatever changes the model, the registry or the thread count calls this."""
    global generation
    with _lock:
        generation += 1
        primitives.clear()


def cache_info() -> CacheInfo:
    """The primitives that calls have cached, and how many calls missed since the cache was last cleared."""
    with _lock:
        return CacheInfo(len(primitives), CAPACITY, _misses, tuple(primitives.values()))


def cache_clear() -> None:
    """Drop all cached primitives, and the host memory that is pooled for results. Compiled kernels stay."""
    global _misses
    invalidate()
    _misses = 0
    arrays.pool.clear()


after_fork(invalidate)
