"""Values for the tensors of a problem."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.core import arrays, dtypes
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.op import OPS
from dispatch.eager.requests import Fused
from dispatch.eager.text import Call
from dispatch.tensor import Tensor, constant, to_device

#: A larger tensor repeats this many random values, a prime number, as drawing all would take too long.
_DISTINCT = 1_000_003


def _values(op: str, name: str, desc: TensorDesc, arguments: dict[str, Any], seed: int) -> np.ndarray:
    random, count = np.random.default_rng(seed), min(desc.size, _DISTINCT)
    if dtypes.is_float(desc.dtype):
        values: Any = random.standard_normal(count, np.float32 if desc.dtype.itemsize <= 4 else np.float64)
    else:
        values = random.integers(-9 if desc.dtype.kind == "i" else 0, 2 if desc.dtype.kind == "b" else 10, count)
    if suited := OPS[op].cases.values.get(name):
        values = suited(values, arguments)
    # In the tensor's own order of axes, so that storing them is a plain copy.
    order = desc.order
    return np.resize(values.astype(desc.dtype), [desc.shape[axis] for axis in order]).transpose(np.argsort(order))


def tensor(values: np.ndarray, desc: TensorDesc) -> Any:
    """`values` in memory that is laid out as `desc` says, and on its device."""
    if desc.dense and desc.aligned:
        memory, start = np.empty(desc.padded().size, desc.dtype), 0
    else:
        low, high = desc.extent
        step = max(16 // desc.dtype.itemsize, 1)
        start = -(low // step) * step + (not desc.aligned)
        memory = np.zeros(start + high, desc.dtype)
    data = arrays.shifted(memory, start, desc)
    arrays.pack(values, data, desc)
    if desc.device == HOST and not desc.constant:
        return Tensor(desc, data) if desc.blocking else data
    whole = constant(memory) if desc.constant else to_device(memory, desc.device)
    return whole.view_as(desc._replace(device=whole.device), start)


def mapped(arguments: Any, function: Callable[[str, str, Any], Any], op: str) -> Any:
    """The arguments with `function(op, name, value)` for each value, in post-ops and lists too."""
    result: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "post":
            result[name] = Fused([(step, mapped(fields, function, step)) for step, fields in value])
        else:
            result[name] = (
                [function(op, name, item) for item in value] if type(value) is list else function(op, name, value)
            )
    return result


def filled(call: Call, seed: int = 0) -> dict[str, Any]:
    """The call's arguments with random tensors that suit the op. The same seed gives the same values."""
    count = 0

    def fill(op: str, name: str, value: Any) -> Any:
        nonlocal count
        if not isinstance(value, TensorDesc):
            return value
        count += 1
        return tensor(_values(op, name, value, call.arguments, zlib.crc32(f"{seed} {count}".encode())), value)

    return mapped(call.arguments, fill, call.op)
