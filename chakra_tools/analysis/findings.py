"""Try the what-ifs that might help, and rank them by what they would take off the step."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from chakra_tools.analysis.candidates import Candidate
from chakra_tools.analysis.rank_work import helps_each_step
from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.notes import Notes
from chakra_tools.predict.alternatives import Uncertainty, doubts_of, step_range, variants_of
from chakra_tools.predict.changes import apply
from chakra_tools.progress import tracked
from chakra_tools.replay.run import Run, window_of
from chakra_tools.text import ms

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
    place: NodeRef | None


def try_out(
    run: Run, candidates: list[Candidate], command: list[str], place: int | None, most: float
) -> list[Opportunity]:
    """`command` replays the run as it is. A saving beyond `most` of the step, or from stalls alone, is not believed."""
    before = run.periods(place).of_job
    best: dict[str, Opportunity] = {}
    for candidate in tracked(candidates, "Trying what-ifs"):
        notes = Notes()
        changed = apply(run, candidate.what_if, notes)
        saving = before - changed.run.periods(place).of_job
        least = best[candidate.topic].saving_us * 1000 if candidate.topic in best else WORTH_SAYING * before
        if least < saving <= most * before and (candidate.topic != "stragglers" or _helps_each_step(run, changed.run)):
            variants = variants_of(run, changed, candidate.what_if)
            del changed  # a large job has room for one at a time
            doubts = doubts_of(variants, before - saving, {}, place)
            if not any(one.cause == "stalls" and before - one.high_us * 1000 < WORTH_SAYING * before for one in doubts):
                best[candidate.topic] = _worked_out(candidate, command, before, saving, doubts, notes)
        else:
            del changed
    return sorted(best.values(), key=lambda one: -one.saving_us)[:_MOST]


def _helps_each_step(run: Run, changed: Run) -> bool:
    return len(run.job.steps) == 1 or helps_each_step(
        *(window_of(one.job, one.schedule()).steps for one in (run, changed))
    )


def _worked_out(
    candidate: Candidate, command: list[str], before: float, saving: float, doubts: list[Uncertainty], notes: Notes
) -> Opportunity:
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
