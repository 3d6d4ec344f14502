"""Recording the calls of a function as the nodes of a graph."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from numpy import ndarray

from dispatch.core import tracing
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.op import FUNCTIONS, OPS
from dispatch.core.problem import Problem
from dispatch.eager import overlap
from dispatch.eager.primitive import Descriptor
from dispatch.eager.values import ComparedBeyondRange, scalar_converter, storage, within_range
from dispatch.graph.nodes import CAPTURED, CONSTANT, TEMPORARY, Buffer, Node, Origin, Ref
from dispatch.graph.traced import Cell, Traced, refuse
from dispatch.selection import forcing
from dispatch.tensor.operands import coerce, desc_of

#: Planning takes some seconds for so many.
MOST_NODES = 100_000
#: A captured array of more elements is watched at only a few of them.
SAMPLED = 4096


class _Call(Struct):
    """What is the same for all calls with one key."""

    problem: Problem
    origin: Origin
    names: tuple[str, ...]
    converters: list[tuple[int, Callable[[Any], ndarray]]]
    #: Whether it writes nothing but one new tensor, at the place of its operands.
    is_usual: bool


class Tracer:
    def __init__(self, place: str | None = None) -> None:
        self.nodes: list[Node] = []
        #: The `device=` of the innermost compiled function that has one.
        self.place = place
        #: By the identity of the array or tensor, which `originals` keeps alive.
        self.captured: dict[int, Buffer] = {}
        self.originals: dict[Buffer, Any] = {}
        self._samples: dict[Buffer, bytes] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._numbers: dict[tuple[TensorDesc, bytes], Ref] = {}
        self._origins: dict[Origin, Origin] = {}

    @contextmanager
    def recording(self, scope: forcing.Scope) -> Iterator[None]:
        token = tracing.recorder.set(self)
        try:
            with forcing.within((*scope[:2], True)):
                yield
        finally:
            tracing.recorder.reset(token)

    def traced(self, ref: Ref) -> Traced:
        return Traced(ref.desc, Cell(ref.buffer, self), ref.offset)

    def empty(self, desc: TensorDesc) -> Traced:
        (buffer := Buffer(desc)).place = desc.device
        return self.traced(buffer.whole)

    def placed(self, x: Any, device: str) -> Any:
        desc = desc_of(x := coerce(x, "to_device: x"), "to_device: x")
        if desc.device == device:
            if type(x) is Traced and x.data.buffer.kind == TEMPORARY:
                x.data.buffer.place = device
            return x
        if desc.scalar:
            return FUNCTIONS["full"]((), x, device=device)
        return FUNCTIONS["astype"](x, desc.dtype, out=self.empty(desc.like(desc.shape, desc.dtype, device)))

    def ref_of(self, value: Any) -> Ref:
        if type(value) is Traced:
            if value.data.tracer is not self:
                refuse("this takes a traced tensor from another call of a compiled function", "Return it from that one")
            return value.ref
        if (buffer := self.captured.get(id(value))) is None:
            desc = desc_of(value, "a captured array")
            buffer = self.captured[id(value)] = Buffer(desc, CONSTANT if desc.constant else CAPTURED, storage(value))
            self.originals[buffer] = value
        if type(value) is ndarray:
            self.check_unchanged(buffer)
        return buffer.whole

    def check_unchanged(self, buffer: Buffer) -> None:
        """A plan would repeat neither what NumPy writes to an array, nor the order of that and its own reads."""
        array = buffer.value
        sample = (array if array.size <= SAMPLED else array.flat[:: array.size // 64 | 1]).tobytes()
        if self._samples.setdefault(buffer, sample) != sample:
            refuse(
                f"NumPy changed an array of shape {array.shape} after an op took it, which a plan would not repeat",
                "Make a new array for each op, or make it with dispatch.empty and write it there",
            )

    def _number(self, desc: TensorDesc, array: ndarray) -> Ref:
        if (ref := self._numbers.get(key := (desc, array.tobytes()))) is None:
            ref = self._numbers[key] = Buffer(desc, CONSTANT, array).whole
        return ref

    def _call(self, descriptor: Descriptor, problem: Problem) -> _Call:
        origin = Origin.of(descriptor.policy, (problem.precision, *forcing.current_scope()[1:]), self.place)
        converters = [(n, scalar_converter(problem, n)) for n, desc in enumerate(problem.operands) if desc.scalar]
        names = tuple([step.op for step in problem.steps])
        is_usual = len(problem.outputs) == 1 and not (problem.given_out or OPS[problem.op].updates)
        is_usual = is_usual and problem.result.device in (HOST, *[desc.device for desc in problem.operands])
        return _Call(problem, self._origins.setdefault(origin, origin), names, converters, is_usual)

    def _new(self, desc: TensorDesc, operands: list[Any]) -> Traced:
        buffer = Buffer(desc)
        if desc.device != HOST and all([ref is True or ref.desc.device == HOST for ref in operands]):
            buffer.place = desc.device  # The op was told to make it there.
        return Traced(desc, Cell(buffer, self))

    def _target(self, target: Any, where: str, in_part: bool = False) -> Traced:
        """An array comes back traced, as NumPy would compute with its values from before the write."""
        ref = self.ref_of(target)
        buffer = ref.buffer
        if buffer.kind == TEMPORARY and ref.covers and not in_part:
            # All views see the new values, and the nodes so far keep the old.
            target.data.buffer = Buffer(buffer.desc)
            target.data.buffer.place = buffer.place
        else:
            overlap.check_writable(where, buffer.value)
            buffer.is_mutable = True
        return target if type(target) is Traced else self.traced(ref)

    def record(self, key: Hashable, describe: Callable[[], Descriptor], values: list[Any], out: Any) -> Any:
        if len(self.nodes) == MOST_NODES:
            raise ValueError(f"the function makes over {MOST_NODES:,} calls, which is the limit for a compiled one")
        key = key, self.place
        try:
            call = self._calls[key]
        except KeyError:
            call = self._calls[key] = self._call(descriptor := describe(), descriptor.problem)
        except TypeError:  # A valid argument with no hash.
            call = self._call(descriptor := describe(), descriptor.problem)
        return self._record(call, describe, values, out)

    def _record(self, call: _Call, describe: Callable[[], Descriptor], values: list[Any], out: Any) -> Any:
        problem, numbers = call.problem, {}
        for index, convert in call.converters:
            try:
                numbers[index] = self._number(problem.operands[index], convert(values[index]))
            except ComparedBeyondRange:
                return self._record(self._call(describe(), within_range(problem, index, values)), describe, values, out)
        if call.is_usual:
            buffer = Buffer(problem.result)
            if numbers:
                operands = [numbers.get(n) or self.ref_of(value) for n, value in enumerate(values)]
            else:
                operands = [*map(self.ref_of, values)]
            self.add(Node(problem.steps, operands, buffer.whole, call.origin, call.names, problem.asked_dtype))
            return Traced(problem.result, Cell(buffer, self))
        written = problem.outputs[:-1]
        refs: list[Any] = [numbers.get(n) or n in written or self.ref_of(value) for n, value in enumerate(values)]
        is_in_place = out is None and OPS[problem.op].updates
        targets = out if type(out) is tuple else [values[0] if is_in_place else out] + [None] * problem.further
        made = [
            self._new(desc, refs) if target is None else self._target(target, f"{problem.op}: out", is_in_place)
            for target, desc in zip(targets, problem.results, strict=True)
        ]
        refs += [own.ref for own in made[1:]]
        for index in written:
            if index < len(values):
                refs[index] = self._target(values[index], f"{problem.op}: {problem.name_of(index)[1]}").ref
        steps, result = problem.steps, made[0].ref
        self.add(
            Node(steps, refs, result, call.origin, call.names, problem.asked_dtype, problem.further, problem.updates)
        )
        return tuple(made) if problem.further else made[0]

    def add(self, node: Node) -> None:
        self.nodes.append(node)
