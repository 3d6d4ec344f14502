"""The error of each float32 function in units in the last place: python -m benchmarks.ulp [--step N] [--impl NAME]

It takes every N-th float32 there is. With a step of 1 that is all of them.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import dispatch as dp

#: Those that are not composed of others.
PLAIN = ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "atan", "tanh", "rsqrt", "sigmoid")
#: Each function, and the lowest argument that counts. In the far tail only the absolute error is small.
FUNCTIONS: dict[str, tuple[Callable[..., Any], float]] = {
    **{name: (getattr(dp, name), -np.inf) for name in (*PLAIN, "erf", "softplus", "elu")},
    **{f"pow, to {b}": (partial(dp.pow, b=b), -np.inf) for b in (3, -7.5)},
    "pow, to 2.7": (lambda x, impl: dp.pow(x, np.float32(2.7), impl=impl), -np.inf),
    "pow, of 1.3": (lambda x, impl: dp.pow(np.float32(1.3), x, impl=impl), -np.inf),
    "silu": (dp.silu, -87),
    "mish": (dp.mish, -87),
    "gelu": (dp.gelu, -12.9),
    "gelu, tanh form": (partial(dp.gelu, approximate="tanh"), -9.9),
}


def arguments(step: int) -> Iterator[np.ndarray]:
    for start in range(0, 2**32, step << 22):
        yield np.arange(start, min(start + (step << 22), 2**32), step).astype(np.uint32).view(np.float32)


def worst_error(name: str, step: int, impl: str) -> float:
    function, lowest = FUNCTIONS[name]
    worst = 0.0
    for x in arguments(step):
        with np.errstate(all="ignore"):
            x = x[~(x < lowest)]
            exact = function(x.astype(np.float64), impl="reference")
            got, rounded = function(x, impl=impl), exact.astype(np.float32)
            errors = np.abs(got - exact) / np.spacing(np.minimum(np.abs(rounded), np.float32(2.0**127)))
            same = (got == rounded) | (np.isnan(got) & np.isnan(exact))
            errors = np.where(np.isfinite(errors) & np.isfinite(rounded), errors, np.where(same, 0, np.inf))
        worst = max(worst, float(errors.max(initial=0)))
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=127)
    parser.add_argument("--impl", default="numba")
    args = parser.parse_args()
    for name, (_, lowest) in FUNCTIONS.items():
        print(
            f"{name:16} {worst_error(name, args.step, args.impl):5.1f}{f'  from {lowest} up' * (lowest > -np.inf)}",
            flush=True,
        )
