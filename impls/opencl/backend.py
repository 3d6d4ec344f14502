"""OpenCL as a back end."""

import sys
from collections.abc import Sequence
from typing import Any

from dispatch.core.backend import Backend
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import BaseImplementation
from dispatch.core.locks import importing
from dispatch.impls.opencl.implementations import Streaming, Tiled
from dispatch.impls.opencl.planning.matrix import SHAPES


def _discovery() -> Any:
    with importing:
        from dispatch.impls.opencl.runtime import discovery
    return discovery


class OpenClBackend(Backend):
    name = "opencl"

    def on_device(self, facts: DeviceFacts, device: Device | None) -> Sequence[BaseImplementation]:
        return [
            Streaming("direct", facts, device, group=256, splits=False),
            Streaming("wide", facts, device, group=1024, splits=False),
            Streaming("split", facts, device, group=256, splits=True),
            *(Tiled(side, facts, device) for side in SHAPES),
        ]

    def find_device(self, wanted: Any) -> Device:
        return _discovery().find(wanted)

    def opened_devices(self) -> Sequence[Device]:
        # Another thread may be in the midst of importing the module.
        return getattr(sys.modules.get(f"{__package__}.runtime.discovery"), "opened", tuple)()

    def listed_devices(self) -> Sequence[tuple[dict[str, Any], Device | None]]:
        found = _discovery().entries()
        listed = [({"name": e.name, "platform": e.platform, "reason": e.reason}, e.device) for e in found]
        return listed or [({"name": "OpenCL", "reason": _discovery().absence()}, None)]

    def owns(self, buffer: Any) -> bool:
        return type(buffer).__module__.startswith("pyopencl")

    def adopt(self, buffer: Any) -> tuple[Device, Any, int]:
        return _discovery().adopt(buffer)
