"""Queueing a problem's kernels, with as little work on the host as a call allows."""

import struct
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from dispatch.core.desc import contiguous
from dispatch.core.device import Stored
from dispatch.core.dtypes import U8
from dispatch.core.errors import DeviceError
from dispatch.core.implementation import Kernel
from dispatch.impls.lowering.views import NO_MEMORY
from dispatch.impls.opencl import arrange, source
from dispatch.impls.opencl.arrange import NUMBER, Arrangement
from dispatch.impls.opencl.runtime import OpenClDevice


class Bound:
    """A compiled kernel, and the sizes of one launch of it."""

    def __init__(self, device: OpenClDevice, arranged: Arrangement) -> None:
        launch, variant, sizes = arranged.launch, arranged.variant, arrange.shape_bytes(arranged)
        key, ops = f"{launch.program.digest}{tuple(variant)}", launch.program.ops
        exact = "div" in ops or ("sqrt" in ops and not launch.program.stages)
        self.compiled = device.compiled(key, partial(source.kernel_source, launch.program, variant), exact)
        self.items: tuple[int, ...] = (arranged.groups * variant.group, *[launch.pieces] * bool(variant.tile))
        self.group = (variant.group, 1)[: len(self.items)]
        self.offsets = list(launch.nest.offsets)
        slots = list(enumerate(launch.buffers))
        self.numbers = [(slot, buffer) for slot, buffer in slots if variant.modes[slot] == NUMBER]
        memory = [(slot, buffer) for slot, buffer in slots if buffer != NO_MEMORY and variant.modes[slot] != NUMBER]
        #: The kernel's argument, the slot and the call's tensor. Scratch memory comes last, at -1.
        self.memory = [(place, slot, buffer) for place, (slot, buffer) in enumerate(memory, 2)]
        self.pack = struct.Struct(f"{len(slots)}q").pack
        self.sizes, self.set_sizes = sizes, self.compiled.set_bytes
        if variant.large:
            self.sizes = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=sizes)
            self.set_sizes = self.compiled.set_buffer
        self.checks = "checked" in ops
        if self.checks:
            with device.lock:
                self.compiled.set_buffer(2 + len(memory), device.fault)


def bind(device: OpenClDevice, arrangements: Sequence[Arrangement], scratch_bytes: int) -> Kernel:
    launches = [Bound(device, arranged) for arranged in arrangements]
    allocate = device.allocator(scratch_bytes)
    events, enqueue = device.events, cl.enqueue_nd_range_kernel
    checks, scratch = any(launch.checks for launch in launches), contiguous((scratch_bytes,), U8, device.name)

    def kernel(*tensors: Any) -> None:
        if scratch_bytes:
            tensors = (*tensors, Stored(scratch, allocate()))
        with device.lock:
            try:
                if device.is_profiling and not events:
                    device.switch_queue(profiled=False)
                queue = device.queue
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
            except cl.Error as error:
                raise DeviceError(f"{device.facts.name}: {error}") from None
            if checks:
                device.may_have_faulted = True

    return kernel
