"""The plots of a report."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dispatch.heuristics.model.perflog import Timing
from dispatch.heuristics.model.pricing import Pricer
from dispatch.heuristics.tuning import fitting

try:
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter
except ImportError:
    raise ImportError("plots need matplotlib, which the extra 'plot' installs: pip install '.[plot]'") from None

MAX_PANELS = 12

Groups = Sequence[Sequence[Timing]]


def _size(problem: str) -> int:
    """The elements of the largest tensor."""
    shapes = re.findall(r":([0-9]{1,19}(?:x[0-9]{1,19})*)(?![0-9d])", problem)
    return max([1, *(math.prod(map(int, shape.split("x"))) for shape in shapes)])


def _logarithmic(axes: Any, x_unit: str) -> None:
    axes.set(xscale="log", yscale="log")
    axes.xaxis.set_major_formatter(EngFormatter(x_unit))
    axes.yaxis.set_major_formatter(EngFormatter("s"))
    axes.tick_params(which="minor", labelleft=False, labelbottom=False)
    axes.grid(alpha=0.25)


def _accuracy(groups: Groups, pricer: Pricer, colours: dict[str, Any]) -> Figure:
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    timings = [timing for group in groups for timing in group]
    for impl, colour in colours.items():
        pairs = [(t.seconds, fitting.predicted(t, pricer)) for t in timings if t.record.impl == impl]
        if pairs := [pair for pair in pairs if 0 < pair[1] < math.inf]:
            axes.scatter(
                [x for x, _ in pairs], [y for _, y in pairs], s=12, alpha=0.6, color=colour, linewidths=0, label=impl
            )
    ends = np.array([min(t.seconds for t in timings) / 2, max(t.seconds for t in timings) * 2])
    axes.plot(ends, ends, color="black", linewidth=0.8)
    axes.fill_between(ends, ends / 1.5, ends * 1.5, color="black", alpha=0.07, linewidth=0, label="within 1.5x")
    _logarithmic(axes, "s")
    axes.set(xlabel="measured", ylabel="predicted by the model in use", title="Predicted against measured time")
    figure.legend(loc="outside right center", markerscale=2)
    return figure


def crossovers(winners: Sequence[tuple[int, str]]) -> list[tuple[float, str]]:
    """Where the fastest changes with size: the steps that fit (size, winner) best, if each explains two points."""
    points = sorted(winners)
    paths: dict[str, tuple[float, list[tuple[float, str]]]] = {name: (0, []) for _, name in points}
    for place, (size, winner) in enumerate(points):
        cost, steps = min(paths.values())
        edge = math.sqrt(size * points[max(place - 1, 0)][0])
        for name, path in paths.items():
            own = min(path, (cost + 1.5, [*steps, (edge, name)]))
            paths[name] = (own[0] + (name != winner), own[1])
    return min(paths.values())[1] if paths else []


def _scaling(groups: Groups, colours: dict[str, Any]) -> Figure:
    by_op: defaultdict[str, list[Sequence[Timing]]] = defaultdict(list)
    machines = {group[0].record.machine for group in groups}
    for group in groups:
        record = group[0].record
        machine = f"\n{record.machine[0]}, {record.usable_threads} threads" * (len(machines) > 1)
        by_op[f"{record.problem.partition(' ')[0][:30]}{', on the device' * ('@' in record.problem)}{machine}"].append(
            group
        )
    panels = sorted(by_op.items(), key=lambda item: -len(item[1]))[:MAX_PANELS]
    across = min(len(panels), 3)
    down = -(-len(panels) // across)
    figure = Figure((max(4.2 * across, 7), 3.1 * down + 1), layout="constrained")
    handles = {}
    for place, (title, own) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place)
        for impl, colour in colours.items():
            if pairs := [(_size(t.record.problem), t.seconds) for group in own for t in group if t.record.impl == impl]:
                handles[impl] = axes.scatter(
                    [x for x, _ in pairs], [y for _, y in pairs], s=10, alpha=0.7, color=colour, linewidths=0
                )
        winners = [(_size(g[0].record.problem), min(g, key=lambda t: t.seconds).record.impl) for g in own if len(g) > 1]
        for size, impl in crossovers(winners):
            axes.axvline(size, color=colours[impl], linestyle="--", linewidth=1)
            axes.text(
                size, 0.97, f" {impl}", transform=axes.get_xaxis_transform(), rotation=90, va="top", ha="right", size=7
            )
        _logarithmic(axes, "")
        axes.set_title(title, size=10)
    figure.suptitle("Time against elements. From a dashed line on, its implementation is usually the fastest", size=11)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=min(len(handles), across + 2), markerscale=2
    )
    return figure


def draw(groups: Groups, pricer: Pricer, folder: Path) -> list[Path]:
    impls = sorted({timing.record.impl for group in groups for timing in group})
    palette = colormaps["tab10" if len(impls) <= 10 else "tab20"]
    colours = {impl: palette(place % palette.N) for place, impl in enumerate(impls)}
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / "predicted.png", folder / "sizes.png"]
    with rc_context({"text.parse_math": False}):
        for path, figure in zip(paths, (_accuracy(groups, pricer, colours), _scaling(groups, colours)), strict=True):
            figure.savefig(path, dpi=110)
    return paths
