"""Thread-safe memoisation: each key is computed once, and other callers wait for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from autotune.errors import RouteError


class Memo[T]:
    """A RouteError is memoised like a result. After any other exception, a key is retried."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[T]] = {}
        self._lock = threading.Lock()

    def get_result(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            is_first = key not in self._futures
            future = self._futures.setdefault(key, Future())
        if is_first:
            try:
                future.set_result(compute())
            except BaseException as error:
                if not isinstance(error, RouteError):
                    del self._futures[key]
                future.set_exception(error)
        return future.result()

    def discard_result(self, key: Hashable, result: T) -> None:
        """Removes `result`, unless another thread has already replaced it."""
        with self._lock:
            future = self._futures.get(key)
            if future and future.done() and not future.exception() and future.result() == result:
                del self._futures[key]
