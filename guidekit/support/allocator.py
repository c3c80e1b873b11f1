"""Let the C library reuse freed memory, since fresh pages are slow."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
LARGEST_KEPT_BLOCK = 2**25  # bytes, and the most that glibc allows


def keep_freed_memory() -> None:
    """For the rest of the process, reuse freed blocks of up to 32 MB, and keep up to 1 GB of them.

    glibc would hand a step's tensors back to the system, and fault them in again at the next.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
