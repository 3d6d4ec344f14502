"""Non-negative coefficients for timings, with a model as the prior.

Reweighted non-negative least squares minimises a sum of three kinds of squared logarithms of ratios:

- predicted over measured time, growing only linearly beyond `OUTLIER`, so that one disturbed timing has a bounded pull;
- the same for the ratio of two close rivals on one problem, which is all that a choice depends on;
- each coefficient over its prior, so that what the timings say little about stays as it was.
"""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from scipy import linalg, optimize, sparse

from dispatch.core.device import DeviceFacts
from dispatch.heuristics.model.costs import Cost, Hardware, Model, Work
from dispatch.heuristics.model.perflog import Timing
from dispatch.heuristics.model.pricing import Pricer

OUTLIER = 0.2
#: Candidates within this factor of the best are its rivals, and a ratio between rivals counts as this many timings.
RIVAL, RIVAL_WEIGHT = 2.5, 4.0
#: The prior counts as this many timings where it was measured on the same hardware, and where it is borrowed.
OWN_PRIOR, BORROWED_PRIOR = 0.5, 0.02
#: With this many timings of a term, its coefficient is free to rise from 0.
ENOUGH = 30
#: The share of its races on host tensors that a device on the host's own cores has to win, to be chosen for any.
LEAST_WINS = 0.1
ROUNDS = 30


def _log_weight(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The w for which w * (a - b) is the slope of log(a / b)**2 / 2 in a."""
    close = np.isclose(a, b, rtol=1e-6, atol=0)
    return np.where(close, 1 / a, np.log(a / b) / np.where(close, 1, a - b)) / a


def _robust(errors: np.ndarray) -> np.ndarray:
    return OUTLIER / np.maximum(np.abs(errors), OUTLIER)


def _solve(
    amounts: sparse.csr_array, times: np.ndarray, rivals: np.ndarray, prior: np.ndarray, trust: np.ndarray
) -> np.ndarray:
    # In these units every time is 1, and a coefficient of 1 explains all of the timing that its term matters most to.
    shares = sparse.diags_array(1 / times) @ amounts
    unit = 1 / shares.max(axis=0).toarray().ravel()
    shares, start = sparse.csr_array(shares @ sparse.diags_array(unit)), prior / unit
    first, second = rivals.T
    differences = shares[first] - shares[second]
    # A coefficient is as good as 0 below this, where its logarithm would otherwise hold it fast.
    floor = 0.1 * np.minimum(np.diff(sparse.csc_array(shares).indptr) / ENOUGH, 1)
    x = np.where(trust > 0, start, floor)
    for _ in range(ROUNDS):
        predicted = np.maximum(shares @ x, 1e-3)
        own = _robust(np.log(predicted)) * _log_weight(predicted, np.ones_like(predicted))
        paired = (
            RIVAL_WEIGHT
            * _robust(np.log(predicted[first] / predicted[second]))
            / np.maximum(predicted[first] * predicted[second], 1)
        )
        pull = np.maximum(trust, 1e-6) * _log_weight(x + floor, start + floor)
        gram = shares.T @ sparse.diags_array(own) @ shares + differences.T @ sparse.diags_array(paired) @ differences
        gram = gram.toarray() + np.diag(pull)
        upper = linalg.cholesky(gram + np.diag(1e-10 * np.diag(gram)))
        target = linalg.solve_triangular(upper, shares.T @ own + pull * start, trans="T")
        x = 0.3 * x + 0.7 * optimize.nnls(upper, target, maxiter=50 * len(x))[0]
    return np.where(x < 1e-6, 0, x) * unit


def _competes(facts: DeviceFacts, groups: Sequence[Sequence[Timing]], without_evidence: bool) -> bool:
    """Such a device is timed too seldom for its prices to be trusted where they come out lowest by a little."""
    wins = []
    for group in (group for group in groups if "@" not in group[0].record.problem):
        on_it = [timing.record.work[0].facts == facts for timing in sorted(group, key=lambda timing: timing.seconds)]
        wins += on_it[:1] if any(on_it) and not all(on_it) else []
    return sum(wins) >= LEAST_WINS * len(wins) if wins else without_evidence


def refit(groups: Sequence[Sequence[Timing]], prior: Pricer) -> Model:
    """The prior's own model, with new coefficients for every term that the timings have."""
    model = deepcopy(prior.own)
    columns: dict[tuple[str, str, str], int] = {}
    works: list[Work] = []
    cells: list[tuple[int, int, float]] = []
    times: list[float] = []
    rivals: list[tuple[int, int]] = []
    for group in groups:
        seconds = [timing.seconds for timing in group]
        best = len(times) + seconds.index(min(seconds))
        for timing, time in zip(group, seconds, strict=True):
            row = len(times)
            times.append(time)
            rivals += [(best, row)] * (row != best and time < RIVAL * min(seconds))
            for work in timing.record.work:
                entry = model.hardware.setdefault(work.facts.hardware, Hardware(work.facts, 1))
                entry.threads = max(entry.threads, timing.record.usable_threads)
                for term, amount in work.terms.items():
                    if amount:
                        column = columns.setdefault((work.facts.hardware, work.cost, term), len(columns))
                        works += [work] * (column == len(works))
                        cells.append((row, column, amount))
    if not cells:
        return model
    for entry in model.hardware.values():
        if isinstance(entry.facts, DeviceFacts) and entry.facts.kind == "cpu":
            before = prior.objection(entry.facts) is None
            entry.competes = _competes(entry.facts, groups, before)
    rows, places, values = zip(*cells, strict=True)
    amounts = sparse.csr_array((np.array(values, float), (rows, places)), (len(times), len(columns)))
    known = [(prior.rates(work) or {}).get(term) for work, (_, _, term) in zip(works, columns, strict=True)]
    trust = [
        0 if rate is None else OWN_PRIOR if prior.knows(work.facts, work.cost) else BORROWED_PRIOR
        for work, rate in zip(works, known, strict=True)
    ]
    start = np.array([rate or 0.0 for rate in known])
    rates = _solve(amounts, np.array(times), np.array(rivals, int).reshape(-1, 2), start, np.array(trust))
    fitted: dict[tuple[str, str], dict[str, float]] = {}
    for work, (hardware, cost, term), rate in zip(works, columns, rates, strict=True):
        fitted.setdefault((hardware, cost), dict(prior.rates(work) or {}))[term] = float(rate)
        model.hardware[hardware].costs[cost] = Cost(work.revision, fitted[hardware, cost])
    return model
