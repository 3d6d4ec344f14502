"""The OpenCL back end. Pricing a problem loads no driver."""

from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import Implementation
from dispatch.impls.opencl.matrix import SHAPES, Tiled
from dispatch.impls.opencl.streaming import Streaming


def implementations(facts: DeviceFacts, device: Device | None) -> list[Implementation]:
    return [
        *(Streaming(f"opencl:{variant}", facts, device) for variant in ("direct", "wide", "split")),
        *(Tiled(f"opencl:tile{side}", facts, device) for side in SHAPES),
    ]
