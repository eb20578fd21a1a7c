"""Prefetching on a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# Each thread may hold a full-size decoded image.
MAX_THREADS = min(16, os.cpu_count() or 1)


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], max_pending: int = MAX_THREADS + 1
) -> Iterator[R]:
    """Map `function` over `items` on threads, in order, at most `max_pending` results ahead."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
