"""Running launches: one native call, which shares the tasks of each launch with a pool of waiting threads.

numba's own pools are not used. With OpenMP a forked child dies at its first launch, with the work queue two callers
at once abort the process, and starting either fixes `multiprocessing`'s start method. In this pool the caller works
too and takes over whatever no worker has started, so a busy, asleep or missing pool only costs time.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import arrays
from dispatch.core.desc import contiguous
from dispatch.core.dtypes import U8
from dispatch.core.host import MAX_THREADS
from dispatch.core.implementation import Kernel
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.impls.numba import native

# The words of a call's plan. Each launch follows as its kernel, tasks, threads, the length of its table, and the table.
POOL, NONE, ARGUMENTS, OWN_BYTES, SCRATCH_BYTES, WORKSPACE_BYTES, RELEASES_GIL, LAUNCHES, PLAN_WORDS = range(9)
KERNEL, TASKS, THREADS, TABLE_WORDS, LAUNCH_WORDS = range(5)

#: The pool's memory is lines of 128 bytes, so that no two threads write to one cache line or its prefetched twin.
LINE_WORDS = 16
# The words of its first line, and of the job on its second. Then each thread has a line.
BUSY, WORKERS = range(2)
JOB_LAUNCH, JOB_POINTERS, JOB_WORKSPACE, JOB_WORKSPACE_BYTES, JOB_THREADS, JOB_GRAIN = range(LINE_WORDS, LINE_WORDS + 6)
#: Four words for the caller's floating-point mode.
JOB_MODE = LINE_WORDS + 6
STATE, ALARM, NUMBER, NEXT_TASK, END_TASK = 0, 1, 2, 8, 9

_FASTCALL = 0x80
_lock = fork_safe_lock()


class Job(NamedTuple):
    """A launch that is ready to run. The kernel takes its table, the pointers, a workspace, and a range of tasks."""

    kernel: int
    tasks: int
    table: Sequence[int]
    workspace_bytes: int


def _python_api(name: str, result: Any, *args: Any) -> Any:
    """With a prototype of our own, as those of `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


_allocate = _python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_new_function = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def _words(count: int) -> Any:
    """Zeroed, aligned, and never freed: workers still read it while the interpreter shuts down."""
    start = _allocate(count + LINE_WORDS, 8)
    return (ctypes.c_int64 * count).from_address(start + -start % (8 * LINE_WORDS))


_pool = _words((2 + MAX_THREADS) * LINE_WORDS)
_pool_address = ctypes.addressof(_pool)
after_fork(lambda: ctypes.memset(_pool, 0, ctypes.sizeof(_pool)))


def _launcher(name: str) -> int:
    def define() -> Callable[..., int]:
        from dispatch.impls.numba import launcher

        return getattr(launcher, name)

    return native.address(name, define)


def _start_workers(count: int) -> None:
    """As threads of the system that know nothing of Python: under gevent a `threading.Thread` is a greenlet."""
    work = _launcher("work")
    start = _python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
    with _lock:
        while _pool[WORKERS] < count:
            number = _pool[WORKERS] + 1
            line, alarm = (2 + number) * LINE_WORDS, _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
            _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(alarm, 0)
            _pool[line + ALARM], _pool[line + NUMBER] = alarm, number
            # Counted first, so that Ctrl-C cannot lead to two workers with one number. A missing one only costs time.
            _pool[WORKERS] = number
            if start(work, _pool_address + 8 * line) == -1:  # The system allows no more threads.
                _pool[WORKERS] = number - 1
                return


@cache
def _method() -> int:
    """A `PyMethodDef` of the launcher. Called as a built-in function it costs a tenth of what ctypes would."""
    method = _words(5)
    method[:] = ctypes.addressof(method) + 32, _launcher("call"), _FASTCALL, 0, int.from_bytes(b"kernel", "little")
    return ctypes.addressof(method)


def bind(jobs: Sequence[Job], arguments: int, scratch_bytes: int, threads: int, releases_gil: bool) -> Kernel:
    """A function of `arguments` arrays that runs the jobs in order."""
    threads = min(threads, max([job.tasks for job in jobs], default=1))
    if _pool[WORKERS] < threads - 1:
        _start_workers(threads - 1)
    workspace_bytes = -(-max([job.workspace_bytes for job in jobs], default=0) // 128) * 128
    nbytes = scratch_bytes + threads * workspace_bytes
    pooled = nbytes >= arrays.POOLED_BYTES
    words = [_pool_address, id(None), arguments, 0 if pooled else nbytes, scratch_bytes, workspace_bytes]
    words += (releases_gil, len(jobs))
    for job in jobs:
        words += (job.kernel, job.tasks, min(threads, job.tasks), len(job.table), *job.table)
    call: Kernel = _new_function(_method(), np.array(words, np.int64), None)
    if not pooled:
        return call
    scratch = arrays.allocator(contiguous((nbytes,), U8))
    return lambda *tensors: call(*tensors, scratch())
