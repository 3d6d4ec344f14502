"""Element types, and how they promote."""

import sys
from functools import cache
from typing import Any

import numpy as np

from dispatch.core.locks import importing

BOOL = np.dtype(np.bool_)
I8, I32, I64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
U8, U16, U32, U64 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
#: As the type of a comparison: integers of any size and sign, each taken as it is.
WHOLE = np.dtype(object)

#: The operand types of the compiled kernels. The reference takes every other real type.
KERNEL_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "uint8", "int16", "uint16", "int32", "int64", "bool"),
)

#: The kinds of Python scalar, and the dtype that each takes when no tensor decides.
SCALAR_DTYPES = {"bool": BOOL, "int": I64, "float": F64}


@cache
def is_kernel_dtype(dtype: np.dtype) -> bool:
    return dtype.name in KERNEL_DTYPES


@cache
def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


@cache
def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16"


@cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("float", "bfloat"))


def real_dtype(value: Any, where: str) -> np.dtype:
    """`value` as a dtype in native byte order, or a `TypeError` that starts with `where`."""
    if isinstance(value, np.dtype) and value.kind in "biuf" and value.isnative:
        return value
    if isinstance(value, getattr(sys.modules.get("torch"), "dtype", ())):
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and value.startswith(("bfloat16", "float8_")):
        # This teaches NumPy the name. It is not imported sooner, as that takes longer than all the rest of a start.
        with importing:
            import ml_dtypes  # noqa: F401
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{where} must be a dtype, got {value!r}") from None
    if value is None or not (dtype.kind in "biuf" or is_float(dtype)):
        raise TypeError(f"{where} must have a real dtype (bool, integer or float), got {value}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def carrier(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic on `dtype` is done in: floats narrower than float32 are only storage."""
    return F32 if dtype.itemsize < 4 and is_float(dtype) else dtype


@cache
def promote(dtypes: tuple[np.dtype, ...], scalars: tuple[str, ...] = ()) -> np.dtype:
    """NumPy 2's promotion of tensors and of kinds of Python scalar, with bfloat16 ranked as float16 is."""
    foreign = {dtype for dtype in dtypes if is_float(dtype) and not issubclass(dtype.type, np.floating)}
    stand_ins = [F16 if dtype in foreign else dtype for dtype in dtypes]
    result = np.result_type(*stand_ins, *(SCALAR_DTYPES[kind].type(0).item() for kind in scalars))
    if foreign and result == F16:
        return foreign.pop() if len(foreign) == 1 and F16 not in dtypes else F32
    return result


def can_store(result: np.dtype, out: np.dtype) -> bool:
    """NumPy's `same_kind` rule."""
    return is_float(out) or (not is_float(result) and np.can_cast(result, out, "same_kind"))


def float_limits(dtype: np.dtype) -> Any:
    if issubclass(dtype.type, np.floating):
        return np.finfo(dtype)
    import ml_dtypes  # It is loaded, as the dtype is one of its own.

    return ml_dtypes.finfo(dtype)


def largest_count(dtype: np.dtype) -> int:
    """The type holds every whole number from 0 to this one."""
    if is_float(dtype):
        return int(2 ** (float_limits(dtype).nmant + 1))
    return 1 if dtype == BOOL else int(np.iinfo(dtype).max)
