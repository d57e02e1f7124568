"""Tell the user what the script tried to change."""

from __future__ import annotations

import os

from chakra_tools.dryrun.guard.paths import Changes
from chakra_tools.notes import Notes

_MOST_NAMED = 8  # of each kind of change


def changes_by_kind(changes: Changes) -> dict[str, list[str]]:
    """Return the paths that were "overwritten", "deleted" and "created". Call it outside the view."""
    paths: dict[str, list[str]] = {"overwritten": [], "deleted": [], "created": []}
    for path, change in sorted(changes.items()):
        exists = os.path.lexists(path)
        if change == "deleted":
            paths["deleted"].append(path)
        elif not exists:
            paths["created"].append(path)
        elif change == "wrote":
            paths["overwritten"].append(path)
    return {kind: of_kind for kind, of_kind in paths.items() if of_kind}


def note_changes(paths_by_kind: dict[str, list[str]], notes: Notes) -> None:
    if not paths_by_kind:
        return
    parts = []
    for kind, paths in paths_by_kind.items():
        all_paths = set(paths)
        outermost = [path for path in paths if os.path.dirname(path) not in all_paths]
        names = ", ".join(_short_path(path) for path in outermost[:_MOST_NAMED])
        if len(outermost) > _MOST_NAMED:
            names += f" and {len(outermost) - _MOST_NAMED:,} more"
        parts.append(f"{kind} {names}")
    text = f"the script's changes to files, which went to a scratch area. It would have {'; '.join(parts)}"
    notes.say("left out", "not_saved", text)


def _short_path(path: str) -> str:
    relative = path.removeprefix(os.getcwd() + os.sep)
    return relative.encode(errors="backslashreplace").decode()
