"""Host memory: seeing it through a description, and allocating it.

The memory of a host tensor is always an array shaped like `desc.padded()`.
"""

import ctypes
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from dispatch.core import host
from dispatch.core.desc import TensorDesc
from dispatch.core.pool import Pool

#: glibc may hand memory above 128 KiB back to the system, and every page of it then faults when it is used again.
POOLED_BYTES = 128 << 10
PAGE = 4096
#: Growing slices of one constant would otherwise keep a form each, for ever.
MAX_FORMS = 64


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
    """The base of a constant's array and of its views. It keeps the packed and uploaded forms made of them."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.reshape(-1).view(np.uint8)
        self.forms: dict[Any, Any] = {}
        self.__array_interface__ = {**self.values.__array_interface__, "data": (self.values.ctypes.data, True)}


def owner_of(view: Any) -> ConstantMemory:
    while not isinstance(view, ConstantMemory):
        view = view.base
    return view


def form_keeper(name: Hashable, make: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """`make` for views of constants, with each answer kept by the constant under `name`."""
    last: tuple[Any, Any, Any] = (lambda: None, None, None)

    def form_of(view: np.ndarray) -> Any:
        nonlocal last
        seen, memory, key = last
        if seen() is not view:
            # Weak, so that a cached primitive keeps no constant alive.
            _, memory, key = last = (
                weakref.ref(view),
                weakref.ref(owner_of(view)),
                (name, view.shape, view.strides, view.ctypes.data),
            )
        forms = memory().forms
        form = forms.get(key)
        if form is None:
            if len(forms) >= MAX_FORMS:
                forms.clear()
            form = forms[key] = make(view)
        return form

    return form_of


def _block(nbytes: int) -> tuple[np.ndarray, int]:
    memory = np.empty(nbytes + PAGE, np.uint8)
    # Half a page from where large arrays start, as a load waits for earlier stores whose addresses end alike.
    return memory, memory.ctypes.data + (PAGE // 2 - memory.ctypes.data) % PAGE


pool = Pool(_block, min(1 << 30, host.memory_bytes() // 16))


def _lease_type(nbytes: int) -> type:
    """The type of a buffer that is the base of a result and of all its views, and returns to the pool after them."""

    class Lease(ctypes.c_char * nbytes):  # type: ignore[misc]
        def __del__(self, give: Callable[..., None] = pool.give) -> None:
            give(nbytes, self.block)

    return Lease


_lease_types: dict[int, type] = {}


_laid_out: Callable[..., np.ndarray] = np.ndarray


def allocator(desc: TensorDesc) -> Callable[[], np.ndarray]:
    """A function that gives uninitialised memory for a dense host tensor."""
    raw, dtype = desc.padded(), desc.dtype
    shape, strides = raw.shape, tuple([stride * dtype.itemsize for stride in raw.strides])
    nbytes = raw.size * dtype.itemsize
    if not POOLED_BYTES <= nbytes <= pool.capacity:
        return partial(np.empty, shape, dtype) if len(shape) < 2 else partial(_laid_out, shape, dtype, None, 0, strides)
    nbytes = pool.size_class(nbytes)
    lease_type = _lease_types.get(nbytes) or _lease_types.setdefault(nbytes, _lease_type(nbytes))

    def allocate() -> np.ndarray:
        block = pool.take(nbytes)
        lease = lease_type.from_address(block[1])  # type: ignore[attr-defined]
        lease.block = block
        return np.ndarray(shape, dtype, lease, 0, strides)

    return allocate
