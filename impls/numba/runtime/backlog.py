"""A device's backlog: the launches that calls have made and its driver has not been given yet.

A GPU's driver takes longer over a small launch than all of our Python does. So during a burst of launches a thread
of the device's own calls the driver, while the caller prepares the next.
"""

import ctypes
from typing import Any

import numpy as np

from dispatch.core.device import Device
from dispatch.core.locks import fork_safe_lock
from dispatch.core.table import words
from dispatch.impls.numba.runtime import kernels, threads
from dispatch.impls.numba.tables import CALLER_AT, PENDING, PENDING_AT, PENDING_BYTES, BacklogTable, CallerTable

_lock = fork_safe_lock()
_backlogs: dict[Device, "Backlog"] = {}


class Backlog:
    def __init__(self, device: Device) -> None:
        memory = threads.lasting_bytes(PENDING_AT + PENDING * PENDING_BYTES)
        catch_up = kernels.named("backlog", "catch_up")
        table = BacklogTable(device.driver_table(), catch_up, alarm=threads.taken_lock(), pillow=threads.taken_lock())
        np.frombuffer(memory, BacklogTable.dtype(), 1)[0] = words(table)
        self.address, self._has_thread = memory.ctypes.data, False
        self._caller: Any = np.frombuffer(memory, CallerTable.dtype(), 1, CALLER_AT)[0]
        self._catch_up = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(catch_up)

    def drain(self) -> int:
        """With the device's lock held: submit all launches. Gives the driver's status."""
        self._caller["in_a_row"] = 0
        status: int = self._catch_up(self.address, self._caller["written"])
        return status

    def start_thread(self) -> None:
        """Without one, callers submit all launches themselves."""
        if not self._has_thread:
            serve = kernels.named("backlog", "serve")
            with _lock:
                if not self._has_thread:
                    self._has_thread = True
                    threads.start(serve, self.address)


def of(device: Device) -> Backlog:
    if device not in _backlogs:
        backlog = Backlog(device)
        with _lock:
            if device not in _backlogs:
                device.drain = backlog.drain
                _backlogs[device] = backlog
    return _backlogs[device]
