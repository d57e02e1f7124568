"""Estimate how far each host's clock is off, from collectives, which end on all members at about one time."""

from __future__ import annotations

from collections import defaultdict
from statistics import median

from chakra_tools.ranks.matching import Match
from chakra_tools.ranks.view import JobView

_NOISE = 20_000  # nanoseconds; a smaller offset cannot be told from a collective's own spread
_SAMPLES = 256
Clock = str | int  # a host's name, or a rank whose host is unknown


def clock_offsets(view: JobView, collectives: list[Match], transfers: list[Match]) -> dict[int, int]:
    """What to subtract from each rank's times. In `collectives`, all members wait for all."""
    clock: dict[int, Clock] = {rank: one.info.host_name or rank for rank, one in view.items()}
    links = [_links(view, clock, collectives, together=True), _links(view, clock, transfers, together=False)]
    offsets: dict[Clock, int] = {}
    for root in clock.values():
        frontier: list[list[tuple[Clock, int]]] = [[(root, 0)], []]  # transfers count only where no collective links
        while any(frontier):
            reached, offset = (frontier[0] or frontier[1]).pop()
            if reached not in offsets:
                offsets[reached] = offset
                for queue, neighbours in zip(frontier, links, strict=True):
                    queue += [(other, offset + lag) for other, lag in neighbours[reached].items()]
    return {rank: offsets[clock[rank]] for rank in view}


def _links(
    view: JobView, clock: dict[int, Clock], matches: list[Match], together: bool
) -> dict[Clock, dict[Clock, int]]:
    """The offset between each two clocks that share a call."""
    origin = {rank: one.info.origin or 0 for rank, one in view.items()}
    # The lag between ends, and the least and most offset that keep cause before effect.
    seen: dict[tuple[Clock, Clock], list[tuple[int, int, int]]] = defaultdict(list)
    for match in matches:
        (first, a), *others = match.items()
        for rank, b in others:
            if clock[first] != clock[rank] and len(samples := seen[clock[first], clock[rank]]) < _SAMPLES:
                apart = origin[rank] - origin[first]
                least = apart + b.start - a.end if together else -(1 << 62)
                samples.append((apart + b.end - a.end, least, apart + b.end - a.start))
    links: dict[Clock, dict[Clock, int]] = defaultdict(dict)
    for (one, other), samples in seen.items():
        links[one][other] = _offset(samples, together)
        links[other][one] = -links[one][other]
    return links


def _offset(samples: list[tuple[int, int, int]], together: bool) -> int:
    lags, least, most = zip(*samples, strict=True)
    lag = round(median(lags))
    impossible = max(least) > _NOISE or min(most) < -_NOISE
    steady = together and len(lags) > 2 and abs(lag) > _NOISE + 5 * median(abs(one - lag) for one in lags)
    if not (impossible or steady):
        return 0
    return int(min(max(lag, *least), *most)) if max(least) <= min(most) else lag
