"""Process-wide settings for memory, which the command line may change and the library must not."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def collect_garbage_rarely() -> None:
    """Importing torch makes a million objects that live for good. The collector would search them again and again."""
    gc.set_threshold(50_000)


def exit_without_collecting() -> None:
    """Python would search all of torch's objects on its way out. It must with Triton, which reports leaks otherwise."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def keep_message_memory() -> None:
    """The same for large messages in a server's threads, whose own heaps glibc would unmap after each request."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
