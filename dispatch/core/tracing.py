"""What the layers below `graph` know of tracing: while a function is traced, calls are recorded and not run."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Protocol

from dispatch.core.desc import TensorDesc
from dispatch.core.device import Stored


class Recorder(Protocol):
    def record(self, key: Hashable, describe: Callable[[], Any], values: list[Any], out: Any) -> Any:
        """Note a call, and give what stands for its result. `describe` gives its descriptor, the same for one `key`."""

    def empty(self, desc: TensorDesc) -> Any:
        """What stands for a new tensor."""

    def placed(self, x: Any, device: str) -> Any:
        """What stands for `x` on that device."""


class Unknown:
    """In place of the memory of a tensor that is being traced."""

    __slots__ = ()


recorder: ContextVar[Recorder | None] = ContextVar("dispatch_recorder", default=None)


def refuse_traced(value: Any, where: str) -> None:
    if isinstance(value, Stored) and isinstance(value.data, Unknown):
        raise TypeError(
            f"{where}: a traced tensor has no values outside the call of the compiled function that made it, nor in "
            "another thread. Return it from that function"
        )
