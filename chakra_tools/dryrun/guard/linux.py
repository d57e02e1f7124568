"""The Linux system calls that Python's `os` lacks. Numbers are from the kernel's include/uapi headers."""

from __future__ import annotations

import ctypes
import os

AT_FDCWD = -100
AT_RECURSIVE = 0x8000

# Calls added since Linux 5.1 have one number on every architecture that PyTorch runs on.
_SYSCALL_NUMBERS = {
    "open_tree": 428,
    "move_mount": 429,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}


def call(name: str, *arguments: int | bytes | None) -> int:
    """Make the system call, and raise OSError if it fails. A structure is passed as packed bytes."""
    libc = ctypes.CDLL(None, use_errno=True)
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if name in _SYSCALL_NUMBERS:
        result = libc.syscall(ctypes.c_long(_SYSCALL_NUMBERS[name]), *c_arguments)
    else:
        result = getattr(libc, name)(*c_arguments)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
    return int(result)
