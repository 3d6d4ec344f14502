"""The host CPU: its usable threads, its caches, and its hardware class."""

import math
import os
import platform
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from dispatch.core.locks import importing

MAX_THREADS = 256

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_requested: int | None = None


Size = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class HostFacts(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What pricing needs to know about a CPU. A new fact needs a default, which stored logs and models then have."""

    name: str
    vector_bytes: Size
    l2_bytes: Size
    l3_bytes: Size

    @property
    def hardware(self) -> str:
        return f"cpu: {self.name}"


def _text(path: Path) -> str:
    """A file of the kernel's, or nothing on a system that lacks it."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


@cache
def processor() -> tuple[str, frozenset[str]]:
    """LLVM's name for the CPU, and the features that it and the system support, such as "avx2"."""
    with importing:
        import llvmlite.binding as llvm
    try:
        found = llvm.get_host_cpu_features()
    except RuntimeError:  # On some systems LLVM knows only the name.
        found = {}
    return llvm.get_host_cpu_name(), frozenset(name for name, present in found.items() if present)


def vector_bytes(features: Collection[str]) -> int:
    return 64 if "avx512f" in features else 32 if "avx2" in features else 16


@cache
def facts() -> HostFacts:
    llvm_name, features = processor()
    # Stored logs and models name a processor as Linux does.
    lines = _text(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # Virtual machines give one model name to several generations, which the numbers tell apart.
    numbers = "-".join(info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info)
    name = f"{info.get('model name', platform.machine())} {numbers}".strip() if info else llvm_name
    # Where the system does not tell, sizes in the middle of what current processors have.
    sizes = {"2": 1 << 20, "3": 16 << 20}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (size := _text(folder / "size")).endswith("K"):
            sizes[_text(folder / "level")] = int(size[:-1]) << 10
    return HostFacts(name, vector_bytes(features), sizes["2"], sizes["3"])


def _control_groups(membership: Path) -> set[Path]:
    """The process's own, and those above them, whose limits hold for it too."""
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _text(membership).splitlines()]
    return {Path(), *groups, *(parent for own in groups for parent in own.parents)}


def memory_bytes(root: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's memory, or the less that the process's control groups allow it."""
    installed = 4 << 30
    with suppress(AttributeError, ValueError):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (
        _text(path)
        for group in _control_groups(membership)
        for path in (root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes")
    )
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def quota(root: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The processors' worth of time that the process's control groups allow it."""
    limit = math.inf
    for group in _control_groups(membership):
        version_1 = [_text(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        allowed, period = _text(root / group / "cpu.max").split() or version_1
        if allowed.isdigit() and period.isdigit():
            limit = min(limit, int(allowed) / int(period))
    return limit


@cache
def _limits() -> tuple[int, int]:
    """The most threads that the quota can feed, and the count that the environment asks for."""
    most = max(1, int(min(quota(), MAX_THREADS)))
    asked = [os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")]
    return most, min((int(text) for text in asked if text.isdecimal() and int(text)), default=most)


def usable_threads() -> int:
    most, asked = _limits()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, most, _requested or asked)


def request_threads(count: int | None) -> None:
    global _requested
    _requested = count
