"""A primitive: the chosen schedule, with all that has to be checked or prepared in each call."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy import ndarray

from dispatch.core import arrays, tracing
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.dlpack import Bfloat16Array
from dispatch.core.errors import AllocationError, FallbackWarning, Unimplemented
from dispatch.core.implementation import loaded_kernels
from dispatch.core.op import OPS
from dispatch.core.problem import Problem
from dispatch.core.schedule import Schedule
from dispatch.eager import observers, overlap
from dispatch.eager.executor import Run, executable
from dispatch.eager.resolve import checked_out
from dispatch.eager.values import ComparedBeyondRange, preparations, regular, storage, within_range
from dispatch.selection import adapter, explain, registry
from dispatch.selection.candidates import Candidate, helper
from dispatch.selection.descriptor import BaseDescriptor
from dispatch.tensor import Tensor, transfers
from dispatch.tensor.operands import checked_target, coerce, desc_of, is_irregular

#: What a primitive holds by itself, for each operand and for each launch: the most that tracemalloc showed, rounded up.
FIXED_BYTES, OPERAND_BYTES, LAUNCH_BYTES = 8192, 1024, 2560

_ARRAYS = (ndarray, Bfloat16Array)
_recorder = tracing.recorder.get


class Descriptor(BaseDescriptor):
    """A problem, its candidates, and the choice among them. Print it for a table."""

    def __init__(self, problem: Problem, impl: str | None = None, numbers: Sequence[Any] = ()) -> None:
        super().__init__(problem, impl)
        #: The value of each operand that was described as a number, and None for each tensor.
        self.numbers = numbers or [None] * len(problem.operands)

    def create(self) -> "Primitive":
        """Build the primitive. It keeps the scalars that were described, and takes the tensors."""
        return Primitive(self)

    def __str__(self) -> str:
        return explain.table(self)

    def __repr__(self) -> str:
        return f"<Descriptor of {self.problem}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Descriptor, (self.problem, self.asked, self.numbers)


class Builder:
    """Builds the first candidate that can be built. One that fails gives a warning, unless it was forced."""

    _has_warned = False

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor, self.problem = descriptor, descriptor.problem
        self._failures: dict[str, str] = {}

    def build_first[T](self, ranking: Iterable[Candidate], finish: Callable[[Schedule], T]) -> tuple[Candidate, T]:
        for candidate in ranking:
            try:
                return candidate, finish(candidate.schedule(self.problem))
            except Unimplemented as error:  # Some limits show only once a kernel is built.
                self._failures[candidate.impl] = min(error.reasons.values(), default=str(error))
            except Exception as error:
                self._give_up(candidate, error, "build")
        raise self.descriptor.unimplemented(self._failures)

    def _give_up(self, candidate: Candidate, error: Exception, doing: str) -> None:
        if self.descriptor.policy.forced:
            raise error
        if not self._has_warned:
            self._has_warned = True
            message = f"{candidate.impl} failed to {doing} for {self.problem}, so the next candidate runs: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self._failures[candidate.impl] = f"it failed to {doing}: {error}"


class Primitive(Builder):
    """A built implementation of one problem. Several threads may call it at once."""

    _spare: tuple[Candidate, Run] | None = None

    def __init__(self, descriptor: Descriptor, values: Sequence[Any] = (), out: Any = None) -> None:
        """`values` and `out` are those of a call like the ones that `run` will get."""
        super().__init__(descriptor)
        self._with_infinity: dict[int, Primitive] = {}
        is_in_place = OPS[self.problem.op].updates and not self.problem.given_out
        out = values[0] if is_in_place and values else out
        tensors = (*values, *out[1:], out[0]) if type(out) is tuple else (*values, out)
        #: The indices in `problem.tensors` of the call's arrays that no description fits.
        self._irregular = [n for n, value in enumerate(tensors) if type(value) is ndarray and is_irregular(value)]
        known = len(loaded_kernels)
        self.candidate, self._kernel = self.build_first(descriptor.ranking(), executable)
        descriptor.forget_all_but(self.candidate)
        #: Whether the next call may include compiling, which drivers and users' kernels leave to the first launch.
        self.cold = len(loaded_kernels) > known or registry.is_registered(self.candidate.implementation)
        #: What observers keep for this primitive.
        self.notes: dict[str, Any] = {}
        self._run_on_all = self._runner()
        #: Takes the value of every operand but the further results, in a list that it may change, and `out` or None.
        self.run = self._with_further_results() if self.problem.further else self._run_on_all
        if is_in_place:
            self.run = self._run_in_place

    @property
    def impl(self) -> str:
        return self.candidate.impl

    @property
    def nbytes(self) -> int:
        """A bound of the memory that it holds. Its descriptions and tables grow with its tensors and launches."""
        launches = sum([work.terms.get("launches", 0) for work in self.candidate.work])
        return FIXED_BYTES + OPERAND_BYTES * len(self.problem.operands) + LAUNCH_BYTES * int(launches)

    def _runner(self) -> Callable[[list[Any], Any], Any]:
        """A function of the values of all operands, and the result or None."""
        problem, result, kernel = self.problem, self.problem.result, self._kernel
        outputs = problem.outputs
        actions = preparations(problem, self._irregular and [n for n in self._irregular if n not in outputs])
        allocate = self._allocator(result)
        # Nothing can overlap a new result.
        is_simple = len(outputs) == 1 + problem.further and not (result.device == HOST and result.blocking)
        irregular = not set(outputs).isdisjoint(self._irregular)

        def run(values: list[Any], out: Any) -> Any:
            if actions:
                try:
                    for index, action in actions:
                        values[index] = action(values[index])
                except ComparedBeyondRange:
                    return self._compare_beyond_range(index, values, out)
            if out is None and is_simple:
                values.append(out := allocate())
            else:
                if out is None:
                    out = allocate()
                values.append(storage(out))
                if self._clashes(values) or irregular:
                    self._detour(values)
                    return out
            try:
                kernel(values)
            except AllocationError as error:
                self._run_spare(values, error)
            return out

        return run

    def _with_further_results(self) -> Callable[[list[Any], Any], Any]:
        run, allocators = self._run_on_all, [*map(self._allocator, self.problem.results[1:])]

        def run_for_all(values: list[Any], out: Any) -> tuple[Any, ...]:
            first, *further = out or (None, *[allocate() for allocate in allocators])
            return run(values + further, first), *further

        return run_for_all

    def _run_in_place(self, values: list[Any], out: Any) -> Any:
        if out is not None:
            raise TypeError(f"{self.problem.op}: the primitive was described without out, so it works in place")
        target = values[0]
        return self._run_on_all(values, target)

    def _allocator(self, result: TensorDesc) -> Callable[[], Any]:
        def refuse() -> None:
            raise ValueError(f"{self.problem.op}: the primitive was described with a strided out, so it needs one")

        return transfers.result_allocator(result, Tensor) if not self.problem.given_out or result.dense else refuse

    def _compare_beyond_range(self, index: int, values: list[Any], out: Any) -> Any:
        if (problem := within_range(self.problem, index, values)) is self.problem:
            return self._run_on_all(values, out)
        if index not in self._with_infinity:
            descriptor = Descriptor(replace(problem, further=0))
            descriptor.policy = self.descriptor.policy
            self._with_infinity[index] = Primitive(descriptor, values, out)
        return self._with_infinity[index].run(values, out)

    @cached_property
    def _clashes(self) -> Callable[[list[Any]], bool]:
        return overlap.detector(self.problem, self.candidate.implementation.in_place)

    def _run_spare(self, tensors: list[Any], error: AllocationError) -> None:
        """A device had no room, and nothing is stored yet. A call on host tensors can still run on the host."""
        if not self.problem.lives_at(HOST):
            raise error
        if self._spare is None:
            self._give_up(self.candidate, error, "allocate")
            on_host = (c for c in self.descriptor.ranking() if c.implementation.device is None)
            self._spare = self.build_first(on_host, executable)
        self._spare[1](tensors)

    @cached_property
    def _detour(self) -> Run:
        """Runs into new tensors and copies them out: for outputs that overlap operands, or that no description fits."""
        problem, descs = self.problem, self.problem.tensors
        dense = {n: descs[n].like(descs[n].shape, descs[n].dtype, descs[n].device) for n in problem.outputs}
        *operands, result = (dense.get(index, desc) for index, desc in enumerate(descs))
        inner = replace(problem, operands=tuple(operands), result=result, updates=False)
        kernel = executable(Descriptor(inner, self.impl).choice.schedule(inner))
        copies = [(index, transfers.allocator(desc), _copier(desc, descs[index])) for index, desc in dense.items()]

        def detour(given: list[Any]) -> None:
            tensors = list(given)
            for index, allocate, _ in copies:
                tensors[index] = allocate()
            kernel(tensors)
            for index, _, copy in copies:
                copy([tensors[index], given[index]])

        return detour

    def observed(self, values: list[Any], out: Any) -> Any:
        """`run`, seen by any perf log and by the verbose log."""
        cold, self.cold = self.cold, False
        return observers.watch(self, values, out, cold) if observers.active else self.run(values, out)

    @cached_property
    def _signature(self) -> tuple[list[Any], list[tuple[int, Any]], Any]:
        """The values of the numbers, the place and usual array of each tensor, and the usual array of the result."""
        problem = self.problem
        bound = list(self.descriptor.numbers[: len(problem.operands) - problem.further])
        slots = [(index, _as_array(problem.operands[index])) for index, number in enumerate(bound) if number is None]
        return bound, slots, None if problem.further else _as_array(problem.result)

    def __call__(self, *tensors: Any, out: Any = None, **outputs: Any) -> Any:
        """Run on the tensors that were described: the op's in the order of its signature, then the post-ops'.

        Those that it writes, such as `residual_out`, may be given by name.
        """
        problem, (bound, slots, usual_out) = self.problem, self._signature
        if outputs:
            tensors = self._with_outputs(tensors, outputs)
        if len(tensors) != len(slots):
            names = ", ".join(self.problem.name_of(index)[1] for index, _ in slots)
            raise TypeError(f"{problem.op}: the primitive takes {len(slots)} tensors ({names}), got {len(tensors)}")
        values, place = bound.copy(), 0
        if _recorder() is not None:
            return self._record(tensors, out)
        for index, usual in slots:
            tensor, place = tensors[place], place + 1
            is_usual = type(tensor) in _ARRAYS and (tensor.shape, tensor.strides, tensor.dtype) == usual
            values[index] = tensor if is_usual else self._matching(tensor, index)
        run = self.observed if observers.active or self.cold else self.run
        if out is None or (type(out) in _ARRAYS and (out.shape, out.strides, out.dtype) == usual_out):
            return run(values, out)
        self._run_into(run, values, checked_out(OPS[problem.op], out))
        return out

    def _record(self, tensors: Sequence[Any], out: Any) -> Any:
        recorder, values, slots = _recorder(), [*self._signature[0]], self._signature[1]
        assert recorder is not None
        for (index, _), tensor in zip(slots, tensors, strict=True):
            values[index] = self._checked(tensor, index)
        target = None if out is None else checked_out(OPS[self.problem.op], out)
        for own, result in zip(target if type(target) is tuple else [target], self.problem.results, strict=False):
            if own is not None:
                self._check_result(desc_of(own, "out"), result)
        return recorder.record(self, lambda: self.descriptor, values, target)

    def _check_result(self, desc: TensorDesc, result: TensorDesc) -> None:
        if (desc.shape, desc.dtype, desc.device) != (result.shape, result.dtype, result.device) or desc.constant:
            raise _mismatch(f"{self.problem.op}: out", result, desc)

    def _run_into(self, run: Callable[[list[Any], Any], Any], values: list[Any], out: Any) -> None:
        """Straight into `out` where that is laid out as was described, and else through new results."""
        where, results, is_several = f"{self.problem.op}: out", self.problem.results, self.problem.further
        targets = out if is_several else (out,)
        descs = [desc_of(target, where) for target in targets]
        for target in targets:
            tracing.refuse_traced(target, where)
        if all(map(_same_memory, descs, results)) and not any(type(t) is ndarray and is_irregular(t) for t in targets):
            run(values, out)
            return
        for target, desc, result in zip(targets, descs, results, strict=True):
            self._check_result(desc, result)
            overlap.check_writable(where, storage(target))
        made = run(values, None)
        for new, target, desc, result in zip(made if is_several else (made,), targets, descs, results, strict=True):
            _copier(result, desc)([storage(new), storage(target)])

    def _with_outputs(self, tensors: tuple[Any, ...], outputs: dict[str, Any]) -> tuple[Any, ...]:
        problem, indices = self.problem, [index for index, _ in self._signature[1]]
        places = {problem.name_of(index)[1]: indices.index(index) for index in problem.outputs if index in indices}
        given = {name: tensor for name, tensor in outputs.items() if tensor is not None}
        if unknown := given.keys() - places.keys():
            raise TypeError(f"{problem.op}: the primitive was described without {' and '.join(sorted(unknown))}")
        for name in sorted(given, key=places.__getitem__):
            tensors = (*tensors[: places[name]], given[name], *tensors[places[name] :])
        return tensors

    def _matching(self, tensor: Any, index: int) -> Any:
        if type(tensor) is Tensor and tensor.desc == self.problem.operands[index]:
            return tensor
        tracing.refuse_traced(value := self._checked(tensor, index), self.problem.op)
        return regular(value) if type(value) is ndarray and is_irregular(value) else storage(value)

    def _checked(self, tensor: Any, index: int) -> Any:
        expected = self.problem.operands[index]
        where = f"{self.problem.op}: {self.problem.name_of(index)[1]}"
        written = index in self.problem.outputs or (self.problem.updates and not index)
        value = checked_target(tensor, where) if written else coerce(tensor, where)
        desc, irregular = desc_of(value, where), type(value) is ndarray and is_irregular(value)
        if desc.constant and not written:
            desc = desc._replace(constant=expected.constant)
        if not _same_memory(desc, expected) or desc.scalar or (irregular and written) or type(value) is TensorDesc:
            raise _mismatch(where, expected, desc)
        return value

    def __repr__(self) -> str:
        return f"<Primitive {self.impl} of {self.problem}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Primitive, (self.descriptor,)


def _as_array(desc: TensorDesc) -> Any:
    """The shape, strides and dtype of the plain array that fits, if one does."""
    plain = desc.device == HOST and not desc.blocking and not desc.constant
    return (desc.shape, tuple(stride * desc.dtype.itemsize for stride in desc.strides), desc.dtype) if plain else None


def _same_memory(given: TensorDesc, expected: TensorDesc) -> bool:
    """Whether a kernel for `expected` can take `given`. The strides of axes of size 1 reach nothing."""
    if given._replace(strides=(), aligned=True) != expected._replace(strides=(), aligned=True):
        return False
    pairs = zip(given.shape, given.strides, expected.strides, strict=True)
    return given.aligned >= expected.aligned and (not given.size or all(n == 1 or a == b for n, a, b in pairs))


def _mismatch(where: str, expected: TensorDesc, given: TensorDesc) -> ValueError:
    def words(desc: TensorDesc) -> str:
        extras = (
            ["constant"] * desc.constant + ["unaligned"] * (not desc.aligned) + ["a Python scalar"] * bool(desc.scalar)
        )
        facts = [f"shape {desc.shape}", str(desc.dtype), desc.layout, f"strides {desc.strides}", f"on {desc.device}"]
        return ", ".join(facts + extras)

    return ValueError(f"{where} does not match the primitive: expected {words(expected)}; got {words(given)}")


def _copier(source: TensorDesc, target: TensorDesc) -> Run:
    if target.device == HOST:
        return lambda tensors: arrays.pack(arrays.unpack(tensors[0], source), tensors[1], target)
    problem = adapter.conversion(source, target)
    return executable(helper(problem).schedule(problem))
