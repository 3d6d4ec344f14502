"""Holding NumPy's BLAS to one thread while we call it.

Its own threads go on spinning after a call, on the cores that the next kernel needs, and know nothing of
`set_num_threads`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from dispatch.core.locks import ForkSafeLock

_lock = ForkSafeLock()
_callers = 0
_limit: Any = None


@cache
def _libraries() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextmanager
def only_one() -> Iterator[None]:
    global _callers, _limit
    with _lock:
        _limit = _limit if _callers else _libraries().limit(limits=1)
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _limit.restore_original_limits()
