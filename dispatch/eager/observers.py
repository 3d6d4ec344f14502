"""Watching calls: perf logs, and the verbose log."""

import atexit
import logging
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from dispatch.core.desc import HOST
from dispatch.core.locks import after_fork, fork_safe_lock
from dispatch.heuristics.model import perflog
from dispatch.selection.candidates import Candidate
from dispatch.selection.descriptor import BaseDescriptor

logger = logging.getLogger("dispatch")

#: The default size at which a perf log stops growing.
MAX_LOG_BYTES = 1 << 30
#: Calls whose device time is not known yet. One more waits for the oldest.
MAX_PENDING = 256


class Watched(Protocol):
    """What observers see of a primitive."""

    candidate: Candidate
    run: Callable[[list[Any], Any], Any]
    #: What they keep for it.
    notes: dict[str, Any]

    @property
    def descriptor(self) -> BaseDescriptor: ...


class Observer(Protocol):
    #: The share of calls that it sees.
    sample: float

    def see(self, primitive: Watched, seconds: float, cold: bool) -> None: ...


#: Shared by all threads, and changed only in place.
active: list[Observer] = []
_pending: deque[tuple[list[Observer], Watched, float, bool, Callable[[bool], float | None]]] = deque()
_lock = fork_safe_lock()
_random = random.Random()


def watch(primitive: Watched, values: list[Any], out: Any, cold: bool) -> Any:
    watching = [observer for observer in active if observer.sample >= 1 or _random.random() < observer.sample]
    if not watching:
        return primitive.run(values, out)
    device = primitive.candidate.implementation.device
    start = time.perf_counter()
    if device is None:
        result = primitive.run(values, out)
        seconds = time.perf_counter() - start
        for observer in watching:
            observer.see(primitive, seconds, cold)
        return result
    result, device_seconds = device.timed(lambda: primitive.run(values, out))
    _pending.append((watching, primitive, time.perf_counter() - start, cold, device_seconds))
    _report_finished(keep=MAX_PENDING if primitive.descriptor.problem.result.device != HOST else 0)
    return result


def _report_finished(keep: int = 0) -> None:
    with _lock:
        while _pending:
            watching, primitive, on_host, cold, device_seconds = _pending[0]
            on_device = device_seconds(len(_pending) > keep)
            if on_device is None:
                return
            _pending.popleft()
            # The host queues the next call while the device works, so the slower of the two sets the pace.
            for observer in watching:
                observer.see(primitive, max(on_host, on_device), cold)


class _Verbose:
    sample = 1.0

    def see(self, primitive: Watched, seconds: float, cold: bool) -> None:
        predicted = 1e6 * (primitive.candidate.seconds or 0)
        note = ", first call" if cold else ""
        logger.info(
            "%s %.1f us (predicted %.1f%s): %s",
            primitive.candidate.impl,
            1e6 * seconds,
            predicted,
            note,
            primitive.descriptor.problem,
        )


class _PerfLog:
    def __init__(self, path: str | os.PathLike[str], sample: float, max_bytes: int) -> None:
        if not 0 < sample <= 1:
            raise ValueError(f"perf_log: sample must be above 0 and at most 1, got {sample}")
        if not max_bytes > 0:
            raise ValueError(f"perf_log: max_bytes must be positive, got {max_bytes}")
        self.sample, self.writer = sample, perflog.Writer(path, max_bytes)

    def see(self, primitive: Watched, seconds: float, cold: bool) -> None:
        if "record" not in primitive.notes:
            primitive.notes["record"] = primitive.descriptor.record(primitive.candidate).opening()
        self.writer.write(primitive.notes["record"], seconds, cold, 1 / self.sample)


@contextmanager
def perf_log(path: str | os.PathLike[str], *, sample: float = 1.0, max_bytes: int = MAX_LOG_BYTES) -> Iterator[None]:
    """Append a line to `path` for each call that any thread makes within the block.

    `sample` is the share of calls to record. The file stops growing at `max_bytes`. `{pid}` in the path stands for the
    process id.
    """
    log = _PerfLog(path, sample, max_bytes)
    active.append(log)
    try:
        yield
    finally:
        active.remove(log)
        try:
            _report_finished()
        finally:
            log.writer.close()


def _setting(name: str, kind: type, default: Any) -> Any:
    try:
        return kind(os.environ.get(name) or default)
    except ValueError:
        raise ValueError(f"{name} must be a number, got {os.environ[name]!r}") from None


def start_from_environment() -> None:
    if os.environ.get("DISPATCH_VERBOSE", "") not in ("", "0"):
        logger.setLevel(logging.INFO)
        fallback = logging.StreamHandler()
        fallback.setFormatter(logging.Formatter("dispatch: %(message)s"))
        # The program may set up logging after this import, and then has no use for a second copy of each line.
        fallback.addFilter(lambda record: not logging.root.handlers and len(logger.handlers) == 1)
        logger.addHandler(fallback)
        active.append(_Verbose())
    if path := os.environ.get("DISPATCH_PERF_LOG"):
        sample = _setting("DISPATCH_PERF_LOG_SAMPLE", float, 1)
        active.append(_PerfLog(path, sample, _setting("DISPATCH_PERF_LOG_MAX_BYTES", int, MAX_LOG_BYTES)))


@atexit.register
def _finish() -> None:
    with suppress(RuntimeError):  # A device that failed has nothing more to tell.
        _report_finished()


after_fork(_pending.clear)
after_fork(_random.seed)
