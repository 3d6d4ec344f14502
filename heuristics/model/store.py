"""Which model is in use, and installing one."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from dispatch.core import changes, files, host
from dispatch.heuristics.model import costs
from dispatch.heuristics.model.costs import Model
from dispatch.heuristics.model.pricing import Pricer

_own: Model | None = None
_pricer: Pricer | None = None


def installed_path() -> Path:
    return files.data_folder() / "model.json"


@cache
def shipped() -> Model:
    merged = Model()
    for path in sorted((Path(__file__).parent.parent.parent / "perf_models").glob("*.json")):
        merged.hardware |= {name: replace(entry, origin=path.name) for name, entry in costs.read(path).hardware.items()}
    return merged


def own() -> Model:
    """The model that was loaded, or that `DISPATCH_MODEL` names, or that is installed. It may be empty."""
    global _own
    if _own is None:
        named = os.environ.get("DISPATCH_MODEL")
        path = Path(named) if named else installed_path()
        _own = costs.read(path) if named or os.path.isfile(path) else Model()
    return _own


def pricer() -> Pricer:
    global _pricer
    current, threads = _pricer, host.usable_threads()
    if current is None or current.threads != threads or current.own is not _own:
        current = _pricer = Pricer(own(), shipped(), threads)
    return current


def use(chosen: Model | None) -> None:
    global _own
    _own = chosen
    changes.announce()


def load_model(path: str | os.PathLike[str] | None) -> None:
    """Choose with the model in `path` from now on. None goes back to the default."""
    use(None if path is None else costs.read(Path(path)))


def save(fitted: Model, path: Path) -> None:
    files.write_atomically(path, fitted.to_json().encode(), 0o644)


def install(fitted: Model) -> Path:
    """Make it this user's model, and keep the one before beside it."""
    path = installed_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        files.write_atomically(path.with_name("model.previous.json"), path.read_bytes(), 0o644)
    save(fitted, path)
    load_model(path)
    return path
