"""The native half of runtime/backlog.py: how a launch gets from its call to the driver.

Each launch is written to the device's ring. Whoever holds the claim submits them in order: the device's own thread
while it is awake, and else the caller. Callers hold the device's lock, so there is one at a time.
"""

from llvmlite import ir

from dispatch.core.device import DriverTable
from dispatch.core.table import WORD_BYTES
from dispatch.impls.numba.codegen.hooks import WORD, call, entry, external, hook, poke, reader
from dispatch.impls.numba.codegen.memory import prefetch
from dispatch.impls.numba.codegen.python import (
    DATA,
    attribute,
    hold,
    int_attribute,
    let_go,
    list_item,
    release_gil,
    take_gil,
)
from dispatch.impls.numba.codegen.workers import SPINS, exchange, load, pause, ring, sleep_on, store, swap_if
from dispatch.impls.numba.internals import inline
from dispatch.impls.numba.tables import (
    CALLER_AT,
    PENDING,
    PENDING_AT,
    PENDING_BYTES,
    SUBMITTER_AT,
    BacklogTable,
    CallerTable,
    DeviceLaunchTable,
    DeviceSlotTable,
    PendingTable,
    SubmitterTable,
)

# The states of the thread. Before it is started it counts as asleep.
ASLEEP, WAKING, AWAKE = range(3)
#: The launches in a row, with no other use of the queue between them, that are worth the microseconds of waking it.
BURST = 8
#: The counts lie on cache lines that the caller uses too, so in a long backlog they are exchanged only this often.
BATCH = 8
#: A caller that has waited this many pauses, more than a batch takes, takes the thread to have lost its core.
PATIENCE = 2048
#: A driver blocks while its own queue is full. A caller that waits for that looks again after this many microseconds.
NAP = 100

# The words that the two change under each other's eyes, by their offsets.
STATE, FAILED = BacklogTable.offsets().state, BacklogTable.offsets().failed
WRITTEN = CALLER_AT + CallerTable.offsets().written
CLAIM, SUBMITTED = SUBMITTER_AT + SubmitterTable.offsets().claim, SUBMITTER_AT + SubmitterTable.offsets().submitted

LAUNCH_BYTES, SLOT_BYTES, HEAD_BYTES = DeviceLaunchTable.nbytes(), DeviceSlotTable.nbytes(), PendingTable.nbytes()
ITEMS_AT, GROUP_AT = DeviceLaunchTable.offsets().items, DeviceLaunchTable.offsets().group
FAULTS_AT, OWN_FAULT_AT = PendingTable.offsets().faults, PendingTable.offsets().own_fault

backlog_table, caller_table, pending_table = reader(BacklogTable), reader(CallerTable), reader(PendingTable)
device_launch, device_slot, driver_table = reader(DeviceLaunchTable), reader(DeviceSlotTable), reader(DriverTable)
copy_bytes, nap_on = external("memcpy"), external("PyThread_acquire_lock_timed")
fetch = hook(prefetch)
#: OpenCL's functions give 32 bits, and leave anything in the rest of the register.
status_of = hook(lambda builder, word: builder.sext(builder.trunc(word, ir.IntType(32)), WORD))


@inline
def place_of(backlog: int, number: int) -> int:
    return backlog + PENDING_AT + PENDING_BYTES * (number & (PENDING - 1))


@inline
def submit(backlog: int) -> int:
    """With the claim: give the driver all that is written. A launch that it refuses stays first. Gives the status."""
    driver, number, status = driver_table(backlog_table(backlog).driver), load(backlog + SUBMITTED), 0
    written = load(backlog + WRITTEN)
    while not status and number < written:
        start = place_of(backlog, number)
        if number + 1 < written:
            # A usual launch takes two cache lines, which are still in the caller's core.
            fetch(place_of(backlog, number + 1))
            fetch(place_of(backlog, number + 1) + 64)
        pending = pending_table(start)
        launch, words, count = device_launch(pending.launch), start + HEAD_BYTES, pending.memories
        set_argument, kernel, handles = driver.set_argument, launch.kernel, words + WORD_BYTES * launch.slots
        sizes = pending.launch + LAUNCH_BYTES + launch.slots * SLOT_BYTES
        status = status_of(call(set_argument, kernel, 0, launch.sizes_bytes, sizes))
        status = status or status_of(call(set_argument, kernel, 1, WORD_BYTES * launch.slots, words))
        for n in range(count):
            status = status or status_of(call(set_argument, kernel, 2 + n, WORD_BYTES, handles + WORD_BYTES * n))
        if launch.checks:
            status = status or status_of(call(set_argument, kernel, 2 + count, WORD_BYTES, start + FAULTS_AT))
            status = status or status_of(call(set_argument, kernel, 3 + count, 4, start + OWN_FAULT_AT))
        items, group = pending.launch + ITEMS_AT, pending.launch + GROUP_AT
        status = status or status_of(
            call(driver.enqueue, driver.queue, kernel, launch.rank, 0, items, group, 0, 0, pending.event)
        )
        if not status:
            if launch.flushes and driver.flush:
                call(driver.flush, driver.queue)  # If this fails, so does the next wait, which flushes too.
            number += 1
        if status or number == written or number & (BATCH - 1) == 0:
            store(backlog + SUBMITTED, number)
            written = load(backlog + WRITTEN)
    if status:
        store(backlog + FAILED, 1)
    return status


