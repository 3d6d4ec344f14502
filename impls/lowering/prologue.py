"""Prologues: the program that would have stored an operand takes the place of each load of it.

The producer is an elementwise map, or a norm whose rows are those that the consumer folds.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

from dispatch.core.desc import Shape, dense_strides
from dispatch.core.errors import Unimplemented
from dispatch.core.problem import Problem
from dispatch.core.strides import followed
from dispatch.impls.ir.expr import Expr, walk
from dispatch.impls.ir.program import Program, Stage, Tap
from dispatch.impls.lowering.lowered import Lowered, Target, Views, memoised
from dispatch.impls.lowering.views import View

#: The passes over a row that the skeletons have.
MOST_STAGES = 2


def _refuse(reason: str) -> NoReturn:
    raise Unimplemented("a prologue", {"": reason})


class _InOneLaunch:
    """The target that a producer is lowered for."""

    hoists = keeps_order = fp64 = False

    def fuses(self, *args: Any, **options: Any) -> bool:
        return True


class _Call(NamedTuple):
    program: Program
    shape: Shape
    views: Mapping[Hashable, View]
    reduced: Collection[int]


class _Recording(Lowered):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, _InOneLaunch())  # type: ignore[arg-type]
        self.calls: list[_Call] = []

    def launch(
        self,
        program: Program,
        shape: Shape,
        views: Mapping[Hashable, View],
        reduced: Collection[int] = (),
        piece: int = 0,
    ) -> None:
        self.calls.append(_Call(program, shape, views, reduced))


def _name(loaded: Hashable, slot: int) -> Hashable:
    """Of the producer's slot, where it stands in for the consumer's slot `loaded`."""
    return Tap(f"{loaded.window} {slot}", loaded.number) if isinstance(loaded, Tap) else ("prologue", loaded, slot)


class _Copier:
    """Copies the expressions of one program into another."""

    def __init__(self, source: Program, target: Program, leaf: Callable[[Expr], Expr | None]) -> None:
        self.source, self.target, self.leaf = source, target, leaf
        self.copies: dict[Expr, Expr] = {}

    def __call__(self, root: Expr) -> Expr:
        for node in walk([root], self.copies.__contains__):
            if node not in self.copies:
                args = tuple([self.copies[arg] for arg in node.args])
                own = self.leaf(node)
                self.copies[node] = Expr(node.op, args, node.dtype, self._value(node)) if own is None else own
        return self.copies[root]

    def _value(self, node: Expr) -> Any:
        if node.op not in ("load", "index", "gather", "sample"):
            return node.value
        name, dtype, use, _ = self.source.slots[node.value[0] if node.op == "sample" else node.value]
        slot = self.target.slot(name, dtype, use)
        return (slot, node.value[1]) if node.op == "sample" else slot

    def stages(self) -> None:
        for stage in self.source.stages:
            first, following = ({self(k): self(v) for k, v in own.items()} for own in (stage.first, stage.following))
            again = None if stage.again is None else self(stage.again)
            self.target.stages.append(Stage([*map(self, stage.folds)], first, following, again))


@memoised
def _inlined(consumer: Program, producer: Program, slots: tuple[int, ...], lead: int) -> Program:
    """`slots` of the consumer load what the producer stores. If the first does, the producer's slot `lead` leads."""
    program = Program()
    program.stores_elements, program.in_order = consumer.stores_elements, consumer.in_order
    for number, (name, dtype, use, _) in enumerate(consumer.slots):
        if number not in slots:
            program.slot(name, dtype, use)
        elif not number:
            program.slot(_name(name, lead), producer.slots[lead].dtype, "load")

    def producing(loaded: Hashable, position: int | None) -> _Copier:
        """At each element, or at the sample of that position."""

        def leaf(node: Expr) -> Expr | None:
            if node.op not in ("load", "sample"):
                return None
            number, at = node.value if node.op == "sample" else (node.value, position)
            slot = program.slot(_name(loaded, number), node.dtype, "load")
            return Expr("load", (), node.dtype, slot) if at is None else Expr("sample", (), node.dtype, (slot, at))

        return _Copier(producer, program, leaf)

    each = {slot: producing(consumer.slots[slot].name, None) for slot in slots}
    each[slots[0]].stages()

    def produced(node: Expr) -> Expr | None:
        if node.op == "load" and node.value in slots:
            return each[node.value](producer.stored[0])
        if node.op == "sample" and node.value[0] in slots:
            return producing(consumer.slots[node.value[0]].name, node.value[1])(producer.stored[0])
        return None

    copier = _Copier(consumer, program, produced)
    copier.stages()
    program.stores = [(program.slot(*consumer.slots[slot][:3]), copier(value)) for slot, value in consumer.stores]
    return program


