"""Choosing the place of each region and the layout of each intermediate, together, for the least predicted time.

The cost of a region, for each choice, is that of its best way to fuse with the best implementation of each step.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dispatch.core.desc import HOST, TensorDesc, layout_strides
from dispatch.core.device import Device
from dispatch.graph import solver
from dispatch.graph.nodes import CONSTANT, TEMPORARY, Buffer, Node, Ref, buffer_of, can_move, views_of
from dispatch.graph.plan import Step
from dispatch.graph.pricing import Placer, Prices, seconds_of
from dispatch.graph.solver import Cost
from dispatch.tensor import ALIGNMENT

#: A region is priced for each choice of its tensors' layouts, so only so many of those are free.
MOST_LAYOUTS = 4
#: Where a buffer is written, and whether it is then copied to the other place.
State = tuple[str, bool]
_PROLOGUE = attrgetter("prologue")


class Unit:
    """A region, as far as the choice is concerned."""

    def __init__(self, ways: Sequence[Sequence[Node]]) -> None:
        #: The most fused first, and each node by itself last.
        self.ways = ways
        writes = {ref.buffer: None for node in ways[0] for ref in node.outputs}
        self.writes = [*writes]
        self.reads = [
            ref for node in ways[0] for ref in node.inputs if ref.buffer not in writes or ref.buffer.is_mutable
        ]
        #: A part of a whole may be read where another is written.
        self.buffers = [*dict.fromkeys(map(buffer_of, self.reads)) | writes]
        self.places: Sequence[str] = (HOST,)


def _has_prologue(way: Sequence[Node]) -> bool:
    return any(map(_PROLOGUE, way))


def _other_layout(buffer: Buffer) -> TensorDesc | None:
    desc = buffer.desc
    if desc.blocking or desc.shape[1] == 1 or math.prod(desc.shape[2:]) == 1 or not desc.size:
        return None
    return desc._replace(strides=layout_strides(desc.shape, "nchw" if desc.layout == "nhwc" else "nhwc", 1))


def layout_options(units: Sequence[Unit]) -> dict[Buffer, Sequence[TensorDesc]]:
    """Channels first or last, for the intermediates that have the rank of some op on images."""
    nodes = [node for unit in units for node in unit.ways[-1]]
    ranks = {node.result.desc.ndim for node in nodes if ("channel_axis", 1) in node.steps[0].attrs} - {0, 1, 2}
    if not ranks:
        return {}
    views, options = views_of([node for unit in units for way in unit.ways for node in way]), {}
    for unit in units:
        for buffer in unit.writes:
            is_free = buffer.kind == TEMPORARY and not buffer.is_returned and buffer.desc.ndim in ranks
            if is_free and (other := _other_layout(buffer)) and can_move(buffer, Ref(buffer, other), views):
                options[buffer] = buffer.desc, other
    for unit in units:
        for buffer in [own for own in unit.buffers if own in options][MOST_LAYOUTS:]:
            del options[buffer]
    return options  # type: ignore[return-value]


class Assignment:
    """The variables and their costs. The first value of each is what choosing op by op would come to."""

    def __init__(
        self,
        units: Sequence[Unit],
        layouts: Mapping[Buffer, Sequence[TensorDesc]],
        wanted: Mapping[Buffer, str],
        prices: Prices,
    ) -> None:
        """`wanted` has the place of each buffer that is returned."""
        self.units, self.layouts, self.wanted, self.prices = units, layouts, wanted, prices
        self.device: Device | None = prices.device
        #: Numbers that stay on the host, from where a device's kernels take them by value.
        self.numbers = {own for unit in units if unit.places == (HOST,) for own in unit.writes if not own.desc.shape}
        self.numbers -= {own for own in self.numbers if own.is_mutable}
        self.options: list[Sequence[Any]] = []
        self.costs: list[Cost] = []
        self.place_of = {unit: self._variable(unit.places) for unit in units}
        self.layout_of = {buffer: self._variable(own) for buffer, own in layouts.items()}
        self.state_of: dict[Buffer, int] = {}
        self._best: dict[tuple[Any, ...], list[Step] | None] = {}
        if self.device is not None:
            self._add_transfers()
        for unit in units if layouts or self.device else ():
            own = [self.place_of[unit], *map(self.layout_of.__getitem__, self._free(unit))]
            self._add(own, lambda *values, unit=unit: self._seconds(unit, *values))

    def _free(self, unit: Unit) -> Iterable[Buffer]:
        """Those of its buffers whose layouts are variables."""
        return filter(self.layouts.__contains__, unit.buffers)

    def _variable(self, options: Sequence[Any]) -> int:
        self.options.append(options)
        return len(self.options) - 1

    def _add(self, variables: Sequence[int], cost: Any) -> None:
        """`cost` is a function of the variables' values."""
        if free := [n for n in variables if len(self.options[n]) > 1]:
            table = [cost(*values) for values in itertools.product(*[self.options[n] for n in variables])]
            self.costs.append(Cost(free, np.reshape(table, [len(self.options[n]) for n in free])))

    def _moves(self, ref: Ref) -> bool:
        """Whether a step finds it at its own place. Any other stays where it is, and the adapter brings it."""
        buffer = ref.buffer
        if buffer.kind == TEMPORARY:
            return buffer not in self.numbers
        is_plain = buffer.kind != CONSTANT and not buffer.is_mutable and buffer.desc.device == HOST
        return is_plain and bool(ref.desc.shape) and buffer.desc.dense

    def _add_transfers(self) -> None:
        assert self.device is not None
        readers: dict[Buffer, list[Unit]] = {}
        writers: dict[Buffer, list[Unit]] = {}
        for unit in self.units:
            for buffer in {ref.buffer: None for ref in unit.reads if self._moves(ref)}:
                readers.setdefault(buffer, []).append(unit)
            for buffer in unit.writes:
                if buffer.kind == TEMPORARY:
                    writers.setdefault(buffer, []).append(unit)
        for buffer in writers | readers:
            makers, takers = writers.get(buffer, []), readers.get(buffer, [])
            if buffer.kind == TEMPORARY and (buffer.is_mutable or len(makers) != 1):
                # Its values change between its readers, so it has one place for them all.
                makers, takers = makers + takers, []
            self._add_buffer(buffer, makers, takers)

    def _add_buffer(self, buffer: Buffer, makers: Sequence[Unit], takers: Sequence[Unit]) -> None:
        wanted = self.wanted.get(buffer)
        needed = {place for unit in takers for place in unit.places} | {wanted} - {None}
        states = [
            (home, is_copied)
            for home in (makers[0].places if makers else (HOST,))
            for is_copied in ((False, True) if needed - {home} else (False,))
            if is_copied or wanted in (None, home)
        ]
        states.sort(key=lambda state: not state[1] and any([unit.places[0] != state[0] for unit in takers]))
        state = self.state_of[buffer] = self._variable(states)
        self._add([state], lambda own: seconds_of([self._transfer(buffer, buffer.desc, own[0])] if own[1] else []))
        for unit in makers:
            self._add([state, self.place_of[unit]], lambda own, place: 0 if own[0] == place else math.inf)
        for unit in takers:
            self._add([state, self.place_of[unit]], lambda own, place: 0 if own[1] or own[0] == place else math.inf)

    def _transfer(self, buffer: Buffer, desc: TensorDesc, home: str) -> Step:
        assert self.device is not None
        return self.prices.transfer(Ref(buffer, desc._replace(device=home)), self.device.name if home == HOST else HOST)

    def _placer(self, place: str, layouts: Mapping[Buffer, TensorDesc]) -> Placer | None:
        """None if all views stay as they are."""
        if self.device is None and not layouts:
            return None

        def placed(ref: Ref) -> Ref:
            buffer = ref.buffer
            if (layout := layouts.get(buffer, buffer.desc)) is not buffer.desc:
                ref = ref.through(buffer.desc, Ref(buffer, layout)) or ref
            desc = ref.desc
            own = place if self._moves(ref) else HOST if buffer.kind == TEMPORARY else buffer.desc.device
            is_aligned = own == HOST or (ref.offset * desc.dtype.itemsize % ALIGNMENT == 0 and buffer.desc.aligned)
            if (desc.device, desc.aligned) == (own, is_aligned):
                return ref
            return Ref(buffer, desc._replace(device=own, aligned=is_aligned), ref.offset)

        return placed

    def _steps(self, unit: Unit, place: str, *layouts: TensorDesc) -> list[Step] | None:
        """Of the unit's cheapest way. Of equal ones that is the most fused."""
        if (key := (unit, place, layouts)) in self._best:
            return self._best[key]
        chosen = dict(zip(self._free(unit), layouts, strict=True)) if layouts else {}
        placed, best, least = self._placer(place, chosen), None, math.inf
        # A prologue is seldom worth planning for all implementations, so it comes when there is a price to beat.
        for way in sorted(unit.ways, key=_has_prologue) if _has_prologue(unit.ways[0]) else unit.ways:
            steps: list[Step] = []
            seconds = 0.0
            for node in way:
                more = self.prices.steps(node, place, placed, least - seconds if node.prologue else math.inf)
                if more is None or (seconds := seconds + seconds_of(more)) > least:
                    break
                steps += more
            else:
                if best is None or (seconds, len(steps)) < (least, len(best)):
                    best, least = steps, seconds
        self._best[key] = best
        return best

    def _seconds(self, unit: Unit, place: str, *layouts: TensorDesc) -> float:
        return math.inf if (steps := self._steps(unit, place, *layouts)) is None else seconds_of(steps)

    def best(self) -> list[int]:
        return solver.least([*map(len, self.options)], self.costs) if self.costs else [0] * len(self.options)

    def steps(self, values: Sequence[int]) -> list[Step]:
        """Of the whole function, with each transfer just before the first step that needs it."""
        chosen = [options[value] for options, value in zip(self.options, values, strict=True)]
        layouts = {buffer: chosen[n] for buffer, n in self.layout_of.items()}
        to_copy = {buffer: chosen[n][0] for buffer, n in self.state_of.items() if chosen[n][1]}
        steps: list[Step] = []

        def bring(buffers: Iterable[Buffer], place: str) -> None:
            for buffer in buffers:
                if to_copy.get(buffer, place) != place:
                    steps.append(self._transfer(buffer, layouts.get(buffer, buffer.desc), to_copy.pop(buffer)))

        for unit in self.units:
            place = chosen[self.place_of[unit]]
            if to_copy:
                bring([ref.buffer for ref in unit.reads if self._moves(ref)], place)
            own = self._steps(unit, place, *map(layouts.__getitem__, self._free(unit)))
            steps += self._refuse(unit, place) if own is None else own
        for buffer, place in self.wanted.items():
            bring([buffer], place)
        return steps

    def _refuse(self, unit: Unit, place: str) -> Any:
        placed = self._placer(place, {}) or (lambda ref: ref)
        node = next(node for node in unit.ways[-1] if self.prices.steps(node, place, placed) is None)
        raise self.prices.descriptor(node, [placed(ref).desc for ref in (*node.operands, node.result)]).unimplemented(
            {}
        )
