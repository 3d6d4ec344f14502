"""Compiled kernels on disk. The cache only saves time: a file that cannot be read or written means a compile."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dispatch.core import files

#: Beyond this the kernels that were used longest ago are deleted.
CAPACITY_BYTES = 256 << 20

_DIGEST_BYTES = 32


def _is_private(path: Path) -> bool:
    """A kernel is code, so one that another user could have written is not run."""
    status = path.stat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def cached(key: str, compile_: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = files.cache_folder() / "kernels" / name
    with suppress(OSError):
        stored = path.read_bytes() if _is_private(path) else b""
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == _checksum(name, content):
            with suppress(OSError):
                os.utime(path)
            return content
    content = compile_()
    with suppress(OSError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        files.write_atomically(path, _checksum(name, content) + content)
        _trim(path.parent)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(folder: Path) -> None:
    entries = sorted(((entry.stat(), entry.path) for entry in os.scandir(folder)), key=lambda pair: -pair[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > CAPACITY_BYTES:
            Path(path).unlink(missing_ok=True)
