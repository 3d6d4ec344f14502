"""Which of a call's tensors share memory with one that it writes. A plan holds for one answer to that."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from dispatch.core.arrays import share_memory
from dispatch.core.desc import HOST
from dispatch.graph.nodes import Buffer

Pairs = tuple[tuple[int, int], ...]
_START = itemgetter(0, 1)


class Sharing:
    """`externals` are a graph's, with the written ones marked as mutable. The first `count` are its arguments."""

    def __init__(self, externals: Sequence[Buffer], count: int) -> None:
        self.is_written = [buffer.is_mutable for buffer in externals]
        self.extents = [
            (number, desc.device == HOST, desc.dtype.itemsize, *desc.extent)
            for number, desc in enumerate([buffer.desc for buffer in externals])
            if desc.size and not desc.constant
        ]
        values = [None] * count + [buffer.value for buffer in externals[count:]]
        self.of_captured = sorted(self._spans([own for own in self.extents if own[0] >= count], values), key=_START)
        self.extents = [own for own in self.extents if own[0] < count]
        self.on_device = [number for number, on_host, *_ in self.extents if not on_host]
        self.only_reads_host = not any([self.is_written[number] for number, on_host, *_ in self.extents if on_host])

    @staticmethod
    def _spans(extents: Sequence[tuple[Any, ...]], values: Sequence[Any]) -> list[tuple[Any, ...]]:
        """For each tensor: its memory, the first byte there and the end, its number, and on the host its array."""
        spans = []
        for number, on_host, size, low, high in extents:
            value = values[number]
            memory, start = (0, value.ctypes.data) if on_host else (value.data.address, value.offset * size)
            spans.append((memory, start + low * size, start + high * size, number, value if on_host else None))
        return spans

    def _are_apart(self, arguments: Sequence[Any]) -> bool:
        """The quick answer where only tensors on a device are written, and each has a buffer of its own."""
        on_device = self.on_device
        return self.only_reads_host and len({arguments[n].data.address for n in on_device}) == len(on_device)

    def pairs(self, arguments: Sequence[Any]) -> Pairs:
        """`arguments` are arrays on the host, and tensors on a device."""
        if not self.of_captured and self._are_apart(arguments):
            return ()
        found, is_written = [], self.is_written
        earlier: list[tuple[Any, ...]] = []
        current, reach = None, 0
        for span in sorted(self._spans(self.extents, arguments) + self.of_captured, key=_START):
            memory, start, end, number, array = span
            if memory != current or start >= reach:
                current, reach, earlier = memory, end, [span]
                continue
            for _, _, other_end, other, other_array in earlier:
                is_near = start < other_end and (is_written[number] or is_written[other])
                if is_near and (array is None or share_memory(array, other_array)):
                    found.append((min(number, other), max(number, other)))
            reach = max(reach, end)
            earlier.append(span)
        return tuple(sorted(found))


def join_groups(externals: Sequence[Buffer], pairs: Pairs) -> None:
    def group_of(buffer: Buffer) -> Buffer:
        while buffer.group is not buffer:
            buffer = buffer.group
        return buffer

    for first, second in pairs:
        group_of(externals[second]).group = group_of(externals[first])
        externals[first].is_mutable = externals[second].is_mutable = True
    for buffer in externals:
        buffer.group = group_of(buffer)
