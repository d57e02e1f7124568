"""Give this process, and all that it starts, a copy-on-write view of the file system.

In a mount namespace of its own, every mount becomes read-only, and the folders get overlay mounts whose changes go to
the scratch area. What cannot take an overlay stays read-only, so no failure lets a write through.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from chakra_tools.dryrun.guard import linux
from chakra_tools.dryrun.guard.paths import SHARED_MEMORY, Changes, is_kernel_path, is_within

# From include/uapi/linux/sched.h and mount.h.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_REC = 0x4000
_MS_PRIVATE = 1 << 18
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MOUNT_ATTR_RDONLY = 1

# How an overlay refuses what the real folder would allow: a folder that holds a mount, a file of another user or
# group, the rename of a folder by native code, an automount that is not mounted yet, and the rename of a file that
# is too large to copy.
REFUSALS = (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.ELOOP, errno.ENOSPC)


class Overlay:
    """`scratch` is for this process alone. Writes to the `writable` folders are real."""

    def __init__(self, scratch: str, writable: list[str]) -> None:
        self._scratch = scratch
        self._writable = writable
        self._overlaid: list[str] = []
        self._prepared: set[str] = set()  # folders that we, not the script, made in the upper layer

    def enter(self) -> None:
        """Raise OSError if the kernel does not allow it. The process must have a single thread."""
        working_folder = os.getcwd()
        _enter_mount_namespace()
        mounts = _mounts()

        # These copies are attached nowhere yet, so they stay writable when all else becomes read-only.
        flags = _OPEN_TREE_CLONE | linux.AT_RECURSIVE
        real_folders = {
            folder: linux.call("open_tree", linux.AT_FDCWD, os.fsencode(folder), flags) for folder in self._writable
        }

        # Every folder is opened first, since the overlay on /tmp will hide the scratch area.
        folders = [*self._folders_without_mounts("/", mounts), *self._folders_without_mounts(SHARED_MEMORY, mounts)]
        for folder in (*folders, working_folder, os.path.expanduser("~"), tempfile.gettempdir()):
            self._prepare_upper(os.path.realpath(folder))
        scratch_descriptor = os.open(self._scratch, os.O_PATH)
        for number, folder in enumerate(folders):
            with contextlib.suppress(OSError):  # it stays read-only
                self._mount(folder, f"/proc/self/fd/{scratch_descriptor}", number)
        os.close(scratch_descriptor)
        if not is_within(working_folder, [*self._overlaid, *self._writable]):
            raise OSError(errno.EROFS, f"{working_folder} cannot take an overlay")

        _set_mount_flags("/", add=_MOUNT_ATTR_RDONLY, flags=linux.AT_RECURSIVE)
        for folder in self._overlaid:
            _set_mount_flags(folder, clear=_MOUNT_ATTR_RDONLY)
        for folder, descriptor in sorted(real_folders.items()):
            linux.call("move_mount", descriptor, b"", linux.AT_FDCWD, os.fsencode(folder), _MOVE_MOUNT_F_EMPTY_PATH)
            os.close(descriptor)
        os.chdir(working_folder)  # the old one is beneath the overlay

    def changes(self) -> Changes:
        changes: Changes = {}
        upper = os.path.join(self._scratch, "upper")
        for upper_folder, folder_names, file_names in os.walk(upper):
            for name in (*folder_names, *file_names):
                upper_path = os.path.join(upper_folder, name)
                path = upper_path.removeprefix(upper)
                with contextlib.suppress(FileNotFoundError):  # a thread of the script's removed it meanwhile
                    mode = os.lstat(upper_path).st_mode
                    if stat.S_ISCHR(mode):  # overlayfs's mark for a deletion
                        changes[path] = "deleted"
                    elif not stat.S_ISDIR(mode):
                        changes[path] = "wrote"
                    elif path not in self._prepared:
                        changes[path] = "made folder"
        return changes

    def _folders_without_mounts(self, folder: str, mounts: dict[str, str]) -> Iterator[str]:
        """Yield the largest folders in `folder` that hold no mount: only those can take an overlay."""
        if is_kernel_path(folder) or is_within(folder, self._writable) or mounts.get(folder) == "autofs":
            yield from self._automounted_in(folder, mounts)
        elif not any(mount != folder and is_within(mount, [folder]) for mount in mounts):
            yield folder
        else:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                subfolders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
                for subfolder in subfolders:
                    yield from self._folders_without_mounts(subfolder, mounts)

    def _automounted_in(self, folder: str, mounts: dict[str, str]) -> Iterator[str]:
        """To look into an automounter's folder would mount all that it offers, so take only what is mounted."""
        if mounts.get(folder) != "autofs":
            return
        for mount in mounts:
            if mount != folder and os.path.dirname(mount) == folder:
                yield from self._folders_without_mounts(mount, mounts)

    def _prepare_upper(self, folder: str) -> None:
        """Make the folder and its parents in the upper layer. In a user namespace the kernel cannot copy root's."""
        for path in (*reversed(Path(folder).parents), Path(folder)):
            if str(path) not in self._prepared and os.path.isdir(path):
                os.mkdir(f"{self._scratch}/upper{path}")
                self._prepared.add(str(path))

    def _mount(self, folder: str, scratch: str, number: int) -> None:
        work = f"{scratch}/work{number}"
        os.mkdir(work)
        # Descriptors stand for the folders, whose names may hold the options' commas and colons.
        with _opened(folder) as lower, _opened(f"{scratch}/upper{folder}") as upper:
            options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
            linux.call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, options.encode())
        self._overlaid.append(folder)


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[str]:
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _enter_mount_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    try:
        linux.call("unshare", _CLONE_NEWNS)  # root needs no user namespace, and would lose its rights in one
    except PermissionError:
        linux.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)  # no mount of ours may reach the real system


def _mounts() -> dict[str, str]:
    """Return the type of file system at each mount point (man 5 proc_pid_mounts)."""
    mounts = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped_path, file_system = line.split(b" ")[:3]
        path = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), escaped_path)
        mounts[os.fsdecode(path)] = file_system.decode()
    return mounts


def _set_mount_flags(folder: str, add: int = 0, clear: int = 0, flags: int = 0) -> None:
    attributes = struct.pack("=QQQQ", add, clear, 0, 0)
    linux.call("mount_setattr", linux.AT_FDCWD, os.fsencode(folder), flags, attributes, len(attributes))
