"""Running a plan: the schedules of its steps as one, over a call's tensors and an arena."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from dispatch.core import arrays
from dispatch.core.desc import HOST, TensorDesc, contiguous
from dispatch.core.dtypes import U8
from dispatch.core.errors import Unimplemented
from dispatch.core.implementation import loaded_kernels
from dispatch.core.op import OPS, ranges_of
from dispatch.core.schedule import FLAG, NO_MEMORY, SCRATCH, Action, Callback, Check, CpuLaunch, DeviceLaunch, Schedule
from dispatch.eager import observers
from dispatch.eager.executor import Run, constant_providers, executable, made_from
from dispatch.eager.primitive import Builder
from dispatch.graph.nodes import Buffer, Ref
from dispatch.graph.plan import Plan, Priced, Step
from dispatch.graph.pricing import ranking
from dispatch.heuristics.model.costs import TRANSFER
from dispatch.tensor import Tensor, devices, transfers

#: Python handles a signal only between native calls, so one ends after about this many predicted seconds.
LONGEST_CALL = 0.02
_PAUSE = Callback((), lambda: None)

#: An entry of a call's list of buffers, and the byte at which a tensor starts in it.
Location = tuple[int, int]


class DoesNotBuild(Exception):
    """Its arguments are a step, and the `Unimplemented` that showed only when its kernels were built."""


def view_at(base: Any, start: int, desc: TensorDesc) -> Any:
    """The tensor that starts so many bytes into an array or a device's tensor, which is an arena or has its dtype."""
    size = desc.dtype.itemsize
    if desc.device != HOST:
        return Tensor(desc, base.data, base.offset + start // size)
    return arrays.shifted(base if base.dtype == desc.dtype else base.view(desc.dtype), start // size, desc)


def _schedule(step: Step) -> Schedule:
    priced = step.priced
    if step.impl == TRANSFER:
        return priced.candidate.schedule(step.problem)

    def candidates() -> Any:
        yield (first := priced.candidate)
        yield from (own for own in ranking(priced) if own.impl != first.impl)

    try:
        priced.candidate, schedule = Builder(priced.descriptor).build_first(candidates(), lambda own: own)
    except Unimplemented as error:
        raise DoesNotBuild(step, error) from None
    return schedule


class _Watched:
    """A step by itself, as observers see it."""

    def __init__(self, priced: Priced, kernel: Run) -> None:
        self.descriptor, self.candidate, self.notes = priced.descriptor, priced.candidate, dict[str, Any]()
        self.run = lambda buffers, out: kernel(buffers)


class Replay:
    """A call's list of buffers starts with its arguments. Each other entry is the same in all calls, or is provided."""

    def __init__(self, plan: Plan, arguments: Sequence[Buffer], wanted: Mapping[Buffer, str]) -> None:
        self.plan, self.count = plan, len(arguments)
        self.descs = [buffer.desc for buffer in arguments]
        self.blank: list[Any] = [None] * self.count
        self.providers: list[tuple[int, Run]] = []
        self._entries: dict[Hashable, int] = {(own, own.desc.device): n for n, own in enumerate(arguments)}
        self._checked: set[Hashable] = set()
        #: For each buffer that is returned, its entry.
        self.results = {buffer: self._new(buffer, place) for buffer, place in wanted.items()}
        known, schedules = len(loaded_kernels), dict[Priced, Schedule]()
        for step in plan.steps:
            if step.priced not in schedules:
                schedules[step.priced] = _schedule(step)
        self._host_scratch = max([own.host_scratch_bytes for own in schedules.values()], default=0)
        self._device_scratch = max([own.device_scratch_bytes for own in schedules.values()], default=0)
        self._sizes, self._scratch_arena = dict(plan.arenas.sizes), self._arena_with_room()
        if self._scratch_arena:
            self._sizes[self._scratch_arena] += self._device_scratch
        self.actions = [self._actions(step, schedules[step.priced]) for step in plan.steps]
        for priced in schedules:
            priced.descriptor.forget_all_but(priced.candidate)
        #: Whether the next call may include compiling.
        self.cold = len(loaded_kernels) > known or any([type(a) is Callback for own in self.actions for a in own])
        self.kernel = self._executable(self._with_pauses(), chains=True)
        del self._entries, self._checked

    def _arena_with_room(self) -> tuple[str, int] | None:
        """The device's scratch memory goes before the intermediates, as a launch costs less with fewer buffers."""
        for arena, nbytes in self.plan.arenas.sizes.items():
            if arena[0] != HOST and nbytes + self._device_scratch <= devices.find(arena[0]).facts.max_allocation:
                return arena
        return None

    def _arena(self, arena: tuple[str, int]) -> int:
        if arena in self._entries:
            return self._entries[arena]
        return self._allocated(arena, contiguous((self._sizes[arena],), U8, arena[0]))

    def _entry(self, key: Hashable, desc: TensorDesc, value: Any = None, provide: Run | None = None) -> int:
        index = self._entries[key] = len(self.descs)
        self.descs.append(desc)
        self.blank.append(value)
        if provide is not None:
            self.providers.append((index, provide))
        return index

    def _allocated(self, key: Hashable, desc: TensorDesc) -> int:
        if key in self._entries:
            return self._entries[key]
        allocate = transfers.allocator(desc, Tensor)
        return self._entry(key, desc, provide=lambda buffers: allocate())

    def _new(self, buffer: Buffer, place: str) -> int:
        return self._allocated((buffer, place), buffer.desc._replace(device=place))

    def _location(self, ref: Ref) -> Location:
        key, start = (ref.buffer, ref.desc.device), ref.offset * ref.desc.dtype.itemsize
        if (index := self._entries.get(key)) is not None:
            return index, start
        if (home := self.plan.arenas.homes.get(key)) is None:
            return self._entry(key, ref.buffer.desc, ref.buffer.value), start
        arena, offset = home
        return self._arena(arena), offset + start + (self._device_scratch if arena == self._scratch_arena else 0)

    def _object(self, location: Location, desc: TensorDesc) -> int:
        """The entry of a tensor that Python has to see."""
        base, start = location
        if not start and self.descs[base] == desc:
            return base
        if (key := (location, desc)) in self._entries:
            return self._entries[key]
        if self.blank[base] is not None:
            return self._entry(key, desc, view_at(self.blank[base], start, desc))
        return self._entry(key, desc, provide=lambda buffers: view_at(buffers[base], start, desc))

    def _locations(self, step: Step, schedule: Schedule) -> list[Location]:
        """Of the schedule's buffers. The negative numbers index from the end, and so stand for themselves."""
        descs, found = schedule.descs, [(NO_MEMORY, 0) if ref is None else self._location(ref) for ref in step.refs]
        found += [(NO_MEMORY, 0)] * (len(descs) - len(found)) + [(FLAG, 0), (NO_MEMORY, 0), (SCRATCH, 0)]
        made = {work.buffers[1] for work in schedule.once}
        for index in range(schedule.arguments, len(descs)):
            if index not in made:
                # The adapter's temporaries live only during their step, so all steps share those that are alike.
                found[index] = self._allocated((index, descs[index]), descs[index]), 0
        for index, root, make in constant_providers(schedule):
            source = self._object(found[root], descs[root])
            if self.blank[source] is None:
                entry = self._entry(object(), descs[index], provide=partial(made_from, make, source))
            else:
                entry = self._entry(object(), descs[index], make(self.blank[source]))
            found[index] = entry, 0
        return found

    def _is_checked(self, ref: Ref | None, check: Check) -> bool:
        """Whether an earlier step has looked at these very values. If not, it takes it that this one does."""
        if ref is None or ref.buffer.is_mutable:
            return False
        key = ref, check.allowed.low, check.allowed.high, check.allowed.dtype
        return key in self._checked or bool(self._checked.add(key))  # type: ignore[func-returns-value]

    def _host_checks(self, step: Step) -> list[Action]:
        """A bad index that came from the host raises at once, also where a device's kernel gets a copy of it."""
        checks: list[Action] = []
        if (problem := step.problem).lives_at(HOST):
            return checks
        for index, allowed in [
            own for s in problem.steps if OPS[s.op].ranges for own in ranges_of(s, problem.operands)
        ]:
            ref = step.refs[index] if index >= 0 else None
            if ref and ref.buffer.is_external and ref.buffer.desc.device != ref.desc.device:
                own = replace(ref, desc=ref.desc._replace(device=HOST, aligned=True))
                if not self._is_checked(own, check := Check((), allowed)):
                    checks.append(replace(check, buffers=[self._object(self._location(own), own.desc)]))
        return checks

    def _actions(self, step: Step, schedule: Schedule) -> list[Action]:
        found, descs, actions = self._locations(step, schedule), schedule.descs, self._host_checks(step)
        for action in schedule.steps:
            if type(action) is CpuLaunch:
                buffers, offsets = zip(*map(found.__getitem__, action.buffers), strict=True)
                actions.append(replace(action, buffers=buffers, offsets=offsets))
            elif type(action) is DeviceLaunch:
                actions.append(self._on_device(action, found, descs))
            elif type(action) is Check and not action.flagged and action.buffers[0] < schedule.arguments:
                if not self._is_checked(step.refs[action.buffers[0]], action):
                    actions.append(replace(action, buffers=[self._object(found[n], descs[n]) for n in action.buffers]))
            else:
                actions.append(replace(action, buffers=[self._object(found[n], descs[n]) for n in action.buffers]))
        return actions

    def _on_device(self, launch: DeviceLaunch, found: Sequence[Location], descs: Sequence[TensorDesc]) -> DeviceLaunch:
        buffers, offsets, updates = [], [], launch.updates
        for slot, (n, offset) in enumerate(zip(launch.buffers, launch.offsets, strict=True)):
            base, start = found[n]
            if n == SCRATCH and self._scratch_arena:
                base, updates = self._arena(self._scratch_arena), True
            elif n >= 0 and base >= 0 and descs[n].device == HOST:
                base = self._object(found[n], descs[n])
            elif n >= 0 and base >= 0:
                offset += start // descs[n].dtype.itemsize
                updates = updates or (slot in launch.stores and descs[n].nbytes != self.descs[base].nbytes)
            buffers.append(base)
            offsets.append(offset)
        return replace(launch, buffers=buffers, offsets=offsets, updates=updates)

    def _with_pauses(self) -> list[Action]:
        actions, seconds = list[Action](), 0.0
        for step, own in zip(self.plan.steps, self.actions, strict=True):
            if seconds > LONGEST_CALL:
                actions.append(_PAUSE)
                seconds = 0.0
            actions += own
            seconds += step.seconds
        return actions

    def _executable(self, actions: Sequence[Action], chains: bool = False) -> Run:
        device_scratch = self._device_scratch if DeviceLaunch in map(type, actions) and not self._scratch_arena else 0
        schedule = Schedule(self.descs, len(self.descs), actions, (), self._host_scratch, device_scratch)
        return executable(schedule, chains)

    @cached_property
    def _each(self) -> list[_Watched]:
        pairs = zip(self.plan.steps, self.actions, strict=True)
        return [_Watched(step.priced, self._executable(actions)) for step, actions in pairs]

    def run(self, arguments: list[Any]) -> list[Any]:
        """Takes arrays on the host and tensors on a device. Gives all buffers."""
        buffers = self.blank.copy()
        buffers[: self.count] = arguments
        # Every allocation comes before the first store.
        for index, provide in self.providers:
            buffers[index] = provide(buffers)
        cold, self.cold = self.cold, False
        if observers.active:
            for step in self._each:
                observers.watch(step, buffers, None, cold)
        else:
            self.kernel(buffers)
        return buffers
