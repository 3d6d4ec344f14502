"""Perf logs with timings that a test makes up, so that none depends on a clock."""

from contextlib import closing

import dispatch as dp
from dispatch.heuristics.model import perflog

SIZES = [round(20_000 * 1.2**n) for n in range(40)]
MIDDLE = "exp x=f32:500000"
#: The seconds for an element. The reference is timed too, or its price would be that of a shipped machine.
RATES = {"numba:serial": 1e-9, "numba:parallel": 0.5e-9, "reference:numpy": 5e-9}


def write_log(path, wake=1e-6, sizes=SIZES, impls=RATES, slowdown=1):
    """A machine with those rates, on which waking a thread takes `wake`."""
    with closing(perflog.Writer(path)) as writer, dp.exclude("opencl"):
        for size in sizes:
            descriptor = dp.describe(f"exp x=f32:{size}")
            for candidate in (c for c in descriptor.candidates if c.impl in impls):
                seconds = RATES[candidate.impl] * size + wake * ("parallel" in candidate.impl)
                writer.write(descriptor.record(candidate).opening(), slowdown * seconds)
    return path
