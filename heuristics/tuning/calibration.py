"""Measuring this machine: `bench`, `calibrate`, `replay` and `warm`."""

import itertools
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dispatch.core import files
from dispatch.core.cases import SMALLEST
from dispatch.core.desc import HOST
from dispatch.core.errors import AllocationError, FormatError, Unimplemented
from dispatch.core.op import drawn_for, find_op
from dispatch.eager import text
from dispatch.eager.primitive import Descriptor
from dispatch.heuristics.model import perflog
from dispatch.heuristics.model.perflog import Log, Record, Writer
from dispatch.heuristics.tuning import fitting, measuring, onednn, workloads
from dispatch.selection import explain, registry
from dispatch.selection.candidates import Candidate
from dispatch.tensor import devices
from dispatch.testing import comparing

#: A default calibration: its problems, and the most time that it spends on timing them.
PROBLEMS, SECONDS = 900, 150.0
SEED = 0
#: Candidates that stand no chance are timed on one problem in this many, which no cycle of the draw divides.
SELDOM = 7

FilePath = str | os.PathLike[str]


@dataclass
class Measured:
    """One problem's row of `bench`."""

    problem: str
    choice: str | None
    #: For each candidate: impl, predicted, measured, and reason (why it was not timed) or error (how it was wrong).
    candidates: list[dict[str, Any]]
    title: str = ""


@dataclass
class Replayed:
    problems: int = 0
    #: The problems that could not be run here, by reason.
    skipped: Counter[str] = field(default_factory=Counter)
    #: For a log of oneDNN, the numbers of the lines that were passed over, by reason.
    lines: dict[str, list[int]] = field(default_factory=dict)
    interrupted: bool = False


