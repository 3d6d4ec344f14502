"""Telling the layers above that earlier choices no longer hold."""

from collections.abc import Callable

#: What keeps choices, such as the cache of primitives, adds a function here that forgets them.
listeners: list[Callable[[], None]] = []


def announce() -> None:
    """Whatever changes the cost model, the registry or the thread count calls this."""
    for forget in listeners:
        forget()
