"""A compiled function for one signature: its plan, and the way from a call's arguments to its results."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from dispatch.core import dlpack
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.dtypes import is_bfloat16
from dispatch.core.locks import RLock
from dispatch.core.problem import Problem
from dispatch.eager import overlap
from dispatch.graph import trees
from dispatch.graph.capture import Capture, Returned
from dispatch.graph.nodes import ARGUMENT, CAPTURED, Ref
from dispatch.graph.planning import Planner
from dispatch.graph.replay import DoesNotBuild, Replay, view_at
from dispatch.graph.rewriting import rewrite
from dispatch.tensor import ALIGNMENT, Tensor

#: What a variant holds by itself, for each op that it does, and for each step: what tracemalloc showed, rounded up.
FIXED_BYTES, OP_BYTES, STEP_BYTES = 16384, 2048, 8192

#: Gives a part of a call's results from its buffers, followed by its tensor arguments as the caller gave them.
Getter = Callable[[list[Any]], Any]


def _for_caller(value: Any, desc: TensorDesc) -> Any:
    if desc.device != HOST:
        return value
    return Tensor(desc, value) if desc.blocking else dlpack.exportable(value)


class Variant:
    #: Its place in the order in which all were kept.
    age = 0

    def __init__(self, name: str, captured: Capture, is_first: bool = False) -> None:
        graph, self.name = captured.graph, name
        self.sharing, self.pairs, self.fresh = captured.sharing, captured.pairs, captured.fresh
        self.arguments = [buffer for buffer in graph.externals if buffer.kind == ARGUMENT]
        #: The arguments on the host that it writes, and those that come as tensors and run as arrays.
        self.written = [n for n, own in enumerate(self.arguments) if own.is_mutable and own.desc.device == HOST]
        self.wrapped = [
            n
            for n, own in enumerate(self.arguments)
            if own.desc.device == HOST and (own.desc.blocking or own.desc.constant)
        ]
        # The function may have made such an array for itself, and would then have had one for each call.
        self.lock = RLock() if any([own.kind == CAPTURED and own.is_mutable for own in graph.externals]) else None
        self._building = RLock()
        self._folder = rewrite(graph, captured.constants)
        self._tree, self._results = captured.tree, graph.results
        self._planner: Planner | None = Planner(graph, captured.home)
        self.plan, self._wanted = self._planner.plan(name), self._planner.wanted
        self.is_moved = self._planner.prices.device is None and any([step.place != HOST for step in self.plan.steps])
        #: Whether a call needs no more than `run` on its tensors as they are.
        self.is_direct = not (self.sharing or self.wrapped or self.is_moved)
        own = [ref.buffer for ref in captured.constants.values()]
        # What a function's first plan folds are its weights, which the others share.
        own += [buffer for buffer in self._folder.new if buffer.value is not None and not is_first]
        self.nbytes = FIXED_BYTES + OP_BYTES * len(graph.nodes) + STEP_BYTES * len(self.plan.steps)
        self.nbytes += sum([buffer.desc.nbytes for buffer in own]) + 2 * sum([array.nbytes for array, _ in self.fresh])

    @cached_property
    def built(self) -> tuple[Replay, Getter]:
        """By one thread, as building changes the plan's descriptors."""
        with self._building:
            return vars(self).get("built") or vars(self).setdefault("built", self._build())

    def _build(self) -> tuple[Replay, Getter]:
        """A fused step may turn out to be too much for a device's kernel. The function is then planned without it."""
        banned: set[Problem] = set()
        plan, planner = self.plan, self._planner
        while True:
            try:
                replay = Replay(plan, self.arguments, self._wanted)
                break
            except DoesNotBuild as failure:
                step, error = failure.args
                if len(step.fused) == 1 or step.problem in banned or planner is None:
                    raise error from None
                banned.add(step.problem)
                plan = planner.plan(self.name, banned)
        self.plan, self._planner = plan, None
        # Through its writer, a buffer would keep all nodes.
        for step in plan.steps:
            for ref in filter(None, step.refs):
                ref.buffer.writer = None
        return replay, self._getter(self._tree, replay)

    def _getter(self, tree: Any, replay: Replay) -> Getter:
        if type(tree) is Returned:
            return self._tensor_getter(self._results[tree.number], replay)
        if not trees.is_container(tree):
            return lambda buffers: tree
        rebuild, getters = trees.rebuilder(tree), [self._getter(child, replay) for child in trees.children(tree)]
        return lambda buffers: rebuild([get(buffers) for get in getters])

    def _tensor_getter(self, ref: Ref, replay: Replay) -> Getter:
        buffer, start = ref.buffer, ref.offset * ref.desc.dtype.itemsize
        is_whole = not start and ref.desc[:3] == buffer.desc[:3]
        if buffer.kind == ARGUMENT and is_whole:
            return itemgetter(buffer.value - len(self.arguments))
        index = buffer.value if buffer.kind == ARGUMENT else replay.results[buffer]
        whole = replay.descs[index]
        is_aligned = whole.device == HOST or (whole.aligned and start % ALIGNMENT == 0)
        desc = ref.desc._replace(device=whole.device, aligned=is_aligned)
        if not is_whole:
            return lambda buffers: _for_caller(view_at(buffers[index], start, desc), desc)
        if desc.device == HOST and (desc.blocking or is_bfloat16(desc.dtype)):
            return lambda buffers: _for_caller(buffers[index], desc)
        return itemgetter(index)

    def run(self, arguments: list[Any], tensors: Sequence[Any]) -> Any:
        """`arguments` are the `tensors` as kernels take them."""
        replay, results = self.built
        for number in self.written:
            overlap.check_writable(
                f"{self.name}: tensor {number + 1} of the arguments, which it writes,", arguments[number]
            )
        if self.lock is None:
            buffers = replay.run(arguments)
        else:
            with self.lock:
                for array, values in self.fresh:
                    np.copyto(array, values)
                buffers = replay.run(arguments)
        buffers += tensors
        return results(buffers)
