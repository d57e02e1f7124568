"""Which ranks must be run, and which of them each other rank is like.

Rank 0 and all that it reaches by sends make a chain, such as one pipeline. The other ranks are that chain again, moved
by some number of ranks. Two of them are run to check that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from chakra_tools.dryrun.processes import MOST_PROCESSES, Processes
from chakra_tools.dryrun.program import Program
from chakra_tools.errors import ChakraError
from chakra_tools.notes import Notes
from chakra_tools.text import rank_list, short

_ALIKE = 0.02  # the last shard of a weight is often a little smaller


def find_representatives(processes: Processes, every_rank: bool, notes: Notes) -> list[int]:
    """For each rank, the one whose program it has."""
    world = processes.script.ranks
    programs = processes.programs
    processes.run(range(world) if every_rank else [0])
    chain = sorted(programs)
    representatives = _tiled(chain, world)
    if representatives is not None and len(chain) < world:
        second = next(rank for rank in range(world) if rank not in programs)
        last = world - 1
        processes.run([second, last], representatives.__getitem__)
        if not _all_alike(programs, representatives, (second, last)):  # rank 0's chain may be special, as when it logs
            processes.run([second + rank for rank in chain], representatives.__getitem__)
            representatives = [
                representative if representative == rank else second + representative
                for rank, representative in enumerate(representatives)
            ]
        if not _all_alike(programs, representatives, [last]) and world > MOST_PROCESSES:
            text = f"rank {last} differs from rank {representatives[last]}, which stands for it; --every-rank runs them all"
            notes.say("warning", "ranks_differ", text)
        elif not _all_alike(programs, representatives, [last]):
            representatives = None
    if representatives is None and world > MOST_PROCESSES:
        cause = f"Ranks {short(rank_list(chain))} send to each other, and the other ranks do not repeat that pattern."
        raise ChakraError(cause, "--every-rank runs them all.")
    if representatives is None:
        processes.run(range(world))
        return list(range(world))
    if len(programs) < world:
        text = (
            f"ranks {short(rank_list(programs))} were run, and the rest are taken to be like them; --every-rank checks"
        )
        notes.say("guessed", "ranks_alike", text)
    return representatives


def _tiled(chain: list[int], world: int) -> list[int] | None:
    representatives: dict[int, int] = {}
    for offset in range(world):
        if offset not in representatives:
            if any(offset + rank in representatives or offset + rank >= world for rank in chain):
                return None
            representatives.update({offset + rank: rank for rank in chain})
    return [representatives[rank] for rank in range(world)]


def _all_alike(programs: dict[int, Program], representatives: list[int], ranks: Iterable[int]) -> bool:
    for rank in ranks:
        (own, own_amounts) = _outline(programs[rank])
        (other, amounts) = _outline(programs[representatives[rank]])
        if own != other or any(abs(a - b) > _ALIKE * a for a, b in zip(own_amounts, amounts, strict=True)):
            return False
    return True


def _outline(program: Program) -> tuple[object, tuple[int, ...]]:
    """What must be equal, and what must be near."""
    calls = [event.collective for event in program.events if event.collective]
    launched = [
        program.operator_infos[event.info_index]
        for event in program.events
        if event.stream is not None and not event.collective
    ]
    own_groups = [place for place, group in enumerate(program.groups) if program.rank in group.ranks]
    exact = (
        [
            (c.kind, c.bytes, c.in_splits, own_groups.index(c.group), c.peer >= 0 and c.peer - program.rank)
            for c in calls
        ],
        Counter((info.name, info.signature.input_shapes) for info in launched if info.name.endswith("mm")),
        sum(event.awaits is not None for event in program.events),
    )
    return exact, (sum(info.bytes for info in launched), program.memory.peak)
