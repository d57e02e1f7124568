"""One rank's view of the file system, by the best method that the system offers.

Each rank has a view of its own: ranks run one after another, and a later one must not resume from the checkpoint that
rank 0 saved at its end. What rank 0 changes before a collective, the others see after that collective.
"""

from __future__ import annotations

import errno
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from chakra_tools.dryrun.guard import landlock
from chakra_tools.dryrun.guard.overlay import Overlay
from chakra_tools.dryrun.guard.patching import Function, wrap_everywhere
from chakra_tools.dryrun.guard.paths import Changes, copy_entry, remove
from chakra_tools.dryrun.guard.redirect import Redirect
from chakra_tools.errors import ChakraError, require

Method = Literal["overlay", "landlock", "python"]  # the strongest first
METHOD_VARIABLE = "CHAKRA_FILE_GUARD"
_Stamp = tuple[object, ...]  # it differs once a file has changed again


class Guard(NamedTuple):
    """How all ranks' files are guarded. Paths are absolute and hold no links."""

    method: Method
    scratch: str
    allowed_folders: tuple[str, ...]


def choose_method(scratch: str, allowed_folders: tuple[str, ...]) -> Method:
    wanted = os.environ.get(METHOD_VARIABLE)
    require(not wanted or wanted in get_args(Method), METHOD_VARIABLE, wanted, "overlay, landlock or python")
    if wanted in (None, "", "overlay") and _can_overlay(Guard("overlay", scratch, allowed_folders)):
        return "overlay"
    if wanted in (None, "", "landlock") and landlock.version():
        return "landlock"
    if wanted in (None, "", "python"):
        return "python"
    raise ChakraError(f"{METHOD_VARIABLE} is {wanted}, which this system does not offer.", "Unset it.")


def what_is_unguarded(method: Method) -> str | None:
    if method == "python":
        return (
            "the kernel is not guarding your files here, so only changes made through Python are kept from them; "
            "native code and child processes can still change or delete them"
        )
    if method == "landlock" and landlock.version() < landlock.VERSION_WITH_TRUNCATE:
        return "before Linux 6.2, Landlock cannot keep native code and child processes from truncating your files"
    return None


def _can_overlay(guard: Guard) -> bool:
    """Try it in a child process, since there is no way back out."""
    if sys.platform != "linux":
        return False
    child = os.fork()
    if child == 0:
        try:
            FileView(guard).enter()
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(child, 0)
    return status == 0


class FileView:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._own_scratch = tempfile.mkdtemp(dir=guard.scratch, prefix="")
        self._writable = [guard.scratch, *guard.allowed_folders]
        self._layer: Overlay | Redirect
        if guard.method == "overlay":
            self._layer = Overlay(self._own_scratch, self._writable)
        else:
            self._layer = Redirect(self._own_scratch, self._writable)
        self._shared: dict[str, _Stamp] = {}  # each change as it was when rank 0 gave it, or this rank took it

    def enter(self) -> None:
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        if self._guard.method != "overlay":
            tempfile.gettempdir()  # Python keeps the real one, which is redirected
            os.environ["TMPDIR"] = tempfile.mkdtemp(dir=self._own_scratch, prefix="")
        self._layer.enter()
        if self._guard.method == "landlock":
            landlock.allow_writes_only_in(self._writable)
        wrap_everywhere({os.rename: _rename_or_copy, os.replace: _rename_or_copy})

    def changes(self) -> Changes:
        return self._layer.changes()

    def stored_path(self, path: Any) -> Any:
        """Return the path by which native code can read a file that the script may have written."""
        return self._layer.stored_path(path) if isinstance(self._layer, Redirect) else path

    def give_changes(self, collective: str) -> None:
        """On rank 0: copy what has changed since the last call, for the ranks that reach this collective later."""
        stamps = {path: _stamp(path) for path in (*self._shared, *self.changes())}
        changed = sorted(path for path, stamp in stamps.items() if self._shared.get(path) != stamp)
        self._shared = stamps
        if not changed:
            return
        copies = tempfile.mkdtemp(dir=self._guard.scratch)
        states = {}  # for each path: its copy, "folder" or "gone"
        for number, path in enumerate(changed):
            if not os.path.lexists(path):
                states[path] = "gone"
            elif _is_folder(path):
                states[path] = "folder"
            elif os.path.islink(path) or os.path.isfile(path):
                states[path] = os.path.join(copies, str(number))
                copy_entry(path, states[path])
        listing = Path(copies, "listing")
        listing.write_bytes(pickle.dumps(states))
        listing.rename(self._listing_path(collective))

    def take_changes(self, collective: str) -> None:
        """On another rank: make rank 0's changes too, but to no file that this rank has changed itself."""
        listing = self._listing_path(collective)
        if not listing.exists():
            return
        own_changes = {path for path in self.changes() if self._shared.get(path) != _stamp(path)}
        for path, state in pickle.loads(listing.read_bytes()).items():
            if state == "folder":
                os.makedirs(path, exist_ok=True)
            elif path in own_changes and not _is_folder(path):
                continue
            else:
                remove(path)
                if state != "gone":
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    copy_entry(state, path)
            self._shared[path] = _stamp(path)

    def _listing_path(self, collective: str) -> Path:
        return Path(self._guard.scratch, f"changes before {collective}")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _stamp(path: str) -> _Stamp:
    if not os.path.lexists(path):
        return ("gone",)
    if _is_folder(path):
        return ("folder",)
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _rename_or_copy(rename: Function, src: Any, dst: Any, **options: Any) -> None:
    """A view has borders that the real file system lacks, and an overlay cannot rename a real folder."""
    try:
        rename(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
        source = os.fsdecode(src)
        target = os.fsdecode(dst).rstrip("/")
        draft = f"{target}.{os.getpid()}.draft"
        try:
            copy_entry(source, draft)
            rename(draft, target)
        finally:
            remove(draft)
        remove(source)
