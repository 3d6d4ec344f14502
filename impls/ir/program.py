"""A program: what one kernel computes, whatever the sizes and strides that it runs on.

A kernel runs over *rows*. The kept axes number the rows, and the reduced axes number the elements of one. Each stage
passes over a row and folds it into values that later expressions may use. Then the kernel stores: once for each
element if the program `stores_elements`, else once for each row. A plain map has no stages.

Three things go beyond folding, and each has a skeleton of its own: a `scan` along the row as it is stored, a `scatter`
to a place that the program computes, and `top`, which selects some of a row's positions.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from dispatch.core.dtypes import BOOL, I32, is_float
from dispatch.impls.ir import formulas
from dispatch.impls.ir.expr import Expr, const, select, walk

#: A stage runs at most this often on one row: as it is, rescaled, and about two better pivots.
ATTEMPTS = 4

#: How two partial values of each kind of fold combine. "peak" is a maximum that may pass over NaN, and is finite.
COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": formulas.add,
    "prod": formulas.multiply,
    "max": formulas.maximum,
    "min": formulas.minimum,
    "peak": lambda total, x: select(x > total, x, total),
}

#: The kind of fold that `Program.top` makes, and the position in the places that a short row leaves empty.
TOP, NO_POSITION = "top", 2**31 - 1
#: Rough instruction counts of the operations that are not one instruction. They only make a term; a fit prices it.
_WEIGHTS = {
    **dict.fromkeys(("const", "param", "fold", "keep", "bitcast", "checked", "count", "sample"), 0),
    **dict.fromkeys(("div", "ratio", "sqrt"), 6),
    **dict.fromkeys(("decay", "decay_m1", "small_log1p", "rsqrt", "quot", "fmod", "exp"), 14),
    **dict.fromkeys(("log", "tanh", "erf", "expm1", "atan", "gather"), 24),
    **dict.fromkeys(("normal_cdf", "sin", "cos", "tan", "log1p", "ipow"), 34),
    "pow": 140,
    "scan": 10,
    "scatter": 24,
}


def identity(kind: str, dtype: np.dtype) -> Expr:
    if kind in ("sum", "prod") or dtype == BOOL:
        return const(kind in ("prod", "min"), dtype)
    if kind == "peak":
        return const(np.finfo(dtype).min, dtype)
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return const(low if kind == "max" else high, dtype)


class Tap(NamedTuple):
    """The name of one of several slots that differ only in their offset, as the taps of a window do."""

    window: str
    number: int


class Slot(NamedTuple):
    """A tensor as a program knows it."""

    #: How the lowering finds its view.
    name: Hashable
    dtype: np.dtype
    #: "load", "store", "gather", or "index" for a position that has strides and no memory.
    use: str
    #: For a `Tap`, its window.
    window: str = ""


@dataclass
class Stage:
    """One pass over a row. While `again` holds, the parameters take their next values and the pass is repeated."""

    #: Nodes whose `value` is the kind of fold, and whose argument is the term of one element.
    folds: list[Expr] = field(default_factory=list)
    first: dict[Expr, Expr] = field(default_factory=dict)
    following: dict[Expr, Expr] = field(default_factory=dict)
    again: Expr | None = None

    def fold(self, kind: str, term: Expr) -> Expr:
        self.folds.append(Expr("fold", (term,), term.dtype, kind))
        return self.folds[-1]

    def param(self, first: Expr) -> Expr:
        node = Expr("param", (), first.dtype)
        self.first[node] = first
        return node

    @property
    def terms(self) -> list[Expr]:
        return [fold.args[0] for fold in self.folds]


def is_fold(node: Expr) -> bool:
    return node.op == "fold"


class Program:
    """Built once through its methods, and then shared. Slot 0 leads: its strides decide the order of the axes."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.stages: list[Stage] = []
        self.stores: list[tuple[int, Expr]] = []
        self.stores_elements = True
        #: Whether the elements of a row have to be stored one after the other. Only a CPU does that.
        self.in_order = False
        #: Whether neighbouring elements gather from places near each other. It is only a hint for speed.
        self.gathers_near = False
        self._leaves: dict[Slot, Expr] = {}

    def slot(self, name: Hashable, dtype: np.dtype, use: str) -> int:
        slot = Slot(name, dtype, use, name.window if isinstance(name, Tap) else "")
        if slot not in self.slots:
            self.slots.append(slot)
        return self.slots.index(slot)

    def load(self, name: Hashable, dtype: np.dtype, use: str = "load") -> Expr:
        return self._leaves.setdefault(Slot(name, dtype, use), Expr(use, (), dtype, self.slot(name, dtype, use)))

    def index(self, name: Hashable, dtype: np.dtype) -> Expr:
        return self.load(name, dtype, "index")

    def gather(self, name: Hashable, dtype: np.dtype, offset: Expr, valid: Expr | None = None) -> Expr:
        """The element that lies `offset` elements beyond the one that a load would give.

        Where `valid` does not hold it is zero, and no memory is read.
        """
        return Expr("gather", (offset,) if valid is None else (offset, valid), dtype, self.slot(name, dtype, "gather"))

    def load_if(self, name: Hashable, dtype: np.dtype, valid: Expr) -> Expr:
        return self.gather(name, dtype, const(0, I32), valid)

    def store(self, name: Hashable, value: Expr) -> None:
        self.stores.append((self.slot(name, value.dtype, "store"), value))

    def scatter(self, name: Hashable, value: Expr, offset: Expr, valid: Expr, atomic: str = "") -> None:
        """Where `valid` holds, store `offset` elements further on. On a device `atomic` may be "xchg" or "max"."""
        self.store(name, Expr("scatter", (value, offset, valid), value.dtype, atomic))

    def scan(self, term: Expr) -> Expr:
        """For a stored value: the sum of the terms of the row or piece, up to and including this element's."""
        return Expr("scan", (term,), term.dtype)

    def top(self, name: Hashable, key: Expr, position: Expr) -> None:
        """Store the positions of the row's largest keys side by side, the best first, and of equal keys the lowest.

        The index slot "k" says how many. It is all that such a program does.
        """
        self.stores_elements = False
        self.index("k", I32)
        self.stage().folds.append(Expr("fold", (key, position), I32, TOP))
        self.store(name, self.stages[0].folds[0])

    def stage(self) -> Stage:
        self.stages.append(Stage())
        return self.stages[-1]

    @property
    def stored(self) -> list[Expr]:
        return [value for _, value in self.stores]

    def roots(self) -> Iterator[Expr]:
        for stage in self.stages:
            yield from (*stage.first, *stage.first.values(), *stage.folds, *stage.following.values())
            yield from () if stage.again is None else (stage.again,)
        yield from self.stored

    @cached_property
    def nodes(self) -> Sequence[Expr]:
        return list(walk(self.roots()))

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)

    @cached_property
    def scans(self) -> Sequence[Expr]:
        return [node for node in self.nodes if node.op == "scan"]

    @cached_property
    def selects(self) -> bool:
        return any(is_fold(node) and node.value == TOP for node in self.nodes)

    @cached_property
    def has_rows(self) -> bool:
        """If not it is a plain map, whose elements may be taken in any order."""
        return bool(self.stages or self.scans or self.in_order)

    @cached_property
    def dtypes(self) -> frozenset[np.dtype]:
        return frozenset(node.dtype for node in self.nodes)

    @cached_property
    def itemsizes(self) -> tuple[int, ...]:
        """For each slot, the bytes of an element, or 1 for an index."""
        return tuple(1 if slot.use == "index" else slot.dtype.itemsize for slot in self.slots)

    @cached_property
    def leaders(self) -> tuple[int, ...]:
        """For each slot, the first of its window."""
        windows = [slot.window or n for n, slot in enumerate(self.slots)]
        return tuple(windows.index(window) for window in windows)

    @cached_property
    def memory(self) -> list[tuple[int, int]]:
        """Each slot that has memory of its own, with the bytes of an element."""
        return [(n, self.itemsizes[n]) for n in sorted(set(self.leaders)) if self.slots[n].use != "index"]

    @cached_property
    def indices(self) -> list[int]:
        return [n for n, slot in enumerate(self.slots) if slot.use == "index"]

    @cached_property
    def names(self) -> list[Hashable]:
        return [slot.name for slot in self.slots]

    @cached_property
    def has_taps(self) -> bool:
        return any(slot.window for slot in self.slots)

    def distances(self, offsets: tuple[int, ...]) -> tuple[int, ...]:
        """The slots' offsets, counted from its leader's for each that has one."""
        if not self.has_taps:
            return offsets
        return tuple([offsets[n] - (offsets[leader] if leader != n else 0) for n, leader in enumerate(self.leaders)])

    @cached_property
    def digest(self) -> str:
        """The same for programs that compute the same, in any process."""
        number = {node: place for place, node in enumerate(self.nodes)}
        parts = (
            [(node.op, node.dtype.name, node.value, [number[arg] for arg in node.args]) for node in self.nodes],
            [number[root] for root in self.roots()],
            [(len(stage.first), len(stage.folds), stage.again is None) for stage in self.stages],
            [(slot.dtype.name, slot.use, slot.window) for slot in self.slots],
            [slot for slot, _ in self.stores],
            self.stores_elements,
            self.in_order,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @cached_property
    def operations(self) -> tuple[int, int]:
        return operations(self, (True,) * len(self.slots))


@lru_cache(maxsize=4096)
def operations(program: Program, varying: tuple[bool, ...]) -> tuple[int, int]:
    """A rough count of the instructions for each element and for each row, given the slots that change along a row."""
    each = [
        *(fold for stage in program.stages for fold in stage.folds),
        *(program.stored if program.stores_elements else ()),
    ]
    varies: set[Expr] = set()
    counts = [0, 0]
    for node in walk(each):
        own = node.op == "scan" or (node.op in ("load", "index", "gather") and varying[node.value])
        if own or any(arg in varies and not is_fold(arg) for arg in node.args):
            varies.add(node)
    for node in program.nodes:
        is_plain = node.op in ("gather", "scatter") and node.args[node.op == "scatter"] not in varies
        counts[node not in varies] += (1 if is_plain else _WEIGHTS.get(node.op, 1)) + is_fold(node)
    return counts[0], counts[1]
