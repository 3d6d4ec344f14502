"""The native half of threads.py: what the caller runs, and what each worker runs."""

import os
from typing import Any

from llvmlite import ir

from dispatch.impls.numba import threads as layout
from dispatch.impls.numba.compiler import WORD, declared, features, hook, inline
from dispatch.impls.numba.memory import advanced
from dispatch.impls.numba.skeletons import run_kernel
from dispatch.impls.numba.threads import ALARM, BUSY, END_TASK, LINE_WORDS, NEXT_TASK, STATE, WORKERS

# The states of a worker. Another thread offers, the caller withdraws, and the worker starts, ends and falls asleep.
IDLE, OFFERED, RUNNING, ASLEEP = range(4)
#: A worker waits this many pauses for the next launch, some hundred microseconds, before it sleeps.
SPINS = 8192
#: Each thread passes the offer on to this many, as waking one that sleeps takes microseconds.
FAN_OUT = 4
#: In a NumPy array, the pointer to the data follows the object's header.
DATA = object.__basicsize__ // 8


def _word(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    return builder.inttoptr(advanced(builder, base, index, 8), WORD.as_pointer())


def _store(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, _word(builder, base, index), "release", 8)


def _pause(builder: ir.IRBuilder, spins: ir.Value) -> None:
    if "x86_64" in features():
        declared(builder, "llvm.x86.sse2.pause", ir.VoidType())
    if os.name == "posix":
        # With more threads than cores, the one that is waited for needs this core.
        with builder.if_then(builder.icmp_unsigned("==", builder.and_(spins, WORD(511)), WORD(511))):
            declared(builder, "sched_yield", ir.IntType(32))


load = hook(lambda builder, base, index: builder.load_atomic(_word(builder, base, index), "acquire", 8))
store, pause = hook(_store), hook(_pause)
fetch_add = hook(lambda builder, base, index, n: builder.atomic_rmw("add", _word(builder, base, index), n, "monotonic"))
exchange = hook(
    lambda builder, base, index, new: builder.atomic_rmw("xchg", _word(builder, base, index), new, "seq_cst")
)
replace = hook(
    lambda builder, base, index, old, new: builder.extract_value(
        builder.cmpxchg(_word(builder, base, index), old, new, "seq_cst"), 1
    )
)


def _mode_hook(instruction: str, function: str) -> Any:
    """Each thread has its own rounding and flushing of subnormals. On x86, `fenv.h` would also move the x87's state."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        name = f"llvm.x86.sse.{instruction}" if "x86_64" in features() else function
        declared(builder, name, ir.VoidType(), builder.inttoptr(address, ir.IntType(8).as_pointer()))

    return hook(emit)


save_mode, set_mode = _mode_hook("stmxcsr", "fegetenv"), _mode_hook("ldmxcsr", "fesetenv")


def _c_function(name: str, arguments: int) -> Any:
    """One of Python's own, with words for its arguments and result."""
    emits = (
        lambda builder: declared(builder, name, WORD),
        lambda builder, a: declared(builder, name, WORD, a),
        lambda builder, a, b: declared(builder, name, WORD, a, b),
    )
    return hook(emits[arguments])


allocate, free, no_memory = (
    _c_function("PyMem_RawMalloc", 1),
    _c_function("PyMem_RawFree", 1),
    _c_function("PyErr_NoMemory", 0),
)
release_gil, take_gil = _c_function("PyEval_SaveThread", 0), _c_function("PyEval_RestoreThread", 1)
sleep_on, ring = _c_function("PyThread_acquire_lock", 2), _c_function("PyThread_release_lock", 1)
add_reference = _c_function("Py_IncRef", 1)


@inline
def line_of(pool: int, thread: int) -> int:
    return pool + 8 * LINE_WORDS * (2 + thread)


@inline
def take_tasks(pool: int, me: int) -> None:
    """A thread's own share first, which is where its cache is warm from the call before, and then the others'."""
    launch, threads, grain = load(pool, layout.JOB_LAUNCH), load(pool, layout.JOB_THREADS), load(pool, layout.JOB_GRAIN)
    workspace = load(pool, layout.JOB_WORKSPACE) + me * load(pool, layout.JOB_WORKSPACE_BYTES)
    kernel, table, pointers = (
        load(launch, layout.KERNEL),
        launch + 8 * layout.LAUNCH_WORDS,
        load(pool, layout.JOB_POINTERS),
    )
    for other in range(FAN_OUT * me + 1, FAN_OUT * (me + 1) + 1):
        if other < threads and exchange(line_of(pool, other), STATE, OFFERED) == ASLEEP:
            ring(load(line_of(pool, other), ALARM))
    turn = 0
    while turn < threads:
        share = line_of(pool, (me + turn) % threads)
        end = load(share, END_TASK)
        first = fetch_add(share, NEXT_TASK, grain) if load(share, NEXT_TASK) < end else end
        if first < end:
            run_kernel(kernel, table, pointers, workspace, first, first + grain if first + grain < end else end)
        else:
            turn += 1


def work(mine: int) -> int:
    """A worker's life. `mine` is its line of the pool."""
    me, spins = load(mine, layout.NUMBER), 0
    pool = mine - line_of(0, me)
    while me:
        if load(mine, STATE) == OFFERED and replace(mine, STATE, OFFERED, RUNNING):
            set_mode(pool + 8 * layout.JOB_MODE)
            take_tasks(pool, me)
            store(mine, STATE, IDLE)
            spins = 0
        elif spins > SPINS and replace(mine, STATE, IDLE, ASLEEP):
            sleep_on(load(mine, ALARM), 1)
            spins = 0
        else:
            pause(spins)
            spins += 1
    return 0


@inline
def share_out(pool: int, launch: int, threads: int) -> None:
    tasks = load(launch, layout.TASKS)
    store(pool, layout.JOB_LAUNCH, launch)
    store(pool, layout.JOB_THREADS, threads)
    store(pool, layout.JOB_GRAIN, tasks // (8 * threads) + 1)
    for thread in range(threads):
        store(line_of(pool, thread), NEXT_TASK, tasks * thread // threads)
        store(line_of(pool, thread), END_TASK, tasks * (thread + 1) // threads)
    take_tasks(pool, 0)
    # In this order, a worker has made all its offers before those are looked at.
    for thread in range(1, threads):
        line, spins = line_of(pool, thread), 0
        if load(line, STATE) == OFFERED:
            replace(line, STATE, OFFERED, IDLE)
        while load(line, STATE) == RUNNING:
            pause(spins)
            spins += 1


def call(owner: int, args: int, count: int) -> int:
    """The body of a built-in function, whose `owner` is the array that holds the plan."""
    plan = load(owner, DATA)
    pool, arguments = load(plan, layout.POOL), load(plan, layout.ARGUMENTS)
    pointers = allocate(8 * arguments + 72 + load(plan, layout.OWN_BYTES))
    if not pointers:
        return no_memory()
    store(pointers, arguments, (pointers + 8 * arguments + 71) & -64)
    for index in range(count):
        store(pointers, index, load(load(args, index), DATA))
    workspace = load(pointers, arguments) + load(plan, layout.SCRATCH_BYTES)
    state = release_gil() if load(plan, layout.RELEASES_GIL) else 0
    launch = plan + 8 * layout.PLAN_WORDS
    for _ in range(load(plan, layout.LAUNCHES)):
        threads, table = load(launch, layout.THREADS), launch + 8 * layout.LAUNCH_WORDS
        if threads > 1 and replace(pool, BUSY, 0, 1):
            store(pool, layout.JOB_POINTERS, pointers)
            store(pool, layout.JOB_WORKSPACE, workspace)
            store(pool, layout.JOB_WORKSPACE_BYTES, load(plan, layout.WORKSPACE_BYTES))
            save_mode(pool + 8 * layout.JOB_MODE)
            present = load(pool, WORKERS) + 1
            share_out(pool, launch, threads if threads < present else present)
            store(pool, BUSY, 0)
        else:
            run_kernel(load(launch, layout.KERNEL), table, pointers, workspace, 0, load(launch, layout.TASKS))
        launch = table + 8 * load(launch, layout.TABLE_WORDS)
    if state:
        take_gil(state)
    free(pointers)
    add_reference(load(plan, layout.NONE))
    return load(plan, layout.NONE)
