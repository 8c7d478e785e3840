"""Giving freed memory back to the operating system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """Make glibc return the pages of freed arrays, which it otherwise keeps for the threads that allocated them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
