"""Looking without running: the list of devices, and a descriptor as a table."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from dispatch.core import host
from dispatch.core.desc import HOST
from dispatch.core.errors import Unimplemented
from dispatch.heuristics.model import store
from dispatch.impls.backends import BACKENDS
from dispatch.selection.candidates import Candidate
from dispatch.selection.descriptor import BaseDescriptor


def list_devices() -> list[dict[str, Any]]:
    """The CPU and each device: its facts and whether a model has measured it, or the `reason` it is unusable."""
    cpu, pricer = host.facts(), store.pricer()
    usable: dict[str, Any] = {"reason": None}
    found = [
        usable
        | {"device": HOST, **asdict(cpu), "threads": pricer.threads, "measured": pricer.knows(cpu, "numba:serial")}
    ]
    for entry, device in (listed for backend in BACKENDS for listed in backend.listed_devices()):
        about = {"device": None, **entry}
        if device:
            about |= {"device": device.name, **asdict(device.facts), "measured": pricer.has_measured(device.facts)}
            about["flushes_subnormals"] = device.flushes_subnormals
        found.append(about)
    return found


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    scale, unit = next(((s, u) for s, u in ((1.0, "s"), (1e-3, "ms")) if seconds >= s), (1e-6, "us"))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1 if seconds < 100 * scale else 0}f} {unit}"


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Rows of cells, aligned. The columns in `right` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)] for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def priced_terms(descriptor: BaseDescriptor, candidate: Candidate) -> list[dict[str, Any]]:
    """Each term with its amount and its share of the predicted time, largest first."""
    terms = [
        {"cost": work.cost, "term": name, "amount": amount, "seconds": amount * (rates or {}).get(name, math.inf)}
        for work in candidate.work
        for rates in [descriptor.pricer.rates(work)]
        for name, amount in work.terms.items()
        if amount
    ]
    return sorted(terms, key=lambda term: -term["seconds"])


def winner(descriptor: BaseDescriptor) -> str | None:
    try:
        return descriptor.impl
    except Unimplemented:
        return None


def table(descriptor: BaseDescriptor) -> str:
    rows, chosen = [["", "candidate", "predicted", "terms, or why it is unimplemented"]], winner(descriptor)
    for candidate in descriptor.candidates:
        notes = [f"unimplemented: {candidate.reason}"] if candidate.reason else []
        notes += [f"runs only if forced: {candidate.only_if_forced}"] if candidate.only_if_forced else []
        for term in priced_terms(descriptor, candidate):
            if term["seconds"] >= 0.01 * (candidate.seconds or 0) or candidate.seconds == math.inf:
                notes.append(f"{duration(term['seconds']):>8}  {term['amount']:,.0f} {term['term']}")
        rows.append(
            ["*" * (candidate.impl == chosen), candidate.impl, duration(candidate.seconds), *(notes or [""])[:1]]
        )
        rows += [["", "", "", note] for note in notes[1:]]
    return f"{descriptor.problem}\n{columns(rows, right=[2])}"
