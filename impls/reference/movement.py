"""The ops that move elements. A layout is the business of whoever stores the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "reorder": lambda x, layout, channel_axis: x,
    "concatenate": lambda tensors, axis: np.concatenate(tensors, axis),
    "take": lambda x, indices, axis: np.take(x, indices.astype(np.intp), axis),
}
