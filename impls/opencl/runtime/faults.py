"""Errors that only a kernel can find, such as a bad index that lives on the device.

Calls do not wait for their kernels. So a call that checks values gets a word of a table on the device to report in, and
the memory that it writes is marked as in doubt, as is all that later calls make from it. A read of such memory fetches
the table, and raises if one of those calls failed.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import arrays
from dispatch.core.desc import TensorDesc
from dispatch.core.device import Stored
from dispatch.core.errors import IndexOutOfRange
from dispatch.impls.ir.formulas import BAD_INDEX

#: The words of the table. When all are given out, the next call that checks waits for the device.
CALLS = 2048
#: With more parts of one buffer in doubt than this, waiting for the device is quicker than comparing them in each call.
MOST_MARKS = 32

_ORIGIN = np.empty(16, np.uint8)


class Batch:
    """The calls that share one filling of the table. A set of them is an integer, with a bit for each."""

    def __init__(self) -> None:
        self.count = 0
        self.fetched = False
        #: The calls that failed, those of them with a bad index, and those whose error a read has raised.
        self.failed = self.bad_index = self.reported = 0


class Doubt(NamedTuple):
    """The calls that some values are only as good as."""

    batch: Batch
    calls: int

    @property
    def is_cleared(self) -> bool:
        return self.batch.fetched and not self.calls & self.batch.failed


class Mark(NamedTuple):
    """A part of a buffer that is in doubt."""

    desc: TensorDesc
    offset: int
    doubt: Doubt
    #: If only some of a failed call's values are left, a stand-in for the buffer that is not 0 where they are.
    left: np.ndarray | None = None


def _either(first: Doubt | None, second: Doubt | None) -> Doubt | None:
    """Only the latest batch is not fetched, and of calls that are known to have failed one is enough."""
    if first is None or first.is_cleared:
        return second
    if second is None or second.is_cleared or first.batch.fetched:
        return first
    return second if second.batch.fetched else Doubt(first.batch, first.calls | second.calls)


def _within(memory: np.ndarray, part: Mark | Stored) -> np.ndarray:
    """The place of a tensor in bytes on the host that stand for its buffer."""
    return arrays.shifted(memory.view(part.desc.dtype), part.offset, part.desc)


def _overlaps(mark: Mark, tensor: Stored) -> bool:
    if mark.left is not None:
        return bool(_within(mark.left, tensor).any())
    if mark.desc is tensor.desc and mark.offset == tensor.offset:
        return True
    # NumPy only compares the addresses, so these need not exist.
    return arrays.share_memory(_within(_ORIGIN, mark), _within(_ORIGIN, tensor))


def _covers(tensor: Stored, mark: Mark) -> bool:
    (low, high), (start, end) = (
        [(part.offset + edge) * part.desc.dtype.itemsize for edge in part.desc.extent] for part in (tensor, mark)
    )
    same = (mark.desc.shape, mark.desc.strides, start, end) == (tensor.desc.shape, tensor.desc.strides, low, high)
    return same or (tensor.desc.dense and low <= start and end <= high)


class Faults:
    """The doubts on one device. Its lock is held for every method. `fetch` reads the table, and `clear` zeroes it."""

    def __init__(self, fetch: Callable[[], np.ndarray], clear: Callable[[], None], on_mark: Callable[[], None]) -> None:
        """`on_mark` is called before memory gets its first mark, which it must not take along to another tensor."""
        #: False until some call has checked values, so that other programs pay nothing.
        self.possible = False
        self._fetch, self._clear, self._on_mark, self._batch = fetch, clear, on_mark, Batch()
        self._table_is_dirty = False
        #: `doubts` has a thread's calls since it last synchronised, by batch.
        self._thread: Any = threading.local()

    def begin_check(self) -> Doubt:
        """A new call that checks values. Its word of the table is the number of its bit."""
        if self._batch.count == CALLS:
            self._fetch_verdicts()
        if self._table_is_dirty and not self._batch.count:
            self._clear()
            self._table_is_dirty = False
        self.possible, batch = True, self._batch
        own, batch.count = Doubt(batch, 1 << batch.count), batch.count + 1
        earlier = self._unreported()
        latest = _either(earlier.pop(), own) if earlier and earlier[-1].batch is batch else own
        self._thread.doubts = [*earlier[-MOST_MARKS:], latest]
        return own

    def pass_on(self, doubt: Doubt | None, operands: Iterable[Stored], outputs: Iterable[Stored]) -> None:
        """Mark the outputs of a call with its own doubt and those of its operands, in place of what they had.

        The call's kernels have to be queued, as this may fetch the table.
        """
        for tensor in operands:
            if tensor.data.marks:
                doubt = _either(doubt, self._doubt_of(tensor))
        for tensor in outputs:
            memory = tensor.data
            if memory.marks:
                memory.marks = [rest for mark in memory.marks if (rest := self._after_writing(mark, tensor, doubt))]
            if doubt is not None and not doubt.is_cleared:
                if not memory.marks:
                    self._on_mark()
                memory.marks = [*memory.marks, Mark(tensor.desc, tensor.offset, doubt)]
                if len(memory.marks) > MOST_MARKS:
                    self._fetch_verdicts()

    def _after_writing(self, mark: Mark, tensor: Stored, doubt: Doubt | None) -> Mark | None:
        """What is left of a mark when `tensor` is written with values that have `doubt`."""
        if mark.doubt.is_cleared or _covers(tensor, mark):
            return None
        inherits = doubt is not None and doubt.batch is mark.doubt.batch and not mark.doubt.calls & ~doubt.calls
        if inherits or not _overlaps(mark, tensor):
            return mark
        # Keeping track of single elements is slow, so first see whether the call failed at all.
        if not mark.doubt.batch.fetched:
            self._fetch_verdicts()
        if mark.doubt.is_cleared:
            return None
        left = mark.left
        if left is None:
            left = np.zeros(-(-tensor.data.buffer.size // _ORIGIN.size) * _ORIGIN.size, np.uint8)
            _within(left, mark)[...] = 1
        _within(left, tensor)[...] = 0
        return mark._replace(left=left) if left.any() else None

    def verify(self, tensor: Stored) -> None:
        """Raise if the tensor was made by a call that failed, or from the result of one."""
        if tensor.data.marks:
            self._raise(self._doubt_of(tensor))

    def verify_own_calls(self) -> None:
        """Raise if one of this thread's calls failed since it last asked, unless a read has said so."""
        doubts, self._thread.doubts = self._unreported(), ()
        for doubt in doubts:
            self._raise(doubt)

    def _unreported(self) -> list[Doubt]:
        own = (Doubt(batch, calls & ~batch.reported) for batch, calls in getattr(self._thread, "doubts", ()))
        return [doubt for doubt in own if not doubt.is_cleared]

    def _doubt_of(self, tensor: Stored) -> Doubt | None:
        doubt = None
        for mark in tensor.data.marks:
            if not mark.doubt.is_cleared and _overlaps(mark, tensor):
                doubt = _either(doubt, mark.doubt)
        return doubt

    def _raise(self, doubt: Doubt | None) -> None:
        if doubt is None:
            return
        batch = doubt.batch
        if not batch.fetched:
            self._fetch_verdicts()
        failed = doubt.calls & batch.failed
        batch.reported |= failed
        if failed & batch.bad_index:
            raise IndexOutOfRange("an earlier call on the device had indices or lengths that are out of range")
        if failed:
            raise ValueError("pow: in an earlier call on the device, b held a negative power of an integer")

    def _fetch_verdicts(self) -> None:
        batch, codes = self._batch, self._fetch()
        for call in np.flatnonzero(codes[: batch.count]).tolist():
            self._table_is_dirty = True
            batch.failed |= 1 << call
            batch.bad_index |= bool(codes[call] & BAD_INDEX) << call
        batch.fetched, self._batch = True, Batch()
