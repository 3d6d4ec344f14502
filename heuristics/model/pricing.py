"""Pricing work with the user's cost model and the shipped one."""

import math
from collections.abc import Iterator, Sequence
from operator import mul

from dispatch.core import host
from dispatch.core.device import DeviceFacts
from dispatch.core.host import HostFacts
from dispatch.core.implementation import Floor
from dispatch.heuristics.model.costs import TRANSFER, Hardware, Model, Rates, Work
from dispatch.heuristics.model.schema import Facts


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
        self._least_transfers: dict[Facts, tuple[float, float]] = {}
        # Of the shipped files, only the nearest says which devices this machine is likely to have.
        nearest = next((entry.origin for entry in self._sources(host.facts()) if entry.origin), "")
        classes = {name: entry for name, entry in shipped.hardware.items() if entry.origin == nearest} | own.hardware
        self._measured = {name: entry for name, entry in classes.items() if TRANSFER in entry.costs}
        self._devices = [
            (entry.facts, *self._device_floor(entry))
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
        key = work.facts, work.cost, work.revision
        if key not in self._rates:
            costs = (entry.costs.get(work.cost) for entry in self._sources(work.facts))
            # A term that never came up on the nearest hardware is priced as on the next.
            known = [cost.rates for cost in costs if cost and cost.revision == work.revision]
            self._rates[key] = {term: rate for rates in reversed(known) for term, rate in rates.items()} or None
        return self._rates[key]

    def seconds(self, work: Work) -> float:
        """Infinite if no model prices the implementation, or one of the terms that it has here."""
        rates = self._rates.get((work.facts, work.cost, work.revision)) or self.rates(work)
        if rates is None:
            return math.inf
        try:
            return sum(map(mul, work.terms.values(), map(rates.__getitem__, work.terms)))
        except KeyError:
            return sum([amount * rates.get(name, math.inf) for name, amount in work.terms.items() if amount])

    def floor(self, floor: Floor, facts: Facts, revision: int) -> tuple[float, float]:
        """The seconds of an implementation's floor: for a call, and for each operation."""
        rates = self.rates(Work(facts, floor.cost, revision, {})) or {}
        fixed, each = (
            sum(n * rates.get(name, 0.0) for name, n in terms.items())
            for terms in (floor.per_call, floor.per_operation or {})
        )
        return fixed, each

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

    def _device_floor(self, entry: Hardware) -> tuple[float, float]:
        """The least that a call on host tensors takes on a device, and the least for each byte of them."""
        transfer = self.rates(Work(entry.facts, TRANSFER, 1, {})) or {}
        kernels = [cost.rates for name, cost in entry.costs.items() if name != TRANSFER]
        launch = min((rates.get("calls", 0) + rates.get("launches", 0) for rates in kernels), default=0)
        if isinstance(entry.facts, DeviceFacts) and entry.facts.shares_memory:
            return launch + transfer.get("borrowed arrays", 0), 0
        return launch, self.least_transfer(entry.facts)[1]

    def least_transfer(self, facts: Facts) -> tuple[float, float]:
        """The least that copying a tensor to or from a device takes, and the least for each byte."""
        if facts not in self._least_transfers:
            rates = self.rates(Work(facts, TRANSFER, 1, {})) or {}
            per_byte = min((rate for name, rate in rates.items() if name.startswith("bytes")), default=0)
            self._least_transfers[facts] = min(rates.get("uploads", 0), rates.get("downloads", 0)), per_byte
        return self._least_transfers[facts]

    def devices_under(self, seconds: float, nbytes: int) -> list[DeviceFacts]:
        """The measured devices that could do a call on `nbytes` of host tensors in less than `seconds`."""
        return [facts for facts, fixed, per_byte in self._devices if fixed + per_byte * nbytes < seconds]
