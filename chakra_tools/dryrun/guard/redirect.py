"""Send Python's file operations to a `Shadow`.

The process also works inside the shadow tree, so native code and child processes can make, rename and delete files in
the working folder, and read what the script wrote there.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from chakra_tools.dryrun.guard.patching import Function, wrap_everywhere
from chakra_tools.dryrun.guard.paths import Changes, is_within
from chakra_tools.dryrun.guard.shadow import Shadow

Resolver = Callable[[str, bool], str]  # from an absolute path, and whether to follow a last link, to the path to use

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGE_EVENTS = frozenset(
    f"os.{name}" for name in ("chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "truncate", "utime")
)
_SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")


class _ThreadState(threading.local):
    is_redirecting = False  # the paths in use are already the stored ones
    is_opening = False  # `open` announces the script's own path to the audit hook


class Redirect:
    def __init__(self, scratch: str, writable: list[str]) -> None:
        self._shadow = Shadow(scratch, writable)
        self._thread = _ThreadState()
        self._lock = threading.RLock()
        self._folder_of_descriptor: dict[int, str] = {}

    def enter(self) -> None:
        os.chdir(self._shadow.own_folder(os.getcwd()))
        wrappers: dict[Function, Function] = {
            io.open: self._open,
            io.open_code: partial(self._on_path, self._to_read),
            os.open: self._open_descriptor,
            os.getcwd: self._getcwd,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
            os.rename: partial(self._on_two_paths, self._to_move, self._to_move),
            os.replace: partial(self._on_two_paths, self._to_move, self._to_move),
            os.link: partial(self._on_two_paths, self._to_change, self._to_make),
            os.symlink: self._symlink,
        }
        names_by_resolver: dict[Resolver, str] = {
            self._to_read: "stat access statvfs getxattr listxattr",
            self._to_read_link: "lstat readlink",
            self._to_change: "chmod chown utime truncate setxattr removexattr chflags chdir",
            self._to_change_link: "lchown lchmod lchflags",
            self._to_make: "mkdir mkfifo mknod",
            self._to_move: "remove unlink rmdir",
        }
        for resolver, names in names_by_resolver.items():
            for name in names.split():
                if hasattr(os, name):
                    wrappers[getattr(os, name)] = partial(self._on_path, resolver)
        if find_spec("_sqlite3"):
            import sqlite3

            wrappers[sqlite3.connect] = self._connect_to_sqlite
        wrap_everywhere(wrappers)
        sys.addaudithook(self._refuse_unredirected_change)
        os.register_at_fork(after_in_child=self._renew_lock)

    def changes(self) -> Changes:
        with self._redirecting(), self._lock:
            return self._shadow.changes()

    def stored_path(self, path: Any) -> Any:
        """Return the path by which native code can read a file that the script may have written."""
        return self._resolved(self._to_read, path)

    # Where each kind of operation goes.

    def _to_read(self, path: str, follow: bool) -> str:
        return self._shadow.locate(path, follow).stored_at

    def _to_read_link(self, path: str, follow: bool) -> str:
        return self._to_read(path, follow=False)

    def _to_change(self, path: str, follow: bool) -> str:
        return self._shadow.own_file(self._shadow.locate(path, follow).path)

    def _to_change_link(self, path: str, follow: bool) -> str:
        return self._to_change(path, follow=False)

    def _to_overwrite(self, path: str, follow: bool) -> str:
        return self._shadow.own_file(self._shadow.locate(path, follow).path, keep_content=False)

    def _to_make(self, path: str, follow: bool) -> str:
        return self._shadow.entry(self._shadow.locate(path, follow=False).path)

    def _to_move(self, path: str, follow: bool) -> str:
        """A real file's placeholder moves for it. A folder is unfolded, so that the kernel treats it as one."""
        location = self._shadow.locate(path, follow=False)
        if os.path.isdir(location.stored_at) and not os.path.islink(location.stored_at):
            return self._shadow.own_folder(location.path)
        return self._shadow.entry(location.path)

    # The wrappers. Each gets the function that it stands for.

    def _on_path(self, resolver: Resolver, function: Function, *args: Any, **options: Any) -> Any:
        if self._thread.is_redirecting:
            return function(*args, **options)
        path, *rest = args or [options.pop("path")]
        follow = options.get("follow_symlinks", True)
        with _naming(path):
            stored_path = self._resolved(resolver, path, options.pop("dir_fd", None), follow)
            with self._redirecting():
                return function(stored_path, *rest, **options)

    def _on_two_paths(
        self, of_source: Resolver, of_target: Resolver, function: Function, src: Any, dst: Any, **options: Any
    ) -> None:
        if self._thread.is_redirecting:
            function(src, dst, **options)
            return
        with _naming(src, dst):
            source = os.fsdecode(self._resolved(of_source, src, options.pop("src_dir_fd", None)))
            target = os.fsdecode(self._resolved(of_target, dst, options.pop("dst_dir_fd", None)))
            if is_within(source, [self._shadow.root]) != is_within(target, [self._shadow.root]):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))  # no placeholder may land in a real folder
            with self._redirecting():
                function(source, target, **options)

    def _getcwd(self, getcwd: Callable[[], str]) -> str:
        return getcwd() if self._thread.is_redirecting else self._seen_path(getcwd())

    def _symlink(self, symlink: Function, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        self._on_path(self._to_make, lambda link, **_: symlink(src, link, dir_fd=dir_fd), dst, dir_fd=dir_fd)

    def _open(self, builtin_open: Function, file: Any, *args: Any, **options: Any) -> Any:
        if self._thread.is_redirecting or isinstance(file, int):
            return builtin_open(file, *args, **options)
        options["opener"] = options.get("opener") or partial(os.open, mode=0o666)
        self._thread.is_opening = True
        try:
            return builtin_open(file, *args, **options)
        finally:
            self._thread.is_opening = False

    def _open_descriptor(
        self, os_open: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        if self._thread.is_redirecting:
            return os_open(path, flags, mode, dir_fd=dir_fd)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            resolver = self._to_make
        elif flags & os.O_TRUNC:
            resolver = self._to_overwrite
        elif flags & _WRITE_FLAGS:
            resolver = self._to_change
        else:
            resolver = self._to_read
        with _naming(path):
            stored_path = self._resolved(resolver, path, dir_fd, follow=not flags & os.O_NOFOLLOW)
            with self._redirecting():
                descriptor = os_open(stored_path, flags, mode)
                self._folder_of_descriptor[descriptor] = self._absolute(path, dir_fd)
        return descriptor

    def _listdir(self, listdir: Function, path: Any = None) -> Any:
        folder = self._folder_of_descriptor.get(path, path) if isinstance(path, int) else path
        return self._on_path(self._to_read, listdir, "." if folder is None else folder)

    def _scandir(self, scandir: Function, path: Any = None) -> Any:
        if self._thread.is_redirecting:
            return scandir(path)
        if isinstance(path, int):
            return _Entries([_Entry(name, name, path) for name in os.listdir(path)])
        folder = "." if path is None else os.fspath(path)
        return _Entries([_Entry(name, os.path.join(folder, name), None) for name in os.listdir(folder)])

    def _connect_to_sqlite(self, connect: Function, database: Any, *args: Any, **options: Any) -> Any:
        """SQLite opens its files in native code."""
        from urllib.parse import quote, unquote, urlsplit

        path = os.fsdecode(database)
        uri = urlsplit(path) if options.get("uri") and path.startswith("file:") else None
        if uri:
            path = unquote(uri.path)
        if path in ("", ":memory:") or (uri and "mode=memory" in uri.query):
            return connect(database, *args, **options)
        for suffix in _SQLITE_SUFFIXES:
            self._resolved(self._to_change, path + suffix)
        stored_path = self._resolved(self._to_change, path)
        return connect(f"file:{quote(stored_path)}?{uri.query}" if uri else stored_path, *args, **options)

    def _refuse_unredirected_change(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook, for what passes the wrappers by, such as `io.FileIO`."""
        if event == "open":
            is_change = bool(args[2] & _WRITE_FLAGS) and not self._thread.is_opening
        else:
            is_change = event in _CHANGE_EVENTS
        if not is_change or self._thread.is_redirecting:
            return
        paths = args[:2] if event in ("os.rename", "os.link") else args[:1]
        with self._redirecting():
            for path in paths:
                if not isinstance(path, int) and not self._shadow.is_unguarded(os.path.realpath(os.fsdecode(path))):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    # Paths.

    def _resolved(self, resolver: Resolver, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if isinstance(path, int) or not os.fspath(path):
            return path
        with self._redirecting(), self._lock:
            stored_path = resolver(self._absolute(path, dir_fd), follow)
        return os.fsencode(stored_path) if isinstance(os.fspath(path), bytes) else stored_path

    def _absolute(self, path: Any, dir_fd: int | None) -> str:
        name = os.fsdecode(path)
        if not os.path.isabs(name):
            folder = os.getcwd() if dir_fd is None else self._folder_of_descriptor[dir_fd]
            name = os.path.join(folder, name)
        return self._seen_path(name)

    def _seen_path(self, path: str) -> str:
        """Return the script's name for a path in the shadow tree, such as the working folder."""
        if not is_within(path, [self._shadow.root]):
            return path
        return path.removeprefix(self._shadow.root) or "/"

    @contextlib.contextmanager
    def _redirecting(self) -> Iterator[None]:
        was_redirecting = self._thread.is_redirecting
        self._thread.is_redirecting = True
        try:
            yield
        finally:
            self._thread.is_redirecting = was_redirecting

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # the thread that held it is not in the child


@contextlib.contextmanager
def _naming(path: Any, second_path: Any = None) -> Iterator[None]:
    """Have an error name the script's paths, not ours."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        if second_path is not None:
            error.filename2 = os.fspath(second_path)
        raise


class _Entry:
    """An `os.DirEntry` that answers for the real file, not for its placeholder."""

    def __init__(self, name: str, path: str, dir_fd: int | None) -> None:
        self.name = name
        self.path = path
        self._dir_fd = dir_fd

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, is_of_kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return is_of_kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._remaining = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._remaining)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._remaining = iter(())
