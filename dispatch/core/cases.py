"""The part of an op's definition that tests and calibration read. Problems are in their text form."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

#: The elements of the smallest and the largest problem that calibration draws.
SMALLEST, LARGEST = 100, 50_000_000
#: The tensors that most samples are made of. They have odd sizes, and are large enough to be shared by threads.
FLOATS, INTEGERS, ROWS, IMAGE, EACH = "f32:3x37x45", "i32:3x37x45", "f32:67x131", "2x12x19x13", "f32:12"


class Draw:
    """The parts of one random problem of about `size` elements."""

    def __init__(self, source: random.Random, size: int, place: str = "", dtype: str = "") -> None:
        self.random, self.size, self.place = source, size, place
        self.dtype = dtype or source.choices(["f32", "f16", "bf16", "f64"], [12, 5, 1, 1])[0]
        self.pick = source.choice

    def between(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.random.uniform(math.log(low), math.log(max(low, high))))))

    def round(self, n: int) -> int:
        """Most sizes in real networks are multiples of 8."""
        return -(-n // 8) * 8 if n > 12 and self.random.random() < 0.75 else n

    def tensor(self, sizes: Sequence[int], layout: str = "nchw", dtype: str | None = None) -> str:
        return (
            f"{dtype or self.dtype}:{'x'.join(map(str, sizes))}{'' if layout == 'nchw' else ':' + layout}{self.place}"
        )

    def matrix(self) -> tuple[int, int]:
        columns = self.round(self.between(2, min(self.size, 200_000)))
        return self.round(max(1, self.size // columns)), columns

    def image(self, multiple: int = 1) -> tuple[tuple[int, int, int, int], str]:
        channels = multiple * self.round(self.between(3 / multiple, min(self.size / 4, 2048) / multiple))
        batch = self.between(1, min(32, self.size / channels / 16))
        side = max(1, math.isqrt(self.size // (channels * batch)))
        return (batch, channels, side, self.round(side)), self.random.choices(["nchw", "nhwc", "nc4hw4"], [5, 4, 1])[0]

    def weight(self, sizes: Sequence[int]) -> str:
        return self.tensor(sizes) + ":const" * (not self.place and self.random.random() < 0.6)

    @property
    def effort(self) -> float:
        """The size of a product: as many elements of a memory-bound op take about as long.

        Large ones grow further on a device, whose tiles show their speed only when every unit has several.
        """
        return self.size * (max(1, self.size / 2_000_000) if self.place else 1)


#: From the usual random values of an operand and the call's arguments, the values that suit the op.
Values = Callable[[np.ndarray, Mapping[str, Any]], np.ndarray]


def finite_magnitudes(values: Any) -> np.ndarray:
    """In float64, with 0 for NaN and the infinities, which say nothing about the scale of an error."""
    return np.nan_to_num(np.abs(np.asarray(values).astype(np.float64)), posinf=0)


def positive(values: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    return np.abs(values) + 0.25 if values.dtype.kind == "f" else values


class Cases(NamedTuple):
    #: Fixed problems, which every implementation is checked on.
    samples: Sequence[str]
    #: Gives a random problem.
    draw: Callable[[Draw], str]
    #: Calibration takes the workloads in turn, and picks one of their ops by weight. It leaves out an op with none.
    workload: str = ""
    weight: int = 1
    #: For the operands that cannot take just any values.
    values: Mapping[str, Values] = {}
    #: From the arguments, the value of an operand that a problem's text only says to be an integer, if 2 may not do.
    integers: Mapping[str, Callable[[Mapping[str, Any]], int]] = {}
    #: Whether the sign of a zero result is fixed. One that comes from a tie or a sum is left open.
    signed_zeros: bool = False
    #: From the attributes and the arguments, the least that the tolerance is relative to.
    scale: Callable[[Mapping[str, Any], Mapping[str, Any]], float] | None = None
    #: For a product: from the arguments, the norm of each output's window or row times that of its filter or column.
    norms: Callable[[Mapping[str, Any]], np.ndarray] | None = None
