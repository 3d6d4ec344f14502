"""The cost model: for each hardware class and implementation, the seconds that one unit of each term takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from dispatch.core.errors import FormatError
from dispatch.heuristics.model.schema import Count, Facts, WithFacts, check_amounts, facts_field, validated

VERSION = 1
MAX_MODEL_BYTES = 16 << 20
#: The name of the coefficients of transfers between the host and a device.
TRANSFER = "transfer"

Rates = Mapping[str, float]


class Work(Struct, frozen=True):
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
            _StoredHardware(
                **facts_field(entry.facts),
                threads=entry.threads,
                competes=entry.competes,
                costs={
                    name: _StoredCost(cost.revision, {t: float(f"{r:.4g}") for t, r in sorted(cost.rates.items())})
                    for name, cost in sorted(entry.costs.items())
                },
            )
            for _, entry in sorted(self.hardware.items())
        ]
        return json.dumps(msgspec.to_builtins(_StoredModel("dispatch-model", VERSION, classes)), indent=1) + "\n"


class _StoredCost(Struct):
    revision: Count
    seconds: dict[str, float]

    def __post_init__(self) -> None:
        check_amounts(self.seconds)


class _StoredHardware(WithFacts, kw_only=True):
    threads: Count
    competes: bool
    costs: dict[str, _StoredCost]


class _StoredModel(Struct):
    format: Literal["dispatch-model"]
    version: int
    hardware: list[_StoredHardware]


def read(path: Path) -> Model:
    with path.open("rb") as file:
        content = file.read(MAX_MODEL_BYTES + 1)
    try:
        if len(content) > MAX_MODEL_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MODEL_BYTES:,} bytes")
        stored = validated(json.loads(content), _StoredModel, VERSION)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: not a model: invalid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: not a usable model: {error}") from None
    model = Model()
    for entry in stored.hardware:
        costs = {name: Cost(cost.revision, cost.seconds) for name, cost in entry.costs.items()}
        model.hardware[entry.facts.hardware] = Hardware(entry.facts, max(entry.threads, 1), costs, entry.competes)
    return model
