"""Tables and a chart from the data that peers.py wrote: python -m benchmarks.summary FILE.json"""

import csv
import json
import re
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import dispatch as dp
from benchmarks.worker import OURS

Row = dict[str, Any]


def peer_times(row: Row, kind: str = "seconds") -> dict[str, float]:
    return {name: result[kind] for name, result in row["times"].items() if name != OURS and kind in result}


def _problem(row: Row) -> dp.Problem:
    return dp.describe(row["problem"].replace("@device", ""), impl="reference").problem


def _bytes(row: Row) -> int:
    return sum(desc.nbytes for desc in _problem(row).tensors)


def figures(rows: list[Row]) -> list[Row]:
    """For each row: our time, the ratio to the fastest peer, and the floor as a share of our time."""
    best = [min([row["times"][OURS]["seconds"], *peer_times(row).values()]) for row in rows]
    bandwidth = next(
        (_bytes(row) / seconds for row, seconds in zip(rows, best, strict=True) if row["part"] == "floor"), None
    )
    ours = {row["problem"]: row["times"][OURS]["seconds"] for row in rows}
    table = []
    for row in rows:
        own, peers, on_device = row["times"][OURS], peer_times(row), peer_times(row, "device seconds")
        if row["part"] == "blocked":
            plain = {name: row["problem"].replace(":nc4hw4", flag) for name, flag in (("nchw", ""), ("nhwc", ":nhwc"))}
            peers = {f"our {name}": ours[problem] for name, problem in plain.items() if problem in ours}
        table.append(
            {
                **{key: row[key] for key in ("part", "family", "problem")},
                "impl": own["impl"],
                "us": 1e6 * own["seconds"],
                "fastest peer": min(peers, key=peers.get, default=None),
                "ratio": min(peers.values()) / own["seconds"] if peers else None,
                "device us": 1e6 * own["device seconds"] if "device seconds" in own else None,
                "device ratio": min(on_device.values()) / own["device seconds"] if on_device else None,
                "MB": _bytes(row) / 1e6,
                "floor share": _bytes(row) / bandwidth / own["seconds"] if bandwidth else None,
                "GFLOP/s": 2e-9 * _problem(row).operations / own["seconds"] or None,
            }
        )
    return table


def short(problem: str) -> str:
    """The op, its first tensor, its attributes and its post-ops."""
    op, first, *rest = problem.replace("@device", "").split()
    words = [word for word in rest if ":" not in word and not word.startswith(("groups", "padding", "axes"))]
    second = [
        word.partition(":")[2].removesuffix(":const") for word in rest[:1] if op.startswith(("matmul", "conv", "att"))
    ]
    return re.sub(r"post=", "+ ", " ".join([op, first.partition("=")[2], *second, *words]))


def markdown(table: list[Row]) -> str:
    gpu = any(row["device ratio"] for row in table)
    lines = [
        f"| rows | count | geometric mean |{' device time alone |' * gpu} under 0.95x | worst row |",
        "|---" * (5 + gpu) + "|",
    ]
    rated = [row for row in table if row["ratio"] and row["part"] != "floor"]
    listed = [row for row in rated if row["part"] == "listed"]
    groups = {
        family: [row for row in listed if row["family"] == family]
        for family in dict.fromkeys(row["family"] for row in listed)
    }
    groups |= {
        f"**all {part}**": [row for row in rated if row["part"] == part]
        for part in ("listed", "large", "fresh", "blocked")
    }
    for name, rows in groups.items():
        if rows:
            worst, alone = (
                min(rows, key=lambda row: row["ratio"]),
                [row["device ratio"] for row in rows if row["device ratio"]],
            )
            cells = [name, len(rows), f"{statistics.geometric_mean(row['ratio'] for row in rows):.2f}x"]
            cells += [f"{statistics.geometric_mean(alone):.2f}x" if alone else ""] * gpu
            cells += [sum(row["ratio"] < 0.95 for row in rows), f"{worst['ratio']:.2f}x `{short(worst['problem'])}`"]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def chart(table: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rated = [row for row in table if row["ratio"] and row["part"] in ("listed", "large", "fresh")]
    families = list(dict.fromkeys(row["family"] for row in rated))
    figure = Figure((8, 1.2 + 0.42 * len(families)), layout="constrained")
    axes = figure.subplots()
    for shift, part in enumerate(("listed", "fresh", "large")):
        if points := [
            (row["ratio"], families.index(row["family"]) + 0.2 * shift - 0.1) for row in rated if row["part"] == part
        ]:
            axes.scatter(*zip(*points, strict=True), s=14, alpha=0.6, linewidths=0, label=f"{part} shapes")
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="black", linewidth=1, linestyle=":")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.set_xlabel("the fastest peer's time over ours")
    figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=100)


def write(stem: Path) -> None:
    rows = json.loads(stem.with_suffix(".json").read_text())["rows"]
    table = figures(rows)
    # A CPU's absolute times say more about the machine's neighbours than about the code.
    keys = [key for key in table[0] if any(row[key] for row in table) and (key != "us" or table[0]["device us"])]
    with stem.with_suffix(".csv").open("w", newline="") as file:
        cells = ([f"{row[key]:.4g}" if isinstance(row[key], float) else row[key] for key in keys] for row in table)
        csv.writer(file, lineterminator="\n").writerows([keys, *cells])
    chart(table, stem.with_suffix(".png"))
    print(markdown(table))
    failures = Counter(
        (name, own["error"][:60]) for row in rows for name, own in row["times"].items() if "error" in own
    )
    for (name, error), count in failures.items():
        print(f"{name} has no time for {count} rows: {error}")
    print(f"\nEvery row is in {stem.with_suffix('.csv')}")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
