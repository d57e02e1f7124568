"""The module and the source line of each outermost operator, where the trace has Python's stacks."""

from __future__ import annotations

import re
from collections import defaultdict

from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.records import Site
from chakra_tools.traces.events import ANNOTATION, NONE, Frame, HostEvent
from chakra_tools.traces.stacks import MODULE_PREFIX

_INSTANCE = re.compile(r"_\d+$")
_MODULES_NAMED = 2  # "Linear" alone would say little


def find_sites(events: list[HostEvent], frames: list[Frame]) -> list[Site]:
    """A backward operator has the site of its forward one."""
    if not frames:
        return []
    frames.sort(key=lambda frame: (-frame.start, frame.end))
    stacks: dict[int, list[Frame]] = defaultdict(list)
    events_at_site: dict[tuple[str, str], list[int]] = defaultdict(list)
    of_sequence: dict[int, tuple[str, str]] = {}
    latest: dict[int, tuple[str, str]] = {}
    for index, event in enumerate(events):
        while frames and frames[-1].start <= event.start:
            frame = frames.pop()
            _drop_ended(stacks[frame.thread], frame.start).append(frame)
        is_backward = event.name.startswith(BACKWARD_PREFIX) or "Backward" in event.name
        if event.kind is not ANNOTATION and (event.parent == NONE or events[event.parent].kind is ANNOTATION):
            site = _site_of(_drop_ended(stacks[event.thread], event.start))
            latest[event.thread] = of_sequence.get(event.sequence, site) if is_backward else site
            events_at_site[latest[event.thread]].append(index)
        if event.sequence != NONE and not is_backward and event.thread in latest:
            of_sequence[event.sequence] = latest[event.thread]
    return [Site(module, source, indexes) for (module, source), indexes in events_at_site.items() if module or source]


def _drop_ended(stack: list[Frame], time: int) -> list[Frame]:
    while stack and stack[-1].end <= time:
        stack.pop()
    return stack


def _site_of(stack: list[Frame]) -> tuple[str, str]:
    modules = [frame.name.removeprefix(MODULE_PREFIX) for frame in stack if frame.name.startswith(MODULE_PREFIX)]
    source = next((frame.name for frame in reversed(stack) if not frame.name.startswith(MODULE_PREFIX)), "")
    module = " > ".join(_INSTANCE.sub("", name) for name in modules[-_MODULES_NAMED:])
    return module.encode(errors="replace").decode(), source.encode(errors="replace").decode()
