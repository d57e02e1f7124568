"""How much of a job's step is the profiler's."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import median

from chakra_tools.hardware.profiler import WORTH_A_WARNING
from chakra_tools.model.info import Info
from chakra_tools.notes import Notes

PROFILER_OVERHEAD = "profiler_overhead"  # the note's key


def profiler_share(infos: Iterable[Info]) -> float:
    return median(info.overhead.share for info in infos)


def warn_of_profiler(infos: Iterable[Info], notes: Notes) -> None:
    if (share := profiler_share(infos)) > WORTH_A_WARNING:
        text = f"about {share:.0%} of this step is the profiler's; `chakra replay --without-profiler` takes it out"
        notes.say("warning", PROFILER_OVERHEAD, text)
