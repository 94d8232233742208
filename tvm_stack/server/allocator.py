"""Having glibc give a server's freed memory back to the system. Other C libraries are left alone."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 * 2**20


def return_large_blocks() -> None:
    """By default it keeps freed blocks of up to 32 MiB, and twice that for each thread."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def return_free_pages() -> None:
    """Those between blocks that are in use, of which a crowd of uploads leaves 200 MB. It takes some ms."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
