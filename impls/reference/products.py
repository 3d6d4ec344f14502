"""Matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def product(a: Array, b: Array) -> Array:
    """`a @ b` without BLAS, whose threads ignore `set_num_threads`, spin on after a call, and can hang a fork."""
    first, second = ("...ik", "i") if a.ndim > 1 else ("k", ""), ("...kj", "j") if b.ndim > 1 else ("k", "")
    return np.einsum(f"{first[0]},{second[0]}->...{first[1]}{second[1]}", a, b)


def matmul(a: Array, b: Array, bias: Any = None) -> Array:
    return product(a, b) if bias is None else product(a, b) + bias


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "linear": lambda x, weight, bias=None: matmul(x, weight.T, bias),
    "einsum": lambda operands, subscripts: np.einsum(subscripts, *operands),
}
