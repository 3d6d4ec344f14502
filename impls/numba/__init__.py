"""The CPU back end. Pricing a problem loads neither numba nor LLVM."""

from dispatch.core.implementation import Implementation
from dispatch.impls.numba.matrix import Tiled
from dispatch.impls.numba.streaming import Streaming
from dispatch.impls.numba.winograd import Winograd2, Winograd4


def implementations(usable: int) -> list[Implementation]:
    """For `usable` threads. A count of 0 stands for all of them."""
    counts = [1, *(1 << power for power in range(1, usable.bit_length()) if 1 << power < usable), 0]
    return [kind(count, usable) for kind in (Streaming, Tiled, Winograd2, Winograd4) for count in counts]
