"""Queueing a problem's kernels, with as little work on the host as a call allows."""

import struct
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from dispatch.core.errors import DeviceError
from dispatch.core.implementation import Kernel
from dispatch.impls.lowering.views import NO_MEMORY
from dispatch.impls.opencl import arrange, source
from dispatch.impls.opencl.arrange import NUMBER, Arrangement
from dispatch.impls.opencl.runtime import OpenClDevice


class Bound:
    """One kernel object with its sizes set. A call sets only the buffers and offsets that differ from the last."""

    def __init__(self, device: OpenClDevice, arranged: Arrangement) -> None:
        launch, variant, sizes = arranged.launch, arranged.variant, arrange.shape_bytes(arranged)
        key, ops = f"{launch.program.digest}{tuple(variant)}", launch.program.ops
        text = partial(source.kernel_source, launch.program, variant)
        self.kernel = device.kernel(key, text, "div" in ops or ("sqrt" in ops and not launch.program.stages))
        self.items: tuple[int, ...] = (arranged.groups * variant.group, *[launch.pieces] * bool(variant.tile))
        self.group = (variant.group, 1)[: len(self.items)]
        self.offsets = list(launch.nest.offsets)
        slots = list(enumerate(launch.buffers))
        self.numbers = [(slot, buffer) for slot, buffer in slots if variant.modes[slot] == NUMBER]
        memory = [(slot, buffer) for slot, buffer in slots if buffer != NO_MEMORY and variant.modes[slot] != NUMBER]
        #: The kernel's argument, the slot and the call's tensor. Scratch memory comes last, at -1.
        self.memory = [(place, slot, buffer) for place, (slot, buffer) in enumerate(memory, 2)]
        self.serials = [-1] * len(slots)
        self.words: list[int] = []
        self.pack = struct.Struct(f"{len(slots)}q").pack
        self.sizes: Any = sizes
        if variant.large:
            self.sizes = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=sizes)
        self.kernel.set_arg(0, self.sizes)
        self.checks = "checked" in ops
        if self.checks:
            self.kernel.set_arg(2 + len(memory), device.fault)


class _Scratch:
    __slots__ = ("data",)
    offset = 0

    def __init__(self, data: Any) -> None:
        self.data = data


def bind(device: OpenClDevice, arrangements: Sequence[Arrangement], scratch_bytes: int) -> Kernel:
    launches = [Bound(device, arranged) for arranged in arrangements]
    queue, events, enqueue = device.queue, device.events, cl.enqueue_nd_range_kernel
    checks = any(launch.checks for launch in launches)

    def kernel(*tensors: Any) -> None:
        if device.forked:
            device.queue  # noqa: B018 (raises)
        if scratch_bytes:
            tensors = (*tensors, _Scratch(device.allocate(scratch_bytes)))
        with device.lock:
            try:
                for launch in launches:
                    words, serials, set_arg = launch.offsets.copy(), launch.serials, launch.kernel.set_arg
                    for place, slot, index in launch.memory:
                        tensor = tensors[index]
                        words[slot] += tensor.offset
                        if serials[slot] != tensor.data.serial:
                            set_arg(place, tensor.data.buffer)
                            serials[slot] = tensor.data.serial
                    for slot, index in launch.numbers:
                        words[slot] = int.from_bytes(tensors[index].tobytes(), "little", signed=True)
                    if words != launch.words:
                        set_arg(1, launch.pack(*words))
                        launch.words = words
                    event = enqueue(queue, launch.kernel, launch.items, launch.group)
                    if events:
                        events.get(threading.get_ident(), []).append(event)
            except cl.Error as error:
                raise DeviceError(f"{device.facts.name}: {error}") from None
            if checks:
                device.may_have_faulted = True

    return kernel