class _Bar(tqdm):
    """tqdm's own lock would fix the start method of `multiprocessing`, and its monitor would leave a thread behind."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def _progress(items: Iterable[Any], total: int, shown: bool | None, title: str) -> Any:
    return _Bar(
        items,
        title,
        total,
        unit=" problems",
        leave=False,
        disable=None if shown is None else not shown,
        file=sys.stderr,
    )


def places() -> list[str]:
    """Operands live on the host, and on the default device if that is a GPU."""
    device = devices.default()
    return ["", "@device"] if not isinstance(device, str) and device.facts.kind == "gpu" else [""]


def tour() -> dict[str, str]:
    return {
        f"{title}{', on the device' * bool(place)}": form.format(place)
        for place in places()
        for title, form in workloads.TOUR.items()
    }


def bench(problems: str | Sequence[str] = ()) -> list[Measured]:
    """Check each candidate of each problem against the reference, and time it. The default is a tour of real layers."""
    return list(bench_each(problems))


def bench_each(problems: str | Sequence[str]) -> Iterator[Measured]:
    named = [("", problem) for problem in ([problems] if isinstance(problems, str) else problems)] or list(
        tour().items()
    )
    for title, call in [(title, text.parse(problem)) for title, problem in named]:
        descriptor = call.describe()
        calls = measuring.calls_of(call, measuring.runnable(descriptor))
        errors = comparing.compare(call, list(calls))
        times = measuring.race({name: run for name, run in calls.items() if name not in errors})
        rows = [
            {
                "impl": c.impl,
                "predicted": c.seconds,
                "measured": times.get(c.impl),
                "reason": c.reason
                or (None if c.impl in calls else c.only_if_forced or "its kernel does not fit the device"),
                "error": errors.get(c.impl),
            }
            for c in descriptor.candidates
        ]
        yield Measured(str(descriptor.problem), explain.winner(descriptor), rows, title)


def _measure(descriptor: Descriptor, calls: dict[str, Any], writer: Writer) -> list[tuple[Record, float]]:
    times = measuring.race(calls)
    records = [(descriptor.record(c), times[c.impl]) for c in descriptor.candidates if c.impl in times]
    for record, seconds in records:
        writer.write(record.opening(), seconds)
    return records


def _calibration_problems(ops: Sequence[str]) -> Iterator[str]:
    """With implementations of users registered, every other problem is for one of their ops."""
    general, source = workloads.drawn(SEED, places()), random.Random(SEED)
    special = itertools.cycle(ops or sorted({op for impl in registry.registered() for op in impl.ops}) or [""])
    device = devices.default()
    if not isinstance(device, str) and device.facts.kind == "cpu":
        # Tensors on such a device are rare, but its transfers need a price.
        resident = workloads.drawn(SEED + 1, ["@device"], 3_000_000)
        general = (next(resident) if n % (3 * SELDOM) == SELDOM else problem for n, problem in enumerate(general))
    for op in special:
        if op:
            yield drawn_for(op, source, round(SMALLEST * 100_000 ** source.random()))
        if not ops:
            yield next(general)


def _worth_timing(descriptor: Descriptor, number: int) -> list[Candidate]:
    candidates = measuring.runnable(descriptor)
    if number % SELDOM and descriptor.problem.result.device == HOST:
        # OpenCL on the host's own cores is slow to compile for, and seldom wins.
        candidates = [
            c for c in candidates if not (c.implementation.device and c.implementation.device.facts.kind == "cpu")
        ]
    return measuring.plausible(candidates, 5, 0.002 if number % SELDOM else 0.05)


def calibrate(
    output: FilePath | None = None,
    *,
    budget: float | None = None,
    ops: Sequence[str] = (),
    problems: Sequence[str] = (),
    log: FilePath | None = None,
    progress: bool | None = None,
) -> fitting.Fit:
    """Time the candidates of a fixed draw of problems, fit a model, and write it to `output` or install it.

    `budget` limits the seconds spent before the fit, compiling included. `ops` narrows the draw to those ops, and
    `problems`, in their text form, replace it.
    Timings are appended to `log` as they are made (default: a new calibration.jsonl in the user's data folder).
    After Ctrl-C, those so far are fitted.
    """
    if budget is not None and not budget > 0:
        raise ValueError(f"calibrate: budget must be a positive number of seconds, got {budget}")
    names = [find_op(op).name for op in ([ops] if isinstance(ops, str) else ops)]
    problems = problems or list(
        itertools.islice(_calibration_problems(names), 60 * len(names) or PROBLEMS * len(places()))
    )
    drawn = [text.parse(problem) for problem in problems]
    fitting.check_output(output)
    if log is None:
        files.data_folder().mkdir(parents=True, exist_ok=True)
        log = files.data_folder() / "calibration.jsonl"
        if log.exists():
            log.replace(log.with_name("calibration.previous.jsonl"))
    start, timing_seconds, found, interrupted = time.monotonic(), 0.0, Log(), False
    with closing(Writer(log)) as writer, _progress(drawn, len(drawn), progress, "calibrating") as bar:
        try:
            for number, call in enumerate(bar):
                if found.lines and (time.monotonic() - start > budget if budget else timing_seconds > SECONDS):
                    break
                descriptor = call.describe()
                try:
                    calls = measuring.calls_of(call, _worth_timing(descriptor, number))
                    for run in calls.values():
                        run()
                    began = time.monotonic()
                    for record, seconds in _measure(descriptor, calls, writer):
                        found.timing(record).add(seconds)
                        found.lines += 1
                    timing_seconds += time.monotonic() - began
                except MemoryError:
                    continue
        except KeyboardInterrupt:
            if not found.lines:
                raise
            interrupted = True
    result = fitting.deliver(fitting.fit_log(found), output)
    result.interrupted = interrupted
    return result


def _problems_in(log: Path, result: Replayed) -> list[str]:
    if not onednn.is_verbose_log(log):
        # No public call has a prologue, so such a step of a compiled function is timed as its two problems.
        return list(dict.fromkeys(part for problem in perflog.read(log).problems for part in text.parts_of(problem)))
    problems, result.lines = onednn.read(log)
    return problems


def _each(problems: Sequence[str], result: Replayed, action: Any, progress: bool | None, title: str) -> Replayed:
    try:
        with _progress(problems, len(problems), progress, title) as bar:
            for problem in bar:
                try:
                    call = text.parse(problem)
                    # A log names the precision unless it was strict.
                    call = call._replace(precision=call.precision or "strict")
                    action(call, call.describe())
                    result.problems += 1
                except Unimplemented as error:
                    result.skipped[min(error.reasons.values())] += 1
                except (FormatError, AllocationError, MemoryError, ValueError, TypeError) as error:
                    result.skipped[str(error)] += 1
    except KeyboardInterrupt:
        result.interrupted = True
    return result


def replay(log: FilePath, output: FilePath, *, progress: bool | None = None) -> Replayed:
    """Time every candidate on the problems of a perf log or a oneDNN log, and append the timings to `output`."""
    result = Replayed()
    problems = _problems_in(Path(log), result)
    with closing(Writer(output)) as writer:

        def measure(call: text.Call, descriptor: Descriptor) -> None:
            _measure(descriptor, measuring.calls_of(call, measuring.runnable(descriptor)), writer)

        return _each(problems, result, measure, progress, "replaying")


def warm(log: FilePath | None = None, *, progress: bool | None = None) -> Replayed:
    """Compile the kernels that are chosen for the problems of a log (default: those of `bench`)."""
    result = Replayed()

    def build(call: text.Call, descriptor: Descriptor) -> None:
        descriptor.create()
        if descriptor.choice.implementation.device:
            # Some drivers compile the last part of a kernel at its first launch.
            measuring.calls_of(call, [descriptor.choice])[descriptor.impl]()

    return _each(
        list(tour().values()) if log is None else _problems_in(Path(log), result), result, build, progress, "compiling"
    )
