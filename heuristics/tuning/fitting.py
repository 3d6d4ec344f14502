"""Fitting a model to perf logs, and judging it on shapes that it was not fitted to."""

import math
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dispatch.core.errors import FormatError
from dispatch.heuristics.model import perflog, store
from dispatch.heuristics.model.costs import Model
from dispatch.heuristics.model.perflog import Log, Paths, Timing
from dispatch.heuristics.model.pricing import Pricer
from dispatch.heuristics.tuning import regression
from dispatch.selection import registry

FOLDS = 5
#: A new model is refused if its choices are slower by more than this, which is about the noise of two calibrations.
TOLERANCE = 1.01


class Score(NamedTuple):
    """How well a model did on the problems of one machine."""

    #: The speed of its choices as a share of the best candidate's, geometric mean. None without rivals to compare.
    share: float | None
    #: The time of its choice over the best, at the 95th percentile and at worst.
    loss_95: float | None
    worst: float | None
    #: The median factor between predicted and measured time.
    error: float

    @classmethod
    def of(cls, losses: Sequence[float], errors: Sequence[float] = (1.0,)) -> "Score":
        error = float(np.median(errors))
        if not losses:
            return cls(None, None, None, error)
        return cls(math.exp(-np.mean(np.log(losses))), float(np.percentile(losses, 95)), max(losses), error)

    def is_worse_than(self, other: "Score") -> bool:
        if self.share is None or other.share is None:
            return self.error > other.error * TOLERANCE
        return self.share * TOLERANCE < other.share


class Verdict(NamedTuple):
    hardware: str
    threads: int
    problems: int
    #: The problems on which more than one candidate was timed.
    compared: int
    before: Score
    after: Score


@dataclass
class Fit:
    """The outcome of `fit` or `calibrate`."""

    #: The new model, or the current one if the new one did worse.
    model: Model = field(repr=False)
    accepted: bool
    verdicts: list[Verdict]
    lines: int
    #: The lines that were left out, by reason.
    skipped: dict[str, int]
    #: Where the model was written, if it was.
    path: Path | None = None
    interrupted: bool = False


def predicted(timing: Timing, pricer: Pricer) -> float:
    return sum(map(pricer.seconds, timing.record.work))


def _fold(group: Sequence[Timing]) -> int:
    """By the first shape, so that no shape is judged after a fit has seen it in another dtype or layout."""
    shape = re.search(r":([0-9x]+)", group[0].record.problem)
    return zlib.crc32(shape[1].encode() if shape else b"") % FOLDS


def _judge(groups: Sequence[Sequence[Timing]], models: Sequence[Model]) -> dict[tuple[str, int], Score]:
    """Each group under the model of its fold."""
    losses: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    errors: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    pricers: dict[tuple[int, int], Pricer] = {}
    for group in groups:
        machine, fold = group[0].record.machine, _fold(group)
        if (fold, machine[1]) not in pricers:
            pricers[fold, machine[1]] = Pricer(models[fold], store.shipped(), machine[1])
        prices = [predicted(timing, pricers[fold, machine[1]]) for timing in group]
        times = [timing.seconds for timing in group]
        errors[machine] += [min(max(p / t, t / max(p, 1e-12)), 1e6) for p, t in zip(prices, times, strict=True)]
        if len(group) > 1:
            # A model that cannot tell candidates apart gets no credit for a lucky order.
            losses[machine].append(max(t for p, t in zip(prices, times, strict=True) if p == min(prices)) / min(times))
    return {machine: Score.of(losses[machine], errors[machine]) for machine in errors}


def _drop_outdated(log: Log) -> int:
    """Timings of kernels that have since changed say nothing about the present ones."""
    # Of an implementation that is not registered here, the latest revision in the log counts.
    current = dict(sorted((timing.record.impl, timing.record.revision) for timing in log.timings.values()))
    current |= {name: impl.revision for name, impl in registry.everything().items()}
    old = [key for key, timing in log.timings.items() if timing.record.revision != current[timing.record.impl]]
    return sum(int(count) for key in old for count, _ in log.timings.pop(key).bins.values())


def fit_log(log: Log) -> Fit:
    skipped = {"torn": log.torn, "compiling": log.compiling, "of other kernel revisions": _drop_outdated(log)}
    groups = log.comparisons()
    if not groups:
        reasons = " and ".join(f"{count} {reason}" for reason, count in skipped.items() if count)
        raise FormatError(f"there is nothing to fit{f': the lines are {reasons}' if reasons else ''}")
    current = store.own()
    prior = Pricer(current, store.shipped(), max(group[0].record.usable_threads for group in groups))
    folds = [_fold(group) for group in groups]
    held_out = [
        regression.refit([g for g, own in zip(groups, folds, strict=True) if own != fold], prior)
        for fold in range(FOLDS)
    ]
    before, after = _judge(groups, [current] * FOLDS), _judge(groups, held_out)
    verdicts = []
    for machine in before:
        sizes = [len(group) for group in groups if group[0].record.machine == machine]
        verdicts.append(Verdict(*machine, len(sizes), sum(size > 1 for size in sizes), before[machine], after[machine]))
    accepted = not any(verdict.after.is_worse_than(verdict.before) for verdict in verdicts)
    model = regression.refit(groups, prior) if accepted else current
    return Fit(model, accepted, verdicts, log.lines, {reason: count for reason, count in skipped.items() if count})


def check_output(output: str | os.PathLike[str] | None, inputs: Sequence[Path] = ()) -> None:
    """Before any long work, so that none is lost to a mistyped path."""
    if output is None:
        return
    path = Path(output)
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if path.exists() and any(path.samefile(other) for other in inputs):
        raise ValueError(f"{path} is an input too, and would be overwritten")


def deliver(result: Fit, output: str | os.PathLike[str] | None) -> Fit:
    if output is not None:
        result.path = Path(output)
        store.save(result.model, result.path)
    elif result.accepted:
        result.path = store.install(result.model)
    return result


def fit(logs: Paths, output: str | os.PathLike[str] | None = None) -> Fit:
    """Fit a model to perf logs, starting from the one in use, and write it to `output` or install it.

    One that chooses worse than the current model on shapes that it did not fit is not accepted, and nothing is written.
    """
    paths = perflog.as_paths(logs)
    check_output(output, paths)
    result = fit_log(perflog.read(paths))
    return deliver(result, output) if result.accepted else result
