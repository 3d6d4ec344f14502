"""Building a graph anew, node by node, while folding constants and dropping repeated work."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from dispatch.core.desc import reshaped_strides
from dispatch.core.op import FUNCTIONS, OPS
from dispatch.graph.folding import Folder, can_fold
from dispatch.graph.nodes import Buffer, Graph, Node, Ref, any_mutable, buffer_of, can_move, moved, views_of, with_homes
from dispatch.graph.traced import Traced
from dispatch.graph.tracer import Tracer
from dispatch.selection.adapter import copy_step

#: Gives whether it has added nodes in place of that one.
Rule = Callable[["Editor", Node], bool]


def _as_copy(node: Node) -> Node:
    """An op that only moves all elements, as `astype` of a view, which can be fused."""
    step, x, result = node.steps[0], node.operands[0], node.result
    if step.op == "transpose" and not x.desc.blocking:
        shape, strides = (tuple([own[axis] for axis in step.attr("axes")]) for own in (x.desc.shape, x.desc.strides))
        x = Ref(x.buffer, x.desc.viewed(shape, strides), x.offset)
    elif step.op == "reshape" and not (x.desc.blocking or result.desc.blocking):
        if (own := reshaped_strides(result.desc.shape, result.desc.strides, x.desc.shape)) is None:
            return node
        result = Ref(result.buffer, result.desc.viewed(x.desc.shape, own), result.offset)
    elif step.op in ("broadcast_to", "full") and not x.desc.blocking:
        x = x.over(result.desc.shape) if x.desc.shape else x
    elif step.op != "reorder":
        return node
    return replace(node, steps=(copy_step(step.dtype),), operands=[x], result=result, asked_dtype=None)


class Editor(Tracer):
    """Rules add their nodes by calling ops, which it records."""

    def __init__(self, graph: Graph, folder: Folder, rules: Mapping[str, Sequence[Rule]]) -> None:
        super().__init__()
        self.folder, self.rules, self.views = folder, rules, views_of(graph.nodes)
        self.number_of = folder.number_of
        #: Where the values of the buffers that are gone lie.
        self.homes: dict[Buffer, Ref] = {}
        self.epoch = 0
        #: The buffers that the nodes so far read.
        self.read: set[Buffer] = set()
        self.dropped: set[Node] = set()
        self.ops: set[str] = set()
        self._known: dict[Hashable, Node] = {}
        #: While a rule calls an op: the node that it replaces, and whether this call gives that node's result.
        self._replaced: Node | None = None
        self._is_last = False

    def move(self, old: Buffer, new: Ref) -> bool:
        """Let the readers of `old` read `new`, if all their views can."""
        if not can_move(old, new, self.views) or (new.desc.blocking != old.desc.blocking):
            return False
        self.homes[old] = new
        new.buffer.readers += old.readers
        own = self.views.setdefault(new.buffer, set())
        own.update([new, *[moved(ref, self.homes) for ref in self.views.get(old, ())]])
        return True

    def _target(self, target: Any, where: str, in_part: bool = False) -> Traced:
        """A rule only stores a value that a dropped node would have."""
        return target

    def _is_needless(self, node: Node) -> bool:
        """Whether it is a copy or a repetition, whose readers can take the earlier value."""
        result, operands = node.result, node.operands
        if not result.buffer.is_private or (len(node.steps) > 1 and node.written) or node.steps[0].writes:
            return False
        if node.op == "astype" and node.is_plain and result.desc is result.buffer.desc:
            (x,) = operands
            is_copy = x.desc[:3] == result.desc[:3] and not (x.buffer.is_mutable or x.desc.scalar)
            if is_copy and self.move(result.buffer, x):
                x.buffer.readers -= 1
                return True
        epoch = self.epoch if self.epoch and any_mutable(operands) else 0
        key = node.steps, tuple(operands), result.desc, result.buffer.desc, id(node.origin), epoch
        earlier = self._known.setdefault(key, node)
        if earlier is node or earlier in self.dropped or not self.move(result.buffer, earlier.result.buffer.whole):
            return False
        for ref in operands:
            ref.buffer.readers -= 1
        return True

    def add(self, node: Node) -> None:
        if (old := self._replaced) is not None:
            self._replaced, last = None, old if self._is_last else node
            node = replace(node, origin=old.origin, names=last.names, result=last.result)
        if self.homes:
            node = with_homes(node, self.homes)
        if node.steps[0].family == "movement" and node.is_plain:
            node = _as_copy(node)
        if can_fold(node) and self.move(node.result.buffer, self.folder.folded(node)):
            return
        node.epoch = self.epoch
        for rule in self.rules.get(node.op, ()):
            if node.is_plain and rule(self, node):
                return
        if not self._is_needless(node):
            self.append(node)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.ops.add(node.op)
        self.read.update(map(buffer_of, node.operands))
        for ref in node.outputs:
            ref.buffer.writer = node
            self.epoch += ref.buffer.is_mutable

    def call(self, like: Node, op: str, *args: Any, **options: Any) -> Ref:
        """Add a call of an op, made as `like` was. Views stand for its tensors, in lists too."""

        def given(value: Any) -> Any:
            return self.traced(value) if type(value) is Ref else [*map(given, value)] if type(value) is list else value

        is_last = options.pop("is_last", False)
        outer, self._replaced, self._is_last = (self._replaced, self._is_last), like, is_last
        function = OPS[op].by_keywords if op in OPS and not args else None
        with self.recording(like.origin.scope):
            made = (function or FUNCTIONS[op])(*map(given, args), **{key: given(own) for key, own in options.items()})
        self._replaced, self._is_last = outer
        made.data.buffer.readers += 1
        return moved(made.ref, self.homes)

    def replace(self, node: Node, names: Sequence[str], op: str, *args: Any, **options: Any) -> bool:
        """Add a call that gives the node's result. It stands for the ops `names`."""
        self.call(replace(node, names=tuple(names)), op, *args, **options, is_last=True)
        return True

    def source(self, ref: Ref, *ops: str) -> Node | None:
        """The node that made just this tensor, if it has one of these ops and its operands still have their values."""
        node = ref.buffer.writer
        if node is None or node.op not in ops or ref.buffer.is_mutable or not node.is_plain:
            return None
        is_stale = node.epoch != self.epoch and any_mutable(node.operands)
        return (
            node
            if ref.is_same(node.result) and not is_stale and node.result.desc.dtype == node.steps[0].dtype
            else None
        )

    def only_source(self, ref: Ref, like: Node, *ops: str) -> Node | None:
        """The same, if nothing else needs the tensor, and its node may become one with `like`."""
        node = self.source(ref, *ops) if ref.buffer.readers == 1 and ref.buffer.is_private else None
        is_alike = node and node.origin.agrees(like.origin) and node.steps[0].compute == like.steps[0].compute
        return node if is_alike and ref.desc.dtype == like.steps[0].dtype else None
