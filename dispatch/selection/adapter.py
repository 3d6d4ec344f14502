"""The one adapter: it makes up the difference between a problem and what an implementation declares that it takes.

A route is a list of legs over numbered tensors: the problem's operands, its result, and temporaries. One leg is the
implementation's own. The others are transfers, and helper problems (reorders, casts, unfused post-ops).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dispatch.core import dtypes
from dispatch.core.desc import HOST, TensorDesc, contiguous
from dispatch.core.implementation import BaseImplementation
from dispatch.core.op import OPS, ranges_of
from dispatch.core.problem import Problem
from dispatch.core.schedule import Once, Schedule, Transfer, concatenated
from dispatch.core.step import PREVIOUS, Step
from dispatch.selection import views


class Leg(Struct, frozen=True):
    #: None for a transfer.
    problem: Problem | None
    #: The tensors that it receives. It writes the last.
    tensors: tuple[int, ...]


class Route(Struct, frozen=True):
    #: What the implementation itself is asked.
    problem: Problem
    #: All empty where it takes the problem's tensors as they are.
    descs: Sequence[TensorDesc] = ()
    legs: Sequence[Leg] = ()
    #: The implementation's tensors that were fetched from a device.
    fetched: Sequence[int] = ()

    def runs_once(self, leg: Leg) -> bool:
        """Whether it makes one constant of another."""
        return self.descs[leg.tensors[-1]].constant


def conversion(source: TensorDesc, target: TensorDesc) -> Problem:
    return Problem((copy_step(target.dtype),), (source,), target)


def copy_step(dtype: np.dtype) -> Step:
    return Step("astype", "elementwise", (("x", 0),), (("dtype", dtype),), dtype, dtype, True)


def _checks_earlier_value(step: Step, problem: Problem) -> bool:
    """Whether a post-op has to check the value of an earlier step, as `pow` does for an integer exponent."""
    return any([index < 0 for index, _ in ranges_of(step, problem.operands)])


def _reaches_before(steps: Sequence[Step], start: int) -> bool:
    """Whether a step from `start` on takes a value from further back than the step before `start`."""
    return any(place + n < start - 1 for place, step in enumerate(steps[start:], start) for _, n in step.args if n < 0)


def _fuses(impl: BaseImplementation, step: Step) -> bool:
    if impl.post_ops is not None and step.op not in impl.post_ops:
        return False
    if impl.takes_graphs:
        return True
    return not step.writes and step.viewed is None and min([index for _, index in step.args]) == PREVIOUS


def find_route(impl: BaseImplementation, problem: Problem, place: str) -> Route | str:
    """The way to run `problem` on `impl`, whose tensors live at `place`, or why there is none."""
    layouts, steps = impl.layouts_for(problem), problem.steps
    if problem.prologue and problem.prologue.result.device != place:
        return "the operand that the prologue computes has no memory to be brought from"
    fused = 1
    # Only a kernel on a device reports bad values itself. On the host they are looked at between two kernels.
    while fused < len(steps) and _fuses(impl, step := steps[fused]):
        if place == HOST and OPS[step.op].ranges and _checks_earlier_value(step, problem):
            if _reaches_before(steps, fused):
                return f"the values of {step.op} need a check in the midst of a graph, and only one value can pass that"
            break
        fused += 1
    if fused == len(steps):
        if layouts is None and impl.dtypes is None and problem.lives_at(place) and not problem.has_views:
            return Route(problem)
    elif problem.prologue:
        return "with a prologue, it has to take all the post-ops itself"
    else:
        while _reaches_before(steps, fused):
            fused -= 1
    # Until the views that are left can be absorbed, the last of them starts a pass of its own.
    while (route := _Router(impl, problem, place, layouts).route(fused)) is None:
        fused = max(number for number in range(fused) if steps[number].viewed is not None)
    return route


def _alone(steps: Sequence[Step], first: int) -> tuple[list[Step], list[int]]:
    """Some steps with their operands numbered anew from `first`, and the index that each of those had."""
    used = sorted({index for step in steps for _, index in step.args if index >= 0})
    new = {index: number for number, index in enumerate(used, first)}
    return [
        replace(
            step,
            args=tuple([(name, new.get(index, index)) for name, index in step.args]),
            writes=tuple([new[index] for index in step.writes]),
        )
        for step in steps
    ], used


def taken_dtypes(impl: BaseImplementation) -> list[np.dtype]:
    return [dtypes.real_dtype(dtype, f"dtypes of {impl.name}") for dtype in impl.dtypes or ()]


def _is_number(desc: TensorDesc) -> bool:
    """Kernels on a device take these by value."""
    return desc.device == HOST and not desc.shape


class _Router:
    def __init__(self, impl: BaseImplementation, problem: Problem, place: str, layouts: Any) -> None:
        self.impl, self.problem, self.place, self.layouts = impl, problem, place, layouts
        self.descs = [*problem.operands, problem.result]
        self.legs: list[Leg] = []

    def route(self, fused: int) -> Route | None:
        """`fused` is the number of steps that the implementation runs itself. None if it cannot absorb their views."""
        problem = self.problem
        last, outputs, rest = len(problem.operands), problem.outputs, problem.steps[fused:]
        steps, used = _alone(problem.steps[:fused], 0) if rest else (problem.steps, range(last))
        inputs = {index: self.temporary_for(index) if index in outputs else self.bring(index) for index in used}
        stores = {index: inputs[index] for index in outputs if index in inputs}
        dtype = dtypes.carrier(steps[-1].dtype) if rest else problem.result.dtype
        if self.impl.dtypes is not None:
            steps = [replace(step, compute=self.widened(step.compute)) for step in steps]
            dtype = steps[-1].dtype if not rest else dtype
        if shapes := [step.viewed for step in rest if step.viewed is not None]:
            result = self.add(self.wanted(contiguous(shapes[0], dtype, self.place), dtype))
        else:
            result = self.temporary_for(last, dtype, always=bool(rest))
        operands = tuple([self.descs[index] for index in inputs.values()])
        own = Problem(
            tuple(steps), operands, self.descs[result], precision=problem.precision, prologue=problem.prologue
        )
        own.updates = problem.updates and (inputs[0], result) == (0, last)
        if (inner := views.absorbed(own) if self.impl.absorbs_views and own.has_views else own) is None:
            return None
        if len(self.descs) == last + 1:
            return Route(inner)
        self.legs.append(Leg(inner, (*inputs.values(), result)))
        if rest:
            result = self.run_post_ops(result, steps[-1].dtype, rest, stores)
        for target, source in (*stores.items(), (last, result)):
            self.deliver(source, target)
        fetched = [inputs[index] for index in used if problem.operands[index].device != HOST]
        return Route(inner, self.descs, self.legs, fetched)

    def widened(self, dtype: np.dtype) -> np.dtype:
        if self.impl.dtypes is None or not dtypes.is_float(dtype):
            return dtype
        taken = sorted(taken_dtypes(self.impl), key=lambda kind: kind.itemsize)
        wider = (kind for kind in taken if dtypes.is_float(kind) and kind.itemsize > dtype.itemsize)
        return dtype if dtype in taken else next(wider, dtype)

    def wanted(self, desc: TensorDesc, dtype: np.dtype) -> TensorDesc:
        """`desc` in a form that the implementation takes, wherever it lives."""
        layouts, dtype = self.layouts, self.widened(dtype)
        if layouts is None or (desc.dense and desc.layout in layouts):
            return desc if dtype == desc.dtype else desc.like(desc.shape, dtype, desc.device)
        layout = desc.layout if desc.layout in layouts else next(iter(layouts))
        if desc.ndim < 3 and desc.dense and desc.layout == "nchw" and dtype == desc.dtype:
            return desc
        return TensorDesc(desc.shape, dtype, layout if desc.ndim > 2 else "nchw", desc.device)

    def add(self, desc: TensorDesc) -> int:
        self.descs.append(desc)
        return len(self.descs) - 1

    def convert(self, source: int, target: int) -> int:
        self.legs.append(Leg(conversion(self.descs[source], self.descs[target]), (source, target)))
        return target

    def packed(self, index: int, device: str) -> int:
        """A new tensor at `device` for the same values, without gaps."""
        desc = self.descs[index]
        dense = desc if desc.dense else desc.like(desc.shape, desc.dtype, device)
        return self.add(dense._replace(device=device, constant=desc.constant, scalar="", aligned=True))

    def move(self, index: int) -> int:
        desc = self.descs[index]
        if desc.device == self.place or _is_number(desc):
            return index
        if desc.device != HOST and not desc.dense:
            index = self.convert(index, self.packed(index, desc.device))
        target = self.packed(index, self.place)
        self.legs.append(Leg(None, (index, target)))
        return target

    def bring(self, index: int) -> int:
        index = self.move(index)
        desc = self.descs[index]
        wanted = self.wanted(desc, desc.dtype)
        return index if wanted == desc else self.convert(index, self.add(wanted._replace(constant=desc.constant)))

    def temporary_for(self, index: int, dtype: np.dtype | None = None, always: bool = False) -> int:
        desc = self.descs[index]
        wanted = self.wanted(desc, desc.dtype if dtype is None else dtype)
        if wanted == desc and desc.device == self.place and not always:
            return index
        return self.add(wanted.like(wanted.shape, wanted.dtype, self.place))

    def here(self, index: int) -> int:
        """An output itself if it lives at the place, and else a temporary for it."""
        desc = self.descs[index]
        return index if desc.device == self.place else self.add(desc.like(desc.shape, desc.dtype, self.place))

    def run_post_ops(self, source: int, dtype: np.dtype, steps: Sequence[Step], stores: dict[int, int]) -> int:
        """All that are left in one pass, from the unrounded value so far. Their own outputs join `stores`."""
        (chain, operands), outputs, carrier = _alone(steps, 1), self.problem.outputs, dtypes.carrier(dtype)
        first = chain[0]
        # To the first, the value so far is a plain operand if it is viewed, or has to be checked.
        if first.viewed is not None or _checks_earlier_value(steps[0], self.problem):
            chain[0] = first = replace(first, args=tuple([(name, max(index, 0)) for name, index in first.args]))
        if first.viewed is None:
            chain.insert(0, copy_step(carrier))
        else:
            chain[0] = replace(first, compute=carrier, dtype=carrier, viewed=None)
        stores |= {index: self.here(index) for index in operands if index in outputs}
        tensors = (source, *(stores[index] if index in outputs else self.move(index) for index in operands))
        target = self.here(outputs[-1])
        problem = Problem(tuple(chain), tuple(self.descs[index] for index in tensors), self.descs[target])
        self.legs.append(Leg(problem, (*tensors, target)))
        return target

    def deliver(self, source: int, target: int) -> None:
        if source == target:
            return
        have, want = self.descs[source], self.descs[target]
        if want.device == self.place:
            self.convert(source, target)
            return
        ready = want.like(want.shape, want.dtype, self.place)
        if have != ready:
            source = self.convert(source, self.add(ready))
        if want.device == HOST or want.dense:
            self.legs.append(Leg(None, (source, target)))
        else:
            landed = self.packed(source, want.device)
            self.legs.append(Leg(None, (source, landed)))
            self.convert(landed, target)


def _checks(impl: BaseImplementation, problem: Problem, tensors: Sequence[int]) -> list[tuple[Schedule, Sequence[int]]]:
    """For the problem's tensors on the host. A scalar is checked as it is converted."""
    return [
        (impl.check(desc, allowed), [tensors[index]])
        for step in problem.steps
        if OPS[step.op].ranges
        for index, allowed in ranges_of(step, problem.operands)
        if index >= 0 and (desc := problem.operands[index]).device == HOST and not desc.scalar
    ]


def schedule(
    impl: BaseImplementation, problem: Problem, route: Route, of_helper: Callable[[Problem], Schedule]
) -> Schedule:
    """The schedule of a whole route. Its checks come before its first store."""
    arguments = range(len(problem.operands) + 1)
    parts = _checks(impl, problem, arguments)
    if not route.legs:
        own = impl.schedule(route.problem)
        return concatenated(problem.tensors, len(arguments), [*parts, (own, arguments)]) if parts else own
    for leg in route.legs:
        descs = [route.descs[index] for index in leg.tensors]
        if leg.problem is None:
            part = Schedule(descs, 2, [Transfer((0, 1))])
        elif leg.problem is not route.problem:
            part = of_helper(leg.problem)
        else:
            # What comes from a device can be checked only now.
            parts += [check for check in _checks(impl, leg.problem, leg.tensors) if check[1][0] in route.fetched]
            part = impl.schedule(leg.problem)
        if route.runs_once(leg):
            part = Schedule(descs, 2, (), [Once((0, 1), part, tuple(descs))])
        parts.append((part, leg.tensors))
    return concatenated(route.descs, len(arguments), parts)
