"""From what was planned to a schedule: each launch gets its built kernel and its sizes."""

import struct
from collections.abc import Sequence
from functools import lru_cache, partial

import pyopencl as cl

from dispatch.core.schedule import DeviceLaunch, Once, Schedule
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.lowered import Launches, Packing
from dispatch.impls.opencl.codegen import source
from dispatch.impls.opencl.planning import arrange
from dispatch.impls.opencl.planning.arrange import NUMBER, Arrangement, Gpu, Variant
from dispatch.impls.opencl.runtime.chaining import is_small_map
from dispatch.impls.opencl.runtime.device import OpenClDevice
from dispatch.impls.opencl.runtime.programs import Compiled

#: With more, only one group of 256 fits the 65,536 registers of a compute unit, and a product takes a fifth longer.
LARGE_TILE_REGISTERS = 128


class GroupTooLarge(Exception):
    """Its arguments are the work-items of a kernel's groups, and the most that the driver allows that kernel."""


def _compiled(device: OpenClDevice, program: Program, variant: Variant) -> Compiled:
    exact = source.divides_exactly(program)
    registers = LARGE_TILE_REGISTERS if variant.tile and variant.tile.item > 4 else 0
    return device.compiled((program.digest, variant), partial(source.kernel_source, program, variant), exact, registers)


def _runs(device: OpenClDevice, compiled: Compiled, arranged: Arrangement, sizes_bytes: int) -> bool:
    """Whether the kernel runs in its work-groups although the driver says that they are too large.

    NVIDIA's driver reports 256 for every kernel, and runs larger groups. So we try one group whose sizes, strides and
    offsets are all zero: it stores nothing, and reads only the start of each buffer.
    """
    program, variant, spare = arranged.launch.program, arranged.variant, device.allocator(256)()
    sizes = device.constant_buffer(bytes(sizes_bytes)) if variant.large else bytes(sizes_bytes)
    count = sum(slot.use != "index" and mode != NUMBER for slot, mode in zip(program.slots, variant.modes, strict=True))
    faults = [spare.buffer, bytes(4)] * ("checked" in program.ops)
    with device.lock:
        queue = device.queue  # First, as the backlog's launches may set the same kernel's arguments.
        try:
            for place, value in enumerate([sizes, bytes(8 * len(program.slots)), *[spare.buffer] * count, *faults]):
                compiled.kernel.set_arg(place, value)
            cl.enqueue_nd_range_kernel(queue, compiled.kernel, (variant.group,), (variant.group,)).wait()
        except cl.Error:
            return False
    return True


def _launch(device: OpenClDevice, arranged: Arrangement) -> DeviceLaunch:
    launch, variant, sizes = arranged.launch, arranged.variant, arrange.shape_bytes(arranged)
    compiled, owner = _compiled(device, launch.program, variant), None
    if variant.group > compiled.most_group:
        if not _runs(device, compiled, arranged, len(sizes)):
            raise GroupTooLarge(variant.group, compiled.most_group)
        compiled.most_group = variant.group
    if variant.large:
        owner = device.constant_buffer(sizes)
        sizes = struct.pack("P", owner.int_ptr)
    return DeviceLaunch(
        launch.buffers,
        device.name,
        compiled.kernel.int_ptr,
        sizes,
        launch.nest.offsets,
        (arranged.groups * variant.group, *[arranged.layers] * bool(arranged.layers)),
        variant.group,
        [slot for slot, _ in launch.program.stores],
        "checked" in launch.program.ops,
        "scatter" in launch.program.ops,
        owner,
        (launch.program, variant) if is_small_map(arranged) else None,
    )


@lru_cache(maxsize=1024)
def _packer(device: OpenClDevice, packing: Packing, target: Gpu) -> Schedule:
    launches = packing.alone()
    return schedule_of(device, launches, arrange.arrange_all(launches.launches, launches.descs, target), target)


def schedule_of(device: OpenClDevice, lowered: Launches, arrangements: Sequence[Arrangement], target: Gpu) -> Schedule:
    steps = [_launch(device, arranged) for arranged in arrangements]
    once = [Once((given, made), _packer(device, packing, target), packing) for given, made, packing in lowered.packings]
    return Schedule(lowered.descs, lowered.arguments, steps, once, device_scratch_bytes=lowered.scratch_bytes)
