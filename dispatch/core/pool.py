"""A pool of memory blocks, whose size follows what was recently in use."""

import itertools
import sys
import weakref
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from dispatch.core.locks import fork_safe_lock

#: The most that was in use is remembered for one to two times this many requests.
PERIOD = 512
#: The latest holders, which are lent again as they are once nobody else refers to them. A loop has two or three.
RECENT = 4


def _references_when_unused() -> int:
    """What a taker sees of a holder that only the pool refers to. It differs between versions of Python."""
    recent = [(0, object())]
    for _, holder in recent:
        return getrefcount(holder)
    raise AssertionError


_UNUSED = _references_when_unused()
#: Without the GIL, a thread may not see at once the reference that another has taken.
_COUNTS_ARE_EXACT = getattr(sys, "_is_gil_enabled", lambda: True)()


class _Loan(weakref.ref[Any]):
    """A weak reference to the object that holds a block. `block` is None once the pool no longer wants it back."""

    __slots__ = ("asked", "block", "nbytes")
    __hash__, __eq__ = object.__hash__, object.__eq__
    block: Any
    #: The size of the block, and the size that was asked for.
    nbytes: int
    asked: int


class Pool:
    """Lends blocks, each inside an object that `wrap` makes, and takes a block back when that object is gone.

    Blocks that are idle and in use together stay within twice the most that was recently in use, plus `slack`. The pool
    holds on to at most `capacity` bytes, lent ones included, so no more than that can ever be idle.

    No Python code runs when an object goes. A signal handler may run inside any Python code, and what it raises in a
    finaliser, such as `KeyboardInterrupt`, is lost. So the callback of a loan is only `list.append`.
    """

    def __init__(
        self,
        make: Callable[[int], Any],
        wrap: Callable[[Any], Any],
        capacity: int,
        slack: int,
        watched: Callable[[Any], Any] = lambda holder: holder,
        lock: Any = None,
    ) -> None:
        """`watched` gives the part of a holder whose end ends the loan. If `make` takes a lock, the pool has to share
        that `lock`: with two, a thread that calls the pool under the first would take them in the other order.
        """
        self.capacity, self.slack = capacity, slack
        self._make, self._wrap, self._watched = make, wrap, watched
        #: The size that was asked for, and the holder. Their blocks count as in use until the next `_lend`.
        self._recent: list[tuple[int, Any]] = []
        #: Idle blocks by size, and the loans that the pool wants back. Both have the oldest first.
        self._idle: dict[int, list[Any]] = {}
        self._lent: dict[_Loan, None] = {}
        self._given_away: set[_Loan] = set()
        self._ended: list[_Loan] = []
        self._on_end = self._ended.append
        self._idle_bytes = self._lent_bytes = self._in_use = self._asked = 0
        self._peak = self._earlier_peak = 0
        #: Gives 0 for the last request of each period.
        self._requests = itertools.cycle(range(PERIOD - 1, -1, -1))
        self._lock = lock or fork_safe_lock()

    @staticmethod
    def size_class(nbytes: int) -> int:
        """Round up to one of eight sizes per doubling, so that growing tensors find blocks to reuse."""
        step = 1 << max(nbytes.bit_length() - 4, 8)
        return max(-(-nbytes // step), 1) * step

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            self._take_back()
            return self._idle_bytes

    def holders(self) -> list[Any]:
        """The objects that hold a block now. It takes no lock, so that a forked child can ask at once."""
        return [loan() for loan in (*self._lent, *self._given_away)]

    def taker(self, nbytes: int) -> Callable[[], Any]:
        """A function that gives an object from `wrap`, with a block of at least `nbytes`."""
        requests = self._requests

        def take() -> Any:
            # This needs no lock. A thread refers to a holder before it counts, so of two that try it, neither gets it.
            if more := next(requests):
                recent = self._recent
                for asked, holder in recent:
                    # Another thread may have called `forget_recent` since.
                    if asked == nbytes and getrefcount(holder) == _UNUSED and recent is self._recent:
                        return holder
                del recent
                holder = None
            with self._lock:
                return self._lend(nbytes, ends_period=not more)

        return take

    def _lend(self, nbytes: int, ends_period: bool) -> Any:
        self._take_back()
        if ends_period:
            self._earlier_peak, self._peak = self._peak, self._asked
            self._trim(self._allowed(0))
        asked = nbytes
        if self._asked + asked > self._peak:
            self._peak = self._asked + asked
        if nbytes not in self._idle:
            nbytes = self._find_room(nbytes)
        block = self._pop(nbytes) if nbytes in self._idle else self._new(nbytes)
        holder = self._wrap(block)
        if _COUNTS_ARE_EXACT:
            self._recent.append((asked, holder))
        loan = _Loan(self._watched(holder), self._on_end)
        loan.block, loan.nbytes, loan.asked = block, nbytes, asked
        self._lent[loan] = None
        self._lent_bytes += nbytes
        self._in_use += nbytes
        self._asked += asked
        while self._lent_bytes + self._idle_bytes > self.capacity and self._lent:
            self._give_away(loan if nbytes > self.capacity and loan in self._lent else next(iter(self._lent)))
        return holder

    def clear(self) -> None:
        """Release all idle blocks."""
        with self._lock:
            self._take_back()
            self._trim(0)
            self._earlier_peak = self._peak = self._asked

    def forget_recent(self) -> None:
        """So that no holder so far is lent again as it is."""
        with self._lock:
            self._recent = []

    def _take_back(self) -> None:
        in_use = []
        for asked, holder in self._recent[1 - RECENT :]:
            if getrefcount(holder) > _UNUSED:
                in_use.append((asked, holder))
        self._recent, holder = in_use, None
        while self._ended:
            loan = self._ended.pop()
            self._in_use -= loan.nbytes
            self._asked -= loan.asked
            if loan in self._lent:
                del self._lent[loan]
                self._lent_bytes -= loan.nbytes
                self._idle_bytes += loan.nbytes
                if loan.nbytes in self._idle:
                    self._idle[loan.nbytes].append(loan.block)
                else:
                    self._idle[loan.nbytes] = [loan.block]
            else:
                self._given_away.discard(loan)

    def _pop(self, nbytes: int) -> Any:
        blocks = self._idle[nbytes]
        if len(blocks) == 1:
            del self._idle[nbytes]
        self._idle_bytes -= nbytes
        return blocks.pop()

    def _allowed(self, nbytes: int) -> int:
        """The bytes that may be idle beside a new block."""
        return min(2 * max(self._peak, self._earlier_peak) + self.slack - self._in_use, self.capacity) - nbytes

    def _find_room(self, nbytes: int) -> int:
        """The size to use when no idle block fits exactly. A larger block is better than releasing some."""
        if self._idle_bytes > self._allowed(nbytes):
            if larger := [size for size in self._idle if nbytes < size <= 2 * nbytes]:
                return min(larger)
            self._trim(self._allowed(nbytes))
        return nbytes

    def _new(self, nbytes: int) -> Any:
        try:
            return self._make(nbytes)
        except MemoryError:
            self.clear()
            return self._make(nbytes)

    def _trim(self, most: int) -> None:
        while self._idle and self._idle_bytes > most:
            self._pop(next(iter(self._idle)))

    def _give_away(self, loan: _Loan) -> None:
        """The block is then released with its holder. The oldest loans are the least likely to end soon."""
        del self._lent[loan]
        self._lent_bytes -= loan.nbytes
        loan.block, self._recent = None, []
        self._given_away.add(loan)
