"""What each command prints. The work is done by the function of the same name in `dispatch`."""

import dataclasses
import json
import math
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import dispatch
from dispatch.eager import text
from dispatch.selection.explain import columns, duration, priced_terms, winner

INTERRUPTED = 130


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _show(args: Namespace, data: Any, lines: Iterable[str]) -> None:
    if args.json:
        print(json.dumps(_plain(data), indent=1, default=str))
        return
    for line in lines:
        # Logs come from elsewhere, and their text must not drive the terminal.
        print("".join(char if char.isprintable() or char == "\n" else "?" for char in line), flush=True)


def _left_out(skipped: dict[str, int], unit: str) -> list[str]:
    return [f"skipped {count:,} {unit}{'s' * (count != 1)}: {reason}" for reason, count in skipped.items()]


def _problems(words: Sequence[str]) -> list[str]:
    """Quoted or not: a word without `=` is an op's name, and starts a problem."""
    problems: list[str] = []
    for word in " ".join(words).split():
        if "=" in word and problems:
            problems[-1] += f" {word}"
        else:
            problems.append(word)
    return problems


def devices(args: Namespace) -> int:
    """List the CPU and each OpenCL device, and say why one is unusable."""
    found, rows = dispatch.list_devices(), []
    for entry in found:
        if entry["reason"]:
            rows.append(["-", entry["name"], f"unavailable: {entry['reason']}"])
            continue
        if entry["device"] == "cpu":
            about = f"{entry['threads']} usable threads, {8 * entry['vector_bytes']}-bit vectors"
        else:
            about = f"OpenCL {entry['kind']} ({entry['platform']}), {entry['units']} compute units"
        note = (
            "; runs only if forced"
            if entry.get("kind") == "simulator"
            else "; not calibrated" * (not entry["measured"])
        )
        note += "; flushes subnormal numbers" * entry.get("flushes_subnormals", False)
        rows.append([entry["device"], entry["name"], about + note])
    _show(args, found, [columns(rows)])
    return 0


def explain(args: Namespace) -> int:
    """Print each candidate of a problem with its predicted time, or why it is unimplemented."""
    descriptor = text.descriptor_of(" ".join(args.problem))
    candidates = [
        {
            "impl": c.impl,
            "seconds": c.seconds,
            "reason": c.reason,
            "only_if_forced": c.only_if_forced,
            "terms": priced_terms(descriptor, c),
        }
        for c in descriptor.candidates
    ]
    _show(
        args,
        {"problem": str(descriptor.problem), "choice": winner(descriptor), "candidates": candidates},
        [str(descriptor)],
    )
    return 0


def _bench_table(result: Any) -> str:
    timed = [row for row in result.candidates if row["measured"] is not None]
    best = min((row["measured"] for row in timed), default=0)
    rows = [["", "candidate", "predicted", "measured", ""]]
    untimed: dict[str, list[str]] = {}
    for row in result.candidates:
        if row["reason"]:
            untimed.setdefault(row["reason"], []).append(row["impl"])
            continue
        speed = "fastest" if row["measured"] == best else f"{(row['measured'] or 0) / (best or 1):.2f}x slower"
        note = f"WRONG: {row['error']}" if row["error"] else f"ok, {speed}"
        rows.append(
            [
                "*" * (row["impl"] == result.choice),
                row["impl"],
                duration(row["predicted"]),
                duration(row["measured"]),
                note,
            ]
        )
    notes = [f"   not run, {', '.join(names)}: {reason}" for reason, names in untimed.items()]
    return "\n".join([*filter(None, [result.title]), result.problem, columns(rows, right=[2, 3]), *notes, ""])


def bench(args: Namespace) -> int:
    """Check and time every candidate, and mark the model's pick."""
    from dispatch.heuristics.tuning import calibration

    results = []
    for result in calibration.bench_each(_problems(args.problems)):
        results.append(result)
        if not args.json:
            _show(args, None, [_bench_table(result)])
    _show(args, results, ["* the model's pick. Each result was checked against the reference before it was timed."])
    return any(row["error"] for result in results for row in result.candidates)


