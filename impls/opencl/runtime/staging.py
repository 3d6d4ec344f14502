"""Large transfers, in pieces through pinned memory, so that the host copies one piece while the bus moves another."""

from typing import Any

import numpy as np
import pyopencl as cl

from dispatch.core.device import STAGED_BYTES, Copy

#: Pinned buffers in turn: one for the host, one on the bus, and one that waits.
STAGES = 3
#: A transfer has about 16 pieces, of at least `STAGED_BYTES` and at most this.
MOST_STAGED_BYTES = 16 << 20


class Staging:
    """One device's pinned memory. Its lock is held for each transfer, and `data` is bytes.

    A transfer always waits for the queue, also after Ctrl-C, as the next one uses the same pinned memory.
    """

    def __init__(self, context: Any, queue: Any) -> None:
        flags, access = cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.READ_WRITE, cl.map_flags.READ | cl.map_flags.WRITE
        buffers = [cl.Buffer(context, flags, MOST_STAGED_BYTES) for _ in range(STAGES)]
        self._pinned = [cl.enqueue_map_buffer(queue, own, access, 0, MOST_STAGED_BYTES, np.uint8)[0] for own in buffers]

    def _pieces(self, data: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The offset of each piece, the piece, and the pinned memory that it passes through."""
        size = min(max(data.size // 16 // STAGED_BYTES, 1) * STAGED_BYTES, MOST_STAGED_BYTES)
        pieces = [(offset, data[offset : offset + size]) for offset in range(0, data.size, size)]
        return [(offset, piece, self._pinned[n % STAGES][: piece.size]) for n, (offset, piece) in enumerate(pieces)]

    def write(self, queue: Any, buffer: Any, start: int, data: np.ndarray, copy: Copy) -> None:
        events: list[Any] = []
        try:
            for offset, piece, pinned in self._pieces(data):
                if len(events) >= STAGES:
                    events[-STAGES].wait()
                copy(piece, pinned)
                events.append(cl.enqueue_copy(queue, buffer, pinned, dst_offset=start + offset, is_blocking=False))
                queue.flush()
        finally:
            queue.finish()

    def read(self, queue: Any, buffer: Any, start: int, data: np.ndarray, copy: Copy) -> None:
        pieces = self._pieces(data)
        events: list[Any] = []
        try:
            for n, (_, piece, pinned) in enumerate(pieces):
                for offset, _, ahead in pieces[len(events) : n + STAGES]:
                    events.append(cl.enqueue_copy(queue, ahead, buffer, src_offset=start + offset, is_blocking=False))
                queue.flush()
                events[n].wait()
                copy(pinned, piece)
        finally:
            queue.finish()
