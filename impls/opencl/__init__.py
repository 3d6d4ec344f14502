"""The OpenCL back end. Pricing a problem loads no driver."""

from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import Implementation
from dispatch.impls.opencl.streaming import Streaming

_VARIANTS = dict.fromkeys(("opencl:direct", "opencl:wide", "opencl:split"), Streaming)
NAMES = tuple(_VARIANTS)


def implementations(facts: DeviceFacts, device: Device | None) -> list[Implementation]:
    return [kind(name, facts, device) for name, kind in _VARIANTS.items()]
