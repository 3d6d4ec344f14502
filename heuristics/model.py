"""The cost model: for each hardware class and implementation, the seconds that one unit of each term takes."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dispatch.core import host
from dispatch.core.device import DeviceFacts
from dispatch.core.errors import FormatError
from dispatch.core.host import HostFacts

VERSION = 1
MAX_MODEL_BYTES = 16 << 20
#: The name of the coefficients of transfers between the host and a device.
TRANSFER = "transfer"
REFERENCE = "reference:numpy"

Facts = HostFacts | DeviceFacts
Rates = Mapping[str, float]


class Work(NamedTuple):
    """The terms of one kernel or transfer."""

    facts: Facts
    #: The name of the coefficients that price them.
    cost: str
    revision: int
    terms: Mapping[str, float]


class Cost(NamedTuple):
    revision: int
    rates: Rates


@dataclass
class Hardware:
    facts: Facts
    #: The most host threads that were usable when it was measured.
    threads: int
    costs: dict[str, Cost] = field(default_factory=dict)
    #: False for an OpenCL device on the host's own cores, unless it was seen to win calls on host tensors.
    competes: bool = True
    #: Which of the shipped files it comes from.
    origin: str = ""


@dataclass
class Model:
    #: By hardware class.
    hardware: dict[str, Hardware] = field(default_factory=dict)

    def to_json(self) -> str:
        classes = [
            {
                **facts_to_json(entry.facts),
                "threads": entry.threads,
                "competes": entry.competes,
                "costs": {
                    name: {
                        "revision": cost.revision,
                        "seconds": {t: float(f"{r:.4g}") for t, r in sorted(cost.rates.items())},
                    }
                    for name, cost in sorted(entry.costs.items())
                },
            }
            for _, entry in sorted(self.hardware.items())
        ]
        return json.dumps({"format": "dispatch-model", "version": VERSION, "hardware": classes}, indent=1) + "\n"


def facts_to_json(facts: Facts) -> dict[str, Any]:
    return {"cpu" if isinstance(facts, HostFacts) else "device": facts._asdict()}


def expect(record: Any, key: str, kind: type) -> Any:
    """A field of a JSON object. Numbers are finite and not negative."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with {key!r}, got {record!r:.40}")
    if key not in record:
        raise ValueError(f"{key!r} is missing")
    value: Any = record[key]
    if type(value) not in ((int, float) if kind is float else (kind,)):
        raise ValueError(f"{key!r} must be of type {kind.__name__}, got {value!r:.40}")
    if kind in (int, float) and not 0 <= value < 1e30:
        raise ValueError(f"{key!r} must be finite and not negative, got {value!r:.40}")
    return value


def amounts(record: Any, key: str) -> dict[str, float]:
    table = expect(record, key, dict)
    return {name: expect(table, name, float) for name in table}


def facts_from_json(record: Any) -> Facts:
    kind: Any = HostFacts if isinstance(record, dict) and "cpu" in record else DeviceFacts
    fields = expect(record, "cpu" if kind is HostFacts else "device", dict)
    facts: Facts = kind(*(expect(fields, name, of_field) for name, of_field in kind.__annotations__.items()))
    if any(type(value) is int and value < 1 for value in facts):
        raise ValueError(f"the sizes of {facts.hardware} must be 1 or more")
    return facts


def check_version(record: Any, known: int) -> None:
    if (version := expect(record, "version", int)) != known:
        newer = ", so a newer release wrote it" if version > known else ""
        raise ValueError(f"it has format version {version}, and this release reads {known}{newer}")


def read(path: Path) -> Model:
    with path.open("rb") as file:
        content = file.read(MAX_MODEL_BYTES + 1)
    try:
        if len(content) > MAX_MODEL_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MODEL_BYTES:,} bytes")
        document = json.loads(content)
        if expect(document, "format", str) != "dispatch-model":
            raise ValueError("'format' must be 'dispatch-model'")
        check_version(document, VERSION)
        model = Model()
        for entry in expect(document, "hardware", list):
            facts, costs = facts_from_json(entry), expect(entry, "costs", dict)
            known = {
                name: Cost(expect(cost, "revision", int), amounts(cost, "seconds")) for name, cost in costs.items()
            }
            model.hardware[facts.hardware] = Hardware(
                facts, max(expect(entry, "threads", int), 1), known, expect(entry, "competes", bool)
            )
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: not a model: invalid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: not a usable model: {error}") from None
    return model


