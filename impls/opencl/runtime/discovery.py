"""Which OpenCL devices there are. Each is tried in a child process first, as a broken driver can abort or hang."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dispatch.core.device import Device
from dispatch.core.errors import Unimplemented
from dispatch.core.locks import after_fork, fork_safe_lock, importing
from dispatch.core.quiet import ignoring
from dispatch.impls.opencl.runtime import probe, traces

#: A driver's first build takes a few seconds on a slow machine.
PROBE_SECONDS = 30.0

_KINDS = ("gpu", "cpu", "simulator")


@dataclass
class Entry:
    """A device that a driver lists."""

    place: str
    name: str
    platform: str
    driver: str
    #: Why it cannot be used, or None.
    reason: str | None = None
    device: Device | None = None


_lock = fork_safe_lock()
_entries: list[Entry] | None = None
#: Why there are no entries.
_failure = "no OpenCL driver lists a device"
_opened: list[Any] = []
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = _forked or bool(_opened)


after_fork(_after_fork)


def _can_start_python() -> bool:
    """In a frozen application, or one that embeds Python, `sys.executable` would start the application again."""
    frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
    return not frozen and "python" in Path(sys.executable or "").name.lower()


def _run_probe(skipped: Sequence[str]) -> tuple[list[dict[str, Any]], str | None]:
    """The probe's reports, and how it ended if that was not in the usual way."""
    if not _can_start_python():
        with importing, traces.undone(), ignoring(UserWarning):
            return list(probe.trials(skipped)), None
    limit = float(os.environ.get("DISPATCH_PROBE_SECONDS", PROBE_SECONDS))
    command = [sys.executable, "-P", probe.__file__, *skipped]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit, env=environment)
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"ended the process that tried it (status {done.returncode}) {last_words}" if done.returncode else None
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"did not answer within {limit:g} s"
    except OSError as error:
        output, ending = b"", f"could not be tried: {error}"
    reports = []
    for line in output.splitlines():
        with suppress(ValueError):  # A driver may print lines of its own.
            reports += [json.loads(line)] if line.startswith(b"{") else []
    return reports, ending and f"the driver {ending.strip()}"


def _probe() -> list[Entry]:
    global _failure
    found: dict[str, Entry] = {}
    while True:
        reports, ending = _run_probe(list(found))
        on_trial = None
        for report in reports:
            if "failure" in report:
                _failure = report["failure"]
            elif "name" in report:
                on_trial = found[report["place"]] = Entry(**report)
            else:
                found[report["place"]].reason, on_trial = report["reason"], None
        if on_trial is None:
            _failure = ending or _failure
            break
        on_trial.reason = ending or "the driver ended the process that tried it"
    # Two driver files can name the same library.
    unique: dict[tuple[str, ...], Entry] = {}
    for entry in sorted(found.values(), key=lambda entry: entry.reason is not None):
        unique.setdefault((entry.name, entry.platform, entry.driver, entry.place.partition(".")[2]), entry)
    return list(unique.values())


def entries() -> list[Entry]:
    """All devices: the usable ones first, and of those the best."""
    global _entries
    with _lock:
        listed = _probe() if _entries is None else []
        # Under gevent, another greenlet of this thread may have got here while this one waited for the probe.
        if _entries is None:
            _entries = [*_open([e for e in listed if e.reason is None]), *(e for e in listed if e.reason)]
        return _entries


def _open(usable: list[Entry]) -> list[Entry]:
    """Give each entry its device, and sort them."""
    if not usable:
        return []
    with importing, traces.undone():
        from dispatch.impls.opencl.runtime import device as opencl

        ranked = sorted(
            [(opencl.listed_device(entry.place), entry) for entry in usable],
            key=lambda pair: (_KINDS.index(pair[0].facts.kind), -pair[0].facts.units),
        )
        for device, entry in ranked:
            entry.device = _named(device)
    return [entry for _, entry in ranked]


def _named(device: Any) -> Device:
    device.name = f"cl{len(_opened)}"
    _opened.append(device)
    return device


def opened() -> Sequence[Device]:
    return () if _forked else tuple(_opened)


def absence() -> str:
    """Why no device is usable."""
    return "; ".join(f"{entry.name}: {entry.reason}" for entry in entries()) or _failure


def _unavailable(reason: str) -> Unimplemented:
    return Unimplemented("work on a device", {"opencl": reason})


def find(wanted: Any) -> Device:
    if _forked:
        raise _unavailable("OpenCL does not work in a process that was forked after it was used; use spawn")
    listed = entries()
    if type(wanted).__module__.startswith("pyopencl"):
        return _of_user(wanted)
    if isinstance(wanted, Device):
        return wanted
    if not (wanted is None or type(wanted) in (int, str)):
        raise TypeError(f"device must be a name, a number, or a pyopencl queue or context; got {wanted!r}")
    text = "opencl" if wanted is None else f"cl{wanted}" if str(wanted).isdecimal() else str(wanted).lower()
    for device in _opened:
        if text in ("opencl", device.name, device.facts.kind) or (len(text) > 3 and text in device.facts.name.lower()):
            return device
    if not any(entry.device for entry in listed):
        raise _unavailable(absence())
    known = ", ".join(f"{device.name} ({device.facts.name})" for device in _opened)
    raise _unavailable(f"there is no usable device {wanted!r}; there is {known}")


def _of_user(owner: Any) -> Any:
    from dispatch.impls.opencl.runtime import device as opencl

    with _lock:
        return next((device for device in _opened if device.serves(owner)), None) or _named(opencl.users_device(owner))


def adopt(array: Any) -> tuple[Device, Any, int]:
    """The device, memory and offset in elements of a `pyopencl.array.Array`."""
    device: Any = find(array.queue or array.context)
    memory, start = device.adopt(array)
    if start % array.dtype.itemsize:
        raise ValueError(f"from_physical: buffer starts at byte {start}, which is within an element")
    return device, memory, start // array.dtype.itemsize
