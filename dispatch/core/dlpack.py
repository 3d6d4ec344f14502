"""What NumPy's DLPack leaves out: bfloat16, and writing to a producer that does not say whether that is allowed.

NumPy still makes and consumes every capsule. We only read its flags, and relabel bfloat16 as uint16 on the way.
"""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from dispatch.core import arrays
from dispatch.core.dtypes import U16, is_bfloat16, real_dtype

# From dlpack.h, version 1.
_UINT, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`, which is also that of a capsule from before version 1."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Tensor, int | None]:
    """Its tensor, and its flags if it has a version."""
    if _name_of(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer_of(capsule, b"dltensor")), None
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1:
        raise BufferError(f"it has DLPack version {managed.version[0]}, not 1")
    return managed.tensor, managed.flags


class _Ready:
    """A producer for a capsule that is already made."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def _is_immutable(producer: Any) -> bool:
    """A capsule without a version has no flags. JAX and TensorFlow say it through the buffer protocol."""
    with suppress(TypeError, ValueError, BufferError):
        return memoryview(producer).readonly
    return False


def array_of(producer: Any, written: bool) -> np.ndarray:
    """The producer's memory. If it is to be `written`, it is never a copy, and writable unless the producer says no."""
    if not written:
        with suppress(BufferError, RuntimeError):  # It may be bfloat16.
            return np.from_dlpack(producer)
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), copy=False if written else None)
    except TypeError:  # A producer from before version 1 takes neither.
        capsule = producer.__dlpack__()
    tensor, flags = _opened(capsule)
    if written and (flags or 0) & _IS_COPIED:
        raise BufferError("it gives only a copy of its memory")
    relabelled = (tensor.code, tensor.bits) == (_BFLOAT, 16)
    if relabelled:
        tensor.code = _UINT
    array = np.from_dlpack(_Ready(capsule))
    if written and not (_is_immutable(producer) if flags is None else flags & _READ_ONLY):
        array = arrays.writable(array)
    return array.view(real_dtype("bfloat16", "dtype")) if relabelled else array


def capsule_of(array: np.ndarray, **options: Any) -> Any:
    if not is_bfloat16(array.dtype):
        return np.ndarray.__dlpack__(array, **options)
    capsule = np.ndarray.__dlpack__(array.view(U16), **options)
    _opened(capsule)[0].code = _BFLOAT
    return capsule


class Bfloat16Array(np.ndarray):
    """A bfloat16 result. It differs from a plain array only in that DLPack can export it."""

    def __dlpack__(self, /, **options: Any) -> Any:
        return capsule_of(self, **options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else exportable(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickle must not need this library.
        return np.asarray(self).__reduce_ex__(protocol)


def exportable(array: np.ndarray) -> np.ndarray:
    """An array for the caller."""
    return array.view(Bfloat16Array) if type(array) is np.ndarray and is_bfloat16(array.dtype) else array
