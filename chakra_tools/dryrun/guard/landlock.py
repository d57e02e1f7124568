"""Have the kernel refuse writes outside some folders, to this process and all that it starts (man 7 landlock)."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterable

from chakra_tools.dryrun.guard import linux

# From include/uapi/linux/landlock.h.
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4  # removing files and folders, and making each of the seven kinds of file
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_VERSION_WITH_MOVES = 2
VERSION_WITH_TRUNCATE = 3  # Linux 6.2

_PR_SET_NO_NEW_PRIVS = 38


def version() -> int:
    """Return the version of Landlock that the kernel offers, or 0."""
    if sys.platform != "linux":
        return 0
    try:
        return linux.call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    all_writes = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= _VERSION_WITH_MOVES:
        all_writes |= _MOVE_BETWEEN_FOLDERS
    if version() >= VERSION_WITH_TRUNCATE:
        all_writes |= _TRUNCATE
    attributes = struct.pack("=Q", all_writes)
    ruleset = linux.call("landlock_create_ruleset", attributes, len(attributes), 0)

    for folder in folders:
        _allow(ruleset, folder, all_writes)
    _allow(ruleset, "/dev/shm", all_writes)  # multiprocessing's locks live there
    for device in ("/dev/null", "/dev/zero", "/dev/ptmx", "/dev/pts"):
        _allow(ruleset, device, _WRITE_FILE)

    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    linux.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, access: int) -> None:
    if not os.path.exists(path):
        return
    descriptor = os.open(path, os.O_PATH)
    rule = struct.pack("=Qi", access, descriptor)
    linux.call("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule, 0)
    os.close(descriptor)
