"""The CPU as a back end."""

from collections.abc import Sequence

from dispatch.core import locks
from dispatch.core.backend import Backend
from dispatch.core.desc import contiguous
from dispatch.core.dtypes import U8
from dispatch.core.implementation import BaseImplementation
from dispatch.core.schedule import Schedule
from dispatch.impls.lowering import elementwise
from dispatch.impls.lowering.lowered import Launches
from dispatch.impls.numba import internals, scheduling
from dispatch.impls.numba.implementations import Streaming, Tiled, Winograd2, Winograd4
from dispatch.impls.numba.runtime import binding

locks.compiler_locks.append(internals.compiler_lock)
locks.innermost_locks.append(internals.llvm_lock)


class NumbaBackend(Backend):
    name = "numba"
    bind = staticmethod(binding.bind)

    def on_host(self, threads: int) -> Sequence[BaseImplementation]:
        counts = [1, *(1 << power for power in range(1, threads.bit_length()) if 1 << power < threads), 0]
        return [kind(count, threads) for kind in (Streaming, Tiled, Winograd2, Winograd4) for count in counts]

    def copy(self, nbytes: int, threads: int) -> Schedule:
        """Copies the bytes of one array to another, past the caches."""
        launches = Launches([contiguous((nbytes,), U8)] * 2)
        elementwise.copy(launches, (nbytes,), launches.operand(0), U8, launches.operand(1), U8)
        return scheduling.schedule_of(launches, threads, streams=True)
