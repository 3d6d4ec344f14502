"""Allocating tensors, and moving them between the host and a device."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from dispatch.core import arrays, host
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.device import DeviceFacts, NativeCall, Stored
from dispatch.core.dlpack import Bfloat16Array
from dispatch.core.dtypes import is_bfloat16
from dispatch.core.implementation import Kernel, Terms
from dispatch.core.locks import after_fork
from dispatch.impls.backends import NATIVE
from dispatch.tensor import devices


class Borrowed(Stored, kw_only=True):
    """A host array that a device works on in place."""

    array: np.ndarray
    written: bool


def allocator(desc: TensorDesc, kind: type[Stored] = Stored) -> Callable[[], Any]:
    """A function that gives a dense tensor as a kernel takes it."""
    if desc.device == HOST:
        return arrays.allocator(desc)
    allocate = devices.find(desc.device).allocator(desc.nbytes)
    return lambda: kind(desc, allocate())


def result_allocator(desc: TensorDesc, kind: type[Stored]) -> Callable[[], Any]:
    """A function that gives a dense tensor as a caller gets it: a `kind`, or an array if that can stand for it."""
    allocate = allocator(desc, kind)
    if desc.device == HOST and desc.blocking:
        return lambda: kind(desc, allocate())
    return (lambda: allocate().view(Bfloat16Array)) if desc.device == HOST and is_bfloat16(desc.dtype) else allocate


def _in_memory_order(data: np.ndarray, like: TensorDesc) -> np.ndarray:
    """A host tensor with its axes in the order of the dense tensor `like`: contiguous, if it is dense itself."""
    return data.transpose(like.padded().order)


@lru_cache(maxsize=64)
def _byte_copier(nbytes: int, threads: int) -> NativeCall:
    schedule = NATIVE.copy(nbytes, threads)
    return NATIVE.bind(schedule.steps, schedule)


after_fork(_byte_copier.cache_clear)  # Binding anew starts the threads again.


def _copy_bytes(source: np.ndarray, target: np.ndarray) -> None:
    """With all threads, as one thread moves a fifth of what the bus can."""
    _byte_copier(source.size, host.usable_threads())([source, target])


def upload(array: np.ndarray, target: Stored) -> Stored:
    devices.find(target.desc.device).write(target, np.ascontiguousarray(array), _copy_bytes)
    return target


def uploader(index: int, target: TensorDesc) -> Callable[[list[Any]], Stored]:
    """A function that gives a call's host tensor `index` on the device."""
    allocate = allocator(target)

    def provide(tensors: list[Any]) -> Stored:
        array = _in_memory_order(tensors[index], target)
        return _borrow(array, target, tensors, written=False) or upload(array, allocate())

    return provide


def receiver(index: int, source: TensorDesc, in_place: bool) -> Callable[[list[Any]], Stored]:
    """A function that gives the device tensor from which a call's host tensor `index` will be filled.

    With `in_place` that may be the host's memory itself.
    """
    allocate = allocator(source)
    if not in_place:
        return lambda tensors: allocate()

    def provide(tensors: list[Any]) -> Stored:
        array = _in_memory_order(tensors[index], source)
        return _borrow(array, source, tensors, written=True) or allocate()

    return provide


def _borrow(array: np.ndarray, desc: TensorDesc, others: list[Any], written: bool) -> Borrowed | None:
    # OpenCL leaves two buffers over the same host memory undefined.
    if any(type(other) is Borrowed and np.may_share_memory(other.array, array) for other in others):
        return None
    memory = devices.find(desc.device).borrow(array)
    return None if memory is None else Borrowed(desc, memory, array=array, written=written)


def release(tensor: Any) -> None:
    if type(tensor) is Borrowed:
        devices.find(tensor.desc.device).give_back(tensor.data, tensor.written)


def copier(source: TensorDesc, target: TensorDesc) -> Kernel:
    """A kernel that copies between a host tensor and a dense device tensor of the same layout."""
    if source.device == HOST:
        return lambda array, stored: upload(_in_memory_order(array, target), stored)
    read = devices.find(source.device).read

    def download(stored: Stored, data: np.ndarray) -> None:
        if type(stored) is Borrowed:
            return
        array = _in_memory_order(data, source)
        landing = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        read(stored, landing, _copy_bytes)
        if landing is not array:
            np.copyto(array, landing)

    return download


def terms(source: TensorDesc, target: TensorDesc, facts: DeviceFacts, given: bool) -> Terms:
    """The work of one transfer. `given` says that its host tensor is the caller's own."""
    on_host = source if source.device == HOST else target
    if given and facts.shares_memory and on_host.dense:
        return {"borrowed arrays": 1}
    way = "up" if source.device == HOST else "down"
    staged = on_host.nbytes if facts.stages(on_host.nbytes) else 0
    return {
        f"{way}loads": 1,
        f"bytes {way}": on_host.nbytes - staged,
        f"staged {way}loads": bool(staged),
        f"bytes {way}, staged": staged,
        "elements gathered": 0 if not given or on_host.dense else on_host.size,
    }
