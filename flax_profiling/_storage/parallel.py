"""Requests side by side."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from flax_profiling._common.worker import in_background

WIDTH = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_files(
    function: Callable[[Item], Result], items: Iterable[Item], remote: bool
) -> Iterator[Result]:
    """Like `map`. Threads help only where there is a request to wait for."""
    return _map_ahead(function, items) if remote else map(function, items)


def _map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Up to `WIDTH` calls are under way once a second result is asked for."""
    running: deque[Future[Result]] = deque()
    for index, item in enumerate(items):
        running.append(in_background("read", functools.partial(function, item)))
        if index == 0 or len(running) == WIDTH:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
