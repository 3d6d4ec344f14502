"""Hiding one kind of warning from a compiler."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    """`warnings.catch_warnings` would also undo the filters that other threads set in the meantime."""
    filters: Any = warnings.filters
    own = ("ignore", None, category, None, 0)
    filters.insert(0, own)
    try:
        yield
    finally:
        with suppress(ValueError):  # The program has reset its filters.
            filters.remove(own)
