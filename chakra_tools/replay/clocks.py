"""Estimate how far each host's clock is off, from collectives, which end on all members at about one time."""

from __future__ import annotations

from collections import defaultdict
from statistics import median

from chakra_tools.job.matching import Party
from chakra_tools.job.view import JobView

_NOISE = 20_000  # nanoseconds; a smaller offset cannot be told from a collective's own spread
_SAMPLES = 256
Clock = str | int  # a host's name, or a rank whose host is unknown


def clock_offsets(view: JobView, parties: list[Party], transfers: list[Party]) -> dict[int, int]:
    """What to subtract from each rank's times. `parties` are collectives in which all members wait for all."""
    clock: dict[int, Clock] = {rank: one.info.host_name or rank for rank, one in view.items()}
    origin = {rank: one.info.origin or 0 for rank, one in view.items()}
    links: list[dict[Clock, dict[Clock, int]]] = []
    for found, together in ((parties, True), (transfers, False)):
        # For two clocks: the lag between ends, and the least and most offset that keep cause before effect.
        seen: dict[tuple[Clock, Clock], list[tuple[int, int, int]]] = defaultdict(list)
        for party in found:
            (first, a), *others = party.items()
            for rank, b in others:
                samples = seen[clock[first], clock[rank]]
                if clock[first] != clock[rank] and len(samples) < _SAMPLES:
                    apart = origin[rank] - origin[first]
                    least = apart + b.start - a.end if together else -(1 << 62)
                    samples.append((apart + b.end - a.end, least, apart + b.end - a.start))
        links.append(defaultdict(dict))
        for (one, other), samples in seen.items():
            if samples:
                links[-1][one][other] = _offset(samples, together)
                links[-1][other][one] = -links[-1][one][other]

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


def _offset(samples: list[tuple[int, int, int]], together: bool) -> int:
    lags, least, most = zip(*samples, strict=True)
    lag = round(median(lags))
    impossible = max(least) > _NOISE or min(most) < -_NOISE
    steady = together and len(lags) > 2 and abs(lag) > _NOISE + 5 * median(abs(one - lag) for one in lags)
    if not (impossible or steady):
        return 0
    return int(min(max(lag, *least), *most)) if max(least) <= min(most) else lag
