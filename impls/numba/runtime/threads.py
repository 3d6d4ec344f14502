"""The pool of waiting threads, with which the runner shares the tasks of each launch.

numba's own pools are not used. With OpenMP a forked child dies at its first launch, with the work queue two callers
at once abort the process, and starting either fixes `multiprocessing`'s start method. In this pool the caller works
too and takes over whatever no worker has started, so a busy, asleep or missing pool only costs time.
"""

import ctypes
from typing import Any

import numpy as np

from dispatch.core.host import MAX_THREADS
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.core.table import words
from dispatch.impls.numba.runtime import kernels
from dispatch.impls.numba.tables import LINE_BYTES, THREADS_AT, PoolTable, ThreadTable

_lock = fork_safe_lock()


def python_api(name: str, result: Any, *args: Any) -> Any:
    """With a prototype of our own, as those of `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


def lasting_bytes(count: int) -> np.ndarray:
    """Zeroed, aligned, and never freed: workers still read it while the interpreter shuts down."""
    start = python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(count + LINE_BYTES, 1)
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(start + -start % LINE_BYTES))


_memory = lasting_bytes(THREADS_AT + MAX_THREADS * LINE_BYTES)
ADDRESS = _memory.ctypes.data
_pool: Any = np.frombuffer(_memory, PoolTable.dtype(), 1)[0]
after_fork(lambda: _memory.fill(0))


def taken_lock() -> int:
    """The address of a new lock of the system's. A thread sleeps by waiting for it."""
    lock: int = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


def start(function: int, argument: int) -> bool:
    """A thread of the system's, if that allows one more. Under gevent a `threading.Thread` is only a greenlet."""
    new_thread = python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
    return bool(new_thread(function, argument) != -1)


def start_workers(count: int) -> None:
    if _pool["workers"] >= count:
        return
    work = kernels.named("workers", "work")
    with _lock:
        while (number := int(_pool["workers"]) + 1) <= count:
            line = THREADS_AT + number * LINE_BYTES
            table = ThreadTable(state=0, alarm=taken_lock(), number=number)
            np.frombuffer(_memory, ThreadTable.dtype(), 1, line)[0] = words(table)
            # Counted first, so that Ctrl-C cannot lead to two workers with one number. A missing one only costs time.
            _pool["workers"] = number
            if not start(work, ADDRESS + line):
                _pool["workers"] = number - 1
                return
