"""Finding devices. No driver is loaded before one is asked for."""

import os
from collections.abc import Sequence
from typing import Any

from dispatch.core.device import Device
from dispatch.core.errors import Unimplemented
from dispatch.core.locks import after_fork
from dispatch.impls.backends import BACKENDS

_known: dict[str, Device] = {}
after_fork(_known.clear)


def find(device: Any = None) -> Device:
    """The device with that name, number, kind or pyopencl queue. The default is `DISPATCH_DEVICE`, or the best."""
    if type(device) is str and device in _known:
        return _known[device]
    refusals = []
    for backend in BACKENDS:
        is_default = device is None or (type(device) is str and device == backend.name)
        try:
            if found := backend.find_device(os.environ.get("DISPATCH_DEVICE") or None if is_default else device):
                return _known.setdefault(found.name, found)
        except Unimplemented as error:
            refusals.append(error)
    raise refusals[0]


def default() -> Device | str:
    """The device for kernels on host operands, or the reason why there is none."""
    try:
        return find()
    except Unimplemented as error:
        return min(error.reasons.values())


def opened() -> Sequence[Device]:
    return [device for backend in BACKENDS for device in backend.opened_devices()]


def synchronize() -> None:
    """Wait for the work queued on every device, and raise any error that this thread's met and no read has raised."""
    for device in opened():
        device.synchronize()