def _distance(entry: Hardware, facts: Facts, threads: int) -> float:
    if isinstance(facts, HostFacts) and isinstance(entry.facts, HostFacts):
        return abs(math.log2(entry.threads / threads)) + (entry.facts.vector_bytes != facts.vector_bytes) / 2
    if isinstance(facts, DeviceFacts) and isinstance(entry.facts, DeviceFacts):
        return abs(math.log2(entry.facts.units / facts.units)) + 100 * (entry.facts.kind != facts.kind)
    return math.inf


class Pricer:
    """Prices work with the user's model, and with the shipped one for what that lacks."""

    def __init__(self, own: Model, shipped: Model, threads: int) -> None:
        self.own, self.shipped, self.threads = own, shipped, threads
        self._rates: dict[tuple[Facts, str, int], Rates | None] = {}
        # Of the shipped files, only the nearest says which devices this machine is likely to have.
        nearest = next((entry.origin for entry in self._sources(host.facts()) if entry.origin), "")
        classes = {name: entry for name, entry in shipped.hardware.items() if entry.origin == nearest} | own.hardware
        self._measured = {name: entry for name, entry in classes.items() if TRANSFER in entry.costs}
        self._devices = [
            (entry.facts, *self._floor(entry))
            for entry in classes.values()
            if isinstance(entry.facts, DeviceFacts) and self.objection(entry.facts) is None
        ]
        self.least_on_a_device = min((fixed for _, fixed, _ in self._devices), default=math.inf)

    def _sources(self, facts: Facts) -> Iterator[Hardware]:
        def nearest(model: Model) -> Sequence[Hardware]:
            kin = [entry for entry in model.hardware.values() if type(entry.facts) is type(facts)]
            return sorted(
                kin, key=lambda entry: (entry.facts.name != facts.name, _distance(entry, facts, self.threads))
            )

        if isinstance(facts, HostFacts):
            yield from (*nearest(self.own), *nearest(self.shipped))
        else:
            entries = [*nearest(self.own), *nearest(self.shipped)]
            yield from sorted(entries, key=lambda entry: (entry.facts.name != facts.name, _distance(entry, facts, 1)))

    def rates(self, work: Work) -> Rates | None:
        key = work[:3]
        if key not in self._rates:
            costs = (entry.costs.get(work.cost) for entry in self._sources(work.facts))
            # A term that never came up on the nearest hardware is priced as on the next.
            known = [cost.rates for cost in costs if cost and cost.revision == work.revision]
            self._rates[key] = {term: rate for rates in reversed(known) for term, rate in rates.items()} or None
        return self._rates[key]

    def seconds(self, work: Work) -> float:
        rates = self.rates(work)
        if rates is None:
            return math.inf
        return sum([amount * rates.get(name, 0.0) for name, amount in work.terms.items()])

    def least(self, impl: str, revision: int) -> float:
        """A lower bound of a host implementation's price. Only the reference has one that is worth knowing."""
        rates = self.rates(Work(host.facts(), impl, revision, {})) if impl == REFERENCE else None
        return rates.get("calls", 0.0) if rates else 0.0

    def knows(self, facts: Facts, cost: str) -> bool:
        """Whether that was measured on this very class of hardware."""
        entries = (model.hardware.get(facts.hardware) for model in (self.own, self.shipped))
        return any(entry is not None and cost in entry.costs for entry in entries)

    def has_measured(self, facts: DeviceFacts) -> bool:
        return facts.kind != "simulator" and facts.hardware in self._measured

    def objection(self, facts: DeviceFacts) -> str | None:
        """Why a call on host tensors must not go to this device unasked, or None."""
        if not self.has_measured(facts):
            return "the device is a simulator" if facts.kind == "simulator" else "the device is not calibrated"
        return None if self._measured[facts.hardware].competes else "the device was measured to lose on host tensors"

    def _floor(self, entry: Hardware) -> tuple[float, float]:
        """The least that a call on host tensors takes on a device, and the least for each byte of them."""
        transfer = self.rates(Work(entry.facts, TRANSFER, 1, {})) or {}
        kernels = [cost.rates for name, cost in entry.costs.items() if name != TRANSFER]
        launch = min((rates.get("calls", 0) + rates.get("launches", 0) for rates in kernels), default=0)
        if isinstance(entry.facts, DeviceFacts) and entry.facts.shares_memory:
            return launch + transfer.get("borrowed arrays", 0), 0
        return launch, min((rate for name, rate in transfer.items() if name.startswith("bytes")), default=0)

    def devices_under(self, seconds: float, nbytes: int) -> list[DeviceFacts]:
        """The measured devices that could do a call on `nbytes` of host tensors in less than `seconds`."""
        return [facts for facts, fixed, per_byte in self._devices if fixed + per_byte * nbytes < seconds]
