"""Finding devices. No driver is loaded before one is asked for."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from dispatch.core.device import Device
from dispatch.core.errors import Unimplemented
from dispatch.core.locks import after_fork, importing

_DRIVERS = "dispatch.impls.opencl.discovery"
_known: dict[str, Device] = {}
after_fork(_known.clear)


def find(device: Any = None) -> Device:
    """The device with that name, number, kind or pyopencl queue. The default is `DISPATCH_DEVICE`, or the best."""
    if type(device) is str and device in _known:
        return _known[device]
    with importing:
        from dispatch.impls.opencl import discovery

    is_default = device is None or (type(device) is str and device == "opencl")
    found = discovery.find(os.environ.get("DISPATCH_DEVICE") or None if is_default else device)
    _known[found.name] = found
    return found


def default() -> Device | str:
    """The device for OpenCL kernels on host operands, or the reason why there is none."""
    try:
        return find()
    except Unimplemented as error:
        return error.reasons["opencl"]


def opened() -> Sequence[Device]:
    # Another thread may be in the midst of importing the module.
    return getattr(sys.modules.get(_DRIVERS), "opened", tuple)()


def synchronize() -> None:
    """Wait for the work queued on every device, and raise any error that this thread's met and no read has raised."""
    for device in opened():
        device.synchronize()
