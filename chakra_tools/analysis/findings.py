"""Try the what-ifs that might help, and rank them by what they would take off the step."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from chakra_tools.analysis.candidates import Candidate
from chakra_tools.analysis.own_work import helps_each_step
from chakra_tools.analysis.typical_step import Place
from chakra_tools.notes import Notes
from chakra_tools.progress import tracked
from chakra_tools.replay.run import Run, window_of
from chakra_tools.text import ms
from chakra_tools.whatif.changes import apply
from chakra_tools.whatif.doubts import doubts_of, step_range, variants_of

_MOST = 5
_WIDE = 0.2  # of a saving; a narrower range goes unsaid
WORTH_SAYING = 0.005  # of the step


@dataclass
class Opportunity:
    text: str
    saving_us: float
    share: float
    command: str
    saving_range_us: list[float]  # low and high
    topic: str  # a stable key
    warnings: list[str]
    place: Place | None


def try_out(
    run: Run, candidates: list[Candidate], command: list[str], place: int | None, most: float
) -> list[Opportunity]:
    """`command` replays the run as it is. A saving beyond `most` of the step would come from time that nobody knows."""
    before = run.periods(place).of_job
    best: dict[str, tuple[float, Candidate]] = {}
    for candidate in tracked(candidates, "Trying what-ifs"):
        changed = apply(run, candidate.what_if).run
        saving = before - changed.periods(place).of_job
        is_best = max(WORTH_SAYING * before, best.get(candidate.topic, (0.0,))[0]) < saving <= most * before
        if is_best and (candidate.topic != "stragglers" or _helps_each_step(run, changed)):
            best[candidate.topic] = saving, candidate
        del changed  # a large job has room for one at a time
    ranked = sorted(best.values(), key=lambda one: -one[0])[:_MOST]
    found = (_worked_out(run, candidate, command, place, before, saving) for saving, candidate in ranked)
    return [finding for finding in found if finding]


def _helps_each_step(run: Run, changed: Run) -> bool:
    return len(run.job.steps) == 1 or helps_each_step(
        *(window_of(one.job, one.schedule()).steps for one in (run, changed))
    )


def _worked_out(
    run: Run, candidate: Candidate, command: list[str], place: int | None, before: float, saving: float
) -> Opportunity | None:
    """None where the saving rests on stalls alone."""
    notes = Notes()
    variants = variants_of(run, apply(run, candidate.what_if, notes), candidate.what_if)
    doubts = doubts_of(variants, before - saving, {}, place)
    if any(doubt.cause == "stalls" and before - doubt.high_us * 1000 < WORTH_SAYING * before for doubt in doubts):
        return None
    most, least = (before - step * 1000 for step in step_range((before - saving) / 1000, doubts))
    sentence = f"{candidate.text} would save {ms(saving)} ({saving / before:.1%})."
    if most - least > _WIDE * saving:
        sentence += f" It could be {ms(least)} to {ms(most)}, mainly from {doubts[0].text}."
    return Opportunity(
        text=sentence,
        saving_us=saving / 1000,
        share=saving / before,
        command=shlex.join([*command[:3], *candidate.flags, *command[3:]]),
        saving_range_us=[least / 1000, most / 1000],
        topic=candidate.topic,
        warnings=[
            *candidate.warnings,
            *(str(note).removeprefix("warning: ") for note in notes if note.kind != "replaced"),
        ],
        place=candidate.place,
    )
