"""Stop a loop that waits for a stand-in to change, as `while loss.item() > 0.5` does.

A loop is endless when a stand-in decides whether it ends, and nothing else that decides it changes from lap to lap.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from chakra_tools.dryrun.worker.source_lines import is_users
from chakra_tools.errors import ChakraError

_LAPS_ALIKE = 20  # before a loop is suspected
_MOST_READS = 100_000  # on one line within one step, for the loops that the source does not give away
_ADVICE = (
    "A dry run has no values, so each read gives the same stand-in. "
    "Bound the loop by a count, or call recorder.step() in it."
)


class _Loop(NamedTuple):
    lines: range
    deciders: tuple[str, ...]  # the variables and attributes in the conditions that end it


@dataclass
class _Laps:
    state: tuple[object, ...]
    count: int = 0
    has_ended: bool = False  # it was seen to end, so it is only entered often


class LoopWatch:
    def __init__(self) -> None:
        self._laps: dict[tuple[str, int], _Laps] = {}  # by the file and line that reads
        self._reads: Counter[tuple[str, int]] = Counter()

    def reset(self) -> None:
        """A step has ended, so the run is nearer to its end."""
        self._laps.clear()
        self._reads.clear()

    def note_read(self) -> None:
        """Call it when the script reads a stand-in. It raises ChakraError in an endless loop."""
        for depth, frame in enumerate(_users_frames()):
            line = (frame.f_code.co_filename, frame.f_lineno)
            if depth == 0:
                self._reads[line] += 1
                if self._reads[line] > _MOST_READS:
                    raise ChakraError(f"one line read {_MOST_READS:,} values without a step: it seems endless", _ADVICE)
            if loop := _loop_decided_at(*line):
                self._count_lap(line, loop, frame)

    def _count_lap(self, line: tuple[str, int], loop: _Loop, frame: FrameType) -> None:
        state = tuple(_plain_value(name, frame) for name in loop.deciders)
        laps = self._laps.setdefault(line, _Laps(state))
        if laps.state != state:
            laps.state = state
            laps.count = 0
        laps.count += 1
        if laps.has_ended or laps.count < _LAPS_ALIKE:
            return
        if laps.count == 2 * _LAPS_ALIKE:
            cause = f"the loop at line {loop.lines.start} of {line[0]} never ends, since a stand-in decides it"
            raise ChakraError(cause, _ADVICE)
        _watch_for_exit(frame, loop, laps)


def _watch_for_exit(frame: FrameType, loop: _Loop, laps: _Laps) -> None:
    """Trace this one frame. Tracing slows all code, so it waits until there is a suspicion."""

    def on_event(traced: FrameType, event: str, _: Any) -> Any:
        if event == "return" or traced.f_lineno not in loop.lines:
            laps.has_ended = True
            sys.settrace(None)
        return on_event

    sys.settrace(lambda *_: None)
    frame.f_trace = on_event


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _plain_value(dotted_name: str, frame: FrameType) -> object:
    """Return a variable's value if it is a number or text, and its length if it is a container."""
    name, *attributes = dotted_name.split(".")
    value = frame.f_locals.get(name, frame.f_globals.get(name))
    for attribute in attributes:
        value = getattr(value, "__dict__", {}).get(attribute)
    if isinstance(value, int | float | str):
        return value
    return len(value) if isinstance(value, list | dict | set | tuple | deque) else None


@cache
def _loop_decided_at(path: str, line: int) -> _Loop | None:
    """Return the open-ended loop whose end depends on what this line computes."""
    for loop in _open_ended_loops(path):
        if not _spans(loop, line):
            continue
        conditions = _exit_conditions(loop)
        deciders = {name for condition in conditions for name in _names_in(condition)}
        assigned_here = {
            name
            for statement in ast.walk(loop)
            if isinstance(statement, ast.Assign) and _spans(statement, line)
            for target in statement.targets
            for name in _names_in(target)
        }
        is_timed = any("time" in name.lower() or "clock" in name.lower() for name in deciders)
        if not is_timed and (deciders & assigned_here or any(_spans(condition, line) for condition in conditions)):
            return _Loop(range(loop.lineno, (loop.end_lineno or line) + 1), tuple(sorted(deciders)))
    return None


@cache
def _open_ended_loops(path: str) -> list[ast.While | ast.For]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # generated code can name a file that is not its source
        return []
    loops: list[ast.While | ast.For] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.While):
            loops.append(node)
        elif isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
            function = ast.unparse(node.iter.func).removeprefix("itertools.")
            if function in ("count", "cycle"):
                loops.append(node)
    return loops


def _exit_conditions(loop: ast.While | ast.For) -> list[ast.expr]:
    conditions = [loop.test] if isinstance(loop, ast.While) else []
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node)):
            conditions.append(node.test)
    return conditions


def _names_in(expression: ast.expr) -> set[str]:
    return {ast.unparse(node) for node in ast.walk(expression) if isinstance(node, ast.Name | ast.Attribute)}


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
