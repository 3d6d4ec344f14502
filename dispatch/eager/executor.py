"""Running a schedule. Launches in a row are one native call; only transfers and callbacks need Python."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from dispatch.core import arrays
from dispatch.core.desc import HOST, contiguous
from dispatch.core.device import Device
from dispatch.core.dtypes import U8
from dispatch.core.schedule import Action, Callback, Check, DeviceLaunch, Schedule, Transfer
from dispatch.impls.backends import NATIVE
from dispatch.tensor import devices, transfers

#: Takes a list of a schedule's buffers: arrays on the host, and `Stored` tensors on a device.
Run = Callable[[list[Any]], Any]


def executable(schedule: Schedule, chains: bool = False) -> Run:
    """A function of the schedule's arguments, which several threads may call at once.

    With `chains`, a device may make one launch of several.
    """
    descs = schedule.descs
    # Temporaries that stand for the caller's own arrays on a device. Each may be that very memory.
    lent, steps = _stand_ins(schedule)
    runs = _runs(schedule, steps, chains)
    if len(runs) == 1 and len(descs) == schedule.arguments and not schedule.device_scratch_bytes:
        return runs[0]
    providers: list[tuple[int, Run]] = [
        (index, partial(made_from, make, root)) for index, root, make in constant_providers(schedule)
    ]
    taken = {*lent, *(work.buffers[1] for work in schedule.once)}
    fresh = [(n, transfers.allocator(descs[n])) for n in range(schedule.arguments, len(descs)) if n not in taken]
    if schedule.device_scratch_bytes:
        place = next(step.device for step in steps if type(step) is DeviceLaunch)
        fresh.append((len(descs), transfers.allocator(contiguous((schedule.device_scratch_bytes,), U8, place))))
    providers += lent.items()
    blanks = [None] * (len(descs) - schedule.arguments + 1)

    def run(arguments: list[Any]) -> None:
        # Every allocation comes before the first store.
        buffers = arguments + blanks
        try:
            for index, allocate in fresh:
                buffers[index] = allocate()
            for index, provide in providers:
                buffers[index] = provide(buffers)
            for each in runs:
                each(buffers)
        finally:
            for index in lent:
                transfers.release(buffers[index])

    return run


def _stand_ins(schedule: Schedule) -> tuple[dict[int, Run], Sequence[Action]]:
    """For each host argument that only transfers touch, what provides its tensor on the device. And the steps left."""
    descs, transferring = schedule.descs, [step for step in schedule.steps if type(step) is Transfer]
    if not transferring:
        return {}, schedule.steps
    touched = {n for step in schedule.steps if not isinstance(step, Transfer | Check) for n in step.buffers}
    free = {n for n in range(schedule.arguments) if descs[n].device == HOST} - touched
    # Whether the device may find a bad value, or be given the result of one. The caller's arrays then stay as they are.
    may_fail = any([desc.device != HOST for desc in descs[: schedule.arguments]]) or any(
        [type(step) is DeviceLaunch and step.checks for step in schedule.steps]
    )
    uploads: dict[int, Run] = {}
    receivers: dict[int, Run] = {}
    steps = []
    for step in schedule.steps:
        if type(step) is Transfer:
            source, target = step.buffers
            if source in free and target >= schedule.arguments:
                uploads[target] = transfers.uploader(source, descs[target])
                continue
            if target in free and source >= schedule.arguments and source not in (*uploads, *receivers):
                receivers[source] = transfers.receiver(target, descs[source], in_place=not may_fail)
            free.discard(target)  # A later upload has to wait for this.
        steps.append(step)
    return uploads | receivers, steps


def made_from(make: Callable[[Any], Any], source: int, buffers: list[Any]) -> Any:
    return make(buffers[source])


def constant_providers(schedule: Schedule) -> list[tuple[int, int, Callable[[Any], Any]]]:
    """Each buffer that is made from a constant, that constant's buffer, and the function from the one to the other.

    The constant keeps only those that a step reads.
    """
    if not schedule.once:
        return []
    read = {n for step in schedule.steps for n in step.buffers}
    #: The argument that each comes from, the key of all the work between, and the function that does that work.
    made: dict[int, tuple[int, Hashable, Callable[[Any], Any]]] = {}
    providers = []
    for work in schedule.once:
        source, target = work.buffers
        root, earlier, of_source = made.get(source) or (source, None, None)
        key, make = (earlier, work.key), _maker(work.schedule, of_source)
        if target in read:
            make = arrays.once_per_constant(key, make)
            providers.append((target, root, make))
        made[target] = root, key, make
    return providers


def _maker(schedule: Schedule, of_source: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    def make(constant: Any) -> Any:
        # Bound only now, as a constant that has met another shape has its copy already.
        desc = schedule.descs[1]
        target = arrays.on_cache_lines(desc) if desc.device == HOST else transfers.allocator(desc)()
        executable(schedule)([of_source(constant) if of_source else constant, target])
        return target

    return make


def _is_native(step: Action) -> bool:
    return step.flagged if type(step) is Check else type(step) is not Transfer and type(step) is not Callback


def _runs(schedule: Schedule, steps: Sequence[Action], chains: bool) -> list[Run]:
    runs = []
    for is_native, group in itertools.groupby(steps, _is_native):
        own = list(group)
        runs += [_native(schedule, own, chains)] if is_native else [_in_python(schedule, step) for step in own]
    return runs


def _in_python(schedule: Schedule, step: Action) -> Run:
    numbers, descs = step.buffers, [schedule.descs[n] for n in step.buffers]
    if type(step) is Check:
        return lambda buffers: step.allowed.check(arrays.unpack(buffers[numbers[0]], descs[0]))
    function = step.function if type(step) is Callback else transfers.copier(*descs)
    return lambda buffers: function(*[buffers[n] for n in numbers])


def _chained(steps: Sequence[Any], device: Device) -> list[Action]:
    groups = itertools.groupby(steps, type)
    return [step for kind, own in groups for step in (device.chained([*own]) if kind is DeviceLaunch else own)]


def _native(schedule: Schedule, steps: Sequence[Action], chains: bool) -> Run:
    if launches := [step for step in steps if type(step) is DeviceLaunch]:
        (name,) = {launch.device for launch in launches}
        device = devices.find(name)
        native = NATIVE.bind(_chained(steps, device) if chains else steps, schedule, device)
        native = device.queueing(native, launches, schedule.descs)
    else:
        native = NATIVE.bind(steps, schedule)
    if not (checks := [_in_python(schedule, step) for step in steps if type(step) is Check]):
        return native

    def run(buffers: list[Any]) -> None:
        if (failed := native(buffers)) is not None:
            checks[failed](buffers)
            raise ValueError("an operand held a value out of range, and was changed during the call")

    return run
