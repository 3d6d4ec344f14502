"""The native runner: one built-in function that runs a schedule's launches, on the CPU and on devices alike.

runtime/binding.py writes its table. It reads its arguments through Python's C interface.
"""

from dispatch.core.schedule import FLAG, NO_MEMORY, SCRATCH
from dispatch.core.table import WORD_BYTES
from dispatch.impls.numba.codegen.hooks import call, entry, poke, reader
from dispatch.impls.numba.codegen.python import (
    DATA,
    allocate,
    bytes_of,
    free,
    hold,
    list_item,
    list_size,
    new_int,
    no_memory,
    release_gil,
    take_gil,
)
from dispatch.impls.numba.codegen.workers import share_out
from dispatch.impls.numba.tables import (
    CHECK,
    CPU_LAUNCH,
    DEVICE_LAUNCH,
    CpuLaunchTable,
    DeviceLaunchTable,
    ScheduleTable,
    StepTable,
)

SCHEDULE_BYTES, STEP_BYTES, CPU_BYTES = ScheduleTable.nbytes(), StepTable.nbytes(), CpuLaunchTable.nbytes()

schedule_table, step_table = reader(ScheduleTable), reader(StepTable)
cpu_launch, device_launch = reader(CpuLaunchTable), reader(DeviceLaunchTable)


def run(owner: int, buffers: int) -> int:
    """`owner` is the bytes object of the table, and `buffers` the call's list. The result is that of a `NativeCall`."""
    start, count = bytes_of(owner), list_size(buffers)
    table = schedule_table(start)
    # The flag, the address of each buffer from the lowest number on, a launch's own words, and a cache line to spare.
    flag = allocate(WORD_BYTES * (1 - FLAG + count + table.most_buffers) + 64 + table.own_bytes)
    if not flag:
        return no_memory()
    addresses = flag + WORD_BYTES * (1 - FLAG)
    own = addresses + WORD_BYTES * count
    for index in range(count):
        # Of a tensor on a device this reads a word that no launch uses.
        poke(addresses, index, entry(list_item(buffers, index), DATA))
    scratch = (own + WORD_BYTES * table.most_buffers + 63) & -64
    scratch = entry(addresses, count - 1) if table.is_given_scratch else scratch
    poke(flag, 0, 0)
    poke(addresses, FLAG, flag)
    poke(addresses, NO_MEMORY, 0)
    poke(addresses, SCRATCH, scratch)

    address, thread_state, checks, status, failed = start + SCHEDULE_BYTES, 0, 0, 0, False
    while address < start + table.end and not failed:
        step, rest = step_table(address), address + STEP_BYTES
        address += step.next
        if step.kind == CPU_LAUNCH:
            launch = cpu_launch(rest)
            if launch.releases_gil and not thread_state:
                thread_state = release_gil()
            offsets = rest + CPU_BYTES + WORD_BYTES * launch.buffers
            for number in range(launch.buffers):
                poke(own, number, entry(addresses, entry(rest + CPU_BYTES, number)) + entry(offsets, number))
            numbers = offsets + WORD_BYTES * launch.buffers
            share_out(table.pool, launch, numbers, own, scratch + table.scratch_bytes, table.workspace_bytes)
        elif step.kind == DEVICE_LAUNCH:
            if thread_state:
                take_gil(thread_state)
                thread_state = 0
            status = call(device_launch(rest).enqueue, rest, buffers, owner)
            failed = status != 0
        elif step.kind == CHECK:
            status, failed, checks = checks, entry(flag, 0) != 0, checks + 1
        elif entry(flag, 0):
            poke(flag, 0, 0)
            address = rest
    if thread_state:
        take_gil(thread_state)
    free(flag)
    if failed:
        return new_int(status)
    hold(table.none)
    return table.none
