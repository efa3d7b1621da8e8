"""A progress bar for loads that keep someone waiting."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]
"""Is told how many more bytes are done. Any thread may call it."""

TERMINAL_SECONDS, LOG_SECONDS = 2.0, 10.0
"""How long a load runs before its bar appears. A log then gets an update as often."""


def unseen(nbytes: int) -> None:
    """The `Advance` of work that shows no bar."""


@contextmanager
def progress(description: str | None, total: int) -> Iterator[Advance]:
    """Without a description nothing is shown. A quick load does not even import tqdm."""
    if description is None or sys.stderr is None:
        yield unseen
        return
    patience, interval = (TERMINAL_SECONDS, 0.2) if sys.stderr.isatty() else (LOG_SECONDS, LOG_SECONDS)
    start, lock, done, bar = time.monotonic(), threading.Lock(), 0, None

    def advance(nbytes: int) -> None:
        nonlocal done, bar
        with lock:
            done += nbytes
            if bar is not None:
                bar.update(nbytes)
            elif done < total and time.monotonic() - start >= patience:
                from tqdm import tqdm

                bar = tqdm(desc=description, total=total, initial=done, unit="B", unit_scale=True, mininterval=interval)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
