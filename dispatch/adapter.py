"""The one adapter: it makes up the difference between a problem and what an implementation declares that it takes.

A route is a list of stages over numbered tensors: the problem's operands, its result, and temporaries. One stage is
the implementation's kernel. The others are transfers, and helper problems (reorders, casts, unfused post-ops).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dispatch import transfers
from dispatch.core import dtypes
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.implementation import Implementation, Kernel
from dispatch.core.problem import PREVIOUS, Problem, Step
from dispatch.values import checks_result, value_checks


class Stage(NamedTuple):
    #: None for a transfer.
    problem: Problem | None
    #: The tensors that the stage receives. It writes the last.
    tensors: tuple[int, ...]


class Route(NamedTuple):
    #: What the implementation itself is asked.
    problem: Problem
    #: Both empty where it takes the problem as it is.
    descs: Sequence[TensorDesc] = ()
    stages: Sequence[Stage] = ()


def conversion(source: TensorDesc, target: TensorDesc) -> Problem:
    return Problem((_copy_step(target.dtype),), (source,), target)


def _copy_step(dtype: np.dtype) -> Step:
    return Step("astype", "elementwise", (("x", 0),), (("dtype", dtype),), dtype, dtype, True)


def plan(impl: Implementation, problem: Problem, place: str) -> Route:
    """The way to run `problem` on `impl`, whose tensors live at `place`."""
    layouts = impl.layouts_for(problem)
    taken, fused = impl.post_ops, None
    for count, step in enumerate(problem.post, 1):
        # Only a kernel on a device reports bad values itself. On the host they are looked at between two kernels.
        if (taken is not None and step.op not in taken) or (place == HOST and checks_result(step, problem)):
            fused = count
            break
    if layouts is None and impl.dtypes is None and fused is None and problem.places == {place}:
        return Route(problem)
    return _Planner(impl, problem, place, layouts).route(fused)


def taken_dtypes(impl: Implementation) -> list[np.dtype]:
    return [dtypes.real_dtype(dtype, f"dtypes of {impl.name}") for dtype in impl.dtypes or ()]


def _is_number(desc: TensorDesc) -> bool:
    """Kernels on a device take these by value."""
    return desc.device == HOST and not desc.shape


class _Planner:
    def __init__(self, impl: Implementation, problem: Problem, place: str, layouts: Any) -> None:
        self.impl, self.problem, self.place, self.layouts = impl, problem, place, layouts
        self.descs = [*problem.operands, problem.result]
        self.stages: list[Stage] = []

    def route(self, fused: int | None) -> Route:
        """`fused` is the number of steps that the implementation runs itself, if not all."""
        problem = self.problem
        steps, rest = problem.steps[:fused], problem.steps[fused:] if fused else ()
        count = 1 + max(index for step in steps for _, index in step.args)
        last = len(problem.operands)

        inputs = [self.bring(index) if index != problem.written else -1 for index in range(count)]
        stores = {}
        if problem.written is not None:
            inputs[problem.written] = stores[problem.written] = self.temporary_for(problem.written)
        dtype = dtypes.carrier(steps[-1].dtype) if rest else problem.result.dtype
        if self.impl.dtypes is not None:
            steps = tuple(step._replace(compute=self.widened(step.compute)) for step in steps)
            dtype = steps[-1].dtype if not rest else dtype
        result = self.temporary_for(last, dtype, always=bool(rest))
        inner = Problem(
            steps, tuple(self.descs[index] for index in inputs), self.descs[result], precision=problem.precision
        )
        if len(self.descs) == last + 1:
            return Route(inner)
        self.stages.append(Stage(inner, (*inputs, result)))
        if rest:
            result = self.run_post_ops(result, steps[-1].dtype, rest, range(count, last))
        for target, source in (*stores.items(), (last, result)):
            self.deliver(source, target)
        return Route(inner, self.descs, self.stages)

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
        self.stages.append(Stage(conversion(self.descs[source], self.descs[target]), (source, target)))
        return target

    def packed(self, index: int, device: str) -> int:
        """A new tensor at `device` for the same values, without gaps."""
        desc = self.descs[index]
        if desc.dense:
            return self.add(desc._replace(device=device, constant=False, scalar="", aligned=True))
        return self.add(desc.like(desc.shape, desc.dtype, device))

    def move(self, index: int) -> int:
        desc = self.descs[index]
        if desc.device == self.place or _is_number(desc):
            return index
        if desc.device != HOST and not desc.dense:
            index = self.convert(index, self.packed(index, desc.device))
        target = self.packed(index, self.place)
        self.stages.append(Stage(None, (index, target)))
        return target

    def bring(self, index: int) -> int:
        index = self.move(index)
        desc = self.descs[index]
        wanted = self.wanted(desc, desc.dtype)
        return index if wanted == desc else self.convert(index, self.add(wanted))

    def temporary_for(self, index: int, dtype: np.dtype | None = None, always: bool = False) -> int:
        desc = self.descs[index]
        wanted = self.wanted(desc, desc.dtype if dtype is None else dtype)
        if wanted == desc and desc.device == self.place and not always:
            return index
        return self.add(wanted.like(wanted.shape, wanted.dtype, self.place))

    def run_post_ops(self, source: int, dtype: np.dtype, steps: Sequence[Step], operands: range) -> int:
        """All that are left in one pass, from the unrounded result so far."""
        shift = operands.start - 1
        renumbered = [
            step._replace(args=tuple((name, i if i == PREVIOUS else i - shift) for name, i in step.args))
            for step in steps
        ]
        tensors = (source, *(self.move(index) for index in operands))
        result = self.problem.result
        here = result.device == self.place
        target = len(self.problem.operands) if here else self.add(result.like(result.shape, result.dtype, self.place))
        chain = (_copy_step(dtypes.carrier(dtype)), *renumbered)
        if checks_result(steps[0], self.problem):
            # The result so far becomes a plain operand, which can be checked.
            chain = (chain[1]._replace(args=tuple((name, max(i, 0)) for name, i in chain[1].args)), *chain[2:])
        problem = Problem(chain, tuple(self.descs[index] for index in tensors), self.descs[target])
        self.stages.append(Stage(problem, (*tensors, target)))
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
            self.stages.append(Stage(None, (source, target)))
        else:
            landed = self.packed(source, want.device)
            self.stages.append(Stage(None, (source, landed)))
            self.convert(landed, target)


def build(route: Route, impl: Implementation, build_helper: Callable[[Problem], Kernel], given: int) -> Kernel:
    """A kernel for the whole route, which receives its first `given` tensors."""
    if not route.stages:
        return impl.build(route.problem)
    descs = route.descs
    early: list[tuple[int, Callable[[list[Any]], Any]]] = []
    runs: list[tuple[Kernel, tuple[int, ...]]] = []
    made = set(range(given))
    # Whether the device may find a bad value, or be given the result of one. The caller's arrays then stay as they are.
    may_fail = any([desc.device != HOST for desc in descs[:given]]) or any(
        [checks_result(step, stage.problem) for stage in route.stages if stage.problem for step in stage.problem.post]
    )
    for problem, tensors in route.stages:
        if problem is not None:
            if problem is not route.problem and problem.result.device == HOST:
                runs += [(check, tensors[:1]) for index, check in value_checks(problem) if index == 0]
            runs.append((impl.build(problem) if problem is route.problem else build_helper(problem), tensors))
            continue
        source, target = tensors
        if source < given and descs[source].device == HOST:
            early.append((target, transfers.uploader(source, descs[source], descs[target])))
            made.add(target)
            continue
        if target < given and descs[target].device == HOST:
            early.append((source, transfers.receiver(target, descs[source], in_place=not may_fail)))
            made.add(source)
        runs.append((transfers.copier(descs[source], descs[target]), tensors))
    fresh = [(index, transfers.allocator(descs[index])) for index in range(len(descs)) if index not in made]
    blanks = [None] * (len(descs) - given)

    def kernel(*arguments: Any) -> None:
        # Every allocation comes before the first store.
        tensors = [*arguments, *blanks]
        try:
            for index, allocate in fresh:
                tensors[index] = allocate()
            for index, provide in early:
                tensors[index] = provide(tensors)
            for run, indices in runs:
                run(*[tensors[index] for index in indices])
        finally:
            for index, _ in early:
                transfers.release(tensors[index])

    return kernel
