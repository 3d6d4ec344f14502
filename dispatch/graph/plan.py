"""A plan: the steps that a compiled function takes for one signature."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dispatch.core.problem import Problem
from dispatch.eager.primitive import Descriptor
from dispatch.graph.memory import Arenas
from dispatch.graph.nodes import Ref
from dispatch.heuristics.model.costs import TRANSFER
from dispatch.selection.candidates import Candidate
from dispatch.selection.explain import columns, duration


class Priced(Struct, eq=False):
    """A problem and the choice for it. Steps with the same problem share one."""

    descriptor: Descriptor
    candidate: Candidate
    #: Whether only candidates on the device may take the choice's place.
    insists: bool = False


class Step(Struct, eq=False):
    """One kernel with all that it has fused, or one transfer."""

    priced: Priced
    #: One for each of the problem's tensors. None is an operand that is computed as it is loaded.
    refs: Sequence[Ref | None]
    #: The ops of the function that it does.
    fused: tuple[str, ...]

    @property
    def problem(self) -> Problem:
        return self.priced.descriptor.problem

    @property
    def impl(self) -> str:
        return self.priced.candidate.impl

    @property
    def seconds(self) -> float:
        """The predicted time."""
        return self.priced.candidate.seconds or 0.0

    @property
    def candidates(self) -> list[Candidate]:
        return [self.priced.candidate] if self.impl == TRANSFER else self.priced.descriptor.candidates

    @property
    def place(self) -> str:
        """Where it runs, or where a transfer goes."""
        device = self.priced.candidate.implementation.device
        return self.problem.result.device if self.impl == TRANSFER else device.name if device else "cpu"

    @property
    def layout(self) -> str:
        """That of the memory which it writes."""
        return self.problem.result.layout

    def __repr__(self) -> str:
        return f"<Step {self.impl} of {self.problem}>"


def _size(nbytes: int) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")) if nbytes >= s), (1, "B")
    )
    return f"{nbytes / scale:.{int(scale > 1)}f} {unit}"


def _listed(names: Sequence[str], most: int = 6) -> str:
    return " + ".join(names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"])


class Plan:
    """What a compiled function does for one signature. Print it for a table."""

    def __init__(self, name: str, steps: Sequence[Step], arenas: Arenas) -> None:
        self.name, self.steps, self.arenas = name, steps, arenas

    @property
    def seconds(self) -> float:
        """The predicted time of a call."""
        return sum([step.seconds for step in self.steps])

    @property
    def nbytes(self) -> int:
        """The memory that a call takes for intermediates, on the host and the device together."""
        return sum(self.arenas.sizes.values())

    @property
    def most_alive(self) -> int:
        """The most bytes of intermediates that are needed at one time."""
        return max(self.arenas.alive, default=0)

    def __str__(self) -> str:
        rows: list[list[Any]] = [["step", "ops", "result", "layout", "place", "implementation", "predicted", "alive"]]
        for number, (step, alive) in enumerate(zip(self.steps, self.arenas.alive, strict=True), 1):
            result = step.problem.result
            tensor = f"{result.dtype} {'x'.join(map(str, result.shape))}"
            cells = step.layout, step.place, step.impl, duration(step.seconds), _size(alive)
            rows.append([str(number), _listed(step.fused), tensor, *cells])
        return f"{self._summary()}\n{columns(rows, right=[0, 6, 7])}"

    def _summary(self) -> str:
        count = f"{len(self.steps):,} step{'s' * (len(self.steps) != 1)}"
        return f"{self.name}: {count}, {duration(self.seconds)} predicted, {_size(self.nbytes)} for intermediates"

    def __repr__(self) -> str:
        return f"<Plan of {self._summary()}>"
