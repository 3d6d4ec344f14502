"""Following a view to another memory: where it reaches when the tensor under it is laid out another way."""

from functools import lru_cache

from dispatch.core.desc import Shape


@lru_cache(maxsize=4096)
def _runs(shape: Shape, old: Shape, new: Shape) -> list[tuple[int, int, int]]:
    """The size and both strides of each stretch of axes that is even in both layouts, outermost first."""
    runs: list[tuple[int, int, int]] = []
    for before, after, size in sorted([axis for axis in zip(old, new, shape, strict=True) if axis[2] > 1]):
        if runs and after == runs[-1][0] * runs[-1][2]:
            runs[-1] = (runs[-1][0] * size, *runs[-1][1:])
        else:
            runs.append((size, before, after))
    return runs[::-1]


def _digits(distance: int, runs: list[tuple[int, int, int]]) -> list[int]:
    digits, sign, rest = [], -1 if distance < 0 else 1, abs(distance)
    for _, stride, _ in runs:
        digits.append(sign * (rest // stride))
        rest %= stride
    return digits


@lru_cache(maxsize=4096)
def followed(
    sizes: Shape, strides: Shape, offset: int, shape: Shape, old: Shape, new: Shape
) -> tuple[Shape, int] | None:
    """The strides and offset of a view, once the tensor of `shape` under it has the strides `new` in place of `old`.

    `old` has to be dense, and `new` may be any. None if no strides reach the same elements.
    """
    runs = _runs(shape, old, new)
    if 0 in sizes or not runs:
        return (0,) * len(sizes), 0
    start = _digits(offset, runs)
    low, high, moved = [*start], [*start], []
    for size, stride in zip(sizes, strides, strict=True):
        digits = _digits(stride if size > 1 else 0, runs)
        moved.append(sum([digit * run[2] for digit, run in zip(digits, runs, strict=True)]))
        for place, digit in enumerate(digits):
            (low if digit < 0 else high)[place] += digit * (size - 1)
    # A carry from one run into the next would be a jump.
    if any([first < 0 or last >= run[0] for first, last, run in zip(low, high, runs, strict=True)]):
        return None
    return tuple(moved), sum([digit * run[2] for digit, run in zip(start, runs, strict=True)])
