"""Setting the interpreter and glibc's allocator up for serving. Other C libraries are left alone."""

import ctypes
import functools
import gc
import platform
import sys

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 * 2**20
_SWITCH_SECONDS = 5e-5


def set_up_process() -> None:
    """Call it once the model is loaded."""
    # The event loop and the engine let go of the GIL at every system call and NumPy function. Beside a thread
    # that parses, Python's usual interval would have them wait 5 ms each time.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a collection holds the GIL, and need not walk what was imported and loaded


@functools.cache
def return_large_blocks() -> None:
    """By default glibc keeps freed blocks of up to 32 MiB, and twice that for each thread.

    That spares a large batch's logits 2% of a step, so this waits for the first large upload.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def return_free_pages() -> None:
    """A crowd of uploads leaves 200 MB of free pages between blocks that are in use. This takes some ms."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
