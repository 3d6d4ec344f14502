"""Gathering nodes into regions that could each be one kernel. Prices decide later whether they are.

A region runs where its last node stood. It is open, and can take in later elementwise nodes, until another node reads
one of its values or overwrites one of its operands.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from dispatch.core.op import OPS, ranges_of
from dispatch.core.rules import DATA
from dispatch.eager.requests import MAX_STEPS
from dispatch.graph.joining import has_channels, joined, needed_outside, seen_as
from dispatch.graph.nodes import TEMPORARY, Buffer, Node, Ref, any_mutable, desc_of

#: A device's kernel takes about 56 tensors and numbers.
MOST_OPERANDS = 48
#: The families of ops that read each element of an operand in order, and so can compute it as they do.
_LOADING = ("reduction", "norm", "softmax", "scan", "pool", "rope", "matmul")


class Region:
    def __init__(self, node: Node, position: int) -> None:
        #: In the first one's space. All but that are elementwise.
        self.nodes = [node]
        self.is_elementwise, self.position, self.is_open = node.is_elementwise, position, _can_grow(node)
        #: Elementwise regions of another size that it could compute anew for each of its elements: the nodes of each
        #: as they are, and in this region's space.
        self.feeders: list[tuple[Sequence[Node], Sequence[Node]]] = []
        #: An operand of the first node, and the nodes that could compute it as that is loaded.
        self.prologue: tuple[int, Sequence[Node]] | None = None
        #: A bound of the steps of its problem, and the tensors of that.
        self.steps, self.refs = _steps(node), {*node.operands}

    def written(self, buffer: Buffer) -> Ref | None:
        for node in reversed(self.nodes):
            if node.result.buffer is buffer:
                return node.result
        return None

    def has_room(self, other: "Region") -> bool:
        if self.steps + other.steps >= MAX_STEPS:
            return False
        nodes = [*self.nodes, *other.nodes]
        if len(self.refs) + len(other.refs) + len(nodes) < MOST_OPERANDS:
            return True
        made = {node.result.buffer for node in nodes}
        loaded = [ref for ref in self.refs | other.refs if ref.buffer not in made]
        return len(loaded) + len(needed_outside(nodes)) < MOST_OPERANDS

    def take(self, other: "Region", nodes: Sequence[Node]) -> None:
        """`nodes` are the other's, in this one's space."""
        self.nodes += nodes
        self.feeders += other.feeders
        self.steps += other.steps
        self.refs |= other.refs
        self.position, self.is_open, other.nodes = other.position, other.is_open, []

    @property
    def all_nodes(self) -> list[Node]:
        before = [*self.prologue[1]] if self.prologue else []
        for own, _ in self.feeders:
            before += own
        return before + self.nodes

    def ways(self) -> Iterator[list[Node]]:
        """The ways to run it, the most fused first. The last is each node by itself."""
        if len(everything := self.all_nodes) == 1:
            yield everything
            return
        if len(everything) == len(self.nodes) == 2:
            yield from ([joined(everything)], everything)
            return
        head = [] if self.is_elementwise else self.nodes[:1]
        tail, before = self.nodes[len(head) :], joined(self.prologue[1]) if self.prologue else None
        fed = [node for _, inlined in self.feeders for node in inlined]
        for earlier, inner in [([], fed), ([joined(own) for own, _ in self.feeders], [])][: 1 + bool(fed)]:
            parts = [[joined([*head, *inner, *tail])]]
            if head and tail:
                parts.append([*head, joined([*inner, *tail])])
            for first, *rest in parts:
                if self.prologue and before:
                    yield [*earlier, replace(first, prologue=(self.prologue[0], before)), *rest]
                if len(way := [*earlier, *filter(None, [before]), first, *rest]) < len(everything):
                    yield way
        yield everything


def _steps(node: Node) -> int:
    """Rounding or storing its result may take one more."""
    is_rounded = node.result.desc.dtype != node.steps[-1].accumulator
    return len(node.steps) + (is_rounded or len(node.steps) > 1 or node.result.buffer.readers != 1)


def _has_views(node: Node) -> bool:
    return len(node.steps) > 1 and any([own.viewed is not None for own in node.steps])


def _can_grow(node: Node) -> bool:
    step, result = node.steps[0], node.result
    # The parts of a concatenation are better written in place.
    if OPS[step.op].takes_list and step.family == "movement" and any([ref.buffer.is_private for ref in node.operands]):
        return False
    is_effect = any_mutable(node.outputs)
    is_usual = not (is_effect or node.further or node.updates or _has_views(node))
    return is_usual and node.origin.is_free and 0 not in result.desc.shape


def _is_checked(node: Node) -> bool:
    """Whether a kernel of its own has to look at some operand's values first."""
    descs = [*map(desc_of, node.operands)]
    return any([n < 0 or not descs[n].scalar for step in node.steps for n, _ in ranges_of(step, descs)])


