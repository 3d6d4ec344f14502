"""Turning what callers pass into arrays, tensors and their descriptions."""

import math
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np

from dispatch.core import dlpack
from dispatch.core.desc import HOST, MAX_RANK, Shape, TensorDesc, contiguous
from dispatch.core.device import Stored
from dispatch.core.dtypes import SCALAR_DTYPES, is_float, real_dtype
from dispatch.tensor import devices


@cache
def scalar_desc(kind: str, dtype: np.dtype) -> TensorDesc:
    return TensorDesc.of((), dtype, (), scalar=kind)


SCALARS = {kind: scalar_desc(kind.__name__, SCALAR_DTYPES[kind.__name__]) for kind in (bool, int, float)}


def _of_pytorch(torch: Any, value: Any, written: bool) -> Any:
    """The tensor without what DLPack refuses or drops: its gradient, and a negation that is still to be done."""
    if written and value.is_neg():
        raise BufferError("it has PyTorch's negative bit, so its memory does not hold its values")
    return (value.detach() if value.requires_grad else value).resolve_neg()


def coerce(value: Any, where: str, written: bool = False) -> Any:
    """An array, tensor, description or Python number as it is, and anything else as NumPy views it."""
    if type(value) is np.ndarray or type(value) in SCALARS or isinstance(value, Stored | TensorDesc):
        return value
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{where} is a masked array, whose mask would be ignored; pass its .filled()")
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        torch = sys.modules.get("torch")
        if isinstance(value, getattr(torch, "Tensor", ())):
            value = _of_pytorch(torch, value, written)
        return dlpack.array_of(value, written)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"{where} cannot be {'written' if written else 'viewed'} as an array on the host: {error}"
        ) from error


def checked_target(value: Any, where: str) -> Any:
    """An output as an array or tensor that shares its memory."""
    if not isinstance(value, np.ndarray | Stored | TensorDesc) and not hasattr(value, "__dlpack__"):
        raise TypeError(f"{where} must be an array or a tensor, got {type(value).__name__}")
    if getattr(value, "requires_grad", False) and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled():
        raise TypeError(f"{where} requires a gradient, and there are none here; write it under torch.no_grad()")
    return coerce(value, where, written=True)


def _fits_no_desc(dtype: np.dtype, strides: Shape) -> bool:
    return not dtype.isnative or math.gcd(*strides) % dtype.itemsize != 0


def is_irregular(array: np.ndarray) -> bool:
    """Whether no description fits the array's memory, so that a call works on a copy."""
    return _fits_no_desc(array.dtype, array.strides)


@lru_cache(maxsize=1024)
def _desc_of_array(shape: Shape, strides: Shape, dtype: np.dtype) -> TensorDesc | None:
    """Weights come up again with each new shape of the other operands."""
    if not (dtype.kind in "biuf" or is_float(dtype)) or len(shape) > MAX_RANK or _fits_no_desc(dtype, strides):
        return None
    size = dtype.itemsize
    return TensorDesc.of(shape, dtype, tuple([stride // size for stride in strides]))


def usual_desc(value: Any) -> TensorDesc | None:
    """The description of an ordinary array, a tensor or a Python number. It raises no error, so it needs no name."""
    if type(value) is np.ndarray:
        return _desc_of_array(value.shape, value.strides, value.dtype)
    return value.desc if isinstance(value, Stored) else SCALARS.get(type(value))


def desc_of(value: Any, where: str) -> TensorDesc:
    """The description of what `coerce` returned."""
    if desc := usual_desc(value):
        return desc
    if isinstance(value, TensorDesc):
        return value if value.device == HOST else value._replace(device=devices.find(value.device).name)
    dtype = real_dtype(value.dtype, where)
    if value.ndim > MAX_RANK:
        raise ValueError(f"{where} has rank {value.ndim}; the limit is {MAX_RANK}")
    return contiguous(value.shape, dtype)
