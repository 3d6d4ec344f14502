"""Fixed costs, memory and scaling: python -m benchmarks.overhead [--gpu]"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import dispatch as dp

OURS = "import numpy, dispatch; x = numpy.ones((2, 64, 8, 8), 'f4'); START; dispatch.group_norm(x, 32, post='silu')"
COMPILED = (
    "import torch, torch.nn.functional as F; x = torch.ones(2, 64, 8, 8); START; "
    "torch.compile(lambda x: F.silu(F.group_norm(x, 32)))(x)"
)


def per_call(call: Callable[[], Any], count: int = 10_000) -> float:
    call()
    return min(timeit.repeat(call, dp.synchronize, number=count, repeat=7)) / count


def in_new_process(code: str, **variables: str) -> tuple[float, float]:
    """The seconds from START to the end of the code, and of the whole process."""
    timed = f"import time; {code.replace('START', 'start = time.perf_counter()')}; print(time.perf_counter() - start)"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", timed], env=os.environ | variables, capture_output=True, check=True)
    return float(done.stdout), time.perf_counter() - start


def new_shapes(function: Callable[[np.ndarray], Any]) -> float:
    arrays = [np.ones((rows, 64), np.float32) for rows in range(9, 109)]
    for array in arrays:
        function(array)
    dp.cache_clear()
    return statistics.median(timeit.timeit(lambda array=array: function(array), number=1) for array in arrays)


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
        calls = ((function, args), (primitive, tensors), (peer, theirs))
        direct, built, reference = (per_call(lambda f=f, given=given: f(*given)) for f, given in calls)
        print(
            f"{op} on 64 elements, over PyTorch's time: "
            f"{direct / reference:.2f} by function, {built / reference:.2f} by primitive"
        )
    tiny = per_call(lambda: dp.relu(x))
    for name, function in {"relu": dp.relu, "layer_norm": lambda rows: dp.layer_norm(rows, x)}.items():
        print(f"{name} on a new shape, in cached tiny calls: {new_shapes(function) / tiny:.0f}")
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
            seconds.append(per_call(lambda x=x: dp.group_norm(x, 32, post="silu", out=x), 1))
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
    x = dp.to_device(np.random.default_rng(0).standard_normal(64, np.float32))
    for name, call in {
        "relu": lambda: dp.relu(x),
        "add": lambda: dp.add(x, x),
        "layer_norm": lambda: dp.layer_norm(x, x, x),
    }.items():
        print(f"host time of {name}: {1e6 * per_call(call, 500):.1f} us")
    for megabytes in (16, 64, 512):
        array = np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32), megabytes << 18)
        tensor = dp.to_device(array)
        up, down = (
            array.nbytes / per_call(call, 2) / 1e9
            for call in (lambda a=array: dp.to_device(a), lambda t=tensor: np.asarray(t))
        )
        print(f"{megabytes} MiB: {up:.0f} GB/s to the device, {down:.0f} GB/s back")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    (on_device if parser.parse_args().gpu else on_host)()
