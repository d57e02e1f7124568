"""Refuse ranks that are not of one run. Their calls would pair up, and give a replay that means nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from chakra_tools.errors import ChakraError
from chakra_tools.model.info import Info
from chakra_tools.ranks.view import JobView
from chakra_tools.text import ms, rank_list

CLOCKS_IGNORED = "clocks_ignored"  # the key of the note that lifts the test of times
_MOST_CLOCK_ERROR = 10 * 10**9  # nanoseconds, between hosts
_ADVICE = "Keep the files of one job together, and move the others away."


def refuse_mixed_ranks(view: JobView, where: str) -> None:
    if cause := _differing(view) or _apart(view):
        raise ChakraError(f"The ranks in {where} are not of one job: {cause[0]}.", cause[1])


def _differing(view: JobView) -> tuple[str, str] | None:
    descriptions: list[Callable[[Info], Hashable]] = [
        lambda info: "another tool's" if info.origin is None else "written by chakra-tools",
        lambda info: info.world_size and f"of a job of {info.world_size} ranks",
        lambda info: f"predicted for {'; '.join(info.account.changes)}" if info.account.changes else "as measured",
    ]
    for describe in descriptions:
        ranks = defaultdict(list)
        for rank, one in view.items():
            if description := describe(one.info):
                ranks[description].append(rank)
        if len(ranks) > 1:
            return ", and ".join(f"rank {rank_list(own)} is {what}" for what, own in list(ranks.items())[:3]), _ADVICE
    return None


def _apart(view: JobView) -> tuple[str, str] | None:
    """Step numbers alone prove nothing: a profiler counts from whenever it was started."""
    windows = {
        r: (i.origin, i.origin + (i.profiled or 0)) for r, one in view.items() if (i := one.info).origin is not None
    }
    if len(windows) < 2 or any(note.key == CLOCKS_IGNORED for one in view.values() for note in one.info.account.notes):
        return None
    early, late = min(windows, key=lambda rank: windows[rank][1]), max(windows, key=lambda rank: windows[rank][0])
    first, last, gap = view[early].info, view[late].info, windows[late][0] - windows[early][1]
    shorter = min(first.profiled or 0, last.profiled or 0)
    if first.steps and last.steps and set(first.steps).isdisjoint(last.steps) and -2 * gap < shorter:
        cause = f"rank {early} has step {rank_list(first.steps)}, and rank {late} step {rank_list(last.steps)}"
        return cause, "Give each rank's trace of the same steps."
    one_clock = (
        bool(first.host_name) and first.host_name == last.host_name and view[early].comm_ops and view[late].comm_ops
    )
    if gap > (0 if one_clock else _MOST_CLOCK_ERROR):
        cause = f"they are of different runs, as rank {late} starts {ms(gap)} after rank {early} ends"
        return cause, f"{_ADVICE} If only their clocks differ, convert with --ignore-clocks."
    return None
