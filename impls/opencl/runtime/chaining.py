"""Making one launch of small maps that follow each other, such as the rotations and cache writes of a decoding step.

On a GPU each of them would take microseconds to start, and a fraction of that to run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from dispatch.core.schedule import DeviceLaunch
from dispatch.impls.opencl.codegen.chain import chain_source
from dispatch.impls.opencl.codegen.source import divides_exactly
from dispatch.impls.opencl.planning.arrange import Arrangement, other_argument_bytes
from dispatch.impls.opencl.runtime.programs import Compiled

#: The one work-group does a map's groups in turn. Each waits about a microsecond for memory, and a launch takes four.
MOST_GROUPS = 2
#: Each sequence of maps is a kernel to build, and that takes about as long as all of theirs.
MOST_MAPS = 6
#: The runner has room for the slots that arguments of this size can hold.
MOST_ARGUMENT_BYTES = 2048


def is_small_map(arranged: Arrangement) -> bool:
    variant = arranged.variant
    return variant.skeleton == "map" and not variant.large and arranged.groups <= MOST_GROUPS


def _fit_together(launches: Sequence[DeviceLaunch], argument_bytes: int) -> bool:
    if len(launches) > MOST_MAPS or any([own.small_map is None or own.group != launches[0].group for own in launches]):
        return False
    needed = sum([len(own.sizes) for own in launches]) + other_argument_bytes(sum([len(o.buffers) for o in launches]))
    return needed <= min(argument_bytes, MOST_ARGUMENT_BYTES)


def _chains(launches: Sequence[DeviceLaunch], argument_bytes: int) -> Iterator[list[DeviceLaunch]]:
    chain: list[DeviceLaunch] = []
    for launch in launches:
        if chain and not _fit_together([*chain, launch], argument_bytes):
            yield chain
            chain = []
        chain.append(launch)
    yield chain


def _joined(chain: Sequence[DeviceLaunch], compiled: Callable[..., Compiled]) -> Sequence[DeviceLaunch]:
    maps, first = [launch.small_map for launch in chain], chain[0]
    key = tuple([(program.digest, variant) for program, variant in maps])
    built = compiled(key, partial(chain_source, maps), any([divides_exactly(program) for program, _ in maps]))
    if built.most_group < first.group:
        return chain
    buffers, stores = list[int](), list[int]()
    for launch in chain:
        stores += [len(buffers) + slot for slot in launch.stores]
        buffers += launch.buffers
    joined = replace(
        first,
        buffers=buffers,
        kernel=built.kernel.int_ptr,
        sizes=b"".join([launch.sizes for launch in chain]),
        offsets=[offset for launch in chain for offset in launch.offsets],
        items=(first.group,),
        stores=stores,
        checks=any([launch.checks for launch in chain]),
        updates=any([launch.updates for launch in chain]),
        small_map=None,
    )
    return [joined]


def chained(
    launches: Sequence[DeviceLaunch], compiled: Callable[..., Compiled], argument_bytes: int
) -> list[DeviceLaunch]:
    """`compiled` builds a kernel on their device, whose kernels take arguments of so many bytes."""
    chains = _chains(launches, argument_bytes)
    return [launch for chain in chains for launch in (_joined(chain, compiled) if len(chain) > 1 else chain)]
