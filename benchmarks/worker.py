"""One contender's process: it checks and times its share of a suite's rows."""

import ctypes
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import dispatch as dp
from dispatch.eager import text
from dispatch.heuristics.tuning import measuring
from dispatch.tensor import devices
from dispatch.testing import comparing, filling

OURS = "dispatch"
#: On a GPU a burst rotates through at least this many bytes of inputs, twice an H100's L2 cache.
ROTATED_BYTES, MAX_SETS = 100 << 20, 64
BURST_SECONDS, BURSTS = 0.006, 7
#: A peer that takes this many times the fastest time so far is timed once.
HOPELESS = 8
SAMPLES = 512


class Contender:
    def __init__(self, name: str, on_gpu: bool) -> None:
        self.name, self.on_gpu = name, on_gpu
        self.compiled: dict[str, Any] = {}
        self.synchronize: Callable[[], Any] = dp.synchronize
        if on_gpu and name != OURS:
            import torch

            self.synchronize = torch.cuda.synchronize

    def calls(self, problem: str) -> list[Callable[[], Any]]:
        """The call, on each of the sets of inputs that a burst rotates through."""
        call = text.parse(problem.replace("@device", ""))
        described = call.describe("reference").problem
        nbytes = sum(desc.nbytes for desc in described.operands)
        sets = range(min(math.ceil(ROTATED_BYTES / nbytes), MAX_SETS) if self.on_gpu else 1)
        arguments = filling.filled(text.parse(problem) if self.name == OURS else call)
        if self.name == OURS:

            def copied(op: str, name: str, value: Any) -> Any:
                return dp.astype(value, value.dtype) if isinstance(value, dp.Tensor) else value

            return [
                _as_users_write(call.op, filling.mapped(arguments, copied, call.op) if n else dict(arguments))
                for n in sets
            ]
        if self.name == "NumPy":
            from benchmarks import peer_numpy

            arrays = filling.mapped(
                arguments, lambda op, name, v: np.asarray(v) if isinstance(v, dp.Tensor) else v, call.op
            )
            return [peer_numpy.chained(peer_numpy.OPS, call.op, arrays)]
        if self.name in ("ONNX Runtime", "OpenVINO"):
            from benchmarks import peer_onnx

            return [peer_onnx.function_of(call.op, arguments, described.result, self.name == "OpenVINO")]
        from benchmarks import peer_torch

        device = "cuda" if self.on_gpu else "cpu"
        tensors = filling.mapped(arguments, lambda op, name, value: peer_torch.converted(value, device), call.op)
        function, inputs = peer_torch.function_of(call.op, tensors, self.name == "torch.compile")
        function = self.compiled.setdefault(problem, function)
        return [partial(function, *[tensor.clone() if n else tensor for tensor in inputs]) for n in sets]

    def burst(self, calls: Sequence[Callable[[], Any]], count: int) -> float:
        return measuring.burst(calls, count, self.synchronize)

    def seconds(self, calls: Sequence[Callable[[], Any]], fastest: float) -> float:
        first = self.burst(calls, len(calls))
        if first > max(HOPELESS * fastest, BURST_SECONDS):
            return first
        count = len(calls) * math.ceil(BURST_SECONDS / len(calls) / self.burst(calls, len(calls)))
        return statistics.median(self.burst(calls, count) for _ in range(BURSTS if first < 0.03 else 3))

    def device_seconds(self, calls: list[Callable[[], Any]]) -> float:
        if self.name != OURS:
            from benchmarks import peer_torch

            return peer_torch.graph_seconds(calls)
        readings = [devices.find().timed(call)[1] for call in calls * max(1, 16 // len(calls))]
        return statistics.median(reading(True) or 0 for reading in readings)


def _as_users_write(op: str, arguments: dict[str, Any]) -> Callable[[], Any]:
    if "post" in arguments:
        steps = [(name, *fields.values()) if fields else name for name, fields in arguments["post"]]
        arguments["post"] = steps[0] if len(steps) == 1 else steps
    return partial(getattr(dp, op), **arguments)


def _sample(result: Any) -> np.ndarray:
    result = result[0] if isinstance(result, tuple) else result
    values = np.asarray(result.cpu() if hasattr(result, "cpu") else result)
    return values.flat[np.linspace(0, values.size - 1, SAMPLES, dtype=int)].astype(float)


def _agrees(result: Any, expected: list[float]) -> bool:
    """A peer only has to compute the same function, however roughly."""
    return (
        np.isclose(_sample(result), expected, rtol=0.02, atol=0.02 * np.abs(expected).mean(), equal_nan=True).mean()
        > 0.95
    )


def _checked(problem: str, checks: bool) -> dict[str, Any]:
    call = text.parse(problem)
    impl = call.describe().impl
    if checks and (errors := comparing.compare(call, [impl])):
        raise AssertionError(f"{problem}: {errors}")
    return {"impl": impl}


def keep_freed_memory() -> bool:
    """What MALLOC_MMAP_MAX_=0 and a large MALLOC_TRIM_THRESHOLD_ do, without compiling everything again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    return bool(mallopt and mallopt(-4, 0) and mallopt(-1, -1))


def work(name: str, on_gpu: bool, rows: Sequence[tuple[str, Any, float]], checks: bool, pipe: Any) -> None:
    """`rows` are problems, each with a sample of its result and the fastest time so far. Times only when told to."""
    warnings.simplefilter("ignore")
    contender = Contender(name, on_gpu)
    results = {problem: _checked(problem, checks) if name == OURS else {} for problem, _, _ in rows}
    for problem in results if name == "torch.compile" else ():
        with suppress(Exception):  # It is reported below.
            contender.calls(problem)[0]()
    pipe.send(None)
    pipe.recv()
    for first_pass in (True, False):
        if not first_pass and (name == OURS or on_gpu or not keep_freed_memory()):
            break
        for problem, expected, fastest in rows:
            result = results[problem]
            if "error" in result or result.get("seconds", 0) > HOPELESS * fastest:
                continue
            try:
                calls = contender.calls(problem)
                output = calls[0]()
            except Exception as error:
                if name == OURS:
                    raise
                result["error"] = str(error)[:200]
                continue
            if name == OURS:
                result["sample"] = _sample(output).tolist()
            elif not _agrees(output, expected):
                result["error"] = "a different result"
                continue
            del output
            result["seconds"] = min(result.get("seconds", math.inf), contender.seconds(calls, fastest))
            if on_gpu:
                result["device seconds"] = contender.device_seconds(calls)
    pipe.send(results)
