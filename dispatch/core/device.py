"""What the library asks of a device, and how a tensor's memory is held."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dispatch.core.desc import TensorDesc

#: Large transfers go through pinned memory in pieces of at least this size, so that copying and the bus overlap.
STAGED_BYTES = 4 << 20

#: Copies bytes from the first host array to the second.
Copy = Callable[[np.ndarray, np.ndarray], object]


class DeviceFacts(NamedTuple):
    """What pricing needs to know about a device. A model stores it, so that a device is priced without its driver."""

    name: str
    #: "gpu", "cpu" or "simulator".
    kind: str
    units: int
    max_group: int
    local_bytes: int
    max_allocation: int
    fp64: bool
    exact_divide: bool
    shares_memory: bool

    @property
    def hardware(self) -> str:
        return f"opencl: {self.name}"

    def stages(self, nbytes: int) -> bool:
        return nbytes >= 2 * STAGED_BYTES and self.kind == "gpu" and not self.shares_memory


class Stored:
    """A tensor's description and memory: a NumPy array on the host, or a device's memory and an offset in elements."""

    __slots__ = ("data", "desc", "offset")

    def __init__(self, desc: TensorDesc, data: Any, offset: int = 0) -> None:
        self.desc = desc
        self.data = data
        self.offset = offset


class Device(ABC):
    """A device with one in-order queue."""

    name: str
    facts: DeviceFacts
    #: Whether its float32 arithmetic takes subnormal numbers as zero, which OpenCL allows.
    flushes_subnormals: bool

    @abstractmethod
    def allocator(self, nbytes: int) -> Callable[[], Any]:
        """A function that gives uninitialised memory, which is released with the last reference to it."""

    @abstractmethod
    def release_idle(self) -> None:
        """Release the memory that is kept for later tensors."""

    @abstractmethod
    def borrow(self, array: np.ndarray) -> Any | None:
        """A contiguous host array itself as memory, if the device can work on it in place. See `give_back`."""

    @abstractmethod
    def give_back(self, memory: Any, written: bool) -> None:
        """Wait until the host may use borrowed memory again."""

    @abstractmethod
    def write(self, target: Stored, array: np.ndarray, copy: Copy) -> None:
        """Copy a contiguous array to the start of `target`. The array is free on return."""

    @abstractmethod
    def read(self, source: Stored, array: np.ndarray, copy: Copy) -> None:
        """Fill a contiguous array from the start of `source`, after all queued work. Raises if it is the result
        of a call with a bad value, or was made from one.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work, and raise any error that this thread's met and no read has raised."""

    @abstractmethod
    def timed(self, run: Callable[[], Any]) -> tuple[Any, Callable[[bool], float | None]]:
        """Call `run`. Gives its result, and a function for the device time of the kernels that it queued.

        That function's argument says whether to wait for them. If not, it gives None while they are running.
        """
