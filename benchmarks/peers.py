"""Time a suite against the peers: python -m benchmarks.peers [memory|compute|layers] [--gpu] -o FOLDER"""

import argparse
import json
import math
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import suites, summary, worker

CPU_PEERS = ["PyTorch", "ONNX Runtime", "OpenVINO", "torch.compile", "NumPy"]
GPU_PEERS = ["PyTorch", "torch.compile"]


def contend(name: str, rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    """Several processes may compile at once, but each then times alone."""
    context = multiprocessing.get_context("spawn")
    jobs = args.jobs if name in (worker.OURS, "torch.compile") else 1
    tasks = [
        (row["problem"], row.get("sample"), min(summary.peer_times(row).values(), default=math.inf)) for row in rows
    ]
    workers = []
    for share in range(jobs):
        ours, theirs = context.Pipe()
        process = context.Process(
            target=worker.work, args=(name, args.gpu, tasks[share::jobs], not args.unchecked, theirs)
        )
        process.start()
        theirs.close()
        workers.append((process, ours))
    results = {}
    try:
        for _, pipe in workers:
            pipe.recv()
        for process, pipe in workers:
            pipe.send(None)
            results |= pipe.recv()
            # Its shutdown would take a core from the next one's first rows.
            process.kill()
            process.join()
    finally:
        for process, _ in workers:
            process.kill()
    for row in rows:
        row["times"][name] = result = dict(results[row["problem"]])
        row["sample"] = result.pop("sample", row.get("sample"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["memory", "compute", "layers"], default="memory")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("build/benchmarks"), help="for the table, chart and data"
    )
    parser.add_argument("--gpu", action="store_true", help="operands on the default device, against PyTorch on CUDA")
    parser.add_argument("--peers", nargs="*", choices=CPU_PEERS, help="default: all")
    parser.add_argument("--match", default="", help="only the rows whose problem matches this regular expression")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the fresh shapes")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile and check at once")
    parser.add_argument("--unchecked", action="store_true", help="skip the comparison with the reference, while tuning")
    args = parser.parse_args()
    # These would hold OpenBLAS to an older kernel than its best.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    listed = getattr(suites, args.suite)("@device" * args.gpu, args.seed)
    rows = [
        {**row._asdict(), "times": {}} for row in listed if row.part == "floor" or re.search(args.match, row.problem)
    ]
    stem = args.output / f"{args.suite}-{'gpu' if args.gpu else 'cpu'}"
    args.output.mkdir(parents=True, exist_ok=True)
    for name in [worker.OURS, *(args.peers if args.peers is not None else GPU_PEERS if args.gpu else CPU_PEERS)]:
        print(f"{time.strftime('%X')} timing {name}", file=sys.stderr, flush=True)
        contend(name, [row for row in rows if name == worker.OURS or row["part"] != "blocked"], args)
        kept = [{key: value for key, value in row.items() if key != "sample"} for row in rows]
        stem.with_suffix(".json").write_text(json.dumps({"seed": args.seed, "rows": kept}))
    summary.write(stem)


if __name__ == "__main__":
    main()
