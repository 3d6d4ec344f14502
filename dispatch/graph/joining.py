"""Making one node of several: the first's op, with the others as its post-ops."""

from collections.abc import Sequence

from msgspec.structs import replace

from dispatch.core import dtypes
from dispatch.core.desc import TensorDesc
from dispatch.core.op import OPS
from dispatch.core.step import PREVIOUS, STORE, Step
from dispatch.graph.nodes import Buffer, Node, Ref
from dispatch.selection.adapter import copy_step

_ACTIVATIONS = ("relu", "gelu", "silu", "sigmoid", "tanh")


def has_channels(node: Node) -> bool:
    """Whether some operand runs along an axis that an attribute names."""
    return any([role.per_channel for step in node.steps for role in OPS[step.op].roles.values()])


def seen_as(node: Node, old: TensorDesc, view: Ref) -> Node | None:
    """An elementwise node, over the axes of `view`. `old` is the tensor of the node's shape that it is a view of."""
    if not view.offset and view.desc[:3] == old[:3]:
        return node
    refs: list[Ref] = []
    for ref in (*node.operands, node.result):
        is_number = not ref.desc.shape and ref is not node.result
        if ref.desc.blocking or (own := ref if is_number else view.through(old, ref.over(old.shape))) is None:
            return None
        refs.append(own)
    return None if has_channels(node) else node.with_refs(refs)


def _copy_of(index: int, like: TensorDesc) -> Step:
    return replace(copy_step(like.dtype), args=(("x", index),))


def _needs_rounding(step: Step, result: TensorDesc) -> bool:
    """A fused value is rounded as it would have been on its way through memory, so fusing changes no answer."""
    is_wider = dtypes.is_float(step.dtype) and step.accumulator != step.dtype and not OPS[step.op].rounds
    return is_wider or result.dtype != step.dtype


def _is_gate(node: Node, last: Node) -> bool:
    """An activation cannot overflow, and a last product does not magnify its error, so it need not be rounded."""
    step = node.steps[-1]
    is_alike = step.dtype == step.compute == node.result.desc.dtype == last.result.desc.dtype
    return step.op in _ACTIVATIONS and is_alike and [own.op for own in last.steps] == ["multiply"]


class _Joiner:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.operands: list[Ref] = []
        #: The step that has the value of each buffer, or of an operand.
        self.values: dict[Buffer | Ref, int] = {}
        self._shared: dict[Ref, int] = {}

    def operand(self, ref: Ref, shares: bool = False) -> int:
        """An op places its own operands along axes of its choice, so only elementwise steps share one."""
        if not shares or (index := self._shared.setdefault(ref, len(self.operands))) == len(self.operands):
            self.operands.append(ref)
            return len(self.operands) - 1
        return index

    def add(self, node: Node) -> None:
        if not self.steps and len(node.steps) == 1 and node.steps[0].family != "elementwise":
            # It has nothing to share and takes no earlier value, so it stays as it is.
            self.steps, self.operands = [*node.steps], [*node.operands]
            return
        for step in node.steps:
            args, writes, shares = [], [], step.family == "elementwise"
            for name, index in step.args:
                if index in step.writes:
                    writes.append(index := self.operand(node.operands[index]))
                elif index >= 0:
                    ref = node.operands[index]
                    place = self.values.get(ref.buffer, self.values.get(ref) if shares else None)
                    index = self.operand(ref, shares) if place is None else place - len(self.steps)
                args.append((name, index))
            self.steps.append(replace(step, args=tuple(args), writes=tuple(writes)))

    def keep(self, result: Ref, stores: bool) -> None:
        """Make the last step's value that of `result`."""
        last = self.steps[-1]
        if _needs_rounding(last, result.desc) or (stores and (len(self.steps) == 1 or last.writes)):
            self.steps.append(last := _copy_of(PREVIOUS, result.desc))
        if stores:
            index = self.operand(result)
            self.steps[-1] = replace(last, args=(*last.args, (STORE, index)), writes=(index,))
        self.values[result.buffer] = len(self.steps) - 1


def needed_outside(nodes: Sequence[Node]) -> set[Buffer]:
    """The results of these nodes that somebody else sees."""
    readers = {node.result.buffer: node.result.buffer.readers for node in nodes}
    for node in nodes:
        for ref in node.operands:
            if ref.buffer in readers:
                readers[ref.buffer] -= 1
    return {buffer for buffer, others in readers.items() if others > 0 or not buffer.is_private}


def joined(nodes: Sequence[Node]) -> Node:
    """All but the first are elementwise, and take each other's results just as those were written."""
    first, last = nodes[0], nodes[-1]
    if len(nodes) == 1:
        return first
    joiner, stored, shape = _Joiner(), needed_outside(nodes), last.result.desc.shape
    if first.is_elementwise and all([ref.desc.shape != shape for ref in first.operands]):
        # A post-op cannot enlarge the result, so the first step has to have its shape.
        taken = [ref for node in nodes if not has_channels(node) for ref in node.inputs if ref.desc.shape == shape]
        if lead := next((ref for ref in taken if all([ref.buffer is not node.result.buffer for node in nodes])), None):
            joiner.steps.append(_copy_of(joiner.operand(lead), lead.desc))
            joiner.values[lead] = 0
    asked = None if joiner.steps else first.asked_dtype
    for node in nodes:
        joiner.add(node)
        if node is nodes[-2] and _is_gate(node, last) and node.result.buffer not in stored:
            joiner.values[node.result.buffer] = len(joiner.steps) - 1
        elif node is not last:
            joiner.keep(node.result, node.result.buffer in stored)
    names = tuple([name for node in nodes for name in node.names])
    return Node(tuple(joiner.steps), joiner.operands, last.result, first.origin, names, asked)