class WithPrologue(Lowered):
    """It raises `Unimplemented` for a launch that cannot take the prologue."""

    def __init__(self, problem: Problem, target: Target, lower: Callable[[Lowered], Any]) -> None:
        super().__init__(problem, target)
        assert problem.prologue is not None
        self.prologue = problem.prologue
        lower(recording := _Recording(problem.producer))
        if len(recording.calls) != 1 or not self._is_plain(recording.calls[0].program):
            _refuse("the prologue is not one pass that loads and stores each element")
        (self.producer,) = recording.calls

    def _is_plain(self, program: Program) -> bool:
        uses = sorted([slot.use for slot in program.slots])
        is_simple = uses[0] == uses[-2] == "load" and not program.ops & {"scan", "keep", "checked"}
        return is_simple and program.stores_elements and self.prologue.result.dense

    def _followed(self, view: View, shape: Shape, strides: Shape) -> tuple[Shape, int]:
        """A view of the produced operand, in a tensor that has these strides along the producer's axes."""
        own, stored = self.producer.shape, self.producer.views["result"].strides
        # A view may have one more axis, for the pieces of a row.
        found = followed(shape, view.strides[: len(shape)], view.offset, own, stored, strides)
        return found or _refuse("no strides reach the prologue's operands in the order of these loads")

    def _has_the_producers_rows(self, view: View, shape: Shape, reduced: Collection[int]) -> bool:
        own, folded = self.producer.shape, self.producer.reduced
        numbers = dense_strides(own, range(len(own)))
        rows, places = (
            self._followed(view, shape, tuple([n * ((axis in folded) == within) for axis, n in enumerate(numbers)]))[0]
            for within in (False, True)
        )
        is_whole = math.prod([shape[axis] for axis in reduced]) == math.prod([own[axis] for axis in folded])
        return is_whole and all(
            [
                size == 1 or (not rows[axis] and places[axis] if axis in reduced else not places[axis])
                for axis, size in enumerate(shape)
            ]
        )

    def launch(
        self,
        program: Program,
        shape: Shape,
        views: Mapping[Hashable, View],
        reduced: Collection[int] = (),
        piece: int = 0,
    ) -> None:
        slots = tuple([n for n, name in enumerate(program.names) if views[name].buffer == self.prologue.index])
        if not slots:
            super().launch(program, shape, views, reduced, piece)
            return
        producer, first = self.producer.program, views[program.names[slots[0]]]
        if any([program.slots[slot].use != "load" for slot in slots]):
            _refuse("it gathers the operand that the prologue makes")
        if producer.stages and not (
            len(slots) == 1
            and 0 < len(program.stages) <= MOST_STAGES - len(producer.stages)
            and not (piece or program.selects or "sample" in program.ops)
            and self._has_the_producers_rows(first, shape, reduced)
        ):
            _refuse("its rows are not those that the prologue folds")
        own: Views = {}
        loads = [(n, self.producer.views[slot.name]) for n, slot in enumerate(producer.slots) if slot.use == "load"]
        for name in [program.names[slot] for slot in slots]:
            for number, view in loads:
                strides, offset = self._followed(views[name], shape, view.strides)
                own[_name(name, number)] = View(self.prologue.first + view.buffer, view.offset + offset, strides)
        lead = min(loads, key=lambda load: load[1].strides.count(0))[0]
        super().launch(_inlined(program, producer, slots, lead), shape, {**views, **own}, reduced, piece)
