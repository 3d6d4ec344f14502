"""Host memory: seeing it through a description, and allocating it.

The memory of a host tensor is always an array shaped like `desc.padded()`.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from pickle import PickleBuffer
from typing import Any

import numpy as np

from dispatch.core import host
from dispatch.core.desc import TensorDesc
from dispatch.core.locks import fork_safe_lock
from dispatch.core.pool import Pool

#: glibc may hand memory above 128 KiB back to the system, and every page of it then faults when it is used again.
POOLED_BYTES = 128 << 10
PAGE, CACHE_LINE = 4096, 64
#: The effort that NumPy may spend on showing that two arrays with interleaved elements share none.
MAX_WORK = 1000
#: The packed copies of a constant may cover it this many times. Growing slices would otherwise keep one each, for ever.
MAX_COVERS = 4
#: What a copy counts as at least, for the objects around it.
LEAST_COPY_BYTES = 1024

_SUBNORMAL = np.array(1, np.int64).view(np.float64).item()
_copies_lock = fork_safe_lock()


class _View:
    def __init__(self, base: np.ndarray, interface: dict[str, Any]) -> None:
        self.base = base
        self.__array_interface__ = interface


def shifted(data: np.ndarray, shift: int, desc: TensorDesc) -> np.ndarray:
    """The memory that starts `shift` elements after `data` does, as an array shaped like `desc.padded()`."""
    raw, size = desc.padded(), data.itemsize
    start = (data.ctypes.data + shift * size, not data.flags.writeable)
    strides = tuple([stride * size for stride in raw.strides])
    interface = {"version": 3, "data": start, "typestr": f"|V{size}", "shape": raw.shape, "strides": strides}
    return np.asarray(_View(data, interface)).view(desc.dtype)


def writable(array: np.ndarray) -> np.ndarray:
    """A view that may be written, of memory that NumPy only took to be read-only."""
    return np.asarray(_View(array, {**array.__array_interface__, "data": (array.ctypes.data, False)}))


def share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    """False only where they surely share none."""
    # Two arrays that each own their memory are the common case, and by far the quickest to tell apart.
    if first.base is None and second.base is None and first is not second:
        return False
    try:
        return np.may_share_memory(first, second) and np.shares_memory(first, second, max_work=MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def unpack(data: np.ndarray, desc: TensorDesc) -> np.ndarray:
    """The logical values of a host tensor."""
    if not desc.blocking:
        return data
    axis = desc.channel_axis
    merged = data.reshape(*desc.shape[:axis], data.shape[axis] * desc.block, *desc.shape[axis + 1 :])
    return merged[(slice(None),) * axis + (slice(desc.shape[axis]),)]


def pack(values: np.ndarray, data: np.ndarray, desc: TensorDesc) -> None:
    """Store logical values in a host tensor, and zeros in its pad lanes."""
    if desc.blocking:
        padding = [(0, -size % desc.block if axis == desc.channel_axis else 0) for axis, size in enumerate(desc.shape)]
        values = np.pad(np.broadcast_to(values, desc.shape), padding).reshape(data.shape)
    np.copyto(data, values, casting="unsafe")


class ConstantMemory:
    """The base of a constant's array and of its views. It keeps the packed and uploaded copies made of them."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.reshape(-1).view(np.uint8)
        #: Each copy with the bytes of the constant that it was made from, oldest first.
        self.copies: dict[Any, tuple[Any, int]] = {}
        self.covered = 0
        self.__array_interface__ = {**self.values.__array_interface__, "data": (self.values.ctypes.data, True)}

    def keep(self, key: Any, copy: Any, source_bytes: int) -> None:
        weight = max(source_bytes, LEAST_COPY_BYTES)
        with _copies_lock:
            if key not in self.copies:
                self.copies[key] = copy, weight
                self.covered += weight
            while self.covered > MAX_COVERS * max(self.values.size, 4 * LEAST_COPY_BYTES) and len(self.copies) > 1:
                self.covered -= self.copies.pop(next(iter(self.copies)))[1]


def _placed_bytes(nbytes: int, period: int, offset: int = 0) -> np.ndarray:
    """New memory whose address is `offset` past a multiple of `period`."""
    memory = np.empty(nbytes + period, np.uint8)
    start = (offset - memory.ctypes.data) % period
    return memory[start : start + nbytes]


def on_cache_lines(desc: TensorDesc) -> np.ndarray:
    """Lasting memory for a dense tensor. NumPy aligns to 16 bytes, and a load that spans two lines counts twice."""
    return shifted(_placed_bytes(desc.nbytes, CACHE_LINE).view(desc.dtype), 0, desc)


def frozen_copy(values: np.ndarray, desc: TensorDesc) -> np.ndarray:
    """Logical values in new memory for the dense `desc`. NumPy cannot make the array writable."""
    copy = _placed_bytes(desc.nbytes, CACHE_LINE).view(desc.dtype)
    pack(values, shifted(copy, 0, desc), desc)
    return shifted(np.asarray(ConstantMemory(copy)).view(desc.dtype), 0, desc)


def owner_of(view: Any) -> ConstantMemory:
    while not isinstance(view, ConstantMemory):
        view = view.base
    return view


def once_per_constant(name: Hashable, make: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """`make` for views of constants, with each answer kept by the constant under `name`."""
    last: tuple[Any, Any, Any] = (lambda: None, None, None)

    def copy_of(view: np.ndarray) -> Any:
        nonlocal last
        seen, memory, key = last
        if seen() is not view:
            # Weak, so that a cached primitive keeps no constant alive.
            _, memory, key = last = (
                weakref.ref(view),
                weakref.ref(owner_of(view)),
                (name, view.shape, view.strides, view.ctypes.data),
            )
        # A copy that was made while the thread flushed subnormals has lost them.
        own = key, _SUBNORMAL * 1.0 == 0
        if kept := memory().copies.get(own):
            return kept[0]
        copy = make(view)
        memory().keep(own, copy, view.nbytes)
        return copy

    return copy_of


def _block(nbytes: int) -> np.ndarray:
    # Half a page from where large arrays start, as a load waits for earlier stores whose addresses end alike.
    return _placed_bytes(nbytes, PAGE, PAGE // 2)


# A PickleBuffer is only a holder of a buffer. Unlike an array or a memoryview, NumPy keeps it as the base of a result
# and of all its views, so it goes with the last of them.
pool = Pool(_block, PickleBuffer, min(1 << 30, host.memory_bytes() // 16), slack=16 << 20)

_laid_out: Callable[..., np.ndarray] = np.ndarray


def allocator(desc: TensorDesc) -> Callable[[], np.ndarray]:
    """A function that gives uninitialised memory for a dense host tensor."""
    raw, dtype = desc.padded() if desc.blocking else desc, desc.dtype
    shape, size = raw.shape, dtype.itemsize
    strides, nbytes = tuple([stride * size for stride in raw.strides]), math.prod(shape) * size
    if not POOLED_BYTES <= nbytes <= pool.capacity:
        return partial(np.empty, shape, dtype) if len(shape) < 2 else partial(_laid_out, shape, dtype, None, 0, strides)
    take = pool.taker(pool.size_class(nbytes))
    return lambda: np.ndarray(shape, dtype, take(), 0, strides)
