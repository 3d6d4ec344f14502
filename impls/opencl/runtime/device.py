"""An OpenCL device: its queue, memory, transfers and kernels."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, wraps
from typing import Any, cast

import numpy as np
import pyopencl as cl

from dispatch.core import host
from dispatch.core.desc import HOST, TensorDesc
from dispatch.core.device import Copy, Device, DeviceFacts, DriverTable, NativeCall, Stored
from dispatch.core.errors import AllocationError, BuildError, DeviceError
from dispatch.core.implementation import loaded_kernels
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.core.pool import Pool
from dispatch.core.schedule import DeviceLaunch
from dispatch.core.table import words
from dispatch.impls.opencl.runtime import chaining, faults, internals, programs, traces
from dispatch.impls.opencl.runtime.programs import Compiled
from dispatch.impls.opencl.runtime.staging import Staging

FORKED = "OpenCL does not work in a process that was forked after it was used; use spawn"
_devices: list["OpenClDevice"] = []
_kept_after_fork: list[Any] = []


class Memory:
    """A buffer. One from the pool returns there, which is safe while kernels use it, as the one queue is in order."""

    __slots__ = ("__weakref__", "address", "buffer", "handle", "marks", "owner")

    def __init__(self, block: tuple[Any, int, int], owner: Any = None) -> None:
        #: The buffer, the driver's handle of it, and what all buffers over the same memory have alike.
        self.buffer, self.handle, self.address = block
        #: What has to live as long as the buffer is in use: its lease from the pool, or the user's own memory.
        self.owner = owner
        self.marks: Sequence[faults.Mark] = ()


class _Traffic:
    """Some launches. It keeps alive what they own."""

    def __init__(self, launches: Sequence[DeviceLaunch], descs: Sequence[TensorDesc]) -> None:
        self.launches, self.descs = launches, descs

    @cached_property
    def buffers(self) -> tuple[set[int], set[int]]:
        """Those on the device whose earlier values they read, and those that they write."""
        reads: set[int] = set()
        writes: set[int] = set()
        for launch in self.launches:
            own = {slot: n for slot, n in enumerate(launch.buffers) if n >= 0 and self.descs[n].device != HOST}
            reads |= {n for slot, n in own.items() if launch.updates or slot not in launch.stores} - writes
            writes |= {n for slot, n in own.items() if slot in launch.stores}
        return reads, writes


def _reported[Function: Callable[..., Any]](function: Function) -> Function:
    """Raises pyopencl's errors, which have OpenCL's names, as ours."""

    @wraps(function)
    def reporting(*args: Any) -> Any:
        try:
            return function(*args)
        except cl.Error as error:
            name = args[0].facts.name if isinstance(args[0], Device) else "OpenCL"
            raise DeviceError(f"{name}: {error}") from None

    return cast(Function, reporting)


def _block(buffer: Any) -> tuple[Any, int, int]:
    return buffer, buffer.int_ptr, buffer.int_ptr


def _leased(box: np.ndarray) -> Memory:
    return Memory(box[0], box.view())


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
        self.flushes_subnormals = not device.single_fp_config & cl.device_fp_config.DENORM
        #: A driver may hold kernels back until somebody waits. NVIDIA's on Linux submits each at once, and a flush
        #: there would only add a tenth to the time of a small call.
        self.needs_flush = not (device.platform.name == "NVIDIA CUDA" and sys.platform == "linux")
        # On some drivers a queue does not keep its context alive.
        self._given_context, self._context, self._queue = context, context, queue
        self._owns_queue, self.is_profiling = queue is None, False
        self._other_queue: Any = None
        # Users order their own work on what they gave us. A driver on the host's cores has none to spare for a thread.
        self.may_wait = context is None and self.facts.kind == "gpu" and threading.main_thread().is_alive()
        own = self.facts.kind == "gpu" and not self.facts.shares_memory
        room = device.global_mem_size if own else min(device.global_mem_size, host.memory_bytes())
        #: Held for all work on the queue, after draining the backlog. Kernel arguments need that, and NVIDIA's driver
        #: was seen to crash without.
        self.lock = fork_safe_lock()
        # A GPU's driver waits for its kernels when it allocates or releases, so there more may be idle.
        self.pool = Pool(
            self._new_block,
            _leased,
            min(room // 8, 8 << 30),
            room // 256 if own else 16 << 20,
            lambda memory: memory.owner,
            self.lock,
        )
        #: While `timed` runs, the events of each thread's kernels.
        self.events: dict[int, list[Any]] = {}
        self.faults = faults.Faults(self._fetch_faults, self._clear_faults, self.pool.forget_recent)
        self.forked = False
        #: Whether launches need more than the lock: to be timed, to pass on doubts, or to be refused after a fork.
        self._is_watched = False
        self._driver: Any = np.zeros(1, DriverTable.dtype())
        self._adopted: dict[tuple[int, int], Callable[[], Memory | None]] = {}
        self._kernels: dict[Hashable, Compiled] = {}
        self._build_lock = fork_safe_lock()
        _devices.append(self)

    @property
    def queue(self) -> Any:
        """With all launches so far in it. It is made on first use, as a context takes time and device memory."""
        if self.forked:
            raise DeviceError(FORKED)
        if self._queue is None:
            self._open()
        if status := self._drained():
            raise self._refusal("an earlier call's launch", status)
        return self._queue

    def _drained(self) -> int:
        """Submit the backlog, which leaves the driver to the lock's holder. Gives the status."""
        if self.drain is None or self.forked:
            return 0
        with self.lock:
            return self.drain()

    def _refusal(self, launch: str, status: int) -> DeviceError:
        return DeviceError(f"{self.facts.name}: {launch} failed: {cl.status_code.to_string(status, '%d')}")

    def stop_waiting(self) -> None:
        """From now on the driver has each launch before its call returns."""
        if self.may_wait:
            with self.lock:
                self.may_wait = self._driver["may_wait"] = False
                self._drained()

    @_reported
    def _open(self) -> None:
        with self._build_lock, traces.undone():
            if self._queue is None:
                self._context = self._context or cl.Context([self.device])
                self._queue = cl.CommandQueue(self._context, self.device)

    @property
    def context(self) -> Any:
        return self.queue and self._context

    def serves(self, owner: Any) -> bool:
        if isinstance(owner, cl.CommandQueue):
            return not self._owns_queue and self._queue == owner
        return self._given_context is not None and self._given_context == owner

    def _new_block(self, nbytes: int) -> np.ndarray:
        """Inside an array, whose views are the pool's leases. The cycle collector ends weak references before it runs
        finalisers, which may still use a tensor, but it never takes an array for garbage.
        """
        try:
            with self.lock:
                buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
                if not self.facts.shares_memory and self.facts.kind == "gpu":
                    # Drivers allocate at first use, which for a second kernel would be after the first has stored.
                    cl.enqueue_migrate_mem_objects(self.queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            raise AllocationError(f"{self.facts.name} cannot allocate {nbytes:,} bytes: {error}") from None
        box = np.empty(1, object)
        box[0] = _block(buffer)
        return box

    def allocator(self, nbytes: int) -> Callable[[], Memory]:
        size = Pool.size_class(nbytes)
        return self.pool.taker(size if size <= self.facts.max_allocation else nbytes)

    def release_idle(self) -> None:
        self._drained()  # The backlog holds buffers.
        self.pool.clear()

    def borrow(self, array: np.ndarray) -> Memory | None:
        if not (self.facts.shares_memory and array.flags.c_contiguous and array.size and array.ctypes.data % 16 == 0):
            return None
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        try:
            return Memory(_block(cl.Buffer(self.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=_bytes(array))))
        except cl.Error:
            return None

    @_reported
    def give_back(self, memory: Memory, written: bool) -> None:
        with self.lock:
            if written:
                # Only a map promises that the host sees what a kernel wrote.
                mapped, _ = cl.enqueue_map_buffer(
                    self.queue, memory.buffer, cl.map_flags.READ, 0, memory.buffer.size, np.uint8
                )
                mapped.base.release(self.queue)
            self.queue.finish()

    @_reported
    def adopt(self, array: Any) -> tuple[Memory, int]:
        """The memory of a `pyopencl.array.Array`, and the byte at which it starts there."""
        data, start = array.base_data, array.offset
        if array.queue is not None and array.queue != self.queue:
            array.queue.finish()
        with self.lock:
            if array.events:
                cl.enqueue_barrier(self.queue, wait_for=list(array.events))
        if not array.size:
            return self.allocator(0)(), 0
        if isinstance(data, cl.SVMPointer):
            # OpenCL makes a buffer over shared virtual memory use that very memory.
            block = (*_block(data.as_buffer(self.context))[:2], data.svm_ptr)
        elif (parent := data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)) is not None:
            # Overlap can only be seen within one buffer.
            block, start = _block(parent), start + data.get_info(cl.mem_info.OFFSET)
        else:
            block = _block(data)
        # All tensors over one buffer share its marks.
        with self.lock:
            self._adopted = {key: known for key, known in self._adopted.items() if known()}
            key = block[2], block[0].size
            memory = self._adopted.get(key, lambda: None)() or Memory(block, data)
            self._adopted[key] = weakref.ref(memory)
        return memory, start

    @_reported
    def constant_buffer(self, content: bytes) -> Any:
        with self.lock:
            return cl.Buffer(self.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=content)

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.context, self.queue)

    @_reported
    def write(self, target: Stored, array: np.ndarray, copy: Copy) -> None:
        data, buffer, start = _bytes(array), target.data.buffer, target.offset * array.itemsize
        with self.lock:
            if self.facts.stages(data.size):
                self._staging.write(self.queue, buffer, start, data, copy)
            elif data.size:
                cl.enqueue_copy(self.queue, buffer, data, dst_offset=start)
            if target.data.marks:
                self.faults.pass_on(None, (), [target])

    @_reported
    def read(self, source: Stored, array: np.ndarray, copy: Copy) -> None:
        data, buffer, start = _bytes(array), source.data.buffer, source.offset * array.itemsize
        with self.lock:
            self.faults.verify(source)
            if self.facts.stages(data.size):
                self._staging.read(self.queue, buffer, start, data, copy)
            elif data.size:
                cl.enqueue_copy(self.queue, data, buffer, src_offset=start)

    @cached_property
    def fault_table(self) -> Any:
        """Where kernels record the values that no call could check. See faults.py."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.zeros(faults.CALLS, np.int32))

    def _fetch_faults(self) -> np.ndarray:
        codes = np.empty(faults.CALLS, np.int32)
        cl.enqueue_copy(self.queue, codes, self.fault_table)
        return codes

    def _clear_faults(self) -> None:
        cl.enqueue_copy(self.queue, self.fault_table, np.zeros(faults.CALLS, np.int32))

    @_reported
    def synchronize(self) -> None:
        if self._queue is not None:
            with self.lock:
                self.queue.finish()
                self.faults.verify_own_calls()

    def driver_table(self) -> int:
        with self.lock:
            if not self._driver["queue"][0]:
                self._driver[0] = words(
                    DriverTable(
                        set_argument=internals.driver_function("clSetKernelArg"),
                        enqueue=internals.driver_function("clEnqueueNDRangeKernel"),
                        flush=internals.driver_function("clFlush") if self.needs_flush else 0,
                        queue=self.queue.int_ptr,
                        may_wait=self.may_wait,
                    )
                )
        return self._driver.ctypes.data

    def queueing(self, native: NativeCall, launches: Sequence[DeviceLaunch], descs: Sequence[TensorDesc]) -> NativeCall:
        lock, traffic = self.lock, _Traffic(launches, descs)
        checks = any([launch.checks for launch in launches])

        def queue(buffers: list[Any]) -> int | None:
            with lock:
                status = (
                    self._watching(native, buffers, traffic, checks) if checks or self._is_watched else native(buffers)
                )
            if status is not None and status < 0:
                raise self._refusal("this or an earlier call's launch" if self.may_wait else "a launch", status)
            return status

        return queue

    def chained(self, launches: Sequence[DeviceLaunch]) -> Sequence[DeviceLaunch]:
        return chaining.chained(launches, self.compiled, self.device.max_parameter_size)

    @_reported
    def _watching(self, native: NativeCall, buffers: list[Any], traffic: _Traffic, checks: bool) -> int | None:
        if self.forked:
            raise DeviceError(FORKED)
        driver = self._driver
        if self.is_profiling and not self.events:
            self.switch_queue(profiled=False)
        own, events = self.faults.begin_check() if checks else None, self.events.get(threading.get_ident())
        self._is_watched = self.faults.possible or self.is_profiling or bool(self.events)
        if own is not None:
            driver["faults"], driver["own_fault"] = self.fault_table.int_ptr, own.calls.bit_length() - 1
        if events is None:
            status = native(buffers)
        else:
            handles = np.zeros(len(traffic.launches), np.uintp)
            try:
                driver["events"] = handles.ctypes.data
                status = native(buffers)
            finally:
                driver["events"] = 0
                events += [cl.Event.from_int_ptr(handle, retain=False) for handle in handles.tolist() if handle]
        if self.faults.possible:
            reads, writes = traffic.buffers
            self.faults.pass_on(own, [buffers[n] for n in reads], [buffers[n] for n in writes])
        return status

    def switch_queue(self, profiled: bool) -> None:
        """With the lock held. A queue that records times makes launches dearer, so it is used only for logging."""
        if self._owns_queue and self.is_profiling != profiled:
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            following = self._other_queue or cl.CommandQueue(self.context, self.device, profiling)
            marker = cl.enqueue_marker(self.queue)
            self.queue.flush()
            cl.enqueue_barrier(following, wait_for=[marker])
            self._other_queue, self._queue, self.is_profiling = self._queue, following, profiled
            self.driver_table()
            self._driver["queue"] = following.int_ptr

    @_reported
    def timed(self, run: Callable[[], Any]) -> tuple[Any, Callable[[bool], float | None]]:
        events = self.events[threading.get_ident()] = []
        try:
            with self.lock:
                self._is_watched = True
                self.switch_queue(profiled=True)
            profiled = self.queue.properties & cl.command_queue_properties.PROFILING_ENABLE
            result = run()
        finally:
            del self.events[threading.get_ident()]

        @_reported
        def seconds(wait: bool) -> float | None:
            if events and not wait and events[-1].command_execution_status > cl.command_execution_status.COMPLETE:
                return None
            with self.lock:
                self._drained()
                for event in events[-1:]:
                    event.wait()
                return 1e-9 * sum(event.profile.end - event.profile.start for event in events) if profiled else 0.0

        return result, seconds

    def compiled(self, key: Hashable, source: Callable[[], str], exact_divide: bool, registers: int = 0) -> Compiled:
        """`registers` is the most that a work-item should have, for a compiler that can be told."""
        if key in self._kernels:
            return self._kernels[key]
        context, options = self.context, []
        if exact_divide and self.facts.exact_divide:
            options += ["-cl-fp32-correctly-rounded-divide-sqrt", "-DEXACT_DIVIDE"]
        if self.facts.kind == "cpu":
            options.append("-DON_CPU")
        if self.facts.kind == "cpu" and self.device.platform.name.startswith("Intel"):
            options.append("-DHIDES_NEGATION")
        if registers and "cl_nv_compiler_options" in self.device.extensions:
            options += [f"-cl-nv-maxrregcount={registers}", "-DCAPS_REGISTERS"]
        if self.facts.kind == "simulator":
            options.append("-cl-opt-disable")  # Oclgrind's optimiser makes 128-bit integers, which it then cannot run.
        with self._build_lock:
            if key not in self._kernels:
                try:
                    self._kernels[key] = programs.build(context, self.device, source(), options)
                except cl.Error as error:
                    raise BuildError(f"{self.facts.name} failed to build a kernel: {error}") from None
                loaded_kernels.add(f"{self.name} {key}")
            return self._kernels[key]


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


@_reported
def listed_device(place: str) -> OpenClDevice:
    platform, number = map(int, place.split("."))
    return OpenClDevice(cl.get_platforms()[platform].get_devices()[number])


@_reported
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
        device.forked = device._is_watched = True
        # Releasing a buffer would call into a driver whose threads are gone.
        _kept_after_fork.extend(device.pool.holders())


after_fork(_after_fork)


@atexit.register
def _before_exit() -> None:
    """No thread may be inside a driver while the process unloads it."""
    for device in _devices:
        device.stop_waiting()
