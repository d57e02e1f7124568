"""A copy-on-write view of the file system that needs nothing of the kernel.

The view is a tree in the scratch area. A folder in it starts as a placeholder, which is a symbolic link to the real
folder. Before anything in that folder changes, the link is replaced by a folder of placeholders, one for each real
entry. To delete or rename a real file is then to delete or rename its placeholder, and only a write needs a copy.
"""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple

from chakra_tools.dryrun.guard.paths import Changes, copy_sparse, is_kernel_path, is_within

_PLACEHOLDER = "/./."  # begins a placeholder's target, which tells it from a link that the script made
_MOST_LINKS = 40  # as in Linux


class Location(NamedTuple):
    path: str  # as the script sees it: absolute, with no links
    stored_at: str  # in the shadow tree, or the real file


class Shadow:
    """`scratch` is for this process alone. Writes to the `writable` folders are real."""

    def __init__(self, scratch: str, writable: list[str]) -> None:
        self.root = os.path.join(scratch, "shadow")
        self._writable = writable
        self._listings: dict[str, set[str]] = {}  # the names that each real folder had when it was unfolded
        self._unlistable: dict[str, str] = {}  # the real folder, by where it is stored, if we may not list it
        os.symlink(_PLACEHOLDER + "/", self.root)
        self._unfold(self.root)

    def is_unguarded(self, path: str) -> bool:
        return is_within(path, self._writable) or is_kernel_path(path)

    def locate(self, path: str, follow: bool = True) -> Location:
        """Resolve an absolute path as the kernel would in the view. `follow` is for a link at its end."""
        remaining = path.split("/")[::-1]
        trail = [Location("", self.root)]
        links = 0
        while remaining:
            name = remaining.pop()
            if name in ("", "."):
                continue
            if name == "..":
                trail = trail[:-1] or trail
                continue
            location = self._child(trail[-1], name)
            if is_within(location.path, ["/proc", "/dev/fd"]):  # only the kernel can follow their links
                rest = "/".join([location.path, *remaining[::-1]])
                return Location(rest, rest)
            target = _link_target(location.stored_at) if follow or remaining else None
            if target is None:
                trail.append(location)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            remaining += target.split("/")[::-1]
            if target.startswith("/"):
                trail = trail[:1]
        return Location(trail[-1].path or "/", trail[-1].stored_at)

    def entry(self, path: str) -> str:
        """Return where to make, delete or rename the entry at a resolved path."""
        if self.is_unguarded(path):
            return path
        folder, name = os.path.split(path)
        return self._stored_child(self.own_folder(folder), name)

    def own_folder(self, path: str) -> str:
        """Return where a resolved folder is stored, after unfolding it and its parents."""
        if self.is_unguarded(path):
            return path
        stored_at = self.root
        for name in filter(None, path.split("/")):
            stored_at = self._stored_child(stored_at, name)
            self._unfold(stored_at)
        return stored_at

    def own_file(self, path: str, keep_content: bool = True) -> str:
        """Return where to write the file or folder at a resolved path, after copying the real one."""
        stored_at = self.entry(path)
        real = _placeholder_target(stored_at)
        if real is None:
            return stored_at
        mode = os.lstat(real).st_mode
        if stat.S_ISDIR(mode):
            self._unfold(stored_at)
            return stored_at
        if not stat.S_ISREG(mode) and not stat.S_ISLNK(mode):
            return real  # a pipe or a device
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(real), self._draft)
        elif keep_content:
            copy_sparse(real, self._draft)
        else:
            open(self._draft, "wb").close()
            os.chmod(self._draft, stat.S_IMODE(mode))
        os.rename(self._draft, stored_at)
        return stored_at

    def changes(self) -> Changes:
        changes: Changes = {}
        self._compare("", changes)
        return changes

    def _compare(self, folder: str, changes: Changes) -> None:
        names = os.listdir(self.root + folder)
        if not os.path.isdir(folder or "/"):
            changes[folder] = "made folder"
        for name in sorted(self._listings.get(folder or "/", set()).difference(names)):
            if os.path.lexists(f"{folder}/{name}"):
                changes[f"{folder}/{name}"] = "deleted"
        for name in names:
            path = f"{folder}/{name}"
            if _placeholder_target(self.root + path) == path:
                continue
            if _is_folder(self.root + path):
                self._compare(path, changes)
            else:
                changes[path] = "wrote"

    def _child(self, folder: Location, name: str) -> Location:
        path = f"{folder.path}/{name}"
        if self.is_unguarded(path):
            return Location(path, path)
        stored_at = self._stored_child(folder.stored_at, name)
        return Location(path, _placeholder_target(stored_at) or stored_at)

    def _stored_child(self, stored_folder: str, name: str) -> str:
        """A folder that we may enter but not list, as /home often is, gets each placeholder when it is first named."""
        stored_at = os.path.join(stored_folder, name)
        real_folder = self._unlistable.get(stored_folder)
        if real_folder is not None and name not in self._listings[real_folder]:
            self._listings[real_folder].add(name)
            if os.path.lexists(os.path.join(real_folder, name)):
                os.symlink(_PLACEHOLDER + os.path.join(real_folder, name), stored_at)
        return stored_at

    def _unfold(self, stored_at: str) -> None:
        """Replace a folder's placeholder by a folder of placeholders."""
        real = _placeholder_target(stored_at)
        if real is None:
            return
        try:
            names = os.listdir(real)
        except PermissionError:
            names = []
            self._unlistable[stored_at] = real
        os.mkdir(self._draft)
        for name in names:
            os.symlink(_PLACEHOLDER + os.path.join(real, name), os.path.join(self._draft, name))
        os.unlink(stored_at)
        os.rename(self._draft, stored_at)
        self._listings[real] = set(names)

    @property
    def _draft(self) -> str:
        """Where a copy is made, before it takes its placeholder's place."""
        return f"{self.root}.{os.getpid()}.draft"


def _link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _placeholder_target(path: str) -> str | None:
    target = _link_target(path)
    if target is None or not target.startswith(_PLACEHOLDER + "/"):
        return None
    return target.removeprefix(_PLACEHOLDER)


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False
