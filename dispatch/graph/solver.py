"""The least sum of costs over some variables, where each cost depends on only a few of them.

With two variables at most this is the partitioned boolean quadratic problem (Anderson and Gregg, CGO 2018). Taking out
a variable with few neighbours leaves a smaller problem with the same optimum. Networks are nearly series-parallel, so
that usually goes on to the end, in linear time.
"""

import heapq
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

#: The most entries of a table. A variable whose neighbours would need more gets the value that looks best by itself.
MOST_ENTRIES = 1 << 12


class Cost:
    """A table with an axis for each of its variables, in their rising order."""

    __slots__ = ("table", "variables")

    def __init__(self, variables: Sequence[int], table: np.ndarray) -> None:
        order = sorted(range(len(variables)), key=variables.__getitem__)
        self.variables, self.table = [variables[axis] for axis in order], table.transpose(order)

    def at(self, values: Sequence[int]) -> float:
        return float(self.table[tuple([values[n] for n in self.variables])])


class _Solver:
    def __init__(self, sizes: Sequence[int], costs: Sequence[Cost]) -> None:
        self.sizes = sizes
        self.costs_of: list[dict[Cost, None]] = [{} for _ in sizes]
        self.neighbours: list[set[int]] = [set() for _ in sizes]
        for cost in costs:
            self.add(cost)

    def add(self, cost: Cost) -> None:
        for n in cost.variables:
            self.costs_of[n][cost] = None
            self.neighbours[n].update(cost.variables)

    def take_out(self, variable: int) -> tuple[list[int], np.ndarray]:
        """Gives some variables, and a table of this one's best value for each choice of theirs."""
        costs, scope = [*self.costs_of[variable]], sorted(self.neighbours[variable])
        for cost in costs:
            for n in cost.variables:
                del self.costs_of[n][cost]
        others = [n for n in scope if n != variable]
        for n in others:
            self.neighbours[n].discard(variable)
        if len(scope) < 32 and math.prod([self.sizes[n] for n in scope]) <= MOST_ENTRIES:
            shaped = [
                cost.table.reshape([self.sizes[n] if n in cost.variables else 1 for n in scope]) for cost in costs
            ]
            total, axis = reduce(np.add, shaped), scope.index(variable)
            self.add(Cost(others, np.asarray(total.min(axis))))
            return others, total.argmin(axis)
        tables = [np.moveaxis(cost.table, cost.variables.index(variable), 0) for cost in costs]
        value = reduce(np.add, [table.reshape(len(table), -1).min(1) for table in tables]).argmin()
        for cost, table in zip(costs, tables, strict=True):
            self.add(Cost([n for n in cost.variables if n != variable], np.asarray(table[value])))
        return [], np.asarray(value)

    def solve(self) -> list[int]:
        queue = [(len(own), n) for n, own in enumerate(self.neighbours) if own]
        heapq.heapify(queue)
        taken: dict[int, tuple[list[int], np.ndarray]] = {}
        while queue:
            degree, variable = heapq.heappop(queue)
            if variable not in taken and degree == len(self.neighbours[variable]):
                near = [n for n in self.neighbours[variable] if n != variable]
                taken[variable] = self.take_out(variable)
                for n in near:
                    heapq.heappush(queue, (len(self.neighbours[n]), n))
        values = [0] * len(self.sizes)
        for variable, (others, best) in reversed(taken.items()):
            values[variable] = int(best[tuple([values[n] for n in others])])
        return values


def least(sizes: Sequence[int], costs: Sequence[Cost]) -> list[int]:
    """A value below its size for each variable. It never costs more than all zeros do."""
    found = _Solver(sizes, costs).solve()
    return min([0] * len(sizes), found, key=lambda values: sum([cost.at(values) for cost in costs]))
