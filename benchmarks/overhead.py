"""Fixed costs, memory and scaling: python -m benchmarks.overhead [--gpu]"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import dispatch as dp
from dispatch.core.implementation import loaded_kernels
from dispatch.heuristics.tuning import measuring, workloads

OURS = "import numpy, dispatch; x = numpy.ones((2, 64, 8, 8), 'f4'); START; dispatch.group_norm(x, 32, post='silu')"
COMPILED = (
    "import torch, torch.nn.functional as F; x = torch.ones(2, 64, 8, 8); START; "
    "torch.compile(lambda x: F.silu(F.group_norm(x, 32)))(x)"
)


def per_call(
    calls: dict[str, Callable[[], Any]], count: int, wait: Callable[[], Any] = dp.synchronize
) -> dict[str, float]:
    """The least of several bursts of each call. They take turns, so that a disturbance falls on all alike."""
    rounds = [{name: measuring.burst(call, count, wait) for name, call in calls.items()} for _ in range(15)]
    return {name: min(times[name] for times in rounds[1:]) for name in calls}


def in_new_process(code: str, **variables: str) -> tuple[float, float]:
    """The seconds from START to the end of the code, and of the whole process."""
    timed = f"import time; {code.replace('START', 'start = time.perf_counter()')}; print(time.perf_counter() - start)"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", timed], env=os.environ | variables, capture_output=True, check=True)
    return float(done.stdout), time.perf_counter() - start


def new_shapes(place: str) -> None:
    """Each op runs on some sizes to compile its kernels, and is then timed on others: a first call less a second."""

    def given(*shape: int) -> Any:
        return dp.to_device(np.random.default_rng(0).standard_normal(shape, np.float32), place)

    each, weight = given(64), dp.constant(given(64, 64))
    bias, filters = given(16), dp.constant(given(16, 16, 3, 3))
    calls: dict[str, Callable[[int], Callable[[], Any]]] = {
        "relu": lambda n: partial(dp.relu, given(n, 64)),
        "layer_norm": lambda n: partial(dp.layer_norm, given(n, 64), each, each),
        "matmul": lambda n: partial(dp.matmul, given(n, 64), weight, each, post="gelu"),
        "conv2d": lambda n: partial(dp.conv2d, given(1, n, 12, 16).transpose(0, 3, 1, 2), filters, bias, padding=1),
    }
    tiny = per_call({"relu": partial(dp.relu, each)}, 500)["relu"]
    for name, make in calls.items():
        for size in range(9, 300, 3):
            make(size)()
        unseen = [make(size) for size in range(10, 300, 3)]
        extra = statistics.median(measuring.burst(call, 1) - measuring.burst(call, 1) for call in unseen)
        print(f"{name} on a new shape: {1e6 * extra:.0f} us beyond the call, or {extra / tiny:.0f} cached tiny calls")


def compile_times() -> None:
    """To be run with an empty cache. The first problem also loads numba, and is left out."""
    seconds = []
    for problem in itertools.islice(workloads.drawn(2027), 70):
        descriptor, known = dp.describe(problem, impl="numba"), len(loaded_kernels)
        taken = measuring.burst(descriptor.create, 1)
        new = len(loaded_kernels) - known
        seconds += [taken / new for _ in range(new * bool(known))]
    median, worst = statistics.median(seconds), max(seconds)
    print(f"compiling one of {len(seconds)} kernels: median {median:.3f} s, longest {worst:.2f} s")


def on_host() -> None:
    import torch

    random = np.random.default_rng(0)
    x, weight = random.standard_normal(64, np.float32), random.standard_normal(4, np.float32)
    image = x.reshape(1, 4, 4, 4)
    peers = {"relu": torch.relu, "add": torch.add, "group_norm": torch.nn.functional.group_norm}
    for op, args in {"relu": (x,), "add": (x, x), "group_norm": (image, 2, weight, weight)}.items():
        tensors = [arg for arg in args if isinstance(arg, np.ndarray)]
        theirs = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        function, primitive, peer = getattr(dp, op), dp.describe(op, *args).create(), peers[op]
        calls = {
            "ours": partial(function, *args),
            "built": partial(primitive, *tensors),
            "peer": partial(peer, *theirs),
        }
        direct, built, reference = per_call(calls, 10_000).values()
        print(
            f"{op} on 64 elements, over PyTorch's time: "
            f"{direct / reference:.2f} by function, {built / reference:.2f} by primitive"
        )
    new_shapes("cpu")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from benchmarks.overhead import compile_times; compile_times()"]
        subprocess.run(command, env=os.environ | {"DISPATCH_CACHE_DIR": folder}, check=True)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        cold = (
            in_new_process(OURS, DISPATCH_CACHE_DIR=ours)[0]
            / in_new_process(COMPILED, TORCHINDUCTOR_CACHE_DIR=theirs)[0]
        )
        warm = min(in_new_process(OURS, DISPATCH_CACHE_DIR=ours)[1] for _ in range(3))
    print(f"first call with an empty cache, over torch.compile's: {cold:.2f}")
    print(
        f"new process to first result, over `import torch`: "
        f"{warm / min(in_new_process('START; import torch')[1] for _ in range(3)):.2f}"
    )

    for layout in ("nchw", "nhwc"):
        seconds = []
        for batch in (8, 80):
            x = dp.reorder(np.resize(random.standard_normal(1_000_003, np.float32), (batch, 128, 128, 128)), layout)
            seconds += per_call({layout: partial(dp.group_norm, x, 32, post="silu", out=x)}, 1).values()
        dp.cache_clear()
        tracemalloc.start()
        dp.group_norm(x, 32, post="silu", out=x)
        scratch = tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        print(
            f"group norm + silu, {layout}: ten times the size takes {seconds[1] / seconds[0]:.1f}x; "
            f"scratch is {scratch:.2%} of x"
        )


def on_device() -> None:
    import torch

    values = np.random.default_rng(0).standard_normal(64, np.float32)
    x, t, functional = dp.to_device(values), torch.from_numpy(values).cuda(), torch.nn.functional
    for name, (ours, theirs) in {
        "relu": (partial(dp.relu, x), partial(torch.relu, t)),
        "add": (partial(dp.add, x, x), partial(torch.add, t, t)),
        "layer_norm": (partial(dp.layer_norm, x, x, x), partial(functional.layer_norm, t, (64,), t, t)),
    }.items():
        # The wait for the last kernel is a few thousandths of a burst.
        times = per_call({"ours": ours, "peer": theirs}, 500, lambda: (dp.synchronize(), torch.cuda.synchronize()))
        print(f"host time of {name}: {1e6 * times['ours']:.2f} us, {times['ours'] / times['peer']:.2f} of PyTorch's")
    new_shapes(x.device)
    for megabytes in (16, 64, 512):
        array = np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32), megabytes << 18)
        tensor = dp.to_device(array)
        calls = {"up": partial(dp.to_device, array), "down": partial(np.asarray, tensor)}
        up, down = (array.nbytes / seconds / 1e9 for seconds in per_call(calls, 2).values())
        print(f"{megabytes} MiB: {up:.0f} GB/s to the device, {down:.0f} GB/s back")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    (on_device if parser.parse_args().gpu else on_host)()
