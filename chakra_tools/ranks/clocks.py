"""Estimate how far each host's clock is off, from collectives, which end on all members at about one time."""

from __future__ import annotations

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from chakra_tools.ranks.matching import Match
from chakra_tools.ranks.view import JobView

_NOISE = 20_000  # nanoseconds; a smaller offset cannot be told from a collective's own spread
_SAMPLES = 256
Clock = str | int  # a host's name, or a rank whose host is unknown


def clock_offsets(view: JobView, collectives: list[Match], transfers: list[Match]) -> dict[int, int]:
    """Return what to subtract from each rank's times. In `collectives`, all members must end together."""
    clock_of: dict[int, Clock] = {rank: rank_view.info.host_name or rank for rank, rank_view in view.items()}
    by_collectives = _pairwise_offsets(view, clock_of, collectives, end_together=True)
    by_transfers = _pairwise_offsets(view, clock_of, transfers, end_together=False)

    # Walk from clock to clock. Transfers are used only to reach a clock that no collective links to.
    offsets: dict[Clock, int] = {}
    for root in clock_of.values():
        over_collectives = [(root, 0)]
        over_transfers: list[tuple[Clock, int]] = []
        while over_collectives or over_transfers:
            clock, offset = (over_collectives or over_transfers).pop()
            if clock not in offsets:
                offsets[clock] = offset
                over_collectives += [(other, offset + ahead) for other, ahead in by_collectives[clock].items()]
                over_transfers += [(other, offset + ahead) for other, ahead in by_transfers[clock].items()]
    return {rank: offsets[clock_of[rank]] for rank in view}


class _Sample(NamedTuple):
    """What one collective shows of how far a clock is ahead of another."""

    end_lag: int
    least: int  # the offsets between these two keep cause before effect
    most: int


def _pairwise_offsets(
    view: JobView, clock_of: dict[int, Clock], matches: list[Match], end_together: bool
) -> dict[Clock, dict[Clock, int]]:
    """Return, for each two clocks that share a match, how far the second is ahead of the first."""
    origin = {rank: rank_view.info.origin or 0 for rank, rank_view in view.items()}
    samples: dict[tuple[Clock, Clock], list[_Sample]] = defaultdict(list)
    for match in matches:
        (first_rank, first), *others = match.items()
        for rank, other in others:
            clocks = (clock_of[first_rank], clock_of[rank])
            if clocks[0] == clocks[1] or len(samples[clocks]) >= _SAMPLES:
                continue
            origins_apart = origin[rank] - origin[first_rank]
            sample = _Sample(
                end_lag=origins_apart + other.end - first.end,
                least=origins_apart + other.start - first.end if end_together else -(1 << 62),
                most=origins_apart + other.end - first.start,
            )
            samples[clocks].append(sample)

    offsets: dict[Clock, dict[Clock, int]] = defaultdict(dict)
    for (clock, other_clock), pair_samples in samples.items():
        offset = _offset(pair_samples, end_together)
        offsets[clock][other_clock] = offset
        offsets[other_clock][clock] = -offset
    return offsets


def _offset(samples: list[_Sample], end_together: bool) -> int:
    """Return 0 unless the times are impossible as they are, or the ends lag by a steady amount."""
    lags = [sample.end_lag for sample in samples]
    least = max(sample.least for sample in samples)
    most = min(sample.most for sample in samples)
    usual_lag = round(median(lags))
    scatter = median(abs(lag - usual_lag) for lag in lags)
    is_impossible = least > _NOISE or most < -_NOISE
    is_steady = end_together and len(lags) > 2 and abs(usual_lag) > _NOISE + 5 * scatter
    if not (is_impossible or is_steady):
        return 0
    return min(max(usual_lag, least), most) if least <= most else usual_lag
