"""Place a model's units on ranks: greedily by time, then with the least memory that costs almost no time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note, Notes
from chakra_tools.replay.settling import Run, load_run
from chakra_tools.text import rank_list, size
from chakra_tools.whatif.common import pattern, require_our_graphs
from chakra_tools.whatif.replicas import data_parallel_peers
from chakra_tools.whatif.units import Unit, find_units

_PRECISION = 1000  # the search stops within this fraction of the peak


@dataclass
class Placed:
    rank: int
    time_us: float
    bytes: int
    units: list[str]


@dataclass
class Plan:
    busiest_us: float
    peak_bytes: int
    ranks: list[Placed]


@dataclass
class BalanceResult:
    units: list[Unit]
    greedy: Plan
    balanced: Plan
    greedy_runs: int
    notes: list[Note]


def place_greedily(units: list[Unit], ranks: int, cap: int | None) -> Plan | None:
    """The slowest unit first, each on the least busy rank that has room."""
    places = [Placed(rank, 0, 0, []) for rank in range(ranks)]
    for unit in sorted(units, key=lambda unit: (-unit.time_us, -unit.bytes)):
        roomy = [place for place in places if cap is None or place.bytes + unit.bytes <= cap]
        if not roomy:
            return None
        place = min(roomy, key=lambda place: (place.time_us, place.bytes))
        place.time_us, place.bytes = place.time_us + unit.time_us, place.bytes + unit.bytes
        place.units.append(unit.name)
    return Plan(max(place.time_us for place in places), max(place.bytes for place in places), places)


def balance(units: list[Unit], ranks: int, memory: int | None, tolerance: float) -> BalanceResult:
    largest, total = max(units, key=lambda unit: unit.bytes), sum(unit.bytes for unit in units)
    if memory is not None and largest.bytes > memory:
        cause = f"The unit {largest.name!r} fits nowhere: it needs {size(largest.bytes)}; a rank has {size(memory)}."
        raise ChakraError(cause, "Raise --memory, or choose smaller units.")
    if memory is not None and total > memory * ranks:
        cause = (
            f"The units do not fit: they have {size(total)} of weights, and {ranks} ranks have {size(memory * ranks)}."
        )
        raise ChakraError(cause, "Raise --memory or --ranks.")
    greedy = best = place_greedily(units, ranks, memory)
    if greedy is None or best is None:
        cause = f"Found no way to fit the units in {size(memory or 0)} a rank; greedy may miss one that exists."
        raise ChakraError(cause, "Raise --memory or --ranks.")
    runs, low, high = 1, max(-(-total // ranks), largest.bytes), greedy.peak_bytes
    while high - low > high // _PRECISION:
        cap = (low + high) // 2
        plan, runs = place_greedily(units, ranks, cap), runs + 1
        if plan is not None and plan.busiest_us <= greedy.busiest_us * (1 + tolerance):
            best, high = plan, plan.peak_bytes
        else:
            low = cap + 1
    return BalanceResult(units, greedy, best, runs, [])


def balance_job(
    prefix: PathLike, units: str, ranks: int, *, memory: int | None = None, tolerance: float = 0.02,
    from_ranks: Collection[int] | None = None,
) -> BalanceResult:  # fmt: skip
    """Plan where the operators or annotated regions that match `units` should live. `memory` is bytes a rank."""
    notes, wanted = Notes(), pattern(units)
    with collector_paused():
        run = load_run(prefix, details=True)
        require_our_graphs(run, "chakra balance")
        if absent := set(from_ranks or ()) - run.job.keys():
            raise ChakraError(f"{prefix} has no rank {rank_list(absent)}.", f"Its ranks are {rank_list(run.job)}.")
        by_rank = {rank: find_units(run.job[rank], wanted) for rank in sorted(from_ranks or _one_replica(run))}
    if from_ranks is None and len({tuple((u.name, u.bytes) for u in found) for found in by_rank.values()}) == 1:
        by_rank = dict(list(by_rank.items())[:1])
    if len(run.job) > 1 and from_ranks is None:
        notes.say("guessed", f"the model is what rank {rank_list(by_rank)} ran; --from-ranks chooses other ranks")
    for rank, found in by_rank.items() if len(by_rank) > 1 else ():
        for unit in found:
            unit.name += f" (rank {rank})"
    everything = [unit for found in by_rank.values() for unit in found]
    if not everything:
        raise ChakraError(
            f"No operator or annotation outside backward matches {units!r}.", "`chakra dump` lists the names."
        )
    notes.count("warning", "units in which no weights were found", sum(not unit.bytes for unit in everything))
    result = balance(everything, ranks, memory, tolerance)
    result.notes = list(notes)
    return result


def _one_replica(run: Run) -> list[int]:
    try:
        return [rank for rank, peers in data_parallel_peers(run).items() if peers[0] == rank]
    except ChakraError:
        return list(run.job)
