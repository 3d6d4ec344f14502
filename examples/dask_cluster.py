"""Run ops over a Dask array on a cluster, with each worker writing a perf log, and fit the logs together.

The cluster here is local. On a real one, log to a shared folder or gather the files afterwards.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import dask.array
import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin

import dispatch as dp


class Logging(WorkerPlugin):
    def __init__(self, folder):
        self.folder = folder

    def setup(self, worker):
        dp.set_num_threads(1)  # The workers share the machine's cores.
        self.stack = ExitStack()
        self.stack.enter_context(dp.perf_log(self.folder / f"worker-{worker.name}.jsonl"))

    def teardown(self, worker):
        self.stack.close()


def main(folder):
    gain = dp.constant(np.linspace(0.5, 1.5, 256, dtype=np.float32))
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        client.register_plugin(Logging(folder))
        # A norm needs its whole axis, so the array is cut only along the rows.
        chunks = ((50, 200, 800, 3200, 6400) * 6, 256)
        x = dask.array.random.default_rng(0).standard_normal((sum(chunks[0]), 256), chunks=chunks, dtype=np.float32)
        y = x.map_blocks(lambda block: dp.layer_norm(block, gain, post="gelu"), meta=np.empty((0, 0), np.float32))
        print(f"mean of {y.size:,} results: {y.mean().compute():.3f}")
    logs = sorted(folder.glob("worker-*.jsonl"))
    result = dp.fit(logs, folder / "model.json")
    print(f"{result.lines} calls from {len(logs)} workers; the model is {'accepted' if result.accepted else 'refused'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
