"""A schedule: how an implementation runs a problem, as data.

Its steps work on numbered buffers: first the arguments of a call, and then temporaries. eager/executor.py runs one.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dispatch.core.desc import TensorDesc
from dispatch.core.rules import Range

#: Buffers that every launch can name. Scratch memory is where the launch runs, and keeps its values only until the next
#: transfer or callback. `NO_MEMORY` is at address 0. `FLAG` is one word, which a guard or check reads and then clears.
SCRATCH, NO_MEMORY, FLAG = -1, -2, -3


class CpuLaunch(Struct, frozen=True):
    """Machine code that takes its table, the buffers' addresses, a thread's workspace, and a range of tasks."""

    buffers: Sequence[int]
    kernel: int
    table: Sequence[int]
    tasks: int
    threads: int
    workspace_bytes: int
    #: Whether it runs long enough to let other Python threads have the GIL.
    releases_gil: bool = True
    #: For each buffer, the bytes from its start to the tensor that the kernel takes, unless all are 0.
    offsets: Sequence[int] = ()


class DeviceLaunch(Struct, frozen=True):
    """A kernel that takes its sizes, a word for each of `buffers`, and those of them that are on the device.

    A word is the offset below plus the tensor's own, or the value of a number on the host. NVIDIA's driver takes a
    third of a microsecond for each buffer, so one that is also that of the first of `stores` is passed as null.
    """

    buffers: Sequence[int]
    device: str
    #: The driver's handle.
    kernel: int
    #: The bytes of its first argument.
    sizes: bytes
    offsets: Sequence[int]
    #: The work-items along one or two axes, and those of a group along the first.
    items: Sequence[int]
    group: int
    #: The places in `buffers` of those that it writes.
    stores: Sequence[int]
    #: Whether it checks values. It then also takes the device's table of faults, and the call's place in that.
    checks: bool = False
    #: Whether it writes only some of their elements, which may be any.
    updates: bool = False
    #: What has to live as long as the launch.
    owner: Any = None
    #: If one work-group could do all of it, what its device needs to know for `Device.chained`.
    small_map: Any = None


class Transfer(Struct, frozen=True):
    """A copy from the first buffer to the second, between the host and a dense tensor on a device."""

    buffers: Sequence[int]


class Callback(Struct, frozen=True):
    """A Python function of the buffers: the way in for the reference, and for users' kernels."""

    buffers: Sequence[int]
    function: Callable[..., object]


class Check(Struct, frozen=True):
    """Ends the call with an error if its one buffer, on the host, holds a value outside the range."""

    buffers: Sequence[int]
    allowed: Range
    #: Whether the launch before has looked at the values, and sets the flag if it finds one.
    flagged: bool = False


class Guard(Struct, frozen=True):
    """Skips the next `count` steps, which are launches, unless the flag is set."""

    count: int
    buffers: Sequence[int] = ()


Action = CpuLaunch | DeviceLaunch | Transfer | Callback | Check | Guard


class Once(Struct, frozen=True):
    """Work on a constant, such as packing or uploading it. The constant keeps what comes of it, for all schedules."""

    #: The constant, and the temporary that is made of it. That is a constant too.
    buffers: Sequence[int]
    #: Its two arguments are those buffers.
    schedule: "Schedule"
    #: Equal for all schedules that make the same of a constant.
    key: Hashable


class Schedule(Struct, frozen=True):
    #: The description of each buffer.
    descs: Sequence[TensorDesc]
    arguments: int
    steps: Sequence[Action]
    once: Sequence[Once] = ()
    host_scratch_bytes: int = 0
    device_scratch_bytes: int = 0


def concatenated(
    descs: Sequence[TensorDesc], arguments: int, parts: Iterable[tuple[Schedule, Sequence[int]]]
) -> Schedule:
    """One schedule over the buffers `descs`. Each part comes with the buffers that are its arguments."""
    descs, steps, once = list(descs), [], []
    host_scratch = device_scratch = 0
    for part, given in parts:
        # The negative numbers index from the end, and so stand for themselves.
        own = range(len(descs), len(descs) + len(part.descs) - part.arguments)
        numbers = [*given, *own, FLAG, NO_MEMORY, SCRATCH]
        descs += part.descs[part.arguments :]
        steps += [replace(step, buffers=[numbers[n] for n in step.buffers]) for step in part.steps]
        once += [replace(work, buffers=[numbers[n] for n in work.buffers]) for work in part.once]
        # No part's scratch outlives it, so they share the memory.
        host_scratch = max(host_scratch, part.host_scratch_bytes)
        device_scratch = max(device_scratch, part.device_scratch_bytes)
    return Schedule(descs, arguments, steps, once, host_scratch, device_scratch)


def keeping_nothing(schedule: Schedule) -> Schedule:
    """With its work on constants as ordinary steps, into temporaries."""
    if not schedule.once:
        return schedule
    count = len(schedule.descs)
    parts = [(work.schedule, work.buffers) for work in schedule.once]
    rest = replace(schedule, arguments=count, once=())
    return concatenated(schedule.descs, schedule.arguments, [*parts, (rest, range(count))])
