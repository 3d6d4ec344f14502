"""Undoing what loading a driver, or building with it, changes in the process."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("PYOPENCL_HOME", "POCL_SIGFPE_HANDLER")
#: Room for a `struct sigaction`, whose first word is the handler, and for a `Dl_info`, whose second is a base address.
_Struct = ctypes.c_void_p * 32


def _actions() -> dict[int, ctypes.Array[ctypes.c_void_p]]:
    """Python's `signal` module knows only of the handlers that were set through it."""
    actions = {number: _Struct() for number in (range(1, signal.SIGSYS + 1) if sys.platform == "linux" else ())}
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    return actions


def _library_of(address: int | None) -> int | None:
    """Where the library with that code is loaded. None for the actions that are no code: default, and ignore."""
    place = _Struct()
    return place[1] if address and ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), place) else None


def _is_a_drivers(handler: int | None) -> bool:
    """What another thread sets meanwhile through `signal` or `faulthandler` lies in the interpreter itself."""
    python = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
    return _library_of(handler) not in (None, _library_of(python))


@contextmanager
def undone() -> Iterator[None]:
    """pyopencl's wheels set a variable to find their drivers. PoCL takes SIGFPE, and any LLVM a dozen signals."""
    unset, before = [name for name in _VARIABLES if name not in os.environ], _actions()
    os.environ.setdefault("POCL_SIGFPE_HANDLER", "0")
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
        for number, action in _actions().items():
            if action[0] != before[number][0] and _is_a_drivers(action[0]):
                ctypes.CDLL(None).sigaction(number, before[number], None)
