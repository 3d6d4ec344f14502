"""The bounded cache of primitives."""

from contextlib import suppress
from typing import Any, NamedTuple

from dispatch.core import arrays, changes
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.eager.primitive import Primitive
from dispatch.tensor import devices

#: The most primitives, and the most memory that they may hold between them.
CAPACITY, CAPACITY_BYTES = 4096, 64 << 20

primitives: dict[Any, Primitive] = {}
#: Counts the times that the cache was emptied, so that a primitive chosen before one is not stored after it.
generation = 0
_misses = _nbytes = 0
_lock = fork_safe_lock()


class CacheInfo(NamedTuple):
    size: int
    capacity: int
    misses: int
    #: Oldest first.
    primitives: tuple[Primitive, ...]

    @property
    def nbytes(self) -> int:
        """A bound of the memory that the primitives hold."""
        return sum(primitive.nbytes for primitive in self.primitives)

    def __repr__(self) -> str:
        return f"CacheInfo(size={self.size}, capacity={self.capacity}, misses={self.misses}, nbytes={self.nbytes})"


def store(key: Any, primitive: Primitive, chosen_in: int) -> None:
    global _misses, _nbytes
    with _lock, suppress(TypeError):  # A valid argument with no hash, such as a dtype given as a dict.
        _misses += 1
        nbytes = primitive.nbytes
        if chosen_in != generation or nbytes > CAPACITY_BYTES or key in primitives:
            return
        if len(primitives) >= CAPACITY or _nbytes + nbytes > CAPACITY_BYTES:
            # Several at once, as a dict is slow to find its first key after many were deleted.
            for count, old in enumerate(list(primitives)):
                if count >= max(CAPACITY // 64, 1) and _nbytes + nbytes <= CAPACITY_BYTES:
                    break
                _nbytes -= primitives.pop(old).nbytes
        primitives[key] = primitive
        _nbytes += nbytes


def invalidate() -> None:
    """Forget all choices."""
    global generation, _nbytes
    with _lock:
        generation += 1
        primitives.clear()
        _nbytes = 0


def cache_info() -> CacheInfo:
    """The primitives that calls have cached, and how many calls missed since the cache was last cleared."""
    with _lock:
        return CacheInfo(len(primitives), CAPACITY, _misses, tuple(primitives.values()))


def cache_clear() -> None:
    """Drop all cached primitives and plans, and the memory that is kept for later results. Compiled kernels stay."""
    global _misses
    changes.announce()
    _misses = 0
    arrays.pool.clear()
    for device in devices.opened():
        device.release_idle()


after_fork(invalidate)
changes.listeners.append(invalidate)
