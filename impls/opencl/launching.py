"""Queueing a problem's kernels, with as little work on the host as a call allows."""

import struct
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from dispatch.core.desc import HOST, contiguous
from dispatch.core.device import Stored
from dispatch.core.dtypes import U8
from dispatch.core.errors import DeviceError
from dispatch.core.implementation import Kernel
from dispatch.core.problem import Problem
from dispatch.impls.lowering.views import NO_MEMORY
from dispatch.impls.opencl import arrange, source
from dispatch.impls.opencl.arrange import NUMBER, Arrangement
from dispatch.impls.opencl.faults import Doubt
from dispatch.impls.opencl.runtime import OpenClDevice

#: With more, only one group of 256 fits the 65,536 registers of a compute unit, and a product takes a fifth longer.
LARGE_TILE_REGISTERS = 128


class Bound:
    """A compiled kernel, and the sizes of one launch of it."""

    def __init__(self, device: OpenClDevice, arranged: Arrangement) -> None:
        launch, variant, sizes = arranged.launch, arranged.variant, arrange.shape_bytes(arranged)
        key, ops = f"{launch.program.digest}{tuple(variant)}", launch.program.ops
        exact = "div" in ops or "fmod" in ops or ("sqrt" in ops and not launch.program.stages)
        registers = LARGE_TILE_REGISTERS if variant.tile and variant.tile.item > 4 else 0
        self.compiled = device.compiled(key, partial(source.kernel_source, launch.program, variant), exact, registers)
        self.items: tuple[int, ...] = (arranged.groups * variant.group, *[launch.pieces] * bool(variant.tile))
        self.group = (variant.group, 1)[: len(self.items)]
        self.offsets = list(launch.nest.offsets)
        slots = list(enumerate(launch.buffers))
        self.numbers = [(slot, buffer) for slot, buffer in slots if variant.modes[slot] == NUMBER]
        memory = [(slot, buffer) for slot, buffer in slots if buffer != NO_MEMORY and variant.modes[slot] != NUMBER]
        #: The kernel's argument, the slot and the call's tensor. Scratch memory comes last, at -1.
        self.memory = [(place, slot, buffer) for place, (slot, buffer) in enumerate(memory, 2)]
        self.pack = struct.Struct(f"{len(slots)}q").pack
        self.sizes: Any = sizes
        self.set_sizes = self.compiled.set_bytes
        if variant.large:
            self.sizes = device.constant_buffer(sizes)
            self.set_sizes = self.compiled.set_buffer
        #: For a kernel that checks values, the argument for the table of faults. The call's word in it follows.
        self.checks = 2 + len(memory) if "checked" in ops else 0

    def fits(self, device: OpenClDevice) -> bool:
        """Whether the kernel runs in work-groups of this size.

        NVIDIA's driver reports 256 for every kernel, and runs larger groups. So a no is put to the test, by one group
        whose sizes, strides and offsets are all zero: it stores nothing, and reads only the start of each buffer.
        """
        compiled = self.compiled
        if self.group[0] <= compiled.most_group:
            return True
        spare = device.allocator(256)()
        sizes = (
            bytes(len(self.sizes)) if isinstance(self.sizes, bytes) else device.constant_buffer(bytes(self.sizes.size))
        )
        with device.lock:
            compiled.forget_arguments()
            try:
                self.set_sizes(0, sizes)
                compiled.set_bytes(1, self.pack(*[0] * len(self.offsets)))
                for place, _, _ in self.memory:
                    compiled.set_buffer(place, spare.buffer)
                if self.checks:
                    compiled.set_buffer(self.checks, spare.buffer)
                    compiled.set_bytes(self.checks + 1, bytes(4))
                cl.enqueue_nd_range_kernel(device.queue, compiled.kernel, self.group, self.group).wait()
            except cl.Error:
                return False
        compiled.most_group = self.group[0]
        return True


def bind(device: OpenClDevice, problem: Problem, launches: Sequence[Bound], scratch_bytes: int) -> Kernel:
    allocate, faults = device.allocator(scratch_bytes), device.faults
    events, enqueue = device.events, cl.enqueue_nd_range_kernel
    checking = [launch for launch in launches if launch.checks]
    scratch = contiguous((scratch_bytes,), U8, device.name)
    outputs = [len(problem.operands), *([] if problem.written is None else [problem.written])]
    operands = [n for n, desc in enumerate(problem.operands) if desc.device != HOST and n not in outputs]

    def begin_check() -> Doubt:
        own = faults.begin_check()
        for launch in checking:
            launch.compiled.set_buffer(launch.checks, device.fault_table)
            launch.compiled.set_bytes(launch.checks + 1, struct.pack("I", own.calls.bit_length() - 1))
        return own

    def kernel(*tensors: Any) -> None:
        if scratch_bytes:
            tensors = (*tensors, Stored(scratch, allocate()))
        with device.lock:
            try:
                if device.is_profiling and not events:
                    device.switch_queue(profiled=False)
                queue = device.queue
                own = begin_check() if checking else None
                for launch in launches:
                    # Only the arguments that differ from those of the kernel's last launch are set.
                    compiled, words = launch.compiled, launch.offsets.copy()
                    serials = compiled.serials
                    if compiled.sizes is not launch.sizes:
                        launch.set_sizes(0, launch.sizes)
                        compiled.sizes = launch.sizes
                    for place, slot, index in launch.memory:
                        tensor = tensors[index]
                        words[slot] += tensor.offset
                        if serials[place] != tensor.data.serial:
                            compiled.set_buffer(place, tensor.data.buffer)
                            serials[place] = tensor.data.serial
                    for slot, index in launch.numbers:
                        words[slot] = int.from_bytes(tensors[index].tobytes(), "little", signed=True)
                    if words != compiled.words:
                        compiled.set_bytes(1, launch.pack(*words))
                        compiled.words = words
                    event = enqueue(queue, compiled.kernel, launch.items, launch.group)
                    if events:
                        events.get(threading.get_ident(), []).append(event)
                if device.needs_flush:
                    queue.flush()
                if faults.possible:
                    faults.pass_on(own, [tensors[n] for n in operands], [tensors[n] for n in outputs])
            except BaseException as error:
                # Ctrl-C can come between setting an argument and noting it.
                for launch in launches:
                    launch.compiled.forget_arguments()
                if isinstance(error, cl.Error):
                    raise DeviceError(f"{device.facts.name}: {error}") from None
                raise

    return kernel
