"""Put a step's calls in a new order, with some repeated and some left out, and keep what they depend on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from chakra_tools.model_edits.step import Call, Event, Stretch, unnumbered
from chakra_tools.notes import Notes


def rearranged(calls: Sequence[Call], order: Sequence[Call], notes: Notes) -> list[Call]:
    """Return a new copy of each call in `order`, which holds any of `calls` any number of times.

    What depended on the third last all-gather of some size does so again in the new order. That one rule carries
    prefetches, waits and nesting over to a copy of a layer or of a microbatch.
    """
    rearrangement = _Rearrangement(calls)
    copies = [rearrangement.append(call) for call in order]
    rearrangement.link_to_the_step_before()
    count_lost_links(rearrangement.lost_links, notes)
    return copies


def count_lost_links(count: int, notes: Notes) -> None:
    notes.count("left out", "dependencies_removed", "dependencies on work that the edit removes or puts later", count)


class _Rearrangement:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._kind: dict[Event, int] = {}
        self._ordinal: dict[Event, int] = {}  # among the events of its kind, from 1
        self._distance: dict[tuple[Call, Event], int] = {}  # 1 for the last of its kind before the call
        self._totals: dict[int, int] = defaultdict(int)
        self._copies: dict[int, list[Event]] = defaultdict(list)  # by kind
        self._reaching_back: list[Event] = []
        self._copied: set[Call] = set()
        self.lost_links = 0

        kinds: dict[object, int] = {}
        for call in calls:
            for event in call.events:
                for other in _referred_to(event):
                    if other in self._kind:
                        self._distance[call, other] = self._totals[self._kind[other]] - self._ordinal[other] + 1
            signature = call.signature()
            for event in call.events:
                kind = kinds.setdefault((signature, unnumbered(event.name), event.role, event.lane), len(kinds))
                self._totals[kind] += 1
                self._kind[event] = kind
                self._ordinal[event] = self._totals[kind]

    def append(self, call: Call) -> Call:
        own_copies = {event: copy(event) for event in call.events}

        def counterpart(other: Event | None) -> Event | None:
            if other is None or other in own_copies:
                return own_copies.get(other) if other else None
            if (call, other) not in self._distance:
                return None
            return self._from_the_end(self._kind[other], self._distance[call, other])

        for event in own_copies.values():
            event.parent = counterpart(event.parent)
            event.stretches = tuple(Stretch(counterpart(owner), ns) for owner, ns in event.stretches)
            if event.happens_once and call in self._copied:
                event.stretches = (Stretch(None, 0),)
                event.may_shrink = 0
            event.awaits = tuple(filter(None, map(counterpart, event.awaits)))
            links = []
            for link in event.links:
                if link.reaches_back:
                    links.append(link)
                elif source := counterpart(link.source):
                    links.append(link._replace(source=source))
            self.lost_links += len(event.links) - len(links)
            event.links = tuple(links)
            if any(link.reaches_back for link in links):
                self._reaching_back.append(event)
            if exchange := event.exchange:
                issuer = counterpart(exchange.issuer)
                event.exchange = replace(exchange, issuer=issuer, carrier=counterpart(exchange.carrier))
        for original, event in own_copies.items():
            self._copies[self._kind[original]].append(event)
        self._copied.add(call)
        return replace(call, events=list(own_copies.values()))

    def link_to_the_step_before(self) -> None:
        for event in self._reaching_back:
            links = [link for link in event.links if not link.reaches_back]
            for link in event.links:
                if link.reaches_back and link.source in self._kind:
                    kind = self._kind[link.source]
                    if source := self._from_the_end(kind, self._totals[kind] - self._ordinal[link.source] + 1):
                        links.append(link._replace(source=source))
            self.lost_links += len(event.links) - len(links)
            event.links = tuple(links)

    def _from_the_end(self, kind: int, distance: int) -> Event | None:
        copies = self._copies[kind]
        return copies[-min(distance, len(copies))] if copies else None


def _referred_to(event: Event) -> list[Event]:
    others = [event.parent, *event.awaits]
    others += [link.source for link in event.links]
    others += [stretch.owner for stretch in event.stretches]
    if event.exchange:
        others += [event.exchange.issuer, event.exchange.carrier]
    return [other for other in others if other is not None]
