"""Perf logs: JSON Lines, in which every line stands alone. docs/formats.md lists the fields."""

import _thread
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dispatch.core import host
from dispatch.core.errors import FormatError
from dispatch.heuristics.model import Work, amounts, check_version, expect, facts_from_json, facts_to_json

if TYPE_CHECKING:
    from dispatch.descriptor import Candidate, Descriptor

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

    @classmethod
    def of(cls, descriptor: "Descriptor", candidate: "Candidate") -> "Record":
        impl, seconds = candidate.implementation, candidate.seconds
        classes = dict.fromkeys([host.facts().hardware, *(work.facts.hardware for work in candidate.work)])
        return cls(
            str(descriptor.problem),
            impl.name,
            impl.revision,
            impl.threads,
            descriptor.threads,
            " + ".join(classes),
            None if seconds == math.inf else seconds,
            candidate.work,
        )

    @property
    def machine(self) -> tuple[str, int]:
        """Times are compared only within one of these."""
        return self.hardware.partition(" + ")[0], self.usable_threads

    def opening(self) -> bytes:
        """The line, as far as it is the same for every call."""
        work = [
            {
                **facts_to_json(item.facts),
                "cost": item.cost,
                "revision": item.revision,
                "terms": {name: float(f"{amount:.6g}") for name, amount in item.terms.items() if amount},
            }
            for item in self.work
        ]
        return json.dumps({"version": VERSION, **self._asdict(), "work": work}, separators=(",", ":")).encode()[:-1]


class Writer:
    """Appends each line with one write, so that threads and processes can share a file."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: float = math.inf) -> None:
        self.pattern, self.max_bytes = os.path.abspath(path), max_bytes
        self._has_left_out = False
        self._open()

    def _open(self) -> None:
        self._pid, self._lock = os.getpid(), _thread.RLock()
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


_HEAD = {"problem": str, "impl": str, "revision": int, "threads": int, "usable_threads": int, "hardware": str}


def _record(line: dict[str, Any]) -> Record:
    head: Any = [expect(line, key, kind) for key, kind in _HEAD.items()]
    work = [
        Work(facts_from_json(item), expect(item, "cost", str), expect(item, "revision", int), amounts(item, "terms"))
        for item in expect(line, "work", list)
    ]
    if not any(any(item.terms.values()) for item in work):
        raise ValueError("'work' has no terms")
    return Record._make((*head, None if line.get("predicted") is None else expect(line, "predicted", float), work))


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
    #: For each record, the parts of a line that were checked, so that a line which repeats them needs no check.
    checked: dict[str, tuple[Any, Record]] = {}
    for path in files:
        for number, raw in numbered_lines(path):
            try:
                if not (text := raw.decode("utf-8-sig").strip()):
                    continue
                line = json.loads(text)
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
                check_version(line, VERSION)
                key, body = repr([line.get(name) for name in _HEAD]), (line.get("work"), line.get("predicted"))
                if key not in checked or checked[key][0] != body:
                    checked[key] = body, _record(line)
                record = checked[key][1]
                seconds, weight = expect(line, "measured", float), expect(line, "weight", float)
                compiled = expect(line, "compiled", bool)
            except ValueError as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
            log.lines += 1
            log.problems[record.problem] = None
            if compiled:
                log.compiling += 1
            else:
                log.timing(record).add(seconds, weight)
    if not log.lines:
        torn = ", only a torn line" if log.torn else ""
        raise FormatError(f"{', '.join(map(str, files)) or 'no log was given'}: empty: it holds no measurement{torn}")
    return log