def serve(backlog: int) -> int:
    """The life of a device's thread."""
    while backlog:
        sleep_on(backlog_table(backlog).alarm, 1)
        exchange(backlog + STATE, AWAKE)
        spins, is_awake = 0, True
        while is_awake:
            if spins > SPINS:
                # Before its last look, so that either a caller sees it asleep, or it sees that caller's launch.
                exchange(backlog + STATE, ASLEEP)
                is_awake = False
            is_due = load(backlog + SUBMITTED) < load(backlog + WRITTEN) and not load(backlog + FAILED)
            if is_due and swap_if(backlog + CLAIM, 0, 1):
                if not load(backlog + FAILED):
                    submit(backlog)
                store(backlog + CLAIM, 0)
                spins = 0
            else:
                pause(spins)
                spins += 1
    return 0


@inline
def release(start: int) -> None:
    """Let go of a launch's buffers and its table."""
    for n in range(pending_table(start).memories + 1):
        let_go(entry(start + PENDING_BYTES, -1 - n))


def catch_up(backlog: int, count: int) -> int:
    """Wait until `count` launches are submitted, and let go of what the submitted ones held. Gives the status."""
    spins, thread_state, status = 0, 0, 0
    while not status and load(backlog + SUBMITTED) < count:
        helps = spins > PATIENCE or load(backlog + STATE) != AWAKE or load(backlog + FAILED)
        if helps and swap_if(backlog + CLAIM, 0, 1):
            if load(backlog + FAILED):
                store(backlog + FAILED, 0)
            status = submit(backlog)
            store(backlog + CLAIM, 0)
        elif spins > SPINS:
            thread_state = thread_state or release_gil()
            nap_on(backlog_table(backlog).pillow, NAP, 0)
        else:
            pause(spins)
            spins += 1
    if thread_state:
        take_gil(thread_state)
    caller, submitted = caller_table(backlog + CALLER_AT), load(backlog + SUBMITTED)
    while caller.released < submitted:
        caller.released += 1
        release(place_of(backlog, caller.released - 1))
    return status


@inline
def write(start: int, address: int, buffers: int, table: int) -> None:
    """What the launch at `address` takes from its call, and a reference to each object that its words point into."""
    pending, launch, words = pending_table(start), device_launch(address), start + HEAD_BYTES
    end, count, base = start + PENDING_BYTES, 0, 0
    for number in range(launch.slots):
        slot = device_slot(address + LAUNCH_BYTES + number * SLOT_BYTES)
        poke(words, number, slot.offset)
        if slot.number_bytes:
            copy_bytes(words + WORD_BYTES * number, entry(list_item(buffers, slot.buffer), DATA), slot.number_bytes)
        elif slot.buffer >= 0:
            tensor = list_item(buffers, slot.buffer)
            poke(words, number, slot.offset + int_attribute(tensor, launch.offset_name))
            memory = attribute(tensor, launch.data_name)
            poke(words, launch.slots + count, int_attribute(memory, launch.handle_name))
            # Not the memory itself, which the pool may lend to a later launch.
            poke(end, -1 - count, attribute(memory, launch.buffer_name))
            let_go(memory)
            base = count if number == launch.base else base
            count += 1
    for n in range(count):
        if n != base and entry(words, launch.slots + n) == entry(words, launch.slots + base):
            poke(words, launch.slots + n, 0)
    hold(table)
    poke(end, -1 - count, table)
    pending.launch, pending.memories = address, count
    driver = driver_table(backlog_table(launch.backlog).driver)
    pending.event, pending.faults, pending.own_fault = driver.events, driver.faults, driver.own_fault
    if driver.events:
        driver.events += WORD_BYTES


def enqueue(address: int, buffers: int, table: int) -> int:
    """Make the launch at `address` in the bytes object `table`. Gives the status, which may be an earlier launch's."""
    launch = device_launch(address)
    backlog = launch.backlog
    own, caller = backlog_table(backlog), caller_table(backlog + CALLER_AT)
    while caller.written - caller.released == PENDING:
        status = call(own.catch_up, backlog, caller.released + 1)
        if status:
            return status
    number, start = caller.written, place_of(backlog, caller.written)
    write(start, address, buffers, table)
    exchange(backlog + WRITTEN, number + 1)

    may_wait = launch.may_wait and driver_table(own.driver).may_wait and not pending_table(start).event
    if may_wait and launch.has_run and load(backlog + STATE) == AWAKE and not load(backlog + FAILED):
        return call(own.catch_up, backlog, 0)
    caller.in_a_row += 1
    if may_wait and caller.in_a_row >= BURST and swap_if(backlog + STATE, ASLEEP, WAKING):
        caller.in_a_row = 0
        ring(own.alarm)
    status = call(own.catch_up, backlog, number + 1)
    if status:
        # The call fails, so its launch must never run. The thread keeps away while `failed` is set.
        store(backlog + WRITTEN, number)
        release(start)
    else:
        launch.has_run = 1
    return status
