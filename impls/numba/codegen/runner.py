"""The native runner: one built-in function that runs a schedule's launches, on the CPU and on devices alike.

runtime/binding.py writes its table. It reads its arguments through Python's C interface.
"""

from llvmlite import ir

from dispatch.core.device import DriverTable
from dispatch.core.schedule import FLAG, NO_MEMORY, SCRATCH
from dispatch.core.table import WORD_BYTES
from dispatch.impls.numba.codegen.hooks import WORD, call, entry, external, hook, poke, reader
from dispatch.impls.numba.codegen.workers import share_out
from dispatch.impls.numba.internals import inline
from dispatch.impls.numba.tables import (
    CHECK,
    CPU_LAUNCH,
    DEVICE_LAUNCH,
    CpuLaunchTable,
    DeviceLaunchTable,
    DeviceSlotTable,
    ScheduleTable,
    StepTable,
)

#: In NumPy's C interface, the pointer to an array's data is the first word after the object's header.
DATA = object.__basicsize__ // WORD_BYTES
SCHEDULE_BYTES, STEP_BYTES, CPU_BYTES = ScheduleTable.nbytes(), StepTable.nbytes(), CpuLaunchTable.nbytes()
DEVICE_BYTES, SLOT_BYTES = DeviceLaunchTable.nbytes(), DeviceSlotTable.nbytes()
ITEMS_AT, GROUP_AT = DeviceLaunchTable.offsets().items, DeviceLaunchTable.offsets().group
FAULTS_AT, OWN_FAULT_AT = DriverTable.offsets().faults, DriverTable.offsets().own_fault

schedule_table, step_table, cpu_launch = reader(ScheduleTable), reader(StepTable), reader(CpuLaunchTable)
device_launch, device_slot, driver_table = reader(DeviceLaunchTable), reader(DeviceSlotTable), reader(DriverTable)
allocate, free, no_memory = map(external, ("PyMem_RawMalloc", "PyMem_RawFree", "PyErr_NoMemory"))
release_gil, take_gil, copy_bytes = map(external, ("PyEval_SaveThread", "PyEval_RestoreThread", "memcpy"))
bytes_of, list_size, list_item = map(external, ("PyBytes_AsString", "PyList_Size", "PyList_GetItem"))
attribute, hold, let_go = map(external, ("PyObject_GetAttr", "Py_IncRef", "Py_DecRef"))
int_value, new_int = external("PyLong_AsLongLong"), external("PyLong_FromLongLong")
#: OpenCL's functions give 32 bits, and leave anything in the rest of the register.
status_of = hook(lambda builder, word: builder.sext(builder.trunc(word, ir.IntType(32)), WORD))


@inline
def int_attribute(owner: int, name: int) -> int:
    found = attribute(owner, name)
    value = int_value(found)
    let_go(found)
    return value


def enqueue(address: int, buffers: int, own: int) -> int:
    """Set a kernel's arguments and queue it. `own` has a word for each slot, and one more. Gives the status.

    It is compiled by itself, so that a program with no device need not wait for it.
    """
    launch = device_launch(address)
    driver, slots = driver_table(launch.driver), address + DEVICE_BYTES
    set_argument, kernel, handle, place, status = (
        driver.set_argument,
        launch.kernel,
        own + WORD_BYTES * launch.slots,
        2,
        0,
    )
    for number in range(launch.slots):
        slot = device_slot(slots + number * SLOT_BYTES)
        poke(own, number, slot.offset)
        if slot.number_bytes:
            copy_bytes(own + WORD_BYTES * number, entry(list_item(buffers, slot.buffer), DATA), slot.number_bytes)
        elif slot.buffer >= 0:
            tensor = list_item(buffers, slot.buffer)
            poke(own, number, slot.offset + int_attribute(tensor, launch.offset_name))
            memory = attribute(tensor, launch.data_name)
            poke(handle, 0, int_attribute(memory, launch.handle_name))
            let_go(memory)
            status = status or status_of(call(set_argument, kernel, place, WORD_BYTES, handle))
            place += 1
    status = status or status_of(call(set_argument, kernel, 0, launch.sizes_bytes, slots + launch.slots * SLOT_BYTES))
    status = status or status_of(call(set_argument, kernel, 1, WORD_BYTES * launch.slots, own))
    if launch.checks:
        status = status or status_of(call(set_argument, kernel, place, WORD_BYTES, launch.driver + FAULTS_AT))
        status = status or status_of(call(set_argument, kernel, place + 1, 4, launch.driver + OWN_FAULT_AT))
    if status:
        return status
    items, group = address + ITEMS_AT, address + GROUP_AT
    status = status_of(call(driver.enqueue, driver.queue, kernel, launch.rank, 0, items, group, 0, 0, driver.events))
    if driver.events:
        driver.events += WORD_BYTES
    return status_of(call(driver.flush, driver.queue)) if launch.flushes and driver.flush and not status else status


def run(owner: int, buffers: int) -> int:
    """`owner` is the bytes object of the table, and `buffers` the call's list. The result is that of a `NativeCall`."""
    start, count = bytes_of(owner), list_size(buffers)
    table = schedule_table(start)
    # The flag, the address of each buffer from the lowest number on, a launch's own words, and a cache line to spare.
    flag = allocate(WORD_BYTES * (2 - FLAG + count + table.most_buffers) + 64 + table.own_bytes)
    if not flag:
        return no_memory()
    addresses = flag + WORD_BYTES * (1 - FLAG)
    own = addresses + WORD_BYTES * count
    for index in range(count):
        # Of a tensor on a device this reads a word that no launch uses.
        poke(addresses, index, entry(list_item(buffers, index), DATA))
    scratch = (own + WORD_BYTES * (table.most_buffers + 1) + 63) & -64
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
            for number in range(launch.buffers):
                poke(own, number, entry(addresses, entry(rest + CPU_BYTES, number)))
            numbers = rest + CPU_BYTES + WORD_BYTES * launch.buffers
            share_out(table.pool, launch, numbers, own, scratch + table.scratch_bytes, table.workspace_bytes)
        elif step.kind == DEVICE_LAUNCH:
            if thread_state:
                take_gil(thread_state)
                thread_state = 0
            status = call(device_launch(rest).enqueue, rest, buffers, own)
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
