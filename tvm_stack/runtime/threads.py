"""The workers that help a thread with its kernels. `backends/cpu/threads.ll` has their native code."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHARE_ALL_CORES = -3  # an affinity mode of TVM's thread pool
_LAUNCH = "__TVMBackendParallelLaunch"  # the pointer through which a library starts a parallel loop

_lock = threading.Lock()
_local = threading.local()
_code: ctypes.CDLL | None = None  # the first library with a pool, which all others then share
_counts: list[ctypes.c_int64] = []  # each library's longest parallel loop
_stock_needed = False  # a library of an earlier release has been loaded, which has no pool of its own


def adopt(name: str) -> None:
    """Gives a library's parallel loops to our workers. TVM has loaded it by that name."""
    global _code, _stock_needed
    library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    if not hasattr(library, _LAUNCH):
        return
    with _lock:
        if not hasattr(library, "tvmstack_pool_launch"):
            _stock_needed = True
            return
        _counts.append(ctypes.c_int64.in_dll(library, "tvmstack_tasks"))
        if _code is None:
            library.tvmstack_pool_open.restype = ctypes.c_void_p
            _code = library
        launch = ctypes.cast(_code.tvmstack_pool_launch, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, _LAUNCH).value = launch.value


def tasks_offered(call: Callable[[], object]) -> int | None:
    """Makes a call, and counts the tasks of its longest parallel loop. That many threads could work on it."""
    for count in _counts:
        count.value = 0
    call()
    return max((count.value for count in _counts), default=0) or None


class Workers:
    """They help any one thread at a time, and end with this object."""

    def __init__(self, threads: int) -> None:
        self.threads = threads  # with the one that they help
        self._seats: ctypes.c_void_p | None = None

    def help(self) -> None:
        """The calling thread's kernels now run on these, in all the libraries that are loaded."""
        if _stock_needed and getattr(_local, "stock_threads", 0) != self.threads:
            size_stock_pool(self.threads)
            _local.stock_threads = self.threads
        if _code:
            if self._seats is None and self.threads > 1:
                self._start(_code)
            _code.tvmstack_pool_use(self._seats)

    def leave(self) -> None:
        """Ends `help`, so that they are free for another thread."""
        if _code:
            _code.tvmstack_pool_use(None)

    @property
    def are_shared(self) -> bool:
        """With a library of an earlier release, each thread that calls starts workers of its own."""
        return not _stock_needed

    def _start(self, code: ctypes.CDLL) -> None:
        self._seats = ctypes.c_void_p(code.tvmstack_pool_open(self.threads))
        for index in range(1, self.threads):
            place, work = (self._seats, index), code.tvmstack_pool_work
            weakref.finalize(self, code.tvmstack_pool_close, *place)
            threading.Thread(target=work, args=place, name="tvmstack-worker", daemon=True).start()


def start_workers(threads: int) -> None:
    """Gives the calling thread workers of its own, which end with it."""
    if not hasattr(_local, "workers") or _local.workers.threads != threads:
        _local.workers = Workers(threads)
    _local.workers.help()


def share_workers(workers: Workers) -> None:
    """Makes these the calling thread's own. The threads that share them must take turns."""
    _local.workers = workers


@contextmanager
def helped(spare: Workers) -> Iterator[None]:
    """Kernels run on the calling thread's own workers, or if it has none of that number, on the `spare`."""
    own: Workers | None = getattr(_local, "workers", None)
    if own and own.threads == spare.threads:
        own.help()
        yield
        return
    spare.help()
    try:
        yield
    finally:
        spare.leave()


def size_stock_pool(threads: int) -> None:
    """Left alone, TVM's own pool would take half the cores."""
    import tvm

    # It would also pin its threads, to cores that may not be ours. Unpinned, the list gives only the count.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    cores = sorted(os.sched_getaffinity(0))
    listed = [str(cores[index % len(cores)]) for index in range(threads)]
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, listed)
