"""How good the model's choices are on fresh problems: python -m benchmarks.choice [--problems N] [--seed S]

Every plausible candidate is timed through the public call. The problems come from another seed than calibration's.
"""

import argparse
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from dispatch.eager import text
from dispatch.heuristics.model import perflog, store
from dispatch.heuristics.model.perflog import Timing
from dispatch.heuristics.tuning import calibration, fitting, measuring, workloads
from dispatch.selection.explain import columns

Group = Sequence[Timing]


def measure(problems: Sequence[str], log: str, seconds: float) -> None:
    start = time.monotonic()
    with closing(perflog.Writer(log)) as writer:
        for problem in itertools.takewhile(lambda _: time.monotonic() - start < seconds, problems):
            call = text.parse(problem)
            descriptor = call.describe()
            candidates = measuring.plausible(measuring.runnable(descriptor), 10, 0.002)
            times = measuring.race(measuring.calls_of(call, candidates), 9)
            for candidate in candidates:
                if candidate.impl in times:
                    writer.write(descriptor.record(candidate).opening(), times[candidate.impl])


def _first_of(group: Group, order: Sequence[str]) -> Timing:
    return min(group, key=lambda timing: order.index(timing.record.impl) if timing.record.impl in order else len(order))


def policies(groups: Sequence[Group]) -> dict[str, Callable[[Group], Timing]]:
    """The rivals know where the operands live, and take their next where one cannot run or was not timed."""
    names = sorted({timing.record.impl for group in groups for timing in group})
    tiles = ["numba:tiled-parallel", "numba:parallel", "numba:tiled-serial", "numba:serial"]

    def by_place(group: Group, on_host: Sequence[str]) -> Timing:
        return _first_of(group, ["opencl:tile64", "opencl:direct"] if "@" in group[0].record.problem else on_host)

    def threshold(group: Group) -> Timing:
        large = text.parse(group[0].record.problem.replace("@device", "")).describe().problem.operands[0].size > 20_000
        return by_place(group, tiles if large else tiles[2:])

    def single(name: str, group: Group) -> Timing:
        """One that has every op. Where it was too slow to be timed, the slowest that was stands in."""
        own = [timing for timing in group if timing.record.impl == name]
        return max(own or group, key=lambda timing: timing.seconds)

    general = [name for name in names if re.fullmatch(r"reference:.*|opencl:direct|numba:(serial|parallel\d*)", name)]
    best = max(general, key=lambda name: sum(math.log(1 / single(name, group).seconds) for group in groups))
    return {
        "the model": lambda group: min(group, key=lambda timing: fitting.predicted(timing, store.pricer())),
        "first supported in a fixed order": partial(by_place, on_host=tiles),
        f"the best single one ({best})": partial(single, best),
        "threads above 20,000 elements": threshold,
    }


def judge(groups: Sequence[Group]) -> None:
    rows, worst = [["policy", "problems", "share of the best speed", "loss at 95%", "worst"]], []

    def add(name: str, choose: Callable[[Group], Timing], some: Sequence[Group]) -> list[float]:
        losses = [choose(group).seconds / min(timing.seconds for timing in group) for group in some]
        if losses:
            score = fitting.Score.of(losses)
            rows.append([name, str(len(some)), f"{score.share:.1%}", f"{score.loss_95:.2f}x", f"{score.worst:.2f}x"])
        return losses

    for name, choose in policies(groups).items():
        losses = add(name, choose, groups)
        if name == "the model":
            worst = sorted(zip(losses, ((g[0].record.problem, choose(g).record.impl) for g in groups), strict=True))[
                :-4:-1
            ]
            add("  on host operands", choose, [g for g in groups if "@" not in g[0].record.problem])
            add("  on device operands", choose, [g for g in groups if "@" in g[0].record.problem])
            add(
                "  on products and convolutions",
                choose,
                [g for g in groups if g[0].record.problem.startswith(("matmul", "linear", "einsum", "conv"))],
            )
            sent = Counter(
                g[0].record.problem.split()[0]
                for g in groups
                if "@" not in g[0].record.problem and "opencl" in choose(g).record.impl
            )
    print(columns(rows, right=[1, 2, 3, 4]))
    print(f"\nhost problems that the model sends to a device: {dict(sent)}")
    for loss, (problem, impl) in worst:
        print(f"{loss:.2f}x with {impl}: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=300)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop measuring after this long")
    parser.add_argument(
        "--log", default="choice.jsonl", help="where the timings go; with --problems 0, judge those in it"
    )
    args = parser.parse_args()
    if args.problems:
        measure(
            list(itertools.islice(workloads.drawn(args.seed, calibration.places()), args.problems)),
            args.log,
            args.seconds,
        )
    judge(perflog.read(args.log).comparisons())


if __name__ == "__main__":
    main()
