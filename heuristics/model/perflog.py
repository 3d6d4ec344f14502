"""Perf logs: JSON Lines, in which every line stands alone. docs/formats.md lists the fields."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dispatch.core.errors import FormatError
from dispatch.core.locks import RLock
from dispatch.heuristics.model.costs import Work
from dispatch.heuristics.model.schema import Amount, Count, WithFacts, check_amounts, facts_field, validated

VERSION = 1
MAX_LINE_BYTES = 1 << 20

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_logger = logging.getLogger("dispatch")

_START = b'{"version":'
#: Times are counted in bins 2% wide, so that a median takes the same memory for any number of lines.
_BINS_PER_E = 50


class Record(NamedTuple):
    """What a line says besides its measurement."""

    problem: str
    impl: str
    revision: int
    threads: int
    usable_threads: int
    #: The host's class, and with it the device's if one took part.
    hardware: str
    predicted: float | None
    work: Sequence[Work]

    @property
    def machine(self) -> tuple[str, int]:
        """Times are compared only within one of these."""
        return self.hardware.partition(" + ")[0], self.usable_threads

    def opening(self) -> bytes:
        """The line, as far as it is the same for every call."""
        work = [
            _StoredWork(
                **facts_field(item.facts),
                cost=item.cost,
                revision=item.revision,
                terms={name: float(f"{amount:.6g}") for name, amount in item.terms.items() if amount},
            )
            for item in self.work
        ]
        fields = {"version": VERSION, **self._asdict(), "work": msgspec.to_builtins(work)}
        return json.dumps(fields, separators=(",", ":")).encode()[:-1]


class _StoredWork(WithFacts, kw_only=True):
    cost: str
    revision: Count
    terms: dict[str, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_amounts(self.terms)


class _Line(Struct):
    problem: str
    impl: str
    revision: Count
    threads: Count
    usable_threads: Count
    hardware: str
    work: list[_StoredWork]
    measured: Amount
    weight: Amount
    compiled: bool
    predicted: Amount | None = None

    def __post_init__(self) -> None:
        if not any(any(item.terms.values()) for item in self.work):
            raise ValueError("`work` has no terms")

    @property
    def record(self) -> Record:
        work = [Work(item.facts, item.cost, item.revision, item.terms) for item in self.work]
        head = self.problem, self.impl, self.revision, self.threads, self.usable_threads, self.hardware
        return Record(*head, self.predicted, work)


class Writer:
    """Appends each line with one write, so that threads and processes can share a file."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: float = math.inf) -> None:
        self.pattern, self.max_bytes = os.path.abspath(path), max_bytes
        self._has_left_out = False
        self._open()

    def _open(self) -> None:
        self._pid, self._lock = os.getpid(), RLock()
        self.path = Path(self.pattern.replace("{pid}", str(self._pid)))
        self._file = self.path.open("a+b", buffering=0)
        if size := os.fstat(self._file.fileno()).st_size:
            self._file.seek(max(size - MAX_LINE_BYTES, 0))
            self._end_last_line(size, self._file.read(min(size, MAX_LINE_BYTES)).rpartition(b"\n")[2])

    def _end_last_line(self, size: int, tail: bytes) -> None:
        """A line that a killed process left torn must not end up in the middle of the log."""
        if not tail or os.fstat(self._file.fileno()).st_size != size:
            return
        if _START.startswith(tail[: len(_START)]) and not tail.rstrip().endswith((b"true}", b"false}")):
            self._file.truncate(size - len(tail))
        else:
            self._file.write(b"\n")

    def write(self, opening: bytes, seconds: float, compiled: bool = False, weight: float = 1) -> None:
        line = b'%s,"measured":%.6g,"weight":%g,"compiled":%s}\n' % (
            opening,
            seconds,
            weight,
            b"true" if compiled else b"false",
        )
        if len(line) > MAX_LINE_BYTES:
            # No command could read the log any more.
            if not self._has_left_out:
                self._has_left_out = True
                _logger.warning(
                    "the perf log %s leaves out calls whose line is over %d bytes", self.path, MAX_LINE_BYTES
                )
            return
        try:
            if self._pid != os.getpid():
                self._open()
            with self._lock:
                if self._file.closed:
                    return
                if os.fstat(self._file.fileno()).st_size + len(line) > self.max_bytes:
                    raise OSError(f"it has reached its limit of {self.max_bytes:,} bytes")
                if self._file.write(line) < len(line):
                    raise OSError("the disk is full")
        except OSError as error:
            _logger.warning("the perf log %s records no more calls: %s", self.path, error)
            self.close()

    def close(self) -> None:
        # In a forked child, the lock may be one that another thread of the parent held.
        with self._lock if self._pid == os.getpid() else nullcontext():
            self._file.close()


@dataclass
class Timing:
    """All measurements of one implementation on one problem and machine."""

    record: Record
    #: The calls that the lines stand for, and the time of those.
    calls: float = 0.0
    total: float = 0.0
    bins: dict[int, list[float]] = field(default_factory=dict)

    def add(self, seconds: float, weight: float = 1) -> None:
        self.calls += weight
        self.total += seconds * weight
        seconds = max(seconds, 1e-9)  # A clock too coarse to see the call.
        entry = self.bins.setdefault(round(math.log(seconds) * _BINS_PER_E), [0, 0.0])
        entry[0] += 1
        entry[1] += seconds

    @property
    def seconds(self) -> float:
        """The median."""
        left = sum(count for count, _ in self.bins.values()) / 2
        for _, (count, total) in sorted(self.bins.items()):
            if (left := left - count) <= 0:
                return total / count
        return math.nan


@dataclass
class Log:
    """The lines of some logs, gathered by problem."""

    timings: dict[tuple[Any, ...], Timing] = field(default_factory=dict)
    lines: int = 0
    compiling: int = 0
    torn: int = 0
    #: The text of each problem in order of appearance, also of those that were only seen compiling.
    problems: dict[str, None] = field(default_factory=dict)

    def timing(self, record: Record) -> Timing:
        key = tuple(record[:6])
        return self.timings.get(key) or self.timings.setdefault(key, Timing(record))

    def comparisons(self) -> list[list[Timing]]:
        """The timings in groups of one problem on one machine."""
        groups: dict[tuple[Any, ...], list[Timing]] = {}
        for _, timing in sorted(self.timings.items()):
            groups.setdefault((timing.record.machine, timing.record.problem), []).append(timing)
        return list(groups.values())


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise FormatError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
            yield number, line


def read(paths: Paths) -> Log:
    log, files = Log(), as_paths(paths)
    for path in files:
        for number, raw in numbered_lines(path):
            try:
                if not (text := raw.decode("utf-8-sig").strip()):
                    continue
                parsed = json.loads(text)
            except (ValueError, RecursionError) as error:
                if not raw.endswith(b"\n") and raw.lstrip(b"\xef\xbb\xbf").startswith(b"{"):
                    log.torn += 1
                    continue
                cause = (
                    "not UTF-8 text"
                    if isinstance(error, UnicodeError)
                    else f"not JSON ({getattr(error, 'msg', error)})"
                )
                raise FormatError(f"{path}, line {number}: {cause}") from None
            try:
                line = validated(parsed, _Line, VERSION)
            except ValueError as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
            log.lines += 1
            log.problems[line.problem] = None
            if line.compiled:
                log.compiling += 1
            else:
                log.timing(line.record).add(line.measured, line.weight)
    if not log.lines:
        torn = ", only a torn line" if log.torn else ""
        raise FormatError(f"{', '.join(map(str, files)) or 'no log was given'}: empty: it holds no measurement{torn}")
    return log
