"""A bounded pool of idle memory blocks."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any


class Pool:
    """Keeps up to `capacity` bytes of blocks that were given back, for the next request of the same size.

    `give` runs in finalisers, which can interrupt any code, this class's own included. So nothing here waits for the
    lock: who finds it taken makes a new block, or drops the old one.
    """

    def __init__(self, make: Callable[[int], Any], capacity: int) -> None:
        self.capacity = capacity
        self._make = make
        self.idle_bytes = 0
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()

    @staticmethod
    def size_class(nbytes: int) -> int:
        """Round up to one of eight sizes per doubling, so that growing tensors find blocks to reuse."""
        step = 1 << max(nbytes.bit_length() - 4, 8)
        return max(-(-nbytes // step), 1) * step

    def take(self, nbytes: int) -> Any:
        if self._lock.acquire(False):
            try:
                if blocks := self._idle[nbytes]:
                    self.idle_bytes -= nbytes
                    return blocks.pop()
            finally:
                self._lock.release()
        try:
            return self._make(nbytes)
        except MemoryError:
            self.clear()
            return self._make(nbytes)

    def give(self, nbytes: int, block: Any) -> None:
        if nbytes <= self.capacity and self._lock.acquire(False):
            try:
                if self.idle_bytes + nbytes > self.capacity:
                    self._trim(self.capacity - nbytes)
                self._idle[nbytes].append(block)
                self.idle_bytes += nbytes
            finally:
                self._lock.release()

    def _trim(self, most: int) -> None:
        """Release blocks, first of the sizes that were met longest ago."""
        for nbytes in list(self._idle):
            blocks = self._idle.pop(nbytes)
            while blocks and self.idle_bytes > most:
                blocks.pop()
                self.idle_bytes -= nbytes
            if blocks:
                self._idle[nbytes] = blocks
            if self.idle_bytes <= most:
                return

    def clear(self) -> None:
        if self._lock.acquire(False):
            try:
                self._trim(0)
            finally:
                self._lock.release()
