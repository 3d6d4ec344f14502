"""The user's folders, and writing a file so that it is never seen in part."""

import os
import tempfile
from pathlib import Path

import platformdirs

APPLICATION = "opdispatch"


def cache_folder() -> Path:
    return Path(os.environ.get("DISPATCH_CACHE_DIR") or platformdirs.user_cache_dir(APPLICATION))


def data_folder() -> Path:
    return Path(platformdirs.user_data_dir(APPLICATION))


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
