"""Locks that survive a fork and Ctrl-C.

They are the interpreter's own. A lock written in Python stays taken if a signal handler raises inside its `__enter__`
or `__exit__`, and the one that gevent puts into `threading` is such a lock.
"""

import _thread
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

# SciPy imports this, and we import SciPy only when it is needed. After the main thread has ended, that would raise.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


class _EnteredByAttribute(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 runs signal handlers after a built-in `__enter__`, and one that raises there skips `__exit__`
    (CPython's gh-148874). It runs none after reading an attribute, nor after a return from Python code.
    """

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> Any:  # type: ignore[override]
        return self._acquired


#: Makes a re-entrant lock that Ctrl-C cannot leave taken.
RLock: Callable[[], Any] = _EnteredByAttribute if sys.version_info[:2] == (3, 14) else _thread.RLock


def after_fork(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def fork_safe_lock() -> Any:
    """A re-entrant lock that is free in a forked child, whoever held it. It lives as long as the process."""
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        after_fork(lock._at_fork_reinit)
    return lock


#: A fork waits for these two, as a child could not take over what another thread had half done: it would wait for ever
#: for a module that was being imported, or for a compiler in mid-work. `importing` is for imports inside functions.
compiling, importing = RLock(), RLock()
_held_for_fork: list[Any] = []
_missed: list[int] = []


#: A back end adds a function here that gives its compiler's own lock, or None while that compiler is not loaded.
compiler_locks: list[Callable[[], Any]] = []
#: The same for a lock that is taken inside all others, such as a library's around each call into its C code.
innermost_locks: list[Callable[[], Any]] = []


def _hold_for_fork(lock: Any) -> None:
    if not lock.acquire(False):
        # Python drops what a signal handler raises in a fork's hook. So signals are only noted, and sent again later.
        is_main = threading.get_ident() == threading.main_thread().ident
        numbers = [number for number in signal.valid_signals() if is_main and callable(signal.getsignal(number))]
        handlers = {number: signal.signal(number, lambda number, _: _missed.append(number)) for number in numbers}
        lock.acquire()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    _held_for_fork.append(lock)


def _before_fork() -> None:
    # In the order in which a compile takes them. A library may only be loaded while we wait for an earlier one.
    for find in (lambda: compiling, *compiler_locks, lambda: importing, *innermost_locks):
        if lock := find():
            _hold_for_fork(lock)


def _after_fork(in_parent: bool) -> None:
    locks, _held_for_fork[:] = _held_for_fork[::-1], ()
    for lock in locks:
        lock.release()
    while _missed:
        number = _missed.pop()
        if in_parent:
            # By then the other libraries' hooks have run too.
            threading.Timer(0.05, os.kill, (os.getpid(), number)).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=partial(_after_fork, True), after_in_child=partial(_after_fork, False)
    )
