"""An OpenCL device: its queue, memory, transfers and programs."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from dispatch.core import files
from dispatch.core.device import STAGED_BYTES, Copy, Device, DeviceFacts, Stored
from dispatch.core.errors import AllocationError, BuildError, DeviceError, IndexOutOfRange
from dispatch.core.implementation import loaded_kernels
from dispatch.core.locks import after_fork
from dispatch.core.pool import Pool
from dispatch.impls.formulas import BAD_INDEX
from dispatch.impls.opencl import traces

#: Pinned buffers in turn: one for the host, one on the bus, and one that waits.
STAGES = 3
#: A transfer has about 16 pieces, of at least `STAGED_BYTES` and at most this.
MOST_STAGED_BYTES = 16 << 20

_serials = itertools.count()
_devices: list["OpenClDevice"] = []


class Memory:
    """A buffer. With a pool it returns there, which is safe while kernels still use it as the one queue is in order."""

    __slots__ = ("address", "block", "buffer", "nbytes", "pool", "serial")

    def __init__(self, block: tuple[Any, int, int], pool: Pool | None = None, nbytes: int = 0) -> None:
        #: The buffer, its handle, and a number that no other buffer ever has.
        self.buffer, self.address, self.serial = self.block = block
        self.pool, self.nbytes = pool, nbytes

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.give(self.nbytes, self.block)


class Compiled:
    """A kernel, and the arguments that it was last given. The device's lock guards them."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.set_buffer = kernel, kernel.set_arg
        # The public `set_arg` finds out that a value is bytes by trial and error, which takes longer than a launch.
        self.set_bytes = kernel._set_arg_buf
        self.sizes: Any = None
        self.words: list[int] = []
        self.serials = [-1] * kernel.num_args


def _block(buffer: Any) -> tuple[Any, int, int]:
    return buffer, buffer.int_ptr, next(_serials)


def facts_of(device: Any) -> DeviceFacts:
    # A simulator claims every type.
    simulated = "oclgrind" in device.platform.name.lower()
    kind = "simulator" if simulated else "cpu" if device.type & cl.device_type.CPU else "gpu"
    return DeviceFacts(
        name=device.name.strip(),
        kind=kind,
        units=device.max_compute_units,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        max_allocation=device.max_mem_alloc_size,
        fp64="cl_khr_fp64" in device.extensions,
        exact_divide=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        shares_memory=bool(device.host_unified_memory) and not simulated,
    )


