"""The native half of runtime/threads.py: how the caller shares out a launch, and what each worker runs."""

import os
from typing import Any

from llvmlite import ir

from dispatch.impls.numba.codegen.hooks import WORD, call, declared, external, hook, lesser, quotient, reader
from dispatch.impls.numba.internals import features, inline
from dispatch.impls.numba.tables import (
    JOB_AT,
    LINE_BYTES,
    SHARE_AT,
    THREADS_AT,
    JobTable,
    PoolTable,
    ShareTable,
    ThreadTable,
)

# The states of a worker. Another thread offers, the caller withdraws, and the worker starts, ends and falls asleep.
IDLE, OFFERED, RUNNING, ASLEEP = range(4)
#: A worker waits this many pauses for the next launch, some hundred microseconds, before it sleeps.
SPINS = 8192
#: Each thread passes the offer on to this many, as waking one that sleeps takes microseconds.
FAN_OUT = 4
# The words that threads change under each other's eyes, by their offsets.
BUSY, WORKERS, MODE = PoolTable.offsets().busy, PoolTable.offsets().workers, JOB_AT + JobTable.offsets().mode
STATE, NEXT_TASK = ThreadTable.offsets().state, SHARE_AT + ShareTable.offsets().next_task

job_table, thread_table, share_table = reader(JobTable), reader(ThreadTable), reader(ShareTable)


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, WORD.as_pointer())


def _pause(builder: ir.IRBuilder, spins: ir.Value) -> None:
    if "x86_64" in features():
        declared(builder, "llvm.x86.sse2.pause", ir.VoidType())
    if os.name == "posix":
        # With more threads than cores, the one that is waited for needs this core.
        with builder.if_then(builder.icmp_unsigned("==", builder.and_(spins, WORD(511)), WORD(511))):
            declared(builder, "sched_yield", ir.IntType(32))


pause = hook(_pause)
load = hook(lambda builder, address: builder.load_atomic(_word(builder, address), "seq_cst", 8))
store = hook(lambda builder, address, new: builder.store_atomic(new, _word(builder, address), "release", 8) and None)
fetch_add = hook(lambda builder, address, n: builder.atomic_rmw("add", _word(builder, address), n, "monotonic"))
exchange = hook(lambda builder, address, new: builder.atomic_rmw("xchg", _word(builder, address), new, "seq_cst"))
swap_if = hook(
    lambda builder, address, old, new: builder.extract_value(
        builder.cmpxchg(_word(builder, address), old, new, "seq_cst"), 1
    )
)


def _mode_hook(instruction: str, function: str) -> Any:
    """Each thread has its own rounding and flushing of subnormals. On x86, `fenv.h` would also move the x87's state."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        name = f"llvm.x86.sse.{instruction}" if "x86_64" in features() else function
        declared(builder, name, ir.VoidType(), builder.inttoptr(address, ir.IntType(8).as_pointer()))

    return hook(emit)


save_mode, set_mode = _mode_hook("stmxcsr", "fegetenv"), _mode_hook("ldmxcsr", "fesetenv")


sleep_on, ring = external("PyThread_acquire_lock"), external("PyThread_release_lock")


@inline
def line_of(pool: int, thread: int) -> int:
    return pool + THREADS_AT + LINE_BYTES * thread


@inline
def take_tasks(pool: int, me: int) -> None:
    """A thread's own share first, which is where its cache is warm from the call before, and then the others'."""
    job = job_table(pool + JOB_AT)
    kernel, table, pointers, threads, grain = job.kernel, job.table, job.pointers, job.threads, job.grain
    workspace = job.workspace + me * job.workspace_bytes
    for other in range(FAN_OUT * me + 1, FAN_OUT * (me + 1) + 1):
        if other < threads and exchange(line_of(pool, other) + STATE, OFFERED) == ASLEEP:
            ring(thread_table(line_of(pool, other)).alarm)
    done = 0
    while done < threads:
        line = line_of(pool, (me + done) % threads)
        end = share_table(line + SHARE_AT).end_task
        first = fetch_add(line + NEXT_TASK, grain) if load(line + NEXT_TASK) < end else end
        if first < end:
            call(kernel, table, pointers, workspace, first, lesser(first + grain, end))
        else:
            done += 1


def work(mine: int) -> int:
    """A worker's life. `mine` is its line of the pool."""
    me, spins = thread_table(mine).number, 0
    pool = mine - line_of(0, me)
    while me:
        if load(mine + STATE) == OFFERED and swap_if(mine + STATE, OFFERED, RUNNING):
            set_mode(pool + MODE)
            take_tasks(pool, me)
            store(mine + STATE, IDLE)
            spins = 0
        elif spins > SPINS and swap_if(mine + STATE, IDLE, ASLEEP):
            sleep_on(thread_table(mine).alarm, 1)
            spins = 0
        else:
            pause(spins)
            spins += 1
    return 0


@inline
def share_out(pool: int, launch: Any, table: int, pointers: int, workspace: int, workspace_bytes: int) -> None:
    """Run a launch: with the pool if it is free, and else alone."""
    if launch.threads == 1 or not swap_if(pool + BUSY, 0, 1):
        call(launch.kernel, table, pointers, workspace, 0, launch.tasks)
        return
    job, tasks, threads = job_table(pool + JOB_AT), launch.tasks, lesser(launch.threads, load(pool + WORKERS) + 1)
    job.kernel, job.table, job.pointers = launch.kernel, table, pointers
    job.workspace, job.workspace_bytes = workspace, workspace_bytes
    job.threads, job.grain = threads, quotient(tasks, 8 * threads) + 1
    save_mode(pool + MODE)
    for thread in range(threads):
        share = share_table(line_of(pool, thread) + SHARE_AT)
        share.next_task, share.end_task = quotient(tasks * thread, threads), quotient(tasks * (thread + 1), threads)
    take_tasks(pool, 0)
    # In this order, a worker has made all its offers before those are looked at.
    for thread in range(1, threads):
        state, spins = line_of(pool, thread) + STATE, 0
        if load(state) == OFFERED:
            swap_if(state, OFFERED, IDLE)
        while load(state) == RUNNING:
            pause(spins)
            spins += 1
    store(pool + BUSY, 0)
