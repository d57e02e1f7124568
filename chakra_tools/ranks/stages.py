"""Each rank's place in a pipeline."""

from __future__ import annotations

from chakra_tools.model.job import Graphs
from chakra_tools.ranks.view import view_of


def stages_of(graphs: Graphs) -> list[int] | None:
    """Return each rank's pipeline stage, or None without a pipeline. A stage follows the rank that it first receives
    from.
    """
    follows = {}
    for rank, rank_view in view_of(graphs).items():
        transfers = [comm for comm in rank_view.comm_ops if comm.peer >= 0 and not comm.is_from_all_to_all]
        first = min(transfers, key=lambda comm: comm.end if comm.kind == "recv" else comm.start, default=None)
        if first is not None and first.kind == "recv":
            follows[rank] = first.peer
    stages: dict[int, int] = {}
    for rank in graphs.ranks:
        chain = [rank]
        while chain[-1] in follows and chain[-1] not in stages and len(chain) <= len(follows):
            chain.append(follows[chain[-1]])
        if chain[-1] not in stages and (chain[-1] in follows or chain[-1] not in graphs.ranks):
            return None  # a ring, or a stage that was not traced
        first_stage = stages.get(chain[-1], 0)
        for stage, member in enumerate(reversed(chain), first_stage):
            stages[member] = stage
    return [stages[rank] for rank in graphs.ranks] if follows else None