def _fit_lines(result: Any) -> list[str]:
    lines = [f"read {result.lines:,} lines", *_left_out(result.skipped, "line")]
    for verdict in result.verdicts:
        rows = [["on held-out shapes", "share of the best speed", "loss at 95%", "worst loss", "typical error"]]
        for name, score in (("current model", verdict.before), ("new model", verdict.after)):
            losses = (
                [f"{score.share:.1%}", f"{score.loss_95:.2f}x", f"{score.worst:.2f}x"] if score.share else ["-"] * 3
            )
            rows.append([name, *losses, f"{score.error:.2f}x" if score.error < 1e6 else "unpriced"])
        counts = f"{verdict.problems:,} problems, {verdict.compared:,} with more than one candidate timed"
        lines += [f"\n{verdict.hardware}, {verdict.threads} threads: {counts}", columns(rows, right=[1, 2, 3, 4])]
        lines += ["`dispatch replay` times the other candidates, so that choices can be judged."] * (
            not verdict.compared
        )
    lines += ["\nThe new model does worse, so it is refused and the current one stays."] * (not result.accepted)
    return lines + [f"\nwrote {result.path}"] * (result.path is not None)


def fit(args: Namespace) -> int:
    """Fit a model to perf logs, judge it on shapes that it did not fit, and install it."""
    result = dispatch.fit(args.logs, args.output)
    _show(args, result, _fit_lines(result))
    return not result.accepted


def calibrate(args: Namespace) -> int:
    """Measure this machine, fit a model, and install it."""
    result = dispatch.calibrate(args.output, budget=args.budget, ops=args.ops, log=args.log)
    _show(args, result, ["interrupted: fitting the timings so far"] * result.interrupted + _fit_lines(result))
    return INTERRUPTED * result.interrupted


def _show_replayed(args: Namespace, result: Any, verb: str) -> int:
    lines = [f"{verb} {result.problems:,} problems{', then was interrupted' * result.interrupted}"]
    for reason, numbers in result.lines.items():
        shown = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
        lines.append(f"passed over {len(numbers):,} lines ({shown}): {reason}")
    _show(args, result, lines + _left_out(result.skipped, "problem"))
    return INTERRUPTED if result.interrupted else not result.problems


def replay(args: Namespace) -> int:
    """Time every candidate on the problems of a log."""
    return _show_replayed(args, dispatch.replay(args.log, args.output), "timed")


def warm(args: Namespace) -> int:
    """Compile the kernels for the problems of a log ahead of time."""
    return _show_replayed(args, dispatch.warm(args.log), "compiled")


def report(args: Namespace) -> int:
    """Show where the time in perf logs went, and what a better choice would save."""
    result = dispatch.report(args.logs, args.plots)
    rows = [["time", "share", "calls", "ran on", "fastest", "would save", "problem"]]
    for row in result.rows[: max(args.top, 0)]:
        share, saving = f"{row.seconds / (result.seconds or 1):.1%}", duration(row.saving or None)
        rows.append([duration(row.seconds), share, f"{row.calls:,.0f}", row.impl, row.best or "?", saving, row.problem])
    untried = sum(row.best is None for row in result.rows)
    lines = [
        columns(rows, right=[0, 1, 2, 5]),
        f"\n{len(result.rows):,} problems took {duration(result.seconds)}. The fastest candidates would save "
        f"{duration(result.saving)} ({result.saving / (result.seconds or 1):.1%}).",
        *[f"On {untried:,} of them only one candidate was timed; `dispatch replay` times the others."] * bool(untried),
        *_left_out(result.skipped, "line"),
        *(f"wrote {path}" for path in result.plots),
    ]
    _show(args, result, lines)
    return 0
