"""What the what-ifs share."""

from __future__ import annotations

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array


def among(job: Job, chosen: Array, rows: Array) -> Array:
    """The rows of the chosen ranks. Here and in every what-if, `chosen` is a mask by rank index."""
    found: Array = rows[chosen[job.nodes.rank_index(rows)]]
    return found


def require_our_graphs(job: Job, what: str) -> None:
    if not job.is_ours.all():
        raise ChakraError(
            f"{what} needs the kinds of edges and the nesting, which only graphs from chakra-tools have.",
            "Convert the traces with `chakra convert`.",
        )


def groups_named(job: Job, name: str) -> set[str]:
    """By PyTorch's name, else its description, else the number in the groups file."""
    groups = [group for info in job.infos for group in info.groups]
    used = {comm.group for comm in job.comm_ops.records}
    found = (
        {group.name for group in groups if group.name == name}
        or {group.name for group in groups if group.description.lower() == name.lower()}
        or {comm.group for comm in job.comm_ops.records if comm.simulated.pg_name == name}
    )
    if not found & used:
        known = sorted({f"{g.name} ({g.description})" if g.description else g.name for g in groups if g.name in used})
        advice = f"The groups are: {', '.join(known[:40]) or 'none'}."
        raise ChakraError(f"No communication uses a group named {name!r}.", advice)
    return found
