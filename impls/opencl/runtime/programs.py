"""Building kernels, and keeping them."""

from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from dispatch.core import disk
from dispatch.core.quiet import ignoring
from dispatch.impls.opencl.runtime import traces


class Compiled:
    """A kernel. The device's lock guards its arguments."""

    def __init__(self, kernel: Any, device: Any) -> None:
        self.kernel = kernel
        #: A kernel that needs many registers may be held to smaller work-groups than the device is.
        self.most_group = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)


def build(context: Any, device: Any, source: str, options: list[str]) -> Compiled:
    """Our disk cache serves drivers that have none. pyopencl's has no bound, and a killed process leaves it locked."""

    def from_source() -> Any:
        return cl.Program(context, source).build(options, [device], cache_dir=False)

    def binary() -> bytes:
        built.append(from_source())
        return bytes(built[0].binaries[built[0].devices.index(device)])

    built: list[Any] = []
    with ignoring(cl.CompilerWarning), traces.undone():
        if not has_src_build_cache(device):
            stored = disk.cached(
                repr((device.platform.version, device.name, device.driver_version, options, source)), binary
            )
            with suppress(cl.Error):  # The driver may refuse what it built on another machine.
                built = built or [cl.Program(context, [device], [stored]).build(options, [device])]
        return Compiled(cl.Kernel(built[0] if built else from_source(), "run"), device)
