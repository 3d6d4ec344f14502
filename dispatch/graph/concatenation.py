"""Concatenating in place: each part is written where it belongs in the whole, by the kernel that makes it."""

from collections.abc import Iterator, Sequence

from dispatch.core.desc import dense_strides
from dispatch.core.op import OPS
from dispatch.graph.fusing import Region
from dispatch.graph.nodes import Buffer, Node, Ref, can_move, moved, views_of
from dispatch.selection.adapter import copy_step

#: A part whose pieces are shorter shares its cache lines with the other parts, and is better copied with them.
LEAST_RUN_BYTES = 32


def _places(node: Node) -> Iterator[Ref]:
    """Where each operand goes."""
    whole, axis, start = node.result, node.steps[0].attr("axis"), 0
    strides = whole.desc.strides
    for ref in node.operands:
        shape = ref.desc.shape
        if axis is None:
            own, length = dense_strides(shape, range(len(shape)), strides[0]), ref.desc.size
        elif len(shape) < len(strides):
            own, length = strides[:axis] + strides[axis + 1 :], 1
        else:
            own, length = strides, shape[axis]
        yield Ref(whole.buffer, whole.desc.viewed(shape, own), whole.offset + start * strides[axis or 0])
        start += length


def _is_joining(region: Region) -> bool:
    node, step = region.nodes[0], region.nodes[0].steps[0]
    if len(region.nodes) > 1 or step.family != "movement" or not OPS[step.op].takes_list or not node.is_plain:
        return False
    is_plain = not any([ref.desc.blocking for ref in (*node.operands, node.result)])
    return is_plain and not node.result.buffer.is_mutable and node.result.desc.dtype == step.dtype


def _home(ref: Ref, place: Ref) -> Ref | None:
    """Where the whole buffer of a part would lie."""
    buffer, desc = ref.buffer, place.desc
    if not (buffer.is_private and ref.covers and desc.size and ref.desc.dtype == desc.dtype):
        return None
    run = 1
    for axis in reversed(desc.order):
        run *= desc.shape[axis] if desc.strides[axis] == run else 1
    is_long = run == desc.size or run * desc.dtype.itemsize >= LEAST_RUN_BYTES
    return buffer.whole.through(ref.desc, place) if is_long else None


def in_place(regions: Sequence[Region]) -> tuple[list[Region], dict[Buffer, Ref]]:
    """The regions that are left, and the new home of each part."""
    homes: dict[Buffer, Ref] = {}
    if not (joining := [*filter(_is_joining, regions)]):
        return [*regions], homes
    views = views_of([node for region in regions for way in region.ways() for node in way])
    copies: dict[Region, list[Region]] = {}
    # The outermost first, so that a part of a part goes straight to its final place.
    for region in reversed(joining):
        node, left = region.nodes[0], []
        node = node.with_refs([*node.operands, moved(node.result, homes)])
        for ref, place in zip(node.operands, _places(node), strict=True):
            home = None if ref.buffer in homes else _home(ref, place)
            if home and can_move(ref.buffer, home, views):
                homes[ref.buffer] = home
            elif ref.desc.size:
                left.append(Node((copy_step(place.desc.dtype),), [ref], place, node.origin, node.names))
        if len(left) < sum([ref.desc.size > 0 for ref in node.operands]):
            copies[region] = [Region(copy, region.position) for copy in left]
    return [own for region in regions for own in copies.get(region, [region])], homes
