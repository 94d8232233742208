"""A build's arithmetic must not depend on the number of cores, and libraries split their sums by it."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_lock = threading.RLock()  # the settings are the whole process's


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Holds NumPy, and torch if it is loaded, to one thread. `products.py` uses the other cores."""
    from threadpoolctl import threadpool_limits  # `run MODEL` imports this module even if it builds nothing

    with _lock, threadpool_limits(1, "blas"), contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
