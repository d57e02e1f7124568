"""Which ranks must be run, and which of them each other rank is like.

Rank 0 and all that it reaches by sends make a chain, such as one pipeline. The other ranks are that chain again, moved
by some number of ranks. Two of them are run to check that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from chakra_tools.dryrun.processes import MOST_PROCESSES, Processes
from chakra_tools.dryrun.program import Program
from chakra_tools.dryrun.rank_map import RankMap
from chakra_tools.errors import ChakraError
from chakra_tools.notes import Notes
from chakra_tools.text import rank_list, short

_ALIKE = 0.02  # the last shard of a weight is often a little smaller


def find_representatives(processes: Processes, every_rank: bool, notes: Notes) -> list[int]:
    """Return, for each rank, the rank that was run in its place."""
    world = processes.script.ranks
    programs = processes.programs
    processes.run(range(world) if every_rank else [0])
    chain = sorted(programs)
    representatives = _tiled(chain, world)
    last = world - 1
    if representatives is not None and len(chain) < world:
        like_chain = {*chain, *_in_same_place(representatives, programs)}
        second = next((rank for rank in range(world) if rank not in like_chain and not representatives[rank]), last)
        processes.run([second, last], representatives.__getitem__)
        if not _all_alike(programs, representatives, (second, last)):  # rank 0's chain may be special, as when it logs
            processes.run([second + rank for rank in chain], representatives.__getitem__)
            representatives = [
                representative if rank in like_chain else second + representative
                for rank, representative in enumerate(representatives)
            ]
        if not _all_alike(programs, representatives, [last]) and world > MOST_PROCESSES:
            stand_in = representatives[last]
            text = f"rank {last} differs from rank {stand_in}, which stands for it; --every-rank runs them all"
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


def _in_same_place(representatives: list[int], programs: dict[int, Program]) -> list[int]:
    """Return the ranks with their representative's place in an uneven all-to-all: they hold the busiest expert too."""
    uneven = {}
    for rank, program in programs.items():
        for event in program.events:
            if event.collective and event.collective.in_splits:
                uneven[rank] = program.groups[event.collective.group]
    if not uneven:
        return []
    rank_map = RankMap(representatives, [group for program in programs.values() for group in program.groups])
    ranks = []
    for rank, representative in enumerate(representatives):
        group = uneven.get(representative)
        if group and rank_map.group_on(rank, group.name).ranks.index(rank) == group.ranks.index(representative):
            ranks.append(rank)
    return ranks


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
        structure, amounts = _outline(programs[rank])
        expected_structure, expected_amounts = _outline(programs[representatives[rank]])
        if structure != expected_structure:
            return False
        for amount, expected in zip(amounts, expected_amounts, strict=True):
            if abs(amount - expected) > _ALIKE * amount:
                return False
    return True


def _outline(program: Program) -> tuple[object, tuple[int, ...]]:
    """Return what must be equal between like ranks, and the amounts that must be near."""
    member_of = [index for index, group in enumerate(program.groups) if program.rank in group.ranks]
    collectives = []
    launched = []
    for event in program.events:
        if collective := event.collective:
            peer_offset = collective.peer - program.rank if collective.peer >= 0 else 0
            group = member_of.index(collective.group)
            collectives.append((collective.kind, collective.bytes, collective.in_splits, group, peer_offset))
        elif event.stream is not None:
            launched.append(program.operator_infos[event.info_index])
    matmuls = Counter((info.name, info.signature.input_shapes) for info in launched if info.name.endswith("mm"))
    syncs = sum(event.awaits is not None for event in program.events)
    bytes_moved = sum(info.bytes for info in launched)
    return (collectives, matmuls, syncs), (bytes_moved, program.memory.peak)
