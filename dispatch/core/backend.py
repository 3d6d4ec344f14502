"""What the library asks of a back end. impls/backends.py lists them."""

from collections.abc import Sequence
from typing import Any

from dispatch.core.device import Device, DeviceFacts
from dispatch.core.implementation import BaseImplementation


class Backend:
    """A family of implementations, and the devices that they run on. The defaults are those of having none."""

    #: What its implementations' names start with.
    name: str

    def on_host(self, threads: int) -> Sequence[BaseImplementation]:
        """Its implementations for the host, with this many usable threads."""
        return ()

    def on_device(self, facts: DeviceFacts, device: Device | None) -> Sequence[BaseImplementation]:
        """Those for one of its devices. Without `device` they can be priced, and no driver is loaded."""
        return ()

    def find_device(self, wanted: Any) -> Device | None:
        """The device with that name, number or kind, or behind that object of the driver's. None asks for the best.

        Raises `Unimplemented` with the reason if it has no such device.
        """
        return None

    def opened_devices(self) -> Sequence[Device]:
        return ()

    def listed_devices(self) -> Sequence[tuple[dict[str, Any], Device | None]]:
        """Each device that a driver lists: its name, platform and the `reason` why it is unusable, and the device."""
        return ()

    def owns(self, buffer: Any) -> bool:
        """Whether it is an array of this back end's driver."""
        return False

    def adopt(self, buffer: Any) -> tuple[Device, Any, int]:
        """The device, memory and offset in elements of an array that it owns."""
        raise NotImplementedError
