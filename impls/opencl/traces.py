"""Undoing what loading a driver, or building with it, changes in the process."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("PYOPENCL_HOME", "POCL_SIGFPE_HANDLER")
#: Room for a `struct sigaction`, whose first word is the handler, and for a `Dl_info`, whose first is the file's name.
_Struct = ctypes.c_void_p * 32


def _actions() -> dict[int, ctypes.Array[ctypes.c_void_p]]:
    """Python's `signal` module knows only of the handlers that were set through it."""
    actions = {number: _Struct() for number in (range(1, signal.SIGSYS + 1) if sys.platform == "linux" else ())}
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    return actions


def _is_llvms(handler: int | None) -> bool:
    place = _Struct()
    found = handler and ctypes.CDLL(None).dladdr(ctypes.c_void_p(handler), place)
    return bool(found) and any(name in ctypes.string_at(place[0] or 0) for name in (b"LLVM", b"pocl"))


@contextmanager
def undone() -> Iterator[None]:
    """pyopencl's wheels set a variable to find their drivers. PoCL takes SIGFPE, and its LLVM a dozen more signals."""
    unset, before = [name for name in _VARIABLES if name not in os.environ], _actions()
    os.environ.setdefault("POCL_SIGFPE_HANDLER", "0")
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
        for number, action in _actions().items():
            if action[0] != before[number][0] and _is_llvms(action[0]):
                ctypes.CDLL(None).sigaction(number, before[number], None)
