"""Long loops report their progress to a listener, if there is one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]  # what is being done, how much of it is done, and how much there is
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def tracked(items: Collection[Item], label: str) -> Iterator[Item]:
    report = listener.get()
    for done, item in enumerate(items):
        if report:
            report(label, done, len(items))
        yield item
    if report:
        report(label, len(items), len(items))
