"""Perf logs with timings that a test makes up, so that none depends on a clock."""

from contextlib import closing

import dispatch as dp
from dispatch.heuristics.model import perflog

SIZES = [round(20_000 * 1.2**n) for n in range(40)]
MIDDLE = "exp x=f32:500000"


def write_log(path, wake=1e-6, sizes=SIZES, impls=("numba:serial", "numba:parallel"), slowdown=1):
    """A machine on which an element takes a nanosecond, and waking a thread takes `wake`."""
    with closing(perflog.Writer(path)) as writer, dp.exclude("opencl"):
        for size in sizes:
            descriptor = dp.describe(f"exp x=f32:{size}")
            for candidate in (c for c in descriptor.candidates if c.impl in impls):
                seconds = 1e-9 * size if "serial" in candidate.impl else wake + 0.5e-9 * size
                writer.write(descriptor.record(candidate).opening(), slowdown * seconds)
    return path
