"""Timing the candidates of a problem through the public call."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from dispatch.core.desc import HOST
from dispatch.core.errors import Unimplemented
from dispatch.eager.primitive import Descriptor
from dispatch.eager.text import Call
from dispatch.selection.candidates import Candidate
from dispatch.tensor.devices import synchronize
from dispatch.testing import filling

#: A burst of calls lasts at least this long, which is far above the clock's cost and a thread's waking.
BURST_SECONDS = 0.002
ROUNDS = 5
#: A candidate that takes this many times the best one's time is timed only once.
HOPELESS = 4
Timed = Callable[[], Any]


def burst(calls: Timed | Sequence[Timed], count: int, wait: Timed = synchronize) -> float:
    """The seconds for each of `count` calls in a row, until `wait` says that all devices are idle.

    Several calls take turns, as on inputs that together outgrow a cache.
    """
    turns = itertools.islice(itertools.cycle([calls] if callable(calls) else calls), count)
    start = time.perf_counter()
    for call in turns:
        call()
    wait()
    return (time.perf_counter() - start) / count


def race(
    calls: dict[str, Callable[[], Any]], rounds: int = ROUNDS, timer: Callable[..., float] = burst
) -> dict[str, float]:
    """The time of each call. They take turns, so that a disturbance falls on all alike, and the median counts."""
    for call in calls.values():
        timer(call, 1)
    first = {name: timer(call, 1) for name, call in calls.items()}
    best = min(first.values(), default=0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    counts = {name: math.ceil(BURST_SECONDS / max(seconds, 1e-6)) for name, seconds in first.items()}
    for turn in range(rounds if best < 10 * BURST_SECONDS else min(rounds, 3)):
        for name, call in calls.items():
            if first[name] > max(HOPELESS * best, BURST_SECONDS):
                times[name] = [first[name]]
            elif not turn or min(times[name]) < HOPELESS * best:
                # The first call after another candidate's finds the caches and the threads as that one left them.
                if counts[name] > 1:
                    timer(call, min(counts[name] // 2, 4))
                times[name].append(timer(call, counts[name]))
                counts[name] = math.ceil(BURST_SECONDS / max(times[name][-1], 1e-7))
    return {name: statistics.median(values) for name, values in times.items()}


def runnable(descriptor: Descriptor) -> list[Candidate]:
    """The supported candidates. A simulator counts only where the operands are on it."""
    on_host = descriptor.problem.result.device == HOST
    return [
        candidate
        for candidate in descriptor.candidates
        if candidate.reason is None
        and not (on_host and (device := candidate.implementation.device) and device.facts.kind == "simulator")
    ]


def plausible(candidates: Sequence[Candidate], factor: float, seconds: float) -> list[Candidate]:
    """Without those that are predicted to take both `factor` times the best one's time, and `seconds`.

    Of variants that come to the very same work, as with more threads than tasks, the first stands for all.
    """
    best = min((candidate.seconds or 0 for candidate in candidates), default=0)
    distinct = [c for n, c in enumerate(candidates) if all(c.work != other.work for other in candidates[:n])]
    return [c for c in distinct if not max(factor * best, seconds) < (c.seconds or 0) < math.inf]


def _builds(candidate: Candidate, call: Call) -> bool:
    """False for a candidate on a device that turns out to be unimplemented once its kernel is built."""
    try:
        return candidate.implementation.device is None or bool(call.describe(candidate.impl).create())
    except Unimplemented:
        return False


def calls_of(call: Call, candidates: Sequence[Candidate]) -> dict[str, Callable[[], Any]]:
    """The public call on each candidate that builds, all on the same tensors."""
    arguments = filling.filled(call)
    return {c.impl: call.bound(arguments, c.impl) for c in candidates if _builds(c, call)}
