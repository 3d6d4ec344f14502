"""The library's errors. An invalid call raises a plain `ValueError` or `TypeError`, or a subclass from here."""

from collections.abc import Mapping


class Unimplemented(NotImplementedError):
    """No implementation that was allowed to run supports the problem. `reasons` maps each one's name to why."""

    def __init__(self, subject: str, reasons: Mapping[str, str]) -> None:
        super().__init__(subject, dict(reasons))
        self.reasons = dict(reasons)

    def __str__(self) -> str:
        lines = "".join(
            f"\n  {', '.join(name for name, own in self.reasons.items() if own == reason)}: {reason}"
            for reason in dict.fromkeys(self.reasons.values())
        )
        return f"{self.args[0]} is unimplemented:{lines}"


class BuildError(RuntimeError):
    """An implementation could not compile its kernel."""


class DeviceError(RuntimeError):
    """A device's driver reported an error."""


class AllocationError(DeviceError, MemoryError):
    """A device has no room for a buffer. Nothing has been stored when this is raised."""


class FallbackWarning(RuntimeWarning):
    """The chosen implementation failed to build or allocate, and the next one ran."""


class IndexOutOfRange(IndexError, ValueError):
    """An index lies outside its axis."""


class ScalarOutOfRange(OverflowError, ValueError):
    """A Python number does not fit the dtype that it has to take."""


class FormatError(ValueError):
    """A perf log, model or problem text cannot be read."""