class _Fuser:
    def __init__(self, has_writes: bool) -> None:
        self.has_writes = has_writes
        self.regions: list[Region] = []
        self.region_of: dict[Buffer, Region] = {}
        #: For each group of mutable buffers, the nodes that have read it since it was last written.
        self.reading: dict[Buffer, list[Node]] = {}
        self.last_kernel = -1
        #: The nodes that may raise, since the last write that a caller can see.
        self.checking: list[Node] = []

    def open_region(self, ref: Ref, node: Node) -> Region | None:
        region = self.region_of.get(ref.buffer)
        if region is None or not region.is_open or not region.nodes[0].origin.agrees(node.origin):
            return None
        return region if region.written(ref.buffer) else None

    def absorb(self, region: Region, other: Region) -> None:
        for node in other.all_nodes:
            for ref in node.outputs:
                self.region_of[ref.buffer] = region

    def is_only_for(self, region: Region, ref: Ref) -> bool:
        """Whether all that comes of the region is this one operand."""
        buffer, nodes = ref.buffer, region.nodes
        if not buffer.is_private or buffer.readers > 1 or region.prologue or region.feeders:
            return False
        is_alone = nodes[-1].result.buffer is buffer and needed_outside(nodes) == {buffer}
        return is_alone and not any([node.written or _is_checked(node) for node in nodes])

    def may_wait(self, region: Region) -> bool:
        """To run a kernel after later ones keeps its operands for longer, so they must not be much larger."""
        first = region.nodes[0]
        if region.is_elementwise or region.position >= self.last_kernel:
            return True
        held = sum([ref.buffer.desc.nbytes for ref in first.operands if ref.buffer.kind == TEMPORARY])
        return held <= 2 * first.result.desc.nbytes

    def follows(self, region: Region, nodes: Sequence[Node]) -> bool:
        """Whether the nodes take each value of the region just where that is computed."""
        for node in nodes:
            for ref in node.inputs:
                if self.region_of.get(ref.buffer) is region and not (
                    (written := region.written(ref.buffer)) and ref.is_same(written)
                ):
                    return False
        return nodes[-1].result.desc.shape == region.nodes[-1].result.desc.shape

    def join(self, region: Region, own: Region, ref: Ref) -> bool:
        """Add the elementwise region `own`, which reads `ref`, to the region that writes that."""
        written, shape = region.written(ref.buffer), own.nodes[-1].result.desc.shape
        assert written is not None
        if ref.desc.shape != shape and not ref.desc.blocking:
            ref = ref.over(shape)
        if ref.desc.shape != shape or not (ref.covers and written.covers and region.has_room(own)):
            return False
        nodes = [seen_as(node, ref.desc, written) for node in own.nodes]
        moved = [*filter(None, nodes)]
        if len(moved) < len(nodes) or not self.follows(region, moved) or (own.feeders and moved != own.nodes):
            return False
        self.absorb(region, own)
        region.take(own, moved)
        return True

    def pull(self, region: Region, other: Region, place: int) -> bool:
        """Take in the elementwise region `other`, which makes that operand of the last node."""
        last = region.nodes[-1]
        ref, shape = last.operands[place], last.result.desc.shape
        written = other.written(ref.buffer)
        assert written is not None
        is_small = ref.desc.shape != shape
        if not written.covers or not region.has_room(other) or (is_small and (has_channels(last) or ref.desc.blocking)):
            return False
        view = ref.over(shape)
        nodes = [seen_as(node, written.desc, view) for node in other.nodes]
        moved = [*filter(None, nodes)]
        if len(moved) < len(nodes):
            return False
        if view.covers and not (other.feeders and moved != other.nodes):
            kept, other.nodes = other.nodes, moved
            if not self.follows(other, [last]):
                other.nodes = kept
                return False
            region.nodes[-1:-1] = moved
            region.feeders += other.feeders
        elif self.is_only_for(other, ref):
            region.feeders.append((other.nodes, moved))
        else:
            return False
        self.absorb(region, other)
        region.steps += other.steps
        region.refs |= other.refs
        other.nodes = []
        return True

    def add_elementwise(self, region: Region) -> Region:
        (node,) = region.nodes
        sources = [(own, ref) for ref in node.inputs if (own := self.open_region(ref, node))]
        # A kernel of another kind has to come first in its region, so only one can: the latest.
        for own, ref in sorted(sources, key=lambda source: (source[0].is_elementwise, -source[0].position)):
            if self.may_wait(own) and self.join(own, region, ref):
                region = own
                break
        for place in range(len(node.operands) if len(sources) > (len(region.nodes) > 1) else 0):
            other = self.open_region(region.nodes[-1].operands[place], node)
            if other and other is not region and other.is_elementwise:
                self.pull(region, other, place)
        return region

    def add_prologue(self, region: Region) -> None:
        (node,) = region.nodes
        step = node.steps[0]
        if step.family not in _LOADING or node.further or 0 in node.result.desc.shape or _has_views(node):
            return
        options = []
        for name, index in step.args:
            ref = node.operands[index]
            if ref.buffer.readers > 1 or not (other := self.open_region(ref, node)):
                continue
            # A product of few rows folds the very rows that a norm before it does.
            suits = other.is_elementwise or (step.family, other.nodes[0].steps[0].family) == ("matmul", "norm")
            is_data = suits and OPS[step.op].role(name) is DATA and "[" not in name
            if is_data and ref.covers and ref.desc.shape and self.is_only_for(other, ref):
                options.append((index, other))
        if options:
            index, other = max(options, key=lambda option: node.operands[option[0]].desc.size)
            self.absorb(region, other)
            region.prologue, other.nodes = (index, other.nodes), []
            region.refs |= other.refs

    def add(self, node: Node, position: int) -> None:
        self.regions.append(region := Region(node, position))
        if not region.is_elementwise:
            self.add_prologue(region)
            self.last_kernel = position
        elif node.origin.is_free:
            region = self.add_elementwise(region)
        for ref in node.inputs:
            if (other := self.region_of.get(ref.buffer)) and other is not region:
                other.is_open = False
            if ref.buffer.is_mutable:
                self.reading.setdefault(ref.buffer.group, []).append(node)
        for ref in node.outputs:
            self.region_of[ref.buffer] = region
            for reader in self.reading.pop(ref.buffer.group, ()):
                self.region_of[reader.result.buffer].is_open = False
            while ref.buffer.is_external and self.checking:
                self.region_of[self.checking.pop().result.buffer].is_open = False
        if self.has_writes and _is_checked(node):
            self.checking.append(node)


def _are_siblings(first: Region, second: Region) -> bool:
    """Whether two elementwise regions in a row read the same tensor, and could as well be one pass."""
    ends = first.nodes[-1], second.nodes[-1]
    if not (
        first.is_elementwise and second.is_elementwise and _can_grow(ends[0]) and ends[0].origin.agrees(ends[1].origin)
    ):
        return False
    made, shape = {ref.buffer for node in first.all_nodes for ref in node.outputs}, ends[0].result.desc.shape
    if shape != ends[1].result.desc.shape or any(
        [ref.buffer in made for node in second.all_nodes for ref in node.inputs]
    ):
        return False
    return any([ref.desc.shape == shape for ref in first.refs & second.refs]) and first.has_room(second)


def regions_of(nodes: Sequence[Node]) -> list[Region]:
    """In the order in which they run."""
    fuser = _Fuser(any([ref.buffer.is_external for node in nodes for ref in node.outputs]))
    for position, node in enumerate(nodes):
        fuser.add(node, position)
    regions: list[Region] = []
    for region in sorted([own for own in fuser.regions if own.nodes], key=lambda own: own.position):
        if regions and _are_siblings(regions[-1], region):
            regions[-1].take(region, region.nodes)
        else:
            regions.append(region)
    return regions
