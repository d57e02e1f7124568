"""How long each rank of a converted job takes when all are replayed together."""

from __future__ import annotations

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.notes import Notes
from chakra_tools.pipeline.agreed_job import AgreedJob
from chakra_tools.text import percent

_INVISIBLE = 2e-5  # of the window; it prints as 0.00%
_WORRYING = 0.01


def replayed_lengths(agreed: AgreedJob, prefix: PathLike, notes: Notes) -> dict[int, int]:
    """Where no measured time contradicts another, that is each rank's own replay, and nothing needs loading."""
    own = {rank: one.summary.simulated for rank, one in agreed.done.items()}
    if len(own) == 1 or agreed.contradiction() <= _INVISIBLE * min(own.values()):
        return own
    from chakra_tools.ranks.assembly import assemble
    from chakra_tools.replay.run import measured_run
    from chakra_tools.storage.loading import load_graphs

    try:
        job = assemble(load_graphs(prefix, only=own.keys()))
        lengths = dict(zip(job.ranks, (measured_run(job).schedule().rank_ends() - job.offsets).tolist(), strict=True))
    except ChakraError as error:
        notes.say("warning", "replay_failed", f"each rank's replay is its own, as together they fail: {error.cause}")
        return own
    errors = [lengths[rank] / info.profiled - 1 for rank, info in agreed.infos.items() if info.profiled]
    if abs(worst := max(errors, key=abs, default=0.0)) > _WORRYING:
        text = (
            f"replayed together, the ranks are off by up to {percent(worst)}: their calls' times do not fit each other"
        )
        notes.say("warning", "replay_off", text)
    return lengths
