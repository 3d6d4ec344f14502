"""Looking without running: `describe`, `list_devices`, and a descriptor as a table."""

import math
from collections.abc import Sequence
from typing import Any

import dispatch
from dispatch.calls import Describing
from dispatch.core import host
from dispatch.core.desc import HOST
from dispatch.core.errors import Unimplemented
from dispatch.core.locks import importing
from dispatch.definition import find_op
from dispatch.descriptor import Candidate, Descriptor
from dispatch.heuristics import store


def describe(op: str, /, *args: Any, impl: str | None = None, **kwargs: Any) -> Descriptor:
    """The descriptor of the call `op(*args, **kwargs)`. It compiles and runs no kernel of the op.

    A `TensorDesc` can stand for any tensor. `op` may also be a whole problem in its text form.
    """
    if isinstance(op, str) and "=" in op and not args and not kwargs:
        with importing:
            from dispatch import text

        return text.parse(op).describe(impl)
    descriptor: Descriptor = getattr(dispatch, find_op(op).name)(*args, **kwargs, impl=Describing(impl))
    return descriptor


def list_devices() -> list[dict[str, Any]]:
    """The CPU and each OpenCL device: its facts and whether a model has measured it, or the `reason` it is unusable."""
    with importing:
        from dispatch.impls.opencl import discovery

    cpu, pricer = host.facts(), store.pricer()
    usable: dict[str, Any] = {"reason": None}
    found = [
        usable
        | {"device": HOST, **cpu._asdict(), "threads": pricer.threads, "measured": pricer.knows(cpu, "numba:serial")}
    ]
    for entry in discovery.entries():
        about: dict[str, Any] = {"device": None, "name": entry.name, "platform": entry.platform, "reason": entry.reason}
        if device := entry.device:
            about |= {"device": device.name, **device.facts._asdict(), "measured": pricer.has_measured(device.facts)}
            about["flushes_subnormals"] = device.flushes_subnormals
        found.append(about)
    return found if len(found) > 1 else [*found, {"device": None, "name": "OpenCL", "reason": discovery.absence()}]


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


def priced_terms(descriptor: Descriptor, candidate: Candidate) -> list[dict[str, Any]]:
    """Each term with its amount and its share of the predicted time, largest first."""
    terms = [
        {"cost": work.cost, "term": name, "amount": amount, "seconds": amount * (rates or {}).get(name, 0.0)}
        for work in candidate.work
        for rates in [descriptor.pricer.rates(work)]
        for name, amount in work.terms.items()
        if amount
    ]
    return sorted(terms, key=lambda term: -term["seconds"])


def winner(descriptor: Descriptor) -> str | None:
    try:
        return descriptor.impl
    except Unimplemented:
        return None


def table(descriptor: Descriptor) -> str:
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
