"""What the files of models and of perf logs have in common. Fields that a later release adds are ignored."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dispatch.core.device import DeviceFacts
from dispatch.core.host import HostFacts

Facts = HostFacts | DeviceFacts
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_TOO_MUCH = 1e30
Amount = Annotated[float, Meta(ge=0, lt=_TOO_MUCH)]


def check_amounts(amounts: dict[str, float]) -> None:
    """msgspec's own error would not name the key."""
    for name, amount in amounts.items():
        if not 0 <= amount < _TOO_MUCH:
            raise ValueError(f"Expected {name!r} >= 0.0 and < {_TOO_MUCH}, got {amount}")


class WithFacts(Struct, kw_only=True, omit_defaults=True):
    """An object with the facts of either a CPU or a device."""

    cpu: HostFacts | None = None
    device: DeviceFacts | None = None

    def __post_init__(self) -> None:
        if not (self.cpu or self.device):
            raise ValueError("Object missing required field `cpu` or `device`")

    @property
    def facts(self) -> Facts:
        return self.cpu or self.device  # type: ignore[return-value]


def facts_field(facts: Facts) -> dict[str, Any]:
    return {"cpu" if isinstance(facts, HostFacts) else "device": facts}


class _Versioned(Struct):
    version: Count


def validated[T](document: Any, kind: type[T], known: int) -> T:
    """Parsed JSON as a `kind`, or a `ValueError` that names the field. `known` is the version that we read."""
    try:
        if (version := msgspec.convert(document, _Versioned).version) != known:
            newer = ", so a newer release wrote it" if version > known else ""
            raise ValueError(f"it has format version {version}, and this release reads {known}{newer}")
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