class OpenClDevice(Device):
    def __init__(self, device: Any, context: Any = None, queue: Any = None) -> None:
        self.device, self.facts = device, facts_of(device)
        self._given_context, self._queue = context, queue
        self._owns_queue, self.is_profiling = queue is None, False
        self._other_queue: Any = None
        self.pool = Pool(self._new_block, min(device.global_mem_size // 8, 8 << 30))
        #: Held for all work on the queue. Kernel arguments need that, and NVIDIA's driver was seen to crash without.
        self.lock = threading.RLock()
        #: While `timed` runs, the events of each thread's kernels.
        self.events: dict[int, list[Any]] = {}
        self.may_have_faulted = False
        self.forked = False
        self._kernels: dict[str, Compiled] = {}
        self._build_lock = threading.Lock()
        _devices.append(self)

    @property
    def queue(self) -> Any:
        """Made on first use, as a context takes time and device memory."""
        if self.forked:
            raise DeviceError("OpenCL does not work in a process that was forked after it was used; use spawn")
        if self._queue is None:
            with self._build_lock:
                if self._queue is None:
                    context = self._given_context or cl.Context([self.device])
                    self._queue = cl.CommandQueue(context, self.device)
        return self._queue

    @cached_property
    def context(self) -> Any:
        return self.queue.context

    def serves(self, owner: Any) -> bool:
        if isinstance(owner, cl.CommandQueue):
            return not self._owns_queue and self._queue == owner
        return self._given_context is not None and self._given_context == owner

    @contextmanager
    def _driver(self) -> Iterator[Any]:
        """Gives the queue with the lock held, and raises pyopencl's errors, which have OpenCL's names, as ours."""
        with self.lock:
            try:
                yield self.queue
            except cl.Error as error:
                raise DeviceError(f"{self.facts.name}: {error}") from None

    def _new_block(self, nbytes: int) -> tuple[Any, int, int]:
        try:
            with self.lock:
                buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
                if not self.facts.shares_memory and self.facts.kind == "gpu":
                    # Drivers allocate at first use, which for a second kernel would be after the first has stored.
                    cl.enqueue_migrate_mem_objects(self.queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            raise AllocationError(f"{self.facts.name} cannot allocate {nbytes:,} bytes: {error}") from None
        return _block(buffer)

    def allocator(self, nbytes: int) -> Callable[[], Memory]:
        size, pool, take = Pool.size_class(nbytes), self.pool, self.pool.take
        size = size if size <= self.facts.max_allocation else nbytes
        return lambda: Memory(take(size), pool, size)

    def borrow(self, array: np.ndarray) -> Memory | None:
        if not (self.facts.shares_memory and array.flags.c_contiguous and array.size and array.ctypes.data % 16 == 0):
            return None
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        try:
            return Memory(_block(cl.Buffer(self.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=_bytes(array))))
        except cl.Error:
            return None

    def give_back(self, memory: Memory, written: bool) -> None:
        with self._driver() as queue:
            if written:
                # Only a map promises that the host sees what a kernel wrote.
                mapped, _ = cl.enqueue_map_buffer(
                    queue, memory.buffer, cl.map_flags.READ, 0, memory.buffer.size, np.uint8
                )
                mapped.base.release(queue)
            queue.finish()

    def adopt(self, array: Any) -> Memory:
        if array.events:
            cl.enqueue_barrier(self.queue, wait_for=list(array.events))
        if array.queue is not None and array.queue != self.queue:
            array.queue.finish()
        return Memory(_block(array.base_data)) if array.size else self.allocator(0)()

    @cached_property
    def _pinned(self) -> list[np.ndarray]:
        flags, access = cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.READ_WRITE, cl.map_flags.READ | cl.map_flags.WRITE
        buffers = [cl.Buffer(self.context, flags, MOST_STAGED_BYTES) for _ in range(STAGES)]
        return [
            cl.enqueue_map_buffer(self.queue, buffer, access, 0, MOST_STAGED_BYTES, np.uint8)[0] for buffer in buffers
        ]

    def _pieces(self, data: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The offset of each piece, the piece, and the pinned memory that it passes through."""
        size = min(max(data.size // 16 // STAGED_BYTES, 1) * STAGED_BYTES, MOST_STAGED_BYTES)
        pieces = [(offset, data[offset : offset + size]) for offset in range(0, data.size, size)]
        return [(offset, piece, self._pinned[n % STAGES][: piece.size]) for n, (offset, piece) in enumerate(pieces)]

    def write(self, target: Stored, array: np.ndarray, copy: Copy) -> None:
        data, buffer, start = _bytes(array), target.data.buffer, target.offset * array.itemsize
        with self._driver() as queue:
            if self.facts.stages(data.size):
                events: list[Any] = []
                for offset, piece, pinned in self._pieces(data):
                    if len(events) >= STAGES:
                        events[-STAGES].wait()
                    copy(piece, pinned)
                    events.append(cl.enqueue_copy(queue, buffer, pinned, dst_offset=start + offset, is_blocking=False))
                    queue.flush()
                events[-1].wait()
            elif data.size:
                cl.enqueue_copy(queue, buffer, data, dst_offset=start)

    def read(self, source: Stored, array: np.ndarray, copy: Copy) -> None:
        data, buffer, start = _bytes(array), source.data.buffer, source.offset * array.itemsize
        with self._driver() as queue:
            self._raise_fault()
            if self.facts.stages(data.size):
                pieces = self._pieces(data)
                events: list[Any] = []
                for n, (_, piece, pinned) in enumerate(pieces):
                    for offset, _, ahead in pieces[len(events) : n + STAGES]:
                        events.append(
                            cl.enqueue_copy(queue, ahead, buffer, src_offset=start + offset, is_blocking=False)
                        )
                    queue.flush()
                    events[n].wait()
                    copy(pinned, piece)
            elif data.size:
                cl.enqueue_copy(queue, data, buffer, src_offset=start)

    @cached_property
    def fault(self) -> Any:
        """Where kernels record an operand value that no call could check."""
        return cl.Buffer(
            self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.int32)
        )

    def _raise_fault(self) -> None:
        if not self.may_have_faulted:
            return
        code = np.zeros(1, np.int32)
        self.may_have_faulted = False
        cl.enqueue_copy(self.queue, code, self.fault)
        if code[0]:
            cl.enqueue_copy(self.queue, self.fault, np.zeros(1, np.int32))
        if code[0] & BAD_INDEX:
            raise IndexOutOfRange(f"take: an earlier call on {self.name} had indices that are out of range")
        if code[0]:
            raise ValueError(f"pow: in an earlier call on {self.name}, b held a negative power of an integer")

    def synchronize(self) -> None:
        if self._queue is not None:
            with self._driver():
                self.queue.finish()
                self._raise_fault()

    def switch_queue(self, profiled: bool) -> None:
        """With the lock held. A queue that records times makes launches dearer, so it is used only for logging."""
        if self._owns_queue and self.is_profiling != profiled:
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            following = self._other_queue or cl.CommandQueue(self.context, self.device, profiling)
            marker = cl.enqueue_marker(self.queue)
            self.queue.flush()
            cl.enqueue_barrier(following, wait_for=[marker])
            self._other_queue, self._queue, self.is_profiling = self._queue, following, profiled

    def timed(self, run: Callable[[], Any]) -> tuple[Any, Callable[[bool], float | None]]:
        events = self.events[threading.get_ident()] = []
        try:
            with self.lock:
                self.switch_queue(profiled=True)
            profiled = self.queue.properties & cl.command_queue_properties.PROFILING_ENABLE
            result = run()
        finally:
            del self.events[threading.get_ident()]

        def seconds(wait: bool) -> float | None:
            if events and not wait and events[-1].command_execution_status > cl.command_execution_status.COMPLETE:
                return None
            with self._driver():
                for event in events[-1:]:
                    event.wait()
                return 1e-9 * sum(event.profile.end - event.profile.start for event in events) if profiled else 0.0

        return result, seconds

    def compiled(self, key: str, source: Callable[[], str], exact_divide: bool) -> Compiled:
        if key in self._kernels:
            return self._kernels[key]
        context, options = self.context, []
        if exact_divide and self.facts.exact_divide:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if self.facts.kind == "simulator":
            options.append("-cl-opt-disable")  # Oclgrind's optimiser makes 128-bit integers, which it then cannot run.
        with self._build_lock, warnings.catch_warnings(), traces.undone():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            if key not in self._kernels:
                try:
                    program = cl.Program(context, source()).build(
                        options, [self.device], str(files.cache_folder() / "opencl")
                    )
                    self._kernels[key] = Compiled(cl.Kernel(program, "run"))
                except cl.Error as error:
                    raise BuildError(f"{self.facts.name} failed to build a kernel: {error}") from None
                loaded_kernels.add(f"{self.name} {key}")
            return self._kernels[key]


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def listed_device(place: str) -> OpenClDevice:
    platform, number = map(int, place.split("."))
    return OpenClDevice(cl.get_platforms()[platform].get_devices()[number])


def users_device(owner: Any) -> OpenClDevice:
    """On the user's own queue, so that their work and ours stay in order. A context gets a queue of ours."""
    if isinstance(owner, cl.Context):
        return OpenClDevice(owner.devices[0], owner)
    if not isinstance(owner, cl.CommandQueue):
        raise TypeError(f"device must be a pyopencl queue or context, got {owner!r}")
    if owner.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ValueError("device: the pyopencl queue must be in order")
    return OpenClDevice(owner.device, owner.context, owner)


def _after_fork() -> None:
    for device in _devices:
        device.forked = True
        device.lock = threading.RLock()
        # Releasing a buffer would call into a driver whose threads are gone.
        device.pool.capacity = 1 << 62


after_fork(_after_fork)
