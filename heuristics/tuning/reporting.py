"""Where the time in perf logs went, and what a better choice would save."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dispatch.core import host
from dispatch.heuristics.model import perflog, store
from dispatch.heuristics.model.perflog import Paths, Timing
from dispatch.heuristics.model.pricing import Pricer
from dispatch.heuristics.tuning import fitting


@dataclass
class Row:
    """One problem on one machine."""

    problem: str
    hardware: str
    #: The implementation that was called most often. Where all were timed alike, as by `replay`, the model's choice.
    impl: str
    calls: float
    seconds: float
    #: The fastest that was timed, or None if no other was. `replay` times them all.
    best: str | None
    saving: float | None


@dataclass
class Report:
    #: Most time first.
    rows: list[Row]
    seconds: float
    saving: float
    #: The lines that were left out, by reason.
    skipped: dict[str, int]
    plots: list[Path] = field(default_factory=list)


def _row(group: Sequence[Timing], pricer: Pricer) -> Row:
    used = max(group, key=lambda timing: (timing.calls, -fitting.predicted(timing, pricer)))
    best = min(group, key=lambda timing: timing.seconds)
    compared = len(group) > 1
    saving = used.total * (1 - best.seconds / used.seconds) if compared else None
    record = used.record
    return Row(
        record.problem,
        record.machine[0],
        record.impl,
        used.calls,
        used.total,
        best.record.impl if compared else None,
        saving,
    )


def report(logs: Paths, plots: str | os.PathLike[str] | None = None) -> Report:
    """Summarise perf logs. With `plots`, a folder, also draw them; that needs matplotlib."""
    log = perflog.read(logs)
    groups = log.comparisons()
    threads = max((group[0].record.usable_threads for group in groups), default=host.usable_threads())
    pricer = Pricer(store.own(), store.shipped(), threads)
    rows = sorted((_row(group, pricer) for group in groups), key=lambda row: -row.seconds)
    skipped = {reason: count for reason, count in (("torn", log.torn), ("compiling", log.compiling)) if count}
    result = Report(rows, sum(row.seconds for row in rows), sum(row.saving or 0 for row in rows), skipped)
    if plots is not None and groups:
        from dispatch.heuristics.tuning import plotting

        result.plots = plotting.draw(groups, pricer, Path(plots))
    return result
