"""What the library asks of a device, and how a tensor's memory is held."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core.desc import TensorDesc
from dispatch.core.host import Size
from dispatch.core.schedule import DeviceLaunch
from dispatch.core.table import Table

#: Large transfers go through pinned memory in pieces of at least this size, so that copying and the bus overlap.
STAGED_BYTES = 4 << 20

#: Copies bytes from the first host array to the second.
Copy = Callable[[np.ndarray, np.ndarray], object]


#: Runs some steps on a list of buffers. It gives None, the number of a failed check, or a driver's negative status.
NativeCall = Callable[[list[Any]], int | None]


class DriverTable(Table):
    """What the native runner needs to queue a launch. The device changes it only with its lock held."""

    #: The addresses of `clSetKernelArg`, `clEnqueueNDRangeKernel`, and `clFlush` or 0 if the driver needs none.
    set_argument: int
    enqueue: int
    flush: int
    queue: int
    #: As `Device.may_wait`.
    may_wait: int
    #: Where to put an event for each launch, or 0 if nothing is timed.
    events: int = 0
    #: The buffer in which kernels report bad values, and the call's place in it.
    faults: int = 0
    own_fault: int = 0


class DeviceFacts(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What pricing needs to know about a device. A model stores it, so that a device is priced without its driver.

    A new fact needs a default, which stored logs and models then have.
    """

    name: str
    #: "gpu", "cpu" or "simulator".
    kind: str
    units: Size
    max_group: Size
    local_bytes: Size
    max_allocation: Size
    fp64: bool
    exact_divide: bool
    shares_memory: bool
    backend: str = "opencl"

    @property
    def hardware(self) -> str:
        return f"{self.backend}: {self.name}"

    def stages(self, nbytes: int) -> bool:
        return nbytes >= 2 * STAGED_BYTES and self.kind == "gpu" and not self.shares_memory


class Stored(Struct, eq=False, weakref=True):
    """A tensor's description and memory: a NumPy array on the host, or a device's memory and an offset in elements."""

    desc: TensorDesc
    data: Any
    offset: int = 0


class Device(ABC):
    """A device with one in-order queue."""

    name: str
    facts: DeviceFacts
    #: Whether its float32 arithmetic takes subnormal numbers as zero, which OpenCL allows.
    flushes_subnormals: bool
    #: Whether launches may wait in the native runner's backlog after their call has returned.
    may_wait: bool
    #: Set by the runner. It submits that backlog and gives the driver's status. The device calls it, with its lock
    #: held, before any other use of the queue.
    drain: Callable[[], int] | None = None

    @abstractmethod
    def allocator(self, nbytes: int) -> Callable[[], Any]:
        """A function that gives uninitialised memory, which is released with the last reference to it.

        The memory's attribute `handle` is what a kernel takes, and is valid while its attribute `buffer` lives.
        """

    @abstractmethod
    def driver_table(self) -> int:
        """The address of the device's `DriverTable`, through which the native runner queues its launches."""

    @abstractmethod
    def queueing(self, native: NativeCall, launches: Sequence[DeviceLaunch], descs: Sequence[TensorDesc]) -> NativeCall:
        """A native call with these launches in it, made safe to call: with the device's lock, and errors raised."""

    @abstractmethod
    def chained(self, launches: Sequence[DeviceLaunch]) -> Sequence[DeviceLaunch]:
        """Launches that do the same, where small ones in a row have become one. That may build kernels."""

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
