"""The struct in which a kernel gets the sizes of a launch. Its C declaration and its bytes both come from this file."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

#: The members of each struct: a name, a type, and for an array the macro that gives its length.
STRUCTS: dict[str, Sequence[tuple[str, str, str]]] = {
    # Division by an invariant (Granlund and Montgomery), for numbers below 2**31.
    "Divisor": [("size", "uint", ""), ("magic", "uint", ""), ("shift", "uint", "")],
    "Axis": [("divisor", "Divisor", ""), ("stride", "int", "SLOTS")],
    # Axes are innermost first, and the one that holds the lanes counts vectors.
    "Shape": [
        ("rows", "uint", ""),
        ("length", "uint", ""),
        ("piece", "uint", ""),
        ("team_bits", "uint", ""),
        ("blocks", "Divisor", ""),
        ("tiles", "Divisor", ""),
        ("lane_stride", "int", "SLOTS"),
        ("piece_stride", "int", "SLOTS"),
        ("kept", "Axis", "KEPT"),
        ("reduced", "Axis", "REDUCED"),
    ],
}


def declarations() -> str:
    def member(name: str, kind: str, length: str) -> str:
        return f"{kind} {name}{f'[{length}]' if length else ''};"

    return "".join(
        f"typedef struct {{ {' '.join(member(*m) for m in own)} }} {name};\n" for name, own in STRUCTS.items()
    )


@lru_cache(maxsize=1024)
def size_of(kind: str, **lengths: int) -> int:
    """In bytes. Every member is made of 32-bit integers, so there is no padding."""
    if kind not in STRUCTS:
        return 4
    return sum(size_of(own, **lengths) * lengths.get(length, 1) for _, own, length in STRUCTS[kind])


def packed(kind: str, **members: Any) -> list[int]:
    """The integers of a struct. A member that is a struct or an array is given as its integers."""
    numbers: list[int] = []
    for name, own, length in STRUCTS[kind]:
        numbers += members[name] if length or own in STRUCTS else (members[name],)
    return numbers


def as_bytes(numbers: Sequence[int]) -> bytes:
    """Negative ones wrap, as a cast does."""
    return np.array(numbers, np.int64).astype(np.uint32).tobytes()


@lru_cache(maxsize=1024)
def divisor(size: int) -> list[int]:
    shift = (size - 1).bit_length()
    return packed("Divisor", size=size, magic=((1 << shift) - size << 32) // size + 1, shift=shift)
