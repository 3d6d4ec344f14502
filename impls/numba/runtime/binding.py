"""Binding steps to the native runner: their table, and a built-in function that runs it."""

import array
import ctypes
import sys
from collections.abc import Sequence
from functools import cache

from dispatch.core import arrays, host
from dispatch.core.desc import HOST, TensorDesc, contiguous
from dispatch.core.device import Device, NativeCall
from dispatch.core.dtypes import U8
from dispatch.core.schedule import SCRATCH, Action, CpuLaunch, DeviceLaunch, Guard, Schedule
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.numba.runtime import backlog, kernels, threads
from dispatch.impls.numba.tables import (
    CHECK,
    CPU_LAUNCH,
    DEVICE_LAUNCH,
    GUARD,
    LINE_BYTES,
    MOST_SLOTS,
    CpuLaunchTable,
    DeviceLaunchTable,
    DeviceSlotTable,
    ScheduleTable,
    StepTable,
)

_ONE_ARGUMENT = 0x8  # METH_O
#: Kept here for ever, as tables hold their addresses.
_NAMES = tuple(map(sys.intern, ("data", "offset", "handle", "buffer")))
_STEP_WORDS = StepTable.nbytes() // WORD_BYTES

_new_function = threads.python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_void_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_void_p))


@cache
def _method() -> int:
    """The runner's `PyMethodDef`. Called as a built-in function it costs a tenth of what ctypes would."""
    method, name = threads.lasting_bytes(ctypes.sizeof(_MethodDef)), threads.lasting_bytes(16)
    name[:8] = list(b"schedule")
    method[:] = list(bytes(_MethodDef(name.ctypes.data, kernels.named("runner", "run"), _ONE_ARGUMENT, None)))
    return method.ctypes.data


def _device_words(launch: DeviceLaunch, descs: Sequence[TensorDesc], device: Device, flushes: bool) -> list[int]:
    assert len(launch.buffers) <= MOST_SLOTS
    # The backlog keeps the table and the buffers alive, but not a launch's `owner`.
    own, may_wait = backlog.of(device), device.may_wait and launch.owner is None and host.usable_threads() > 1
    if may_wait:
        own.start_thread()
    head = DeviceLaunchTable(
        enqueue=kernels.named("backlog", "enqueue"),
        backlog=own.address,
        kernel=launch.kernel,
        slots=len(launch.buffers),
        base=launch.stores[0],
        sizes_bytes=len(launch.sizes),
        checks=launch.checks,
        flushes=flushes,
        may_wait=may_wait,
        has_run=False,
        data_name=id(_NAMES[0]),
        offset_name=id(_NAMES[1]),
        handle_name=id(_NAMES[2]),
        buffer_name=id(_NAMES[3]),
        rank=len(launch.items),
        items=launch.items[0],
        items_down=launch.items[-1],
        group=launch.group,
    )
    numbers = [*words(head)]
    for buffer, offset in zip(launch.buffers, launch.offsets, strict=True):
        number_bytes = descs[buffer].dtype.itemsize if buffer >= 0 and descs[buffer].device == HOST else 0
        numbers += words(DeviceSlotTable(len(descs) if buffer == SCRATCH else buffer, offset, number_bytes))
    return numbers + memoryview(launch.sizes + bytes(-len(launch.sizes) % WORD_BYTES)).cast("q").tolist()


def bind(steps: Sequence[Action], schedule: Schedule, device: Device | None = None) -> NativeCall:
    """A function of a list of the schedule's buffers that runs `steps`: launches, guards and flagged checks.

    With launches on `device`, the caller holds its lock, and its scratch memory comes after the buffers in the list.
    """
    parts: list[list[int]] = []
    most_threads, workspace, most_buffers = 0, 0, 0
    # From the last step back, so that a guard knows how far its steps reach.
    lengths = [0]
    flushes = True
    for step in reversed(steps):
        skips = 0
        if type(step) is CpuLaunch:
            head = CpuLaunchTable(step.kernel, step.tasks, step.threads, step.releases_gil, len(step.buffers))
            kind, own = (
                CPU_LAUNCH,
                [*words(head), *step.buffers, *(step.offsets or [0] * len(step.buffers)), *step.table],
            )
            most_threads, workspace = max(most_threads, step.threads), max(workspace, step.workspace_bytes)
        elif type(step) is DeviceLaunch:
            assert device is not None
            kind, own, flushes = DEVICE_LAUNCH, _device_words(step, schedule.descs, device, flushes), False
        elif type(step) is Guard:
            kind, own, skips = GUARD, [], lengths[-1] - lengths[-1 - step.count]
        else:
            kind, own = CHECK, []
        most_buffers = max(most_buffers, len(step.buffers))
        parts.append([*words(StepTable(kind, WORD_BYTES * (_STEP_WORDS + len(own) + skips))), *own])
        lengths.append(lengths[-1] + len(parts[-1]))

    if most_threads > 1:
        threads.start_workers(most_threads - 1)
    workspace += -workspace % LINE_BYTES
    nbytes = schedule.host_scratch_bytes + most_threads * workspace if most_threads else 0
    pooled = nbytes >= arrays.POOLED_BYTES
    table = ScheduleTable(
        pool=threads.ADDRESS,
        none=id(None),
        is_given_scratch=pooled,
        own_bytes=0 if pooled else nbytes,
        scratch_bytes=schedule.host_scratch_bytes,
        workspace_bytes=workspace,
        most_buffers=most_buffers,
        end=ScheduleTable.nbytes() + WORD_BYTES * lengths[-1],
    )
    numbers = [*words(table)]
    for part in reversed(parts):
        numbers += part
    native: NativeCall = _new_function(_method(), array.array("q", numbers).tobytes(), None)
    if not pooled:
        return native
    scratch = arrays.allocator(contiguous((nbytes,), U8))
    return lambda buffers: native([*buffers, scratch()])
